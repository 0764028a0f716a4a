"""Finds kept held-out inputs that are nearly the same as an input of the training subset."""

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.geometry.distances import nearest, self_distances
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.outcomes.leaks import NearCopies
from lightning_gendim.outcomes.numbering import position_keys
from lightning_gendim.results.examples import Search

_NEAR = 0.5
"""A near-copy is at most this share of the way to the second nearest training input."""


def near_copies(inputs: Inputs) -> NearCopies | None:
    """None if the inputs cannot be compared.

    By chance, a nearest point is much nearer than the second as often in any sample of the same
    data, whatever its size. So the held-out samples among themselves tell what to expect.
    """
    samples, outcomes = inputs.held, inputs.held.outcomes
    if inputs.extra.train is None or not samples.input_column or samples.by_position:
        return None
    if samples.has_inputs and len(outcomes.input_paths) > 1:  # one may rightly be a training one
        return None
    held, train = inputs.input_vectors()
    if min(len(held), len(train)) < MIN_SAMPLES:
        raise Failure("there are too few samples")
    same = 1e-3 if outcomes.input_paths else -1.0  # equal inputs are left to the fingerprints

    def scores(two_nearest: Tensor) -> Tensor:
        ratios = two_nearest[:, 0] / two_nearest[:, 1]
        return torch.where((same < ratios) & (ratios < _NEAR), 1 - ratios, 0).cpu()

    found = scores(inputs.input_distances.topk(2, largest=False).values)
    by_chance = float(scores(nearest(self_distances(held, fast=True), 2)[0]).count_nonzero())
    # One more, since a count of 0 does not show that there is no chance.
    search = Search(len(held), len(train), int(found.count_nonzero()), by_chance + 1)
    kept, keys = (
        np.sort(samples.keys),
        position_keys(outcomes.rows["position"], inputs.options.seed),
    )
    places = kept.searchsorted(keys).clip(max=len(kept) - 1)
    return NearCopies(search, np.where(kept[places] == keys, found.double().numpy()[places], 0))
