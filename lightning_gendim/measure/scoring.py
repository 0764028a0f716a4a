"""Chooses the formula and the row for `gap_score`, and feeds it the kept samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim.capture.samples import Samples
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.measure import gap_score
from lightning_gendim.measure.attempts import finite
from lightning_gendim.measure.classes import class_indices
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.results.records import INPUT, OUTPUT


@dataclass(frozen=True)
class GapScore:
    """A score means nothing without its formula."""

    value: float
    formula: str


@dataclass(frozen=True)
class Scorer:
    """The formula of `gap_score`, and the row whose neighbours it uses."""

    row: str
    formula: str
    held: Samples
    train: Samples | None
    training_size: int

    @classmethod
    def choose(cls, inputs: Inputs) -> "Scorer":
        held, train, training_size = inputs.held, inputs.train, inputs.training_size
        width = held.rows[OUTPUT].width
        losses = (held.loss, inputs.options.loss)
        is_classifier = "cross_entropy" in losses or (
            "binary_cross_entropy" in losses and width == 1
        )
        if held.has_positions or (held.loss != "none" and not held.lined_up):
            raise UnmeasurableError("it is for models whose output is one class for each example")
        if held.loss == "none" and not is_classifier:
            raise UnmeasurableError("it needs to know that the model is a classifier")
        if not is_classifier or width > SKETCH_WIDTH:
            raise UnmeasurableError(f"it is for classifiers of up to {SKETCH_WIDTH} classes")
        rows = [name for name in held.captured_rows if not inputs.tails[name].aliases_output]
        if inputs.options.include_input:
            rows = [name for name in rows if name != INPUT]
        rows = rows or [OUTPUT]
        if train is not None and train.has_labels and train.has_losses:
            return cls(rows[-1], gap_score.WITH_TRAINING_DATA, held, train, 0)
        if not training_size:
            raise UnmeasurableError("the training set's size is unknown; pass `train_data`")
        return cls(rows[0], gap_score.WITHOUT_TRAINING_DATA, held, None, training_size)

    def score(self, cloud: Cloud, to_train: Tensor | None) -> GapScore:
        return GapScore(finite(self._value(cloud, to_train)), self.formula)

    def _value(self, cloud: Cloud, to_train: Tensor | None) -> float:
        held = gap_score.log_probabilities(self.held[OUTPUT])
        if cloud.collapsed:
            raise UnmeasurableError("the layer has collapsed")
        if self.train is None:
            nearest = torch.searchsorted(cloud.distinct, cloud.neighbor_indices[:, 0].contiguous())
            return gap_score.neighbor_divergence(held[cloud.distinct], nearest, self.training_size)
        if to_train is None:
            raise UnmeasurableError("the layer was not measured on the training subset")
        labels = class_indices(self.train).to(held.device)
        known = labels >= 0
        train, labels = gap_score.log_probabilities(self.train[OUTPUT])[known], labels[known]
        nearest = to_train[:, known].argmin(dim=1)
        borrowed = gap_score.neighbor_loss_gap(held, train, labels, nearest)
        return borrowed + gap_score.margin_shift(held, train, labels)
