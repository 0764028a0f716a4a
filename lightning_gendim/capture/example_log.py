"""A few numbers for every example of a pass, whether it is kept or not."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.limits import MAX_LOGGED_EXAMPLES
from lightning_gendim.capture.labels import Labels
from lightning_gendim.capture.sampling import Indices, Numbering
from lightning_gendim.losses import class_logits, class_of

LABEL, PREDICTED, MARGIN, LEAD = range(4)
"""The columns of a log of decisions: the label or -1, the predicted class, its logit's lead over
the next one, and its probability's lead over the label's."""


@dataclass(frozen=True)
class ExampleLog:
    """One entry of `values` for each example."""

    positions: Indices
    indices: Indices
    """As `Suspect.index`."""
    values: npt.NDArray[Any]

    @staticmethod
    def joined(logs: Sequence["ExampleLog | None"]) -> "ExampleLog | None":
        """In the order of the pass, so that the number of ranks changes nothing."""
        parts = [log for log in logs if log is not None]
        if len(parts) < len(logs):
            return None
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        positions, indices, values = map(np.concatenate, columns)
        order = positions.argsort()
        return ExampleLog(positions[order], indices[order], values[order])

    def indexed(self, numbering: Numbering, order: Sequence[int] | None) -> "ExampleLog":
        """`order` is that in which this rank's sampler gives the data set's indices."""
        own = self.positions // numbering.ranks
        if order is not None and own.max(initial=0) < len(order):
            return replace(self, indices=np.asarray(order, dtype=np.int64)[own])
        if numbering.may_repeat:
            return replace(self, indices=own)
        return self


class LogWriter:
    """Keeps the entries on their device until the pass has ended."""

    def __init__(self, ranks: int) -> None:
        self._limit = MAX_LOGGED_EXAMPLES // ranks  # every rank gets all their logs
        self._positions: list[Indices] = []
        self._values: list[Tensor] = []
        self._count = 0

    def add(self, positions: Indices, values: Tensor) -> None:
        """A position of -1 stands for a sampler's padding."""
        if self._count < self._limit:
            self._positions.append(positions)
            self._values.append(values)
            self._count += len(positions)

    def log(self) -> ExampleLog | None:
        if not self._count:
            return None
        positions, values = np.concatenate(self._positions), torch.cat(self._values).cpu().numpy()
        real = positions >= 0
        return ExampleLog(positions[real], positions[real], values[real])


def decision_table(outputs: Tensor, labels: Labels) -> Tensor:
    logits, values = class_logits(outputs), labels.values
    if values.ndim == 2 and values.shape[1] == 1:
        classes = (values[:, 0] > 0.5).long()
    else:
        classes = class_of(values)
    predicted, top = logits.max(dim=1).indices, logits.topk(2).values
    own, total = logits.gather(1, classes[:, None])[:, 0], logits.logsumexp(dim=1)
    lead = (top[:, 0] - total).exp() - (own - total).exp()
    known = torch.where(labels.labelled & ~labels.invalid, classes, -1)
    return torch.stack([known.to(lead), predicted.to(lead), top[:, 0] - top[:, 1], lead], dim=1)
