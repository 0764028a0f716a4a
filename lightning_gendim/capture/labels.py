"""Reading predictions and labels in the one form that the losses take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.precision import at_least_float32
from lightning_gendim.planning.task import Link, Task

_USUALLY_IGNORED = -100


def to_logits(outputs: Tensor, link: Link | None) -> Tensor:
    if link is None:
        return outputs
    limits = torch.finfo(outputs.dtype)
    outputs = outputs.to(at_least_float32(outputs.dtype))
    if link == "sigmoid":
        return outputs.clamp(limits.tiny, 1 - limits.eps / 2).logit()
    if link == "softmax":
        outputs = outputs.clamp(min=limits.tiny).log()
    return outputs - outputs.nan_to_num(torch.nan, torch.inf, 0).mean(dim=1, keepdim=True)


@dataclass(frozen=True)
class Labels:
    """Labels that are safe to compute with: class indices (N,) or vectors (N, C)."""

    values: Tensor
    labelled: Tensor
    invalid: Tensor
    """Out of range."""
    present: Tensor | None = None
    """Of a vector, the values that the step has scored; None if it scores whole vectors."""


def read_labels(
    raw: Tensor, counted: Tensor | None, task: Task, width: int, dtype: torch.dtype
) -> Labels:
    """`raw` and `counted` are those of `Pairs`, and `width` is the predictions'."""
    values, present = raw.to(dtype), None
    if counted is not None and counted.shape[1] > 1 and task.loss != "cross_entropy":
        values, present = torch.where(counted, values, 0), counted
    labelled = values.isfinite().all(dim=1)
    if counted is not None:
        labelled &= counted.any(dim=1)
    if task.loss == "cross_entropy" and raw.shape[1] == 1:
        values = values[:, 0]
        labelled &= (values != task.ignore_index) & (values >= 0)
        invalid = labelled & ((values >= width) | (values != values.floor()))
        return Labels(torch.where(labelled & ~invalid, values, 0).long(), labelled, invalid)
    invalid = torch.zeros_like(labelled)
    if task.loss != "mse":
        labelled &= ((values != task.ignore_index) & (values != _USUALLY_IGNORED)).all(dim=1)
    if task.loss in ("cross_entropy", "binary_cross_entropy"):
        invalid = ((values < 0) | (values > 1)).any(dim=1)
    if task.loss == "cross_entropy":
        labelled &= values.any(dim=1)
        invalid |= (values.sum(dim=1) - 1).abs() > 0.02
    return Labels(torch.where(labelled[:, None], values, 0), labelled, invalid & labelled, present)
