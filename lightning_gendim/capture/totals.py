"""Sums over every labelled pair of a pass, added up on the device."""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from lightning_gendim.capture.labels import Labels
from lightning_gendim.losses import Loss


@dataclass(frozen=True)
class Totals:
    """Sums over pairs, sums over examples of each one's mean, and maxima."""

    pairs: float = 0
    invalid: float = 0
    mistakes: float = 0
    weight: float = 0
    """A vector of labels weighs the share of it that was scored."""
    loss: float = 0
    labelled: float = 0
    """Examples with a labelled pair."""
    error: float = 0
    error_squares: float = 0
    clipped: float = 0
    clipped_squares: float = 0
    example_loss: float = 0
    example_loss_squares: float = 0
    prediction_gradient: float = 0
    label_gradient: float = 0

    def merged(self, other: "Totals") -> "Totals":
        both = [(getattr(self, f.name), getattr(other, f.name)) for f in fields(self)]
        sums = [a + b for a, b in both[:-_MAXIMA]]
        return Totals(*sums, *(_larger(a, b) for a, b in both[-_MAXIMA:]))


_MAXIMA = 2
TERMS = ("pairs", "invalid", "mistakes", "weight", "loss", "clipped")
"""The rows of a tally's tables. All but the last are the first fields of `Totals`."""


def _larger(a: float, b: float) -> float:
    if math.isnan(a + b):
        return math.nan
    return max(a, b)


class Tally:
    """Takes the pairs of some examples in blocks, and then closes those examples."""

    def __init__(self, loss: Loss, clip: float | None) -> None:
        self.clip = clip
        self._loss = loss
        self._sums: Tensor | None = None
        self._maxima: Tensor | None = None

    def terms(self, outputs: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
        """Each pair's loss, and its `TERMS`, of which `add` takes the sums by example."""
        loss, weight = self._loss, outputs.new_ones(len(outputs))
        if labels.present is not None:
            outputs, weight = (
                torch.where(labels.present, outputs, 0),
                labels.present.to(outputs.dtype).mean(dim=1),
            )
        values = loss.value(outputs, labels.values)
        gradients = torch.stack(
            [
                loss.prediction_gradient(outputs, labels.values),
                loss.label_gradient(outputs, labels.values),
            ]
        )
        if labels.present is not None:
            of_zeros = loss.value(outputs.new_zeros(1, 1), outputs.new_zeros(1, 1))
            values, gradients = (values - (1 - weight) * of_zeros) / weight, gradients / weight
        wrong = values.isnan()
        if loss.mistake is not None:
            wrong = wrong | loss.mistake(outputs, labels.values)
        gradients = torch.where(labels.labelled, gradients, 0)
        if self._maxima is not None:
            gradients = torch.cat([gradients, self._maxima[:, None].to(gradients)], dim=1)
        self._maxima = gradients.amax(dim=1)
        clipped = values.clamp(max=self.clip or 0)
        columns = (labels.labelled, labels.invalid, wrong, weight, weight * values, clipped)
        table = torch.stack([column.to(values.dtype) for column in columns])
        return values, torch.where(labels.labelled, table, 0)

    def add(self, by_example: Tensor) -> None:
        pairs, _, mistakes, _, loss, clipped = by_example
        means = torch.stack([mistakes, clipped, loss]) / pairs.clamp(min=1)
        moments = torch.stack([means, means.square()], dim=1).flatten(0, 1)
        sums = torch.cat([by_example[:-1], pairs.clamp(max=1)[None], moments]).sum(dim=1)
        if self._sums is not None:
            sums += self._sums
        self._sums = sums

    def totals(self) -> Totals:
        if self._sums is None or self._maxima is None:
            return Totals()
        return Totals(*self._sums.tolist(), *self._maxima.tolist())
