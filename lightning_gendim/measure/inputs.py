"""Everything that a report is computed from."""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim.capture.samples import Samples
from lightning_gendim.geometry.distances import cross_distances
from lightning_gendim.lipschitz.suffix import Tail
from lightning_gendim.measure.splits import half_size
from lightning_gendim.options import Options
from lightning_gendim.results.records import INPUT


class NotFiniteError(Failure):
    """A row's vectors hold NaN or inf."""


@dataclass(frozen=True)
class ReportHeader:
    """Which pass a report is about."""

    stage: str
    dataloader_idx: int = 0
    epoch: int = 0
    step: int = 0
    validation: int | None = None
    """t, if this is a fit's t-th validation."""
    measures_layers: bool = True


@dataclass(frozen=True)
class Inputs:
    """The samples of the held-out, training and reference data, and what the weights tell."""

    held: Samples
    train: Samples | None
    reference: Samples | None
    tails: dict[str, Tail]
    lipschitz_method: str
    training_size: int | None
    output_module: str
    predictor: str | None
    options: Options
    certificate_delta: float
    unlabeled: dict[str, Samples | Failure] = field(default_factory=dict)
    knows_indices: bool = False
    is_augmented: bool | None = None

    @property
    def transport_size(self) -> int:
        """m, the samples a side in W1."""
        if self.reference is None:
            return half_size(
                len(self.held), self.held.groups, self.options.splits, self.options.seed
            )
        return min(len(self.held), len(self.reference))

    def input_vectors(self) -> tuple[Tensor, Tensor]:
        """The kept held-out and training inputs."""
        column, train = self.held.input_column, self.train
        if train is None or column not in self.held.columns or column not in train.columns:
            raise Failure("the held-out and training inputs cannot be compared")
        held, theirs = self.held[column], train[column]
        if held.shape[1] != theirs.shape[1]:
            raise Failure("the held-out and training inputs differ in size")
        if not (_is_finite(held) and _is_finite(theirs)):
            raise Failure("the inputs hold NaN or inf")
        return held, theirs

    @cached_property
    def input_distances(self) -> Tensor:
        """(held-out, training)."""
        return cross_distances(*self.input_vectors(), fast=True)

    @property
    def hidden_layers(self) -> list[str]:
        """Those that were captured, and are neither the input nor the output."""
        rows = [name for name in self.held.captured_layers if not self.tails[name].aliases_output]
        return [name for name in rows if name != INPUT or not self.options.include_input]

    @property
    def gap(self) -> float | None:
        if self.train is None or not (self.held.has_losses and self.train.has_losses):
            return None
        return self.held.labelled_mean_loss() - self.train.labelled_mean_loss()


def vectors_of(samples: Samples, name: str, where: str = "") -> Tensor:
    """A row's kept vectors. `where` names the data in the error."""
    check_layer(samples, name, where)
    return samples[name]


def check_layer(samples: Samples, name: str, where: str = "") -> None:
    if samples.layers[name].problem:
        raise Failure(samples.layers[name].problem)
    if name not in samples.columns:
        raise Failure("its samples did not arrive")
    if not _is_finite(samples.columns[name][: len(samples)]):
        raise NotFiniteError(f"it holds NaN or inf{where}; check the model, and the data")


def _is_finite(vectors: Tensor) -> bool:
    return bool(torch.stack(torch.aminmax(vectors)).isfinite().all())
