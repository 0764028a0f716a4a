"""Reading predictions and labels in the one form that the losses take."""

import torch
from torch import Tensor

from lightning_gendim._support.precision import at_least_float32
from lightning_gendim.planning.task import Link, Task, check_labels_fit


def to_logits(outputs: Tensor, link: Link | None) -> Tensor:
    if link is None:
        return outputs
    limits = torch.finfo(outputs.dtype)
    outputs = outputs.to(at_least_float32(outputs.dtype))
    if link == "sigmoid":
        return outputs.clamp(limits.tiny, 1 - limits.eps / 2).logit()
    if link == "softmax":
        outputs = outputs.clamp(min=limits.tiny).log()
    return outputs - outputs.mean(dim=1, keepdim=True)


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
    invalid = torch.zeros_like(labelled)
    if task.loss != "mse":
        labelled &= (values != task.ignore_index).all(dim=1)
        invalid = ((values < 0) | (values > 1)).any(dim=1)
    if task.loss == "cross_entropy":
        labelled &= values.any(dim=1)
        invalid |= (values.sum(dim=1) - 1).abs() > 0.02
    return torch.where(labelled[:, None], values, 0), labelled, invalid & labelled
