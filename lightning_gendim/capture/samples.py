"""What a pass over a loader leaves: the kept samples, and sums over all that were seen."""

import math
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.capture.sampling import Indices
from lightning_gendim.losses import Loss

LABELS, LABELLED, SAMPLE_LOSSES = ("labels",), ("labelled",), ("losses",)
"""Keys of the columns that are no layer; a tuple cannot be mistaken for a layer's name."""


@dataclass(frozen=True)
class Totals:
    """Sums and maxima over every labelled sample of a pass."""

    labelled: float = 0
    invalid: float = 0
    mistakes: float = 0
    loss: float = 0
    clipped: float = 0
    clipped_squares: float = 0
    prediction_gradient: float = 0
    label_gradient: float = 0

    def merged(self, other: "Totals") -> "Totals":
        pairs = [(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)]
        maxima = (math.nan if math.isnan(a + b) else max(a, b) for a, b in pairs[_SUMS:])
        return Totals(*(a + b for a, b in pairs[:_SUMS]), *maxima)


_SUMS = 6


class Tally:
    """Adds up `Totals` on the device."""

    def __init__(self, loss: Loss, clip: float | None) -> None:
        self.clip = clip
        self._loss = loss
        self._running: Tensor | None = None

    def add(self, outputs: Tensor, labels: Tensor, labelled: Tensor, invalid: Tensor) -> Tensor:
        """Count the samples, and return every sample's loss."""
        loss = self._loss
        values = loss.value(outputs, labels)
        clipped = values.clamp(max=self.clip or 0)
        wrong = outputs.isnan().any(dim=1)
        if loss.mistake is not None:
            wrong = wrong | loss.mistake(outputs, labels)
        gradients = loss.prediction_gradient(outputs, labels), loss.label_gradient(outputs, labels)
        columns = (labelled, invalid, wrong, values, clipped, clipped.square(), *gradients)
        table = torch.where(labelled, torch.stack([c.to(values.dtype) for c in columns]), 0)
        if self._running is not None:
            table = torch.cat([table, self._running[:, None]], dim=1)
        self._running = torch.cat([table[:_SUMS].sum(dim=1), table[_SUMS:].amax(dim=1)])
        return values

    def totals(self) -> Totals:
        if self._running is None:
            return Totals()
        return Totals(*self._running.tolist())


@dataclass(frozen=True)
class RowInfo:
    """What is known about a row beside its vectors."""

    width: int = 0
    rounding: float = 0.0
    unmasked: bool = False
    """Whether tokens were pooled with no padding mask."""
    problem: str = ""


@dataclass(frozen=True)
class Samples:
    """The kept samples of `n`, as one column for each row and each label term."""

    n: int
    keys: Indices
    """Of the kept samples, slot by slot."""
    columns: dict[object, Tensor]
    rows: dict[str, RowInfo]
    loss: str = "none"
    totals: Totals = field(default_factory=Totals)
    loss_clip: float | None = None
    label_problem: str = ""
    checksum: tuple[float, ...] | None = None
    """Of all outputs, unless a sampler is known to have split the data among the ranks."""

    @cached_property
    def order(self) -> Tensor:
        """The slots by key: a random order that is the same for any batching."""
        return torch.from_numpy(np.argsort(self.keys))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, column: object) -> Tensor:
        stored = self.columns[column]
        return stored.index_select(0, self.order.to(stored.device))

    @property
    def has_labels(self) -> bool:
        return self.loss != "none" and not self.label_problem

    @property
    def has_losses(self) -> bool:
        return self.has_labels and self.totals.labelled > 0

    @property
    def captured_rows(self) -> list[str]:
        return [name for name, info in self.rows.items() if not info.problem]

    def labelled_mean_loss(self) -> float:
        return self.totals.loss / self.totals.labelled
