"""Decides what the first batch's step scores. When in doubt, it says why, and picks nothing."""

from collections.abc import Collection
from dataclasses import dataclass

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.bound.theorem import LossConstants
from lightning_gendim.planning.survey import Survey
from lightning_gendim.scoring.batches import Examples, examples_of_labels
from lightning_gendim.scoring.comparisons import Form
from lightning_gendim.scoring.label_origins import root_of
from lightning_gendim.scoring.predictors import (
    Predictor,
    StepScores,
    has_labels,
    is_chosen_by_the_model,
    reconstructs,
)
from lightning_gendim.tracing.graph import Node
from lightning_gendim.tracing.operations import names

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_SMALLEST_RECONSTRUCTION = 16
_COMPARES = names("cosine_similarity pairwise_distance cdist sub mul matmul mm einsum")


class NoLabelsError(Failure):
    """The step plainly has no labels, so there is nothing to warn of."""


class NotComparedError(Failure):
    """The batch has labels that the step did not score. It may score those of the next."""


@dataclass(frozen=True)
class StepEnd:
    """What the first step returned, and the tensors that the options name."""

    is_the_users: bool
    """False in `analyze`, which only calls the model."""
    returned: Collection[Node]
    scored: tuple[Node, Node] | None = None
    targets: Node | None = None
    problem: str = ""
    """Why `scored` or `targets` gave nothing."""
    was_cut: bool = False
    """Whether the watch ended before the step."""


def step_predictors(survey: Survey, step: StepScores) -> list[Predictor]:
    """Those that have labels, and that `loss` and `output` allow."""
    named, found = survey.options.named_loss, filter(has_labels, step.all)
    if named is None:
        comparisons = [c for c in found if not reconstructs(c)]
    else:
        comparisons = [c for c in found if c.kind == named]
    if survey.selection.output is not None:
        chosen = {n for key in survey.outputs for n in survey.tracer.calls[key].outputs.values()}
        comparisons = [
            c for c in comparisons if not chosen.isdisjoint(step.graph.ancestors(c.prediction))
        ]
    return step.predictors(comparisons)


def vouches_for_the_output(survey: Survey) -> bool:
    options = survey.options
    is_custom = isinstance(options.loss, LossConstants)
    return is_custom or options.named_loss is not None or options.targets is not None


def examples_of(survey: Survey, predictor: Predictor) -> Examples:
    first, graph = predictor.first, survey.tracer.graph
    root = root_of(first.target)
    if root is None:
        return survey.examples
    inputs = [node for node in graph.ancestors(first.prediction) if node.source is not None]
    return examples_of_labels(
        root,
        inputs,
        survey.examples,
        survey.size,
        survey.graphs,
        survey.announced,
        survey.sequences,
        survey.is_time_first,
    )


def labels_in_the_batch(
    survey: Survey, step: StepScores, output: Node | None, size: int, two_views: bool
) -> KeyPath:
    """The likeliest labels, for a step that compares none with the output in a known way.

    `size` is the number of the output's values.
    """
    insists, graph, tensors = survey.options.named_loss is not None, step.graph, survey.tensors
    for comparison in filter(has_labels, step.all):
        if (root := root_of(comparison.target)) and root.source is not None:
            if not insists and reconstructs(comparison):
                raise NoLabelsError("the model reconstructs its input")
            return root.source
    if not insists and any(map(is_chosen_by_the_model, step.all)):
        raise Failure("the model's own output chooses which labels count")
    if not insists and any(comparison.form is Form.CALL for comparison in step.all):
        raise NoLabelsError("the step makes its targets itself")
    if not insists and two_views:
        raise NoLabelsError("the model sees two views of each sample")
    upstream, later = set(), set()
    if output is not None:
        upstream, later = graph.ancestors(output), graph.descendants(output)
    inputs = {node.source for node in upstream if node.source in tensors}
    others = [n for n in graph.nodes if n.source is not None and n not in upstream]
    used = [n.source for n in others if n.source and not later.isdisjoint(graph.descendants(n))]
    if not (insists or used) and any(_compares_two_results(node, later) for node in later):
        raise NoLabelsError("the step compares the output with another of the model's results")
    found = [path for key in LABEL_KEYS for path in tensors if path[-1:] == (key,)]
    if isinstance(survey.batch, list | tuple):
        found += [path for path in tensors if len(path) == 1 and path not in {(0,), *inputs}]
    found = [path for path in found if path in used] or used or found
    if not found:
        raise NoLabelsError("no labels were found in the batch; pass `targets` if it has some")
    like_an_input = any(path and tensors[path].numel() == size for path in inputs)
    is_wide = size >= _SMALLEST_RECONSTRUCTION * survey.size
    if like_an_input and is_wide and not (used or insists or tensors[found[0]].numel() == size):
        raise NoLabelsError("the output has the input's size, as an autoencoder's does")
    return found[0]


def _compares_two_results(node: Node, after_the_output: set[Node]) -> bool:
    sides = {parent in after_the_output for parent in node.parents if parent.computed}
    return node.op in _COMPARES and len(sides) == 2
