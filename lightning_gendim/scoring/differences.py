"""Where the step's own loss or decision is not the plain one that a report is about."""

import math

import torch

from lightning_gendim.results.notes import Code, Note
from lightning_gendim.scoring.comparisons import (
    FORMS_OF_SCORES,
    VIEWS,
    Comparison,
    Form,
    before_optional_sigmoid,
)
from lightning_gendim.scoring.label_origins import root_of
from lightning_gendim.scoring.predictors import StepScores
from lightning_gendim.scoring.selection import routes_of, weights_of
from lightning_gendim.tracing.graph import Node, Weight, lineage, origin_of, source_of
from lightning_gendim.tracing.operations import ROBUST_LOSSES, SAME_VALUES

_IGNORED_ARGUMENTS = {
    "label_smoothing": "label smoothing is ignored",
    "weight": "the loss's `weight` is ignored, in the error too",
    "pos_weight": "the loss's `pos_weight` is ignored",
}
_WANTS_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}


def differences(step: StepScores, comparison: Comparison) -> list[Note]:
    node, found = comparison.node, []
    for argument, text in _IGNORED_ARGUMENTS.items():
        if comparison.form is Form.CALL and node.kwargs.get(argument):
            found.append(f"{text}, so held_out_loss differs from the step's loss")
    if node.op in ROBUST_LOSSES or comparison.name == "absolute error":
        found.append(
            f"held_out_loss is the squared error, in place of the step's {comparison.name}"
        )
    if comparison.form is not Form.ACCURACY and _is_reweighted(step, comparison):
        found.append(
            "the step's weights on its losses are ignored, and every scored pair counts once"
        )
    if comparison.form is Form.ACCURACY or (
        comparison.form is Form.BY_HAND and comparison.kind == "mse"
    ):
        found.append(
            f"held_out_loss is the plain {comparison.kind}, which may not be the step's own loss"
        )
    last = origin_of(comparison.prediction, SAME_VALUES).op
    if _WANTS_LOGITS.get(node.op) == last:
        found.append(
            f"the step passes the probabilities of `{last}` to `{node.op}`, which expects logits; "
            "the numbers are about the logits"
        )
    return [Note(Code.APPROXIMATE, text) for text in found]


def _is_reweighted(step: StepScores, comparison: Comparison) -> bool:
    way = routes_of(comparison, step.consumers)[0]
    if way.is_weighed_by_the_model or way.choices_of_the_model:
        return True
    if not way.selects or way.unknown_steps:
        return False
    weights = weights_of(way, step.values, step.values[comparison.target].device)
    weights = weights[weights != 0]
    return not torch.allclose(weights, weights[:1])


def other_threshold(step: StepScores, comparison: Comparison) -> float | None:
    """The probability above which the step predicts a label, if it is never 0.5."""
    root = root_of(comparison.target)
    if comparison.kind == "mse" or root is None:
        return None
    with_labels, found = step.graph.descendants(root), []
    for node in step.graph.descendants(comparison.scores) - with_labels:
        level = _level_of(node, comparison)
        if level is not None and not step.graph.descendants(node).isdisjoint(with_labels):
            found.append(level)
    if any(math.isclose(level, 0.5) for level in found):
        return None
    return min(found, default=None)


def _level_of(node: Node, comparison: Comparison) -> float | None:
    if node.op not in ("gt", "ge", "lt", "le"):
        return None
    level = node.arg(1, "other")
    if isinstance(level, Weight) and level.tensor is not None and level.tensor.numel() == 1:
        level = level.tensor.item()
    if not isinstance(level, int | float):
        return None
    passed = VIEWS | FORMS_OF_SCORES
    steps = {step.op for step in lineage(node.parents[0], lambda step: step.op in passed)}
    scores = source_of(node.parents[0], passed)
    if before := before_optional_sigmoid(scores):
        scores, steps = source_of(before, passed), {"sigmoid"}
    if scores is not comparison.scores:
        return None
    if comparison.kind == "cross_entropy":  # of two classes, the second's probability
        is_binary = 2 in comparison.scores.shape[1:] and "softmax" in steps
        if is_binary:
            return float(level)
        return None
    to_the_loss = {step.op for step in lineage(comparison.prediction, lambda n: n is not scores)}
    were_probabilities = (
        comparison.node.op == "binary_cross_entropy" and "sigmoid" not in to_the_loss
    )
    if were_probabilities or "sigmoid" in steps:
        return float(level)
    return float(torch.tensor(level, dtype=torch.float64, device="cpu").sigmoid())
