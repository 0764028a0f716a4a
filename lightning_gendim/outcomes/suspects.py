"""What single examples tell: the model's decisions, doubtful labels, and leaked inputs."""

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.outcomes.table import Flags, Outcomes, Rows
from lightning_gendim.results.examples import Decisions, Suspect
from lightning_gendim.results.records import ReportData

_MOST_SUSPECTS = 100
_RARE, _FEWEST_TO_JUDGE_A_CLASS = 3, 10
_PEERS, _PEERS_RIGHT = 25, 0.6


def with_decisions(report: ReportData, outcomes: Outcomes) -> ReportData:
    """Add a classifier's counts, and the examples whose labels look wrong."""
    rows = outcomes.rows
    if report.error is None or not outcomes.has_classes:
        return report
    rows = rows[(rows["label"] >= 0) & np.isfinite(rows["margin"]) & np.isfinite(rows["lead"])]
    if len(rows) < MIN_SAMPLES:
        return report
    surest_first = rows[np.argsort(-rows["margin"], kind="stable")]
    return replace(report, decisions=_decisions(surest_first), suspects=_mislabeled(surest_first))


def _decisions(rows: Rows) -> Decisions:
    most_common, most_predicted = (
        int(np.bincount(rows[column]).max()) / len(rows) for column in ("label", "predicted")
    )
    quarters = np.array_split(rows["label"] != rows["predicted"], 4)
    mistakes = tuple(int(quarter.sum()) for quarter in quarters)
    return Decisions(len(rows), 1 - most_common, most_predicted, mistakes)


def _mislabeled(rows: Rows) -> tuple[Suspect, ...]:
    """The mistakes that are made with a confidence at which the model is mostly right."""
    is_right = rows["label"] == rows["predicted"]
    right_before, wrong = np.concatenate([[0], np.cumsum(is_right)]), np.flatnonzero(~is_right)
    first, end = np.maximum(wrong - _PEERS, 0), np.minimum(wrong + _PEERS + 1, len(rows))
    found = rows[wrong[right_before[end] - right_before[first] >= _PEERS_RIGHT * (end - first - 1)]]
    found = found[_is_telling(found, rows)]
    worst = found[np.argsort(-found["lead"], kind="stable")[:_MOST_SUSPECTS]]
    values = worst[["index", "label", "predicted", "lead"]].tolist()
    return tuple(Suspect("mislabeled", *row) for row in values)


def _is_telling(mistakes: Rows, rows: Rows) -> Flags:
    """A model misses a rare class, or one that it has not learned, whatever the labels are."""
    size = 1 + max(rows["label"].max(), rows["predicted"].max())
    right = rows[rows["label"] == rows["predicted"]]
    counts, hits = (np.bincount(part["label"], minlength=size) for part in (rows, right))
    usual_margins = np.bincount(right["label"], right["margin"], size) / np.maximum(hits, 1)
    label, predicted = mistakes["label"], mistakes["predicted"]
    is_learned = (2 * hits[label] >= counts[label]) | (counts[label] < _FEWEST_TO_JUDGE_A_CLASS)
    is_rare = _RARE * counts[label] < counts[predicted]
    flags: Flags = is_learned & (~is_rare | (mistakes["margin"] >= usual_margins[predicted]))
    return flags


def leak_suspects(
    rows: Rows, nearness: npt.NDArray[np.float64], has_classes: bool
) -> list[Suspect]:
    leaked, suspects = np.flatnonzero(nearness), []
    for place in leaked[np.argsort(-nearness[leaked], kind="stable")[:_MOST_SUSPECTS]]:
        index, label, predicted = rows[["index", "label", "predicted"]][place].tolist()
        if not has_classes or label < 0:
            label = predicted = None
        suspects.append(Suspect("leak", index, label, predicted, float(nearness[place])))
    return suspects
