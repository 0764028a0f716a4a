"""Compares one layer's held-out vectors with those of other data, such as the training subset."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import cross_distances
from lightning_gendim.geometry.transport import solve
from lightning_gendim.measure.classes import Classes
from lightning_gendim.measure.inputs import Inputs, vectors_of
from lightning_gendim.measure.splits import block, first_split
from lightning_gendim.results.records import OUTPUT

_SMALLEST_SIDE = 2


@dataclass(frozen=True)
class Comparison:
    """A layer's held-out cloud, and the vectors of the other data in the same layer."""

    inputs: Inputs
    cloud: Cloud
    theirs: Tensor

    def shift(self) -> float:
        """W1(held-out, other data) over W1(held-out, more held-out). It is near 1 if alike."""
        held, other = (torch.arange(len(x), device="cpu") for x in (self.cloud.points, self.theirs))
        return self._ratio([(held, other)], small=False)

    def shift_by_class(self, held: Classes, train: Classes) -> float:
        """As `shift`, with each W1 summed over the classes in proportion to their sizes."""
        shared = [label for label in held.members if label in train.members]
        return self._ratio([(held.members[c], train.members[c]) for c in shared], small=True)

    def _ratio(self, groups: list[tuple[Tensor, Tensor]], small: bool) -> float:
        """Each group has indices into the held-out and the other vectors."""
        examples, weights = self.inputs.held.groups, []

        def costs() -> Iterator[Tensor]:
            """For each group, to the other data and then within the held-out, at equal sizes."""
            for held, other in groups:
                if examples is None:
                    m = min(len(held) // 2, len(other))
                    first, second = held[:m], held[m:]
                else:
                    first, second = first_split(held, examples)
                    m = min(len(first), len(other))
                if m >= _SMALLEST_SIDE:
                    weights.append(len(held))
                    sides = self.cloud.points[first[:m]], self.theirs[other[:m]]
                    yield cross_distances(*sides, fast=True)
                    yield block(self.cloud.distances, first[:m], second[:m])

        solved = solve(costs(), self.inputs.options.solver, small=small)
        moved, baseline = (
            sum(weight * w1.value for weight, w1 in zip(weights, part, strict=True))
            for part in (solved[0::2], solved[1::2])
        )
        if baseline == 0:
            raise Failure("too few distinct samples for a baseline")
        return moved / baseline

    def gap_bound(self, held: Classes, train: Classes, lipschitz: float) -> float:
        """Sum of q_c M_F L W1(held-out_c, training_c), plus the part of the gap it cannot see.

        That part is measured, not bounded: unequal class shares, classes on one side only, and
        samples that were not kept.
        """
        inputs, unseen = self.inputs, self.inputs.gap
        if inputs.extra.train is None or unseen is None or not isinstance(inputs.options.loss, str):
            raise Failure("the loss's values are unknown")
        if inputs.held.layers[OUTPUT].width > SKETCH_WIDTH:
            raise Failure("the output is sketched")
        held_outputs, train_outputs = (
            vectors_of(s, OUTPUT) for s in (inputs.held, inputs.extra.train)
        )
        total, costs, factors = sum(map(len, held.members.values())), [], []
        for label, members in held.members.items():
            if label not in train.members:
                continue
            theirs, share = train.members[label], len(members) / total
            cost = cross_distances(self.cloud.points[members], self.theirs[theirs])
            moves = cross_distances(held_outputs[members], train_outputs[theirs])
            # The proof needs L to hold for these pairs, and an estimated L can be too low.
            stretch = max(lipschitz, float((moves / cost).nan_to_num(0, torch.inf).max()))
            unseen -= share * (held.losses[label] - train.losses[label])
            costs.append(cost)
            factors.append(share * inputs.held.outcomes.steepest[0] * stretch)
        if not costs:
            raise Failure("the training subset has none of the held-out classes")
        solved = solve(costs, inputs.options.solver, small=True)
        return abs(unseen) + sum(f * w1.value for f, w1 in zip(factors, solved, strict=True))
