"""Held-out inputs that are training inputs, more often than the data repeats itself."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Indices
from lightning_gendim.geometry.distances import nearest, self_distances
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.results.examples import Search

Flags = npt.NDArray[np.bool_]
_NEAR = 0.5
"""A near-copy is at most this share of the way to the second nearest training input."""
_UNSEEN_PAIRS = 3
"""Where no pair of equal inputs is seen, up to so many may be expected."""


@dataclass(frozen=True)
class Sighting:
    """What one rank has found among the training inputs that it knows."""

    searched: int
    held: Flags
    by_chance: float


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

    def look_for(self, held: Samples) -> Sighting | None:
        if held.fingerprints is None or len(self.fingerprints) < 2:
            return None
        wanted = held.fingerprints.values
        chance = len(wanted) * self._chance(KnownInputs.of(wanted))
        return Sighting(len(self.fingerprints), self._holds(wanted), chance)

    def _chance(self, held: "KnownInputs") -> float:
        """A new input has an equal here as often as one of these has among the others.

        Repeats that the held-out data does not share are a sampler's, and do not count.
        """
        size, held_size = len(self.fingerprints), len(held.fingerprints)
        expected = self.pairs * held_size * (held_size - 1) / (size * (size - 1))
        return self.repeating / size * min(1, (held.pairs + _UNSEEN_PAIRS) / max(expected, 1))


def _in_all_shares(sightings: Sequence[Sighting]) -> Sighting:
    found = np.logical_or.reduce([seen.held for seen in sightings])
    chance = min(float(len(found)), sum(seen.by_chance for seen in sightings))
    return Sighting(sum(seen.searched for seen in sightings), found, chance)


def copies(inputs: Inputs, sightings: Sequence[Sighting]) -> tuple[Search, Flags] | None:
    """In the first epoch's inputs, or in the subset of `train_data` if that shows more."""
    train, seen = inputs.train, []
    if sightings:
        seen.append(_in_all_shares(sightings))
    if train is not None and train.fingerprints is not None:
        seen += filter(None, [KnownInputs.of(train.fingerprints.values).look_for(inputs.held)])
    if not seen:
        return None
    most = max(seen, key=lambda sighting: sighting.held.sum())
    return Search(len(most.held), most.searched, int(most.held.sum()), most.by_chance), most.held


def near_copies(inputs: Inputs) -> tuple[Search, Tensor]:
    """And each kept sample's score, which is 0 if it is no near-copy.

    By chance, a nearest point is much nearer than the second as often in any sample of the same
    data, whatever its size. So the held-out samples among themselves tell what to expect.
    """
    held, train = inputs.input_vectors()
    if min(len(held), len(train)) < MIN_SAMPLES:
        raise Failure("there are too few samples")
    # Equal inputs are left to the fingerprints, if there are any.
    same = 1e-3 if inputs.held.fingerprints is not None else -1.0

    def scores(two_nearest: Tensor) -> Tensor:
        ratios = two_nearest[:, 0] / two_nearest[:, 1]
        return torch.where((same < ratios) & (ratios < _NEAR), 1 - ratios, 0).cpu()

    found = scores(inputs.input_distances.topk(2, largest=False).values)
    by_chance = float(scores(nearest(self_distances(held, fast=True), 2)[0]).count_nonzero())
    # One more, since a count of 0 does not show that there is no chance.
    return Search(len(held), len(train), int(found.count_nonzero()), by_chance + 1), found
