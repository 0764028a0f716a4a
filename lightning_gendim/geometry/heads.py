"""A linear head on a layer's vectors: ridge regression onto one-hot classes."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.precision import at_least_float32, to_float64

PENALTIES = (1e-4, 1e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)
"""As multiples of the vectors' total variance, so that their scale changes nothing."""


@dataclass(frozen=True)
class Head:
    """Has one score for each class that it was fitted on."""

    centre: Tensor
    weight: Tensor
    """(classes, width)."""
    bias: Tensor
    classes: Tensor

    def scores(self, vectors: Tensor) -> Tensor:
        x, centre, weight, bias = map(to_float64, (vectors, self.centre, self.weight, self.bias))
        scores = F.linear(x - centre, weight, bias)
        return scores.to(at_least_float32(vectors.dtype)).to(vectors.device)

    def predict(self, vectors: Tensor) -> Tensor:
        return self.classes[self.scores(vectors).argmax(dim=1)]


def fit_head(vectors: Tensor, labels: Tensor) -> Head:
    """With the penalty that has the least leave-one-out squared error on these samples."""
    x = to_float64(vectors)
    classes, indices = labels.unique(return_inverse=True)
    y = F.one_hot(indices.to(x.device), len(classes)).double()
    centre, shares = x.mean(dim=0), y.mean(dim=0)
    weight = _ridge(x - centre, y - shares)
    # Rounded now, so that a stored head makes the very predictions that are judged.
    dtype, device = at_least_float32(vectors.dtype), vectors.device
    centre, weight, shares = (part.to(dtype).to(device) for part in (centre, weight, shares))
    return Head(centre, weight, shares, classes.to(device))


def _ridge(x: Tensor, y: Tensor) -> Tensor:
    """Both are centred."""
    variance = float(x.square().sum()) / len(x)
    if variance == 0:
        return y.T @ x
    values, directions = _spectrum(x)
    projected, squares = directions.T @ y, directions.square()

    def left_out_error(penalty: float) -> Tensor:
        kept = values / (values + penalty)
        residuals = y - directions @ (kept[:, None] * projected)
        leverages = 1 / len(x) + squares @ kept
        return (residuals / (1 - leverages)[:, None]).square().sum()

    penalties = [variance * penalty for penalty in PENALTIES]
    best = penalties[int(torch.stack(list(map(left_out_error, penalties))).argmin())]
    dual = directions @ (projected / (values + best)[:, None])
    weight: Tensor = dual.T @ x
    return weight


def _spectrum(x: Tensor) -> tuple[Tensor, Tensor]:
    """The squared singular values above rounding and their left vectors, by the shorter side."""
    is_narrow = x.shape[1] < len(x)
    if is_narrow:
        values, directions = torch.linalg.eigh(x.T @ x)
    else:
        values, directions = torch.linalg.eigh(x @ x.T)
    usable = values > 1e-13 * values[-1]
    values, directions = values[usable], directions[:, usable]
    if is_narrow:
        directions = x @ (directions / values.sqrt())
    return values, directions
