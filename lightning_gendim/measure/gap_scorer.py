"""Chooses the formula and the row for `gap_score`, and feeds it the kept samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import MIN_SAMPLES, SKETCH_WIDTH
from lightning_gendim.capture.own_labels import why_not_logits
from lightning_gendim.capture.samples import Samples
from lightning_gendim.geometry.cloud import Cloud
from lightning_gendim.geometry.distances import self_distances
from lightning_gendim.losses import class_logits
from lightning_gendim.measure import gap_score
from lightning_gendim.measure.attempts import finite
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.measure.probes import probe_labels
from lightning_gendim.results.records import OUTPUT

_ON_CLASSES = ("cross_entropy", "binary_cross_entropy")
_MOST_FITTED = 2048


@dataclass(frozen=True)
class GapScore:
    """A score means nothing without its formula."""

    value: float
    formula: str


@dataclass(frozen=True)
class Scorer:
    """Has either the training samples' classes, or a row whose held-out neighbours it uses."""

    inputs: Inputs
    labels: Tensor | None = None
    row: str | None = None

    @classmethod
    def choose(cls, inputs: Inputs) -> "Scorer":
        held, labels = inputs.held, _training_classes(inputs.train)
        if held.has_positions or (held.loss != "none" and not held.lined_up):
            raise UnmeasurableError("it is for models whose output is one class for each example")
        losses = (held.loss, inputs.options.loss)
        if not any(loss in _ON_CLASSES for loss in losses):
            _check_it_predicts(inputs, labels)
        width = held.rows[OUTPUT].width
        if width > SKETCH_WIDTH or ("binary_cross_entropy" in losses and width > 1):
            raise UnmeasurableError(f"it is for one label among up to {SKETCH_WIDTH} classes")
        if labels is not None and held.input_column is not None:
            return cls(inputs, labels)
        if not inputs.training_size:
            raise UnmeasurableError("the training set's size is unknown; pass `train_data`")
        return cls(inputs, row=[*inputs.hidden_rows, OUTPUT][0])

    def with_training_data(self) -> GapScore:
        inputs = self.inputs
        assert inputs.train is not None and self.labels is not None
        held, train = (gap_score.log_probabilities(s[OUTPUT]) for s in (inputs.held, inputs.train))
        known = torch.nonzero(self.labels >= 0)[:, 0].to(held.device)
        labels, fitted = self.labels.to(held.device), known[:_MOST_FITTED]
        if int(labels.max()) >= held.shape[1]:
            raise UnmeasurableError("the training labels are not the output's classes")
        among_train = self_distances(inputs.input_vectors()[1][fitted.cpu()], fast=True)
        to_train = inputs.input_distances[:, fitted]
        guesses = gap_score.guessed_labels(among_train, to_train, labels[fitted], held.shape[1])
        value = gap_score.guessed_gap(held, guesses, train[known], labels[known])
        return GapScore(finite(value), gap_score.WITH_TRAINING_DATA)

    def without_training_data(self, cloud: Cloud) -> GapScore:
        if cloud.collapsed:
            raise UnmeasurableError("the layer has collapsed")
        held = gap_score.log_probabilities(self.inputs.held[OUTPUT])[cloud.distinct]
        nearest = torch.searchsorted(cloud.distinct, cloud.neighbor_indices[:, 0].contiguous())
        value = gap_score.neighbor_divergence(held, nearest, self.inputs.training_size or 0)
        return GapScore(finite(value), gap_score.WITHOUT_TRAINING_DATA)


def _training_classes(train: Samples | None) -> Tensor | None:
    if train is None or (labels := probe_labels(train)) is None:
        return None
    if (labels >= 0).sum() < MIN_SAMPLES:
        return None
    return labels


def _check_it_predicts(inputs: Inputs, labels: Tensor | None) -> None:
    """No loss has said that the output holds logits, but the training labels may show it."""
    train, held = inputs.train, inputs.held
    if held.loss != "none" or inputs.options.loss != "auto":
        raise UnmeasurableError("it is for classifiers")
    if train is None or labels is None:
        raise UnmeasurableError("it needs to know that the model is a classifier")
    known = labels >= 0
    predicted = class_logits(train[OUTPUT]).argmax(dim=1).cpu()[known]
    mistakes = int((predicted != labels[known]).sum())
    if reason := why_not_logits(
        labels[known], max(2, train.rows[OUTPUT].width), mistakes / len(predicted)
    ):
        raise UnmeasurableError(reason)
