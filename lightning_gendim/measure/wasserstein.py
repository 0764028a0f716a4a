"""A row's W1: between halves of the kept samples, or to the reference data."""

from collections.abc import Callable
from statistics import fmean

from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import cross_distances
from lightning_gendim.geometry.samples_loss import loss_between
from lightning_gendim.geometry.transport import Transport, TransportQueue
from lightning_gendim.measure.inputs import Inputs, vectors_of
from lightning_gendim.measure.splits import half_members, halves, mean_transport


def queue_wasserstein(
    inputs: Inputs, name: str, cloud: Cloud, queue: TransportQueue
) -> Callable[[], Transport | float]:
    """The way to read a bracket, or the bare estimate of a `SamplesLoss`."""
    options, points, m = inputs.options, cloud.points, inputs.transport_size
    splitting = inputs.held.groups, options.splits, options.seed
    if inputs.reference is not None:
        theirs = vectors_of(inputs.reference, name, " on the reference data")
        sides = iter([(points[:m], theirs[:m])])
        costs = (cross_distances(*pair) for pair in sides)
    elif cloud.collapsed:
        return lambda: Transport(0.0, 0.0, "exact")
    else:
        sides = ((points[a], points[b]) for a, b in half_members(len(points), *splitting))
        costs = (cost for cost in halves(cloud.distances, *splitting))
    if not isinstance(options.transport, str):
        estimate = fmean(loss_between(options.transport, *pair) for pair in sides)
        return lambda: estimate
    tickets = [queue.add(cost) for cost in costs]
    return lambda: mean_transport(tickets)
