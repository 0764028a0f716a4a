"""What a step scores, and how to read it again in every batch."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.options import Targets
from lightning_gendim.scoring.batches import Examples
from lightning_gendim.scoring.comparisons import Comparison, Form
from lightning_gendim.scoring.label_origins import root_of, sources_of, trace_back
from lightning_gendim.scoring.pairs import Arrangement, PairReader, Pairs
from lightning_gendim.scoring.predictors import Predictor, Signature, StepScores
from lightning_gendim.tracing.graph import Node, Weight, lineage
from lightning_gendim.tracing.operations import MOVES

Link = Literal["softmax", "log_softmax", "sigmoid"]
"""What must be undone to get logits. Logits from before a softmax count as `log_softmax`."""


@dataclass(frozen=True)
class Task:
    """The loss that a report is about, and where its arguments are."""

    loss: str = "none"
    source: Literal["step", "scored", "output"] = "step"
    """The step's own comparison, the `scored` option, or the output as the module returns it."""
    signature: Signature | None = None
    choice: tuple[int, int] = (0, 1)
    """Which of how many predictors with that signature."""
    targets: KeyPath | Targets | None = None
    """Labels that are taken from the batch before the step runs."""
    ignore_index: int = -100
    link: Link | None = None
    channels_first: bool = False
    arrangement: Arrangement = field(default_factory=Arrangement)
    on_output: bool = False
    """Whether the predictions are the output module's own values."""
    scores_the_output: bool = False
    """The same, also where they are read from the loss's arguments."""
    rows_are_examples: bool = True
    has_positions: bool = False
    """Whether an example has several pairs."""
    lined_up: bool = False
    """Whether the pairs' rows are the layers' samples, so that the bound can use their labels."""
    masked: bool = False
    """Whether the step leaves some pairs out."""
    masks: frozenset[KeyPath] = frozenset()
    predictor: str | None = None
    is_assumed: bool = False
    """Whether only its shape says that the output holds logits for these labels."""

    @property
    def is_one_class_each(self) -> bool:
        """Whether each example is scored once, by a loss on classes."""
        is_on_classes = self.loss in ("cross_entropy", "binary_cross_entropy")
        return is_on_classes and self.rows_are_examples and not self.has_positions

    @property
    def by_position(self) -> bool:
        """Whether the kept samples are single pairs, of which an example may have several."""
        return self.lined_up and (self.has_positions or not self.rows_are_examples)


@dataclass(frozen=True)
class ScoredBatch:
    """One recorded step, with what is needed to tell its examples apart."""

    step: StepScores
    examples: Examples
    count: int
    graph_of: Tensor | None

    def pairs(
        self, task: Task, predictor: Predictor, outputs: Collection[Node], *, with_owners: bool
    ) -> Pairs:
        reader, owners_of = (
            PairReader(self.step.values, self.step.consumers, task.arrangement),
            None,
        )
        if with_owners:
            owners_of = self._owners
        if not task.on_output:
            return reader.as_passed(predictor.distinct, owners_of)
        first, prediction = predictor.first, predictor.first.prediction
        is_plain = first.form is Form.CALL and len(predictor.comparisons) == 1
        if is_plain and prediction in outputs and len(prediction.shape) == 2:  # the same, faster
            return replace(reader.as_passed([first], owners_of), outputs=(prediction,))
        return reader.on_the_output(predictor.comparisons, outputs, owners_of)

    def _owners(self, comparison: Comparison) -> Tensor:
        labels = self.step.values[comparison.target]

        def numbers(node: Node) -> Tensor:
            return self.examples.numbers(node, self.count, self.graph_of, labels.device)

        # What `scored` gives in one row for each example is taken at its word.
        is_by_row = comparison.form is Form.GIVEN and labels.ndim > 1 and len(labels) == self.count
        if root_of(comparison.target) is not None and not is_by_row:
            owners = trace_back(comparison.target, numbers, self.step.values)
        elif labels.ndim and len(labels) <= self.count:
            rows = torch.arange(len(labels), device=labels.device)
            owners = rows.view(-1, *[1] * (labels.ndim - 1)).expand(labels.shape)
        else:
            raise Failure(
                f"labels of shape {tuple(labels.shape)} cannot be told apart into "
                f"{self.count} examples"
            )
        return owners


def with_labels(predictor: Predictor, labels: Node) -> Predictor:
    """The step's predictions, with the labels that `targets` names."""
    first = predictor.first
    if len(predictor.comparisons) == 1 and first.target.shape[:1] == labels.shape[:1]:
        is_reordered = any(
            step.op in MOVES and step.parents[1:] for step in _steps_to(first.target)
        )
        if not is_reordered:
            return Predictor.of(
                replace(first, target=labels, broadcasts=False), predictor.signature
            )
    if not sources_of(labels) & sources_of(first.target):
        raise Failure("the labels that `targets` names do not fit what the step scores")
    return predictor  # the step takes its own part of those very labels


def _steps_to(labels: Node | Weight) -> list[Node]:
    if isinstance(labels, Weight):
        return []
    return list(lineage(labels, lambda _: True))
