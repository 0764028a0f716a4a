"""Transport from the training subset, or other data, to the held-out sample, in one row."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import cross_distances
from lightning_gendim.geometry.transport import TransportQueue
from lightning_gendim.measure.classes import Classes
from lightning_gendim.measure.splits import block, first_split

_SMALLEST_SIDE = 2


@dataclass(frozen=True)
class TrainingComparison:
    """Each method queues its transport problems and returns the way to read the result."""

    cloud: Cloud
    theirs: Tensor
    """The other data's vectors."""
    queue: TransportQueue
    examples: Tensor | None = None

    def shift(self) -> Callable[[], float]:
        held, train = (torch.arange(len(x), device="cpu") for x in (self.cloud.points, self.theirs))
        return self._ratio([(held, train)], small=False)

    def shift_by_class(self, held: Classes, train: Classes) -> Callable[[], float]:
        shared = [label for label in held.members if label in train.members]
        return self._ratio([(held.members[c], train.members[c]) for c in shared], small=True)

    def _ratio(self, groups: list[tuple[Tensor, Tensor]], small: bool) -> Callable[[], float]:
        """W1(held-out, training) over W1(held-out, other held-out), at equal sizes."""
        parts = []
        for held, train in groups:
            if self.examples is None:
                m = min(len(held) // 2, len(train))
                first, second = held[:m], held[m:]
            else:
                first, second = first_split(held, self.examples)
                m = min(len(first), len(train))
            if m >= _SMALLEST_SIDE:
                sides = self.cloud.points[first[:m]], self.theirs[train[:m]]
                moved = self.queue.add(cross_distances(*sides, fast=True), small=small)
                among = block(self.cloud.distances, first[:m], second[:m])
                floor = self.queue.add(among, small=small)
                parts.append((len(held), moved, floor))

        def read() -> float:
            baseline = sum(weight * floor.result().value for weight, _, floor in parts)
            if baseline == 0:
                raise Failure("too few distinct samples for a baseline")
            return sum(weight * moved.result().value for weight, moved, _ in parts) / baseline

        return read

    def gap_bound(
        self,
        held: Classes,
        train: Classes,
        outputs: tuple[Tensor, Tensor],
        lipschitz: float,
        loss_slope: float,
        gap: float,
    ) -> Callable[[], float]:
        """Sum of q_c M_F L W1(held-out_c, training_c), plus the part of the gap it cannot see.

        That part is measured, not bounded: unequal class shares, classes on one side only, and
        samples that were not kept.
        """
        total = sum(map(len, held.members.values()))
        unseen, parts = gap, []
        for label, members in held.members.items():
            if label not in train.members:
                continue
            theirs, share = train.members[label], len(members) / total
            cost = cross_distances(self.cloud.points[members], self.theirs[theirs])
            moves = cross_distances(outputs[0][members], outputs[1][theirs])
            # An estimated L can be too low for these very pairs, and the proof needs just them.
            stretch = max(lipschitz, float((moves / cost).nan_to_num(0, torch.inf).max()))
            unseen -= share * (held.losses[label] - train.losses[label])
            parts.append((share * loss_slope * stretch, self.queue.add(cost, small=True)))
        if not parts:
            raise Failure("the training subset has none of the held-out classes")
        return lambda: abs(unseen) + sum(factor * w1.result().value for factor, w1 in parts)
