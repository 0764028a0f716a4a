"""Measurements within each class."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES, SKETCH_WIDTH
from lightning_gendim.capture.samples import LABELLED, LABELS, SAMPLE_LOSSES, Samples
from lightning_gendim.geometry.cloud import Cloud, make_cloud
from lightning_gendim.geometry.dimension import estimate_dimension
from lightning_gendim.geometry.distances import cross_distances
from lightning_gendim.geometry.transport import Ticket, TransportQueue
from lightning_gendim.measure.splits import half_size, halves, mean_transport
from lightning_gendim.options import Options
from lightning_gendim.results.records import ClassResult


@dataclass(frozen=True)
class Classes:
    """The kept samples of each class, in their random order, and each class's mean loss."""

    members: dict[int, Tensor]
    losses: dict[int, float]

    @property
    def too_small(self) -> int:
        return sum(len(members) < MIN_SAMPLES for members in self.members.values())


def class_indices(samples: Samples) -> Tensor:
    """Each kept sample's class, or -1 where it has no label."""
    if not samples.has_labels or samples.loss == "mse":
        raise Failure("it needs class labels")
    if samples.label_width > SKETCH_WIDTH:
        raise Failure(f"it needs class indices, or at most {SKETCH_WIDTH} one-hot values")
    labels = samples[LABELS]
    if labels.ndim == 2:
        is_binary = labels.shape[1] == 1
        if not (is_binary or samples.loss == "cross_entropy"):
            raise Failure("a multi-label sample has no single class")
        if not ((labels == 0) | (labels == 1)).all():
            raise Failure("soft labels have no single class")
        if is_binary:
            labels = labels[:, 0].long()
        else:
            labels = labels.argmax(dim=1)
    return torch.where(samples[LABELLED], labels, -1)


def classes_of(samples: Samples) -> Classes:
    indices, losses = class_indices(samples).cpu(), samples[SAMPLE_LOSSES].cpu()
    labels, counts = indices.unique(return_counts=True)
    groups = zip(labels.tolist(), indices.argsort(stable=True).split(counts.tolist()), strict=True)
    members = {label: group for label, group in groups if label >= 0}
    return Classes(
        members, {label: float(losses[group].mean()) for label, group in members.items()}
    )


@dataclass(frozen=True)
class ClassedVectors:
    """One row of the reference data."""

    vectors: Tensor
    classes: Classes


@dataclass(frozen=True)
class PendingClass:
    """A class whose W1 waits for the transport queue."""

    label: int
    n: int
    dimension: float | None
    radius: float
    loss: float
    tickets: list[Ticket]

    def result(self) -> ClassResult:
        wasserstein = loss = None
        if self.tickets:
            wasserstein = mean_transport(self.tickets).value
        if math.isfinite(self.loss):
            loss = self.loss
        return ClassResult(self.label, self.n, self.dimension, wasserstein, self.radius, loss)


def measure_classes(
    cloud: Cloud,
    rounding: float,
    classes: Classes,
    reference: ClassedVectors | None,
    options: Options,
    queue: TransportQueue,
) -> list[PendingClass]:
    """Hardest first, without the classes that have too few samples."""
    pending = []
    for label in sorted(classes.members, key=lambda label: -classes.losses[label]):
        members = classes.members[label]
        if len(members) < MIN_SAMPLES:
            continue
        points, distances = cloud.points[members], cloud.distances[members[:, None], members]
        examples = None
        if cloud.examples is not None:
            examples = cloud.examples.cpu()[members]
        try:
            own = make_cloud(points, options.neighbors, rounding, distances, examples)
            dimension = estimate_dimension(own, options.dimension)
        except Failure:
            dimension = None
        costs: list[Tensor] = []
        if reference is None and half_size(len(members), examples, options.splits, options.seed):
            costs += halves(distances, examples, options.splits, options.seed)
        elif reference and (theirs := reference.classes.members.get(label)) is not None:
            m = min(len(members), len(theirs))
            costs.append(cross_distances(points[:m], reference.vectors[theirs[:m]]))
        radius = math.sqrt(float(distances.square().mean()) / 2)  # RMS distance to the centroid
        tickets = [queue.add(cost, small=True) for cost in costs]
        loss = classes.losses[label]
        pending.append(PendingClass(label, len(members), dimension, radius, loss, tickets))
    return pending
