"""Copies the class labels and the input out of a batch, before its step can change them."""

from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import explain
from lightning_gendim._support.structures import at
from lightning_gendim.capture.batch import OpenBatch
from lightning_gendim.capture.observers import Rows
from lightning_gendim.capture.reducing import Activation
from lightning_gendim.planning.plan import BatchParts, InputPlan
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
    found = _read(parts.input, batch, opened)
    if isinstance(found, str):
        return {INPUT: found}
    return {INPUT: [found]}


def read_compared_input(parts: BatchParts, batch: Any, opened: OpenBatch) -> Activation | None:
    if parts.compared_input is None:
        return None
    found = _read(parts.compared_input, batch, opened)
    if isinstance(found, str):
        return None
    return found


def _read(plan: InputPlan, batch: Any, opened: OpenBatch) -> Activation | str:
    if plan.layout is None:
        return plan.problem
    try:
        return opened.reader.read(None, at(batch, plan.path), plan.layout)
    except Exception as error:
        return explain(error)
