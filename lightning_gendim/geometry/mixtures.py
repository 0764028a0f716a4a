"""Whether new points are the held-out ones' classes in some shares, by energy distance."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.precision import to_float64


@dataclass(frozen=True)
class Mixture:
    """Class shares, and how far the new points lie from the held-out classes in those shares."""

    shares: Tensor
    misfit: float
    """The energy distance, in standard deviations of what chance alone gives."""


class MixtureTest:
    """Is given the distances within and between two sets, and each held-out point's class.

    Classes are numbered from 0, with none left out.
    """

    def __init__(self, held: Tensor, new: Tensor, between: Tensor, classes: Tensor) -> None:
        held, self._counts = to_float64(held), classes.bincount().double()
        members, counts = F.one_hot(classes).to(held), self._counts
        sums = (members.T @ held @ members).cpu()
        self._means = sums / torch.outer(counts, counts)
        # A point's distance to itself is no draw. A class of one borrows the others' spread.
        spreads = sums.diagonal() / (counts * (counts - 1))
        self._spreads = spreads.nan_to_num(float(spreads.nanmean().nan_to_num(held.mean().item())))
        self._to_new = (to_float64(between.mean(dim=1)) @ members).cpu() / counts
        self._new = len(new)
        self._within_new = float(new.mean()) * len(new) / (len(new) - 1)
        self._noise = _double_centred_deviation(held)

    def as_held_out(self) -> Mixture:
        size = self._counts.sum()
        shares = self._counts / size
        return self._judged(shares, shares @ self._means @ shares * size / (size - 1))

    def best_fit(self) -> Mixture:
        from scipy.optimize import nnls

        # With shares that sum to 1, the energy distance is a quadratic form in them.
        form = self._to_new[:, None] + self._to_new - self._means - self._within_new
        values, directions = np.linalg.eigh(form.numpy() / self._noise)
        root = np.sqrt(values.clip(min=0))[:, None] * directions.T
        system, target = np.vstack([root, np.ones(len(root))]), np.eye(len(root) + 1)[-1]
        weights = nnls(system, target, maxiter=50 * len(root))[0]
        shares = torch.from_numpy(weights / weights.sum())
        return self._judged(shares, shares @ self._means.diagonal_scatter(self._spreads) @ shares)

    def _judged(self, shares: Tensor, within_held: Tensor) -> Mixture:
        energy = 2 * shares @ self._to_new - within_held - self._within_new
        sizes = 1 / self._new + (shares.square() / self._counts).sum()
        return Mixture(shares, float(energy / (math.sqrt(2) * self._noise * sizes)))


def _double_centred_deviation(distances: Tensor) -> float:
    means = distances.mean(dim=1)
    return math.sqrt(max(float(distances.var()) - 2 * float(means.var()), 1e-300))
