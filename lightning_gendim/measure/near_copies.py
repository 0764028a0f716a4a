"""Finds kept held-out inputs that are nearly the same as an input of the training subset."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.geometry.distances import nearest, self_distances
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.outcomes.leaks import Matches

_NEAR = 0.5
"""A lone near-copy is at most this share of the way to the second nearest training input."""
_NEIGHBORS, _VERY_NEAR, _BY_CHANCE, _FEWEST_DIFFERENCES = 64, 0.25, 2e-3, 3


def near_copies(inputs: Inputs) -> Matches | None:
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
    count = min(_NEIGHBORS, min(len(held), len(train)) // 2)
    radii, indices = inputs.input_distances.topk(count, largest=False)
    lone = _nearness_of_a_lone_copy(radii, same)
    among_siblings = _nearness_among_siblings(radii, held - train[indices[:, 0].to(train.device)])
    radii, indices = nearest(self_distances(held, fast=True), count)
    has_siblings = _nearness_among_siblings(radii, held - held[indices[:, 0].to(held.device)]) > 0
    by_chance = int(((_nearness_of_a_lone_copy(radii, same) > 0) & ~has_siblings).sum())

    nearness, compared = np.zeros(len(outcomes.rows)), np.zeros(len(outcomes.rows), bool)
    rows = samples.rows[samples.order.numpy()]
    nearness[rows[rows >= 0]] = torch.maximum(lone, among_siblings).numpy()[rows >= 0]
    compared[rows[rows >= 0]] = True
    # One more, since a count of 0 does not show that there is no chance.
    return Matches(len(train), nearness > 0, by_chance + 1.0, compared, nearness=nearness)


def _nearness_of_a_lone_copy(radii: Tensor, same: float) -> Tensor:
    """0 for no near-copy, and towards 1 for an ever nearer one."""
    ratios = radii[:, 0] / radii[:, 1]
    return torch.where((same < ratios) & (ratios < _NEAR), 1 - ratios, 0).cpu()


def _nearness_among_siblings(radii: Tensor, differences: Tensor) -> Tensor:
    """The next few neighbours may be frames of the same clip, so take a far one as the yardstick.

    In d dimensions the nearest of k is within a share r of the furthest with a chance of about
    k r^d, and the outer half of the neighbours tells d. Rows of a table that share their categories
    are near too, but differ in few columns, or are not near in those.
    """
    radii, count = radii.cpu(), radii.shape[1]
    ratios = radii[:, 0] / radii[:, -1]
    dimensions = math.log(2) / (radii[:, -1] / radii[:, count // 2 - 1]).log()
    squares = (differences / differences.abs().amax(dim=1, keepdim=True)).square()
    columns = (squares.sum(dim=1).square() / squares.square().sum(dim=1)).cpu()
    is_near = (ratios < _VERY_NEAR) & (count * ratios**dimensions < _BY_CHANCE)
    return torch.where(is_near & (columns >= _FEWEST_DIFFERENCES), 1 - ratios, 0)
