"""What a step scores: the loss, where its labels are, and the link before it."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.structures import Path, at
from lightning_gendim.options import Targets

Link = Literal["softmax", "log_softmax", "sigmoid"]


@dataclass(frozen=True)
class Task:
    """The loss that a report is about, and how to read its arguments."""

    loss: str = "none"
    targets: Path | Targets = ()
    ignore_index: int = -100
    link: Link | None = None
    """What must be undone to get logits. Logits from before a softmax count as `log_softmax`."""


def fetch_labels(batch: Any, targets: Path | Targets) -> Tensor:
    if callable(targets):
        labels = targets(batch)
    elif isinstance(targets, tuple):
        labels = at(batch, targets)
    else:
        labels = at(batch, (targets,))
    if isinstance(labels, Tensor):
        return labels.detach()
    return torch.as_tensor(labels, device="cpu")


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
