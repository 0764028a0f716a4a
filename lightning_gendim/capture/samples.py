"""What a pass over a loader leaves: the kept samples, and sums over all that were seen."""

import math
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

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
        wrong = loss.mistake(outputs, labels) if loss.mistake else torch.zeros_like(labelled)
        wrong = wrong | outputs.isnan().any(dim=1)
        gradients = loss.prediction_gradient(outputs, labels), loss.label_gradient(outputs, labels)
        columns = (labelled, invalid, wrong, values, clipped, clipped.square(), *gradients)
        table = torch.where(labelled, torch.stack([c.to(values.dtype) for c in columns]), 0)
        if self._running is not None:
            table = torch.cat([table, self._running[:, None]], dim=1)
        self._running = torch.cat([table[:_SUMS].sum(dim=1), table[_SUMS:].amax(dim=1)])
        return values

    def totals(self) -> Totals:
        return Totals() if self._running is None else Totals(*self._running.tolist())


@dataclass(frozen=True)
class RowInfo:
    """What is known about a row beside its vectors."""

    width: int = 0
    rounding: float = 0.0
    notes: tuple[str, ...] = ()
    problem: str = ""


@dataclass
class Samples:
    n: int
    order: Tensor
    """The kept slots, sorted by key: a random order that is the same for any batching."""
    columns: dict[object, Tensor]
    rows: dict[str, RowInfo]
    loss: str = "none"
    totals: Totals = field(default_factory=Totals)
    loss_clip: float | None = None
    label_problem: str = ""

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, column: object) -> Tensor:
        stored = self.columns[column]
        return stored.index_select(0, self.order.to(stored.device))

    @property
    def has_labels(self) -> bool:
        return self.loss != "none" and not self.label_problem

    def labelled_mean_loss(self) -> float:
        return self.totals.loss / self.totals.labelled
