"""Everything that a report is computed from."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim.capture.samples import Samples
from lightning_gendim.lipschitz.tails import Tail
from lightning_gendim.measure.splits import half_size
from lightning_gendim.options import Options


@dataclass(frozen=True)
class ReportHeader:
    """Which pass a report is about."""

    stage: str
    dataloader_idx: int = 0
    epoch: int = 0
    step: int = 0
    validation: int | None = None
    """t, if this is a fit's t-th validation."""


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

    @property
    def transport_size(self) -> int:
        """m, the samples a side in W1."""
        if self.reference is None:
            return half_size(
                len(self.held), self.held.groups, self.options.splits, self.options.seed
            )
        return min(len(self.held), len(self.reference))

    @property
    def gap(self) -> float | None:
        if self.train is None or not (self.held.has_losses and self.train.has_losses):
            return None
        return self.held.labelled_mean_loss() - self.train.labelled_mean_loss()


def vectors_of(samples: Samples, name: str, where: str = "") -> Tensor:
    """A row's kept vectors. `where` names the data in the error."""
    if samples.rows[name].problem:
        raise UnmeasurableError(samples.rows[name].problem)
    if name not in samples.columns:
        raise UnmeasurableError("its samples did not arrive")
    vectors = samples[name]
    if not torch.stack(torch.aminmax(vectors)).isfinite().all():
        raise UnmeasurableError(f"it holds NaN or inf{where}; check the model for overflow")
    return vectors
