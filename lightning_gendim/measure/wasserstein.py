"""A row's W1: between halves of the kept samples, or to the reference data."""

import copy
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.precision import to_float64
from lightning_gendim.capture.samples import Samples
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import cross_distances, paired_distances
from lightning_gendim.geometry.transport import Transport, TransportQueue
from lightning_gendim.measure.inputs import Inputs, vectors_of
from lightning_gendim.measure.splits import block, half_members, mean_transport


def queue_wasserstein(
    inputs: Inputs, name: str, cloud: Cloud, queue: TransportQueue
) -> Callable[[], Transport | float]:
    """The way to read a bracket, or the bare estimate of a `SamplesLoss`."""
    options, points, held, m = inputs.options, cloud.points, inputs.held, inputs.transport_size
    if inputs.reference is not None:
        theirs = vectors_of(inputs.reference, name, " on the reference data")
        if not isinstance(options.transport, str):
            return _known(loss_between(options.transport, points[:m], theirs[:m]))
        return queue.add(cross_distances(points[:m], theirs[:m])).result
    if cloud.collapsed:
        return _known(Transport(0.0, 0.0, "exact"))
    splits = list(half_members(len(points), held.groups, options.splits, options.seed))
    if not isinstance(options.transport, str):
        return _known(
            fmean(loss_between(options.transport, points[a], points[b]) for a, b in splits)
        )
    tickets = [
        queue.add(block(cloud.distances, a, b), plan_cost=partial(_plan_cost, held, name, a, b))
        for a, b in splits
    ]
    return lambda: mean_transport(tickets)


def _known(value: Transport | float) -> Callable[[], Transport | float]:
    return lambda: value


def _plan_cost(held: Samples, name: str, first: Tensor, second: Tensor, columns: Tensor) -> float:
    """From the stored vectors, so that a waiting problem keeps no copy of them."""
    stored, order = held.columns[name], held.order
    return float(paired_distances(stored, order[first], stored, order[second[columns]]).mean())


def loss_between(loss: Any, first: Tensor, second: Tensor) -> float:
    loss = copy.copy(loss)
    loss.potentials = False
    if loss.backend == "auto":  # above 5,000 points a side it would need KeOps
        loss.backend = "tensorized"
    with torch.no_grad():  # geomloss leaves grad mode switched on
        value = float(loss(to_float64(first), to_float64(second)))
    if not 0 <= value < torch.inf:
        raise Failure(f"the SamplesLoss returned {value:.3g}")
    return value


def standing_of(loss: Any) -> str:
    text = "wasserstein is the SamplesLoss's estimate, with no bracket"
    if loss.loss != "sinkhorn" or loss.p != 1 or loss.cost is not None:
        return f"{text}, and of another distance than the bound's W1, which takes 'sinkhorn', p=1"
    if loss.debias:
        return f"{text}; debiasing can put it far under W1, and the bound with it"
    return text
