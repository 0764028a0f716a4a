"""Estimates how many more of the training labels are wrong than of the held-out labels.

A classifier errs as often on training examples as on held-out ones, or less often if it has
memorised them. If it contradicts *more* training labels even where it is sure, those are wrong.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_FEWEST = 30


@dataclass(frozen=True)
class Judged:
    """A classifier's scores for some examples, and the column of each one's label, or -1."""

    scores: Tensor
    columns: Tensor

    @property
    def margins(self) -> Tensor:
        top = self.scores.topk(2).values
        return top[:, 0] - top[:, 1]

    @property
    def wrong(self) -> Tensor:
        return self.scores.argmax(dim=1) != self.columns


@dataclass(frozen=True)
class WrongShare:
    share: float
    stderr: float

    @property
    def at_least(self) -> float:
        return self.share - 3 * self.stderr


def wrong_share(held: Judged, train: Judged) -> WrongShare | None:
    """None if the classifier is too weak, or the examples too few, to tell."""
    classes, threshold = held.scores.shape[1], held.margins.quantile(0.25)
    ours, theirs = held.margins > threshold, (train.margins > threshold) & (train.columns >= 0)
    # Weighing gives training the held-out class shares, which a sampler may have changed.
    counts = [side.columns.add(1).bincount(minlength=classes + 1)[1:] for side in (held, train)]
    weights = (counts[0] / counts[1].clamp(min=1)).double()[train.columns[theirs]]
    ours &= (held.columns >= 0) & (counts[1] > 0)[held.columns]
    held_n = int(ours.sum())
    train_n = float(weights.sum() ** 2 / weights.square().sum().clamp(min=1e-30))
    if min(held_n, train_n) < _FEWEST:
        return None
    held_error = float(held.wrong[ours].double().mean())
    train_error = float(weights @ train.wrong[theirs].double() / weights.sum())
    # A wrong label is contradicted unless the classifier makes that very mistake.
    skill = 1 - held_error * classes / (classes - 1)
    if skill < 0.1:
        return None
    pooled = (held_error * held_n + train_error * train_n + 1) / (held_n + train_n + 2)
    stderr = math.sqrt(pooled * (1 - pooled) * (1 / held_n + 1 / train_n))
    return WrongShare(min(max((train_error - held_error) / skill, 0.0), 1.0), stderr / skill)


def columns_of(labels: Tensor, classes: Tensor) -> Tensor:
    """Each label's place among the sorted `classes`, or -1."""
    places = torch.searchsorted(classes, labels).clamp(max=len(classes) - 1)
    return torch.where(classes[places] == labels, places, -1)
