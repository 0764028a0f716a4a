"""Copies the class labels and the input out of a batch, before its step can change them."""

from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import explain
from lightning_gendim._support.structures import at
from lightning_gendim.capture.batch import OpenBatch
from lightning_gendim.capture.observers import Rows
from lightning_gendim.planning.plan import BatchParts
from lightning_gendim.results.records import INPUT
from lightning_gendim.scoring.given import fetch_labels


def read_classes(parts: BatchParts, batch: Any, size: int) -> Tensor | None:
    """-1 stands for no label."""
    if parts.classes is None:
        return None
    try:
        labels = fetch_labels(batch, parts.classes).detach().reshape(size)
    except Exception:  # extra data may come without the labels
        return torch.full((size,), -1)
    if labels.is_floating_point():
        labels = torch.where(labels == labels.round(), labels, -1)
    return labels.long().clamp(min=-1)


def read_input(parts: BatchParts, batch: Any, opened: OpenBatch) -> Rows:
    if parts.input is None:
        return {}
    if parts.input.layout is None:
        return {INPUT: parts.input.problem}
    try:
        return {INPUT: [opened.reader.read(None, at(batch, parts.input.path), parts.input.layout)]}
    except Exception as error:
        return {INPUT: explain(error)}
