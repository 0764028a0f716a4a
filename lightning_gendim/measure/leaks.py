"""Held-out inputs that are training inputs, more often than the data repeats itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Indices
from lightning_gendim.geometry.distances import self_distances
from lightning_gendim.geometry.neighbors import nearest
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.results.examples import Search

Flags = npt.NDArray[np.bool_]
_NEAR = 0.5
"""A near-copy is at most this share of the way to the second nearest training input."""
_READ_ALIKE = 0.8


@dataclass(frozen=True)
class Sighting:
    """What one rank has found among the training inputs that it knows."""

    searched: int
    held: Flags
    by_chance: float
    subset: Flags | None
    """Which inputs of `train_data` it has found."""


@dataclass(frozen=True)
class KnownInputs:
    """Sorted fingerprints, and how often they repeat."""

    fingerprints: Indices
    repeating: int
    """How many have an equal among the others."""
    pairs: float

    @classmethod
    def of(cls, fingerprints: Indices) -> "KnownInputs":
        values, counts = np.unique(fingerprints, return_counts=True)
        pairs = float((counts * (counts - 1)).sum()) / 2
        return cls(values.repeat(counts), int(counts[counts > 1].sum()), pairs)

    def _holds(self, fingerprints: Indices) -> Flags:
        places = self.fingerprints.searchsorted(fingerprints)
        found: Flags = self.fingerprints.take(places, mode="clip") == fingerprints
        return found

    def look_for(self, held: Samples, train: Samples | None) -> Sighting | None:
        if held.fingerprints is None or len(self.fingerprints) < 2:
            return None
        wanted, subset = held.fingerprints.values, None
        if train is not None and train.fingerprints is not None:
            subset = self._holds(train.fingerprints.values)
        chance = len(wanted) * self._chance(KnownInputs.of(wanted))
        return Sighting(len(self.fingerprints), self._holds(wanted), chance, subset)

    def _chance(self, held: "KnownInputs") -> float:
        """A new input has an equal here as often as one of these has among the others.

        Repeats that the held-out data does not share are a sampler's, and do not count.
        """
        size, held_size = len(self.fingerprints), len(held.fingerprints)
        expected = self.pairs * held_size * (held_size - 1) / (size * (size - 1))
        return self.repeating / size * min(1, (held.pairs + 3) / max(expected, 1))


def copies(inputs: Inputs, sightings: Sequence[Sighting]) -> tuple[Search, Flags] | None:
    """In the first epoch's inputs, or outside a fit, in the subset of `train_data`."""
    train = inputs.train
    if not sightings and train is not None and train.fingerprints is not None:
        seen = KnownInputs.of(train.fingerprints.values).look_for(inputs.held, None)
        sightings = list(filter(None, [seen]))
    if not sightings:
        return None
    found = np.logical_or.reduce([seen.held for seen in sightings])
    chance = min(float(len(found)), sum(seen.by_chance for seen in sightings))
    searched = sum(seen.searched for seen in sightings)
    return Search(len(found), searched, int(found.sum()), chance), found


def is_augmented(sightings: Sequence[Sighting], training_size: int | None) -> bool | None:
    """Whether a second reading of the training data gave other inputs than the first epoch."""
    subsets = [seen.subset for seen in sightings if seen.subset is not None]
    if not subsets or not training_size:
        return None
    covered = min(1, sum(seen.searched for seen in sightings) / training_size)
    return bool(np.logical_or.reduce(subsets).mean() < _READ_ALIKE * covered)


def near_copies(inputs: Inputs) -> tuple[Search, Tensor]:
    """And each kept sample's score, which is 0 if it is no near-copy.

    By chance, a nearest point is much nearer than the second as often in any sample of the same
    data, whatever its size. So the held-out samples among themselves tell what to expect.
    """
    held, train = inputs.input_vectors
    if min(len(held), len(train)) < MIN_SAMPLES:
        raise UnmeasurableError("there are too few samples")
    # Equal inputs are left to the fingerprints, if there are any.
    same = 1e-3 if inputs.held.fingerprints is not None else -1.0

    def scores(two_nearest: Tensor) -> Tensor:
        ratios = two_nearest[:, 0] / two_nearest[:, 1]
        return torch.where((same < ratios) & (ratios < _NEAR), 1 - ratios, 0).cpu()

    found = scores(inputs.input_distances.topk(2, largest=False).values)
    by_chance = float(scores(nearest(self_distances(held), 2)[0]).count_nonzero())
    # One more, since a count of 0 does not show that there is no chance.
    return Search(len(held), len(train), int(found.count_nonzero()), by_chance + 1), found
