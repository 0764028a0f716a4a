"""Finds held-out inputs that are training inputs, more often than the data repeats itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.limits import MAX_FINGERPRINTS
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.outcomes.fingerprints import Fingerprinter, combined
from lightning_gendim.outcomes.numbering import Indices
from lightning_gendim.outcomes.table import Outcomes
from lightning_gendim.results.examples import Search

Flags = npt.NDArray[np.bool_]
_UNSEEN_PAIRS = 3
"""Where no pair of equal inputs is seen, up to so many may be expected."""
_JOINED_AT_ONCE = 1024


@dataclass(frozen=True)
class Matches:
    """Which held-out examples were found among `searched` training inputs."""

    searched: int
    found: Flags
    by_chance: float

    @staticmethod
    def joined(parts: Sequence["Matches"]) -> "Matches | None":
        """Each rank has trained on its own share, and looked for all held-out inputs in that."""
        if not parts:
            return None
        found = np.logical_or.reduce([part.found for part in parts])
        chance = min(float(len(found)), sum(part.by_chance for part in parts))
        return Matches(sum(part.searched for part in parts), found, chance)

    @property
    def search(self) -> Search:
        return Search(len(self.found), self.searched, int(self.found.sum()), self.by_chance)


@dataclass(frozen=True)
class NearCopies:
    """The result of the search for near-copies, which the layers' track makes."""

    search: Search
    scores: npt.NDArray[np.float64]
    """For each row of the outcomes: 0 for no near-copy, and towards 1 for an ever nearer one."""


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

    def look_for(self, held: Outcomes) -> Matches | None:
        if not held.input_paths or len(self.fingerprints) < 2:
            return None
        wanted = held.rows["identity"]
        chance = len(wanted) * self._chance(KnownInputs.of(wanted))
        return Matches(len(self.fingerprints), self._holds(wanted), chance)

    def _chance(self, held: "KnownInputs") -> float:
        """A new input has an equal here as often as one of these has among the others.

        Repeats that the held-out data does not share are a sampler's, and do not count.
        """
        size, held_size = len(self.fingerprints), len(held.fingerprints)
        expected = self.pairs * held_size * (held_size - 1) / (size * (size - 1))
        return self.repeating / size * min(1, (held.pairs + _UNSEEN_PAIRS) / max(expected, 1))


class TrainingInputs:
    """The fingerprints of one training epoch. They stay on the device until they are asked for."""

    def __init__(self) -> None:
        self._fingerprinter = Fingerprinter()
        self._latest: list[dict[KeyPath, Tensor]] = []
        self._joined: dict[KeyPath, Tensor] = {}
        self._count = 0
        self._known: dict[tuple[KeyPath, ...], KnownInputs] = {}

    def add(self, batch: Any) -> None:
        if self._count >= MAX_FINGERPRINTS or not (found := self._fingerprinter(batch)):
            return
        self._latest.append(found)
        self._count += sum(column.shape[0] for column in found.values())
        if len(self._latest) == _JOINED_AT_ONCE:  # a tensor takes far more room than one number
            self._join()

    def _join(self) -> None:
        parts, self._latest, self._known = [self._joined, *self._latest], [], {}
        self._joined = {
            path: torch.cat([part[path] for part in parts if part]) for path in parts[-1]
        }

    def known(self, paths: tuple[KeyPath, ...]) -> KnownInputs | None:
        """None if the training batches lack one of these tensors."""
        if self._latest:
            self._join()
        if not paths or not set(paths) <= self._joined.keys():
            return None
        if paths not in self._known:
            columns = {path: self._joined[path].cpu().numpy() for path in paths}
            self._known[paths] = KnownInputs.of(combined(columns, paths))
        return self._known[paths]
