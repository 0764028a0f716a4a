"""Adds what single examples tell to a report: decisions, leaks and suspects."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.example_log import LABEL, MARGIN, PREDICTED, ExampleLog
from lightning_gendim.capture.sampling import Indices, position_keys
from lightning_gendim.measure import leaks
from lightning_gendim.measure.inputs import Inputs
from lightning_gendim.results.examples import Decisions, Overlap, Search, Suspect
from lightning_gendim.results.notes import Attempts, Code
from lightning_gendim.results.records import ReportData

_MOST_SUSPECTS = 100
_PEERS, _PEERS_RIGHT = 25, 0.6


def with_suspects(
    report: ReportData, inputs: Inputs, sightings: Sequence[leaks.Sighting], attempts: Attempts
) -> ReportData:
    log, suspects = None, list[Suspect]()
    if report.error is not None:
        log = _labelled(inputs.held.decisions)
    if log is not None:
        report, suspects = replace(report, decisions=_decisions(log)), _mislabeled(log)
    overlap, scores = _overlap(inputs, sightings, attempts)
    suspects += _leaked(inputs, scores, log)
    if suspects and not inputs.knows_indices:
        text = "a suspect's index is its place in the pass: the loader's order is not known"
        attempts.note(Code.CHOICE, text)
    return replace(report, overlap=overlap, suspects=tuple(suspects))


def _labelled(log: ExampleLog | None) -> ExampleLog | None:
    if log is None:
        return None
    usable = (log.values[:, LABEL] >= 0) & np.isfinite(log.values).all(axis=1)
    if usable.sum() < MIN_SAMPLES:
        return None
    return ExampleLog(log.positions[usable], log.indices[usable], log.values[usable])


def _decisions(log: ExampleLog) -> Decisions:
    labels, predicted, margins, _ = log.values.T
    wrong = (labels != predicted)[np.argsort(-margins, kind="stable")]
    most_common, most_predicted = (
        int(np.bincount(classes.astype(int)).max()) / len(labels) for classes in (labels, predicted)
    )
    quarters = tuple(int(quarter.sum()) for quarter in np.array_split(wrong, 4))
    return Decisions(len(labels), 1 - most_common, most_predicted, quarters)


def _mislabeled(log: ExampleLog) -> list[Suspect]:
    """Mistakes that are made with a confidence at which the model is mostly right."""
    order = np.argsort(-log.values[:, MARGIN], kind="stable")
    labels, predicted, _, leads = log.values[order].T
    right_before = np.concatenate([[0], np.cumsum(labels == predicted)])
    wrong = np.flatnonzero(labels != predicted)
    first, end = np.maximum(wrong - _PEERS, 0), np.minimum(wrong + _PEERS + 1, len(order))
    wrong = wrong[right_before[end] - right_before[first] >= _PEERS_RIGHT * (end - first - 1)]
    worst = wrong[np.argsort(-leads[wrong], kind="stable")][:_MOST_SUSPECTS]
    indices = log.indices[order]
    return [
        Suspect("mislabeled", int(indices[i]), int(labels[i]), int(predicted[i]), float(leads[i]))
        for i in worst
    ]


def _overlap(
    inputs: Inputs, sightings: Sequence[leaks.Sighting], attempts: Attempts
) -> tuple[Overlap | None, dict[int, float]]:
    """And the scores of what was found beyond chance, by position."""
    held, scores = inputs.held, dict[int, float]()
    exact: Search | None = None
    near: Search | None = None
    is_comparable = inputs.train is not None and held.input_column and not held.by_position
    if held.has_inputs and len(held.input_paths) > 1:  # one of them may rightly be a training one
        is_comparable = False
    if is_comparable and (
        nearly := attempts.value("near-copies", lambda: leaks.near_copies(inputs))
    ):
        near, by_sample = nearly
        if near.is_beyond_chance:
            scores = _by_position(inputs, by_sample.tolist())
    if (found := leaks.copies(inputs, sightings)) and held.fingerprints is not None:
        exact, flags = found
        if exact.is_beyond_chance:
            scores |= dict.fromkeys(
                held.fingerprints.positions[flags][:_MOST_SUSPECTS].tolist(), 1.0
            )
    if exact is None and near is None:
        return None, {}
    return Overlap(exact, near, inputs.training_size, inputs.is_augmented), scores


def _any_log(inputs: Inputs) -> ExampleLog | None:
    return inputs.held.fingerprints or inputs.held.decisions


def _by_position(inputs: Inputs, scores: list[float]) -> dict[int, float]:
    """`scores` are those of the kept samples, in the order of their keys."""
    log = _any_log(inputs)
    if log is None:
        return {}
    by_key = dict(zip(np.sort(inputs.held.keys).tolist(), scores, strict=True))
    keys: Indices = position_keys(log.positions, inputs.options.seed)
    pairs = zip(log.positions.tolist(), map(by_key.get, keys.tolist()), strict=True)
    return {position: score for position, score in pairs if score}


def _leaked(inputs: Inputs, scores: dict[int, float], decided: ExampleLog | None) -> list[Suspect]:
    log, suspects = _any_log(inputs), []
    for position in sorted(scores, key=lambda position: -scores[position])[:_MOST_SUSPECTS]:
        assert log is not None
        index, label, predicted = int(log.indices[log.positions == position][0]), None, None
        if decided is not None and len(row := decided.values[decided.positions == position]):
            label, predicted = int(row[0, LABEL]), int(row[0, PREDICTED])
        suspects.append(Suspect("leak", index, label, predicted, scores[position]))
    return suspects
