"""Reading predictions and labels in the one form that the losses take."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.precision import at_least_float32
from lightning_gendim._support.structures import Path, at
from lightning_gendim.options import Targets

Link = Literal["softmax", "log_softmax", "sigmoid"]


@dataclass(frozen=True)
class Task:
    loss: str = "none"
    targets: Path | Targets = ()
    ignore_index: int = -100
    link: Link | None = None
    """What must be undone to get logits. Logits from before a softmax count as `log_softmax`."""
    notes: tuple[str, ...] = ()


def to_logits(outputs: Tensor, link: Link | None) -> Tensor:
    if link is None:
        return outputs
    limits = torch.finfo(outputs.dtype)
    outputs = outputs.to(at_least_float32(outputs.dtype))
    if link == "sigmoid":
        return outputs.clamp(limits.tiny, 1 - limits.eps / 2).logit()
    logits = outputs.clamp(min=limits.tiny).log() if link == "softmax" else outputs
    return logits - logits.mean(dim=1, keepdim=True)


def fetch_labels(batch: Any, targets: Path | Targets) -> Tensor:
    if callable(targets):
        labels = targets(batch)
    else:
        labels = at(batch, targets if isinstance(targets, tuple) else (targets,))
    return labels.detach() if isinstance(labels, Tensor) else torch.as_tensor(labels, device="cpu")


def per_sample_axes(shape: tuple[int, ...]) -> int:
    return sum(size != 1 for size in shape[1:])


def check_labels_fit(labels: Tensor, loss: str, count: int, width: int) -> None:
    indices = loss == "cross_entropy" and labels.numel() == count and width > 1
    vectors = labels.numel() == count * width and (labels.shape[:1] == (count,) or count == 1)
    if not (indices or (vectors and (width > 1 or loss != "cross_entropy"))):
        raise UnmeasurableError(
            f"labels of shape {tuple(labels.shape)} do not fit {loss} on outputs of shape "
            f"{(count, width)}; pass `targets` or `loss`"
        )


def read_labels(labels: Tensor, task: Task, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Labels that are safe to compute with, which of them count, and which are out of range."""
    count, width = outputs.shape
    check_labels_fit(labels, task.loss, count, width)
    labels = labels.to(outputs.device)
    if task.loss == "cross_entropy" and labels.numel() == count:
        values = labels.reshape(count).to(outputs.dtype)
        labelled = (values != task.ignore_index) & (values >= 0)
        invalid = labelled & ((values >= width) | (values != values.floor()))
        return torch.where(labelled & ~invalid, values, 0).long(), labelled, invalid
    values = labels.reshape(count, width).to(outputs.dtype)
    labelled = values.isfinite().all(dim=1)
    low, high = (-math.inf, math.inf) if task.loss == "mse" else (0, 1)
    if task.loss != "mse":
        labelled &= (values != task.ignore_index).all(dim=1)
    invalid = ((values < low) | (values > high)).any(dim=1)
    if task.loss == "cross_entropy":
        labelled &= values.any(dim=1)
        invalid |= (values.sum(dim=1) - 1).abs() > 0.02
    return torch.where(labelled[:, None], values, 0), labelled, invalid & labelled
