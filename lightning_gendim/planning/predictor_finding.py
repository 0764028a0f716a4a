"""Decides what the first batch's step scores. When in doubt, it says why, and picks nothing."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.bound.theorem import LossConstants
from lightning_gendim.options import Targets
from lightning_gendim.planning import explaining
from lightning_gendim.planning.explaining import NoLabelsError, NotComparedError
from lightning_gendim.planning.output import OutputFinder, Returned, link_before
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task import Reading, ScoredBatch, Task, TaskFinder, with_labels
from lightning_gendim.results.notes import Note
from lightning_gendim.scoring.batches import Examples, examples_of_labels
from lightning_gendim.scoring.comparisons import Form
from lightning_gendim.scoring.given import fitting_loss, given_comparison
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


@dataclass(frozen=True)
class Scored:
    """All that is known once the pairs have been read."""

    batch: ScoredBatch
    predictor: Predictor
    output: Returned
    reading: Reading
    notes: list[Note]


class ScoredFinder:
    """Takes `scored`, else the step's own comparisons, else the output if it is vouched for."""

    def __init__(self, survey: Survey, end: StepEnd) -> None:
        self._survey, self._options, self._end = survey, survey.options, end
        self._step = StepScores(survey.tracer.recorder, survey.examples)

    def find(self) -> Scored:
        """Raises the reason why nothing can be certified."""
        end, survey = self._end, self._survey
        if end.problem:
            raise Failure(end.problem)
        if end.scored is not None:
            task, predictor = self._given(Task(source="scored"), *end.scored)
            return self._read(task, predictor)
        failure = survey.tracer.recorder.failure
        if failure and end.is_the_users and not vouches_for_the_output(survey):
            raise Failure(f"the step could not be followed ({failure})")
        predictors = step_predictors(survey, self._step)
        if predictors:
            try:
                return self._from_the_step(predictors)
            except Failure:
                is_weak = all(p.first.form is not Form.CALL for p in predictors)
                if not (is_weak and vouches_for_the_output(survey)):
                    raise
        return self._from_the_output()

    def _from_the_step(self, predictors: list[Predictor]) -> Scored:
        main = self._step.main(predictors, self._end.returned)
        # Among all, as later batches will see them: `output` may have ruled some out.
        step = self._step
        alike = step.predictors(step.with_signature(main.signature))
        choice = (
            next(i for i, other in enumerate(alike) if main.first in other.comparisons),
            len(alike),
        )
        task = Task(main.first.kind, signature=main.signature, choice=choice)
        losses = [other for other in predictors if other.first.form is Form.CALL]
        if self._end.targets is not None:
            task = replace(task, targets=self._options.targets)
            main = with_labels(main, self._end.targets)
        scored = self._read(task, main, has_rivals=len(losses) > 1)
        level = explaining.decision_threshold(scored.batch, scored.reading, main)
        if level is not None and main.first.form is Form.ACCURACY:
            raise Failure(f"the step has no loss, and decides at a probability of {level:.3g}")
        return scored

    def _from_the_output(self) -> Scored:
        survey, labels = self._survey, self._end.targets
        targets: KeyPath | Targets | None = self._options.targets
        outputs = OutputFinder(survey, survey.size)
        output = outputs.find(None)
        if labels is None:
            two_views = outputs.sees_two_views(output)
            path = labels_in_the_batch(
                survey, self._step, output.node, output.tensor.numel(), two_views
            )
            targets, labels = path, survey.tracer.recorder.add_kept(survey.tensors[path])
        if self._end.is_the_users and not vouches_for_the_output(survey):
            raise NotComparedError(
                "the step does not compare the output with labels in a known way"
            )
        is_assumed = survey.options.loss == "auto"
        task = Task(source="output", targets=targets, is_assumed=is_assumed)
        scored = self._vouched(task, outputs, output, labels)
        logits = outputs.before_its_link(output)
        if scored.reading.task.link and logits:
            return _with_link_of(scored, self._vouched(task, outputs, logits, labels))
        return scored

    def _vouched(self, task: Task, outputs: OutputFinder, output: Returned, labels: Node) -> Scored:
        survey = self._survey
        tensor, _ = outputs.layout(output).batch_first(
            survey.outputs[output.call.key], survey.size == 1
        )
        task, predictor = self._given(task, survey.tracer.recorder.add_kept(tensor), labels)
        return self._read_at(task, predictor, self._batch_of(predictor), output, False)

    def _given(self, task: Task, prediction: Node, labels: Node) -> tuple[Task, Predictor]:
        channels_first = self._survey.layouts.has_channels_first(prediction.shape)
        loss = fitting_loss(
            prediction, self._step.values[labels], channels_first, self._options.named_loss
        )
        comparison = given_comparison(loss, prediction, labels, channels_first)
        return replace(task, loss=loss, channels_first=channels_first), self._step.given(comparison)

    def _batch_of(self, predictor: Predictor) -> ScoredBatch:
        survey = self._survey
        examples, count = examples_of(survey, predictor), survey.size
        if examples.form == "graphs" and survey.graphs is not None:
            count = survey.graphs.graphs
        elif examples.function is None and examples != survey.examples:
            count = survey.tensors[examples.path].shape[examples.axis]
        return ScoredBatch(self._step, examples, count, survey.graph_of)

    def _read(self, task: Task, predictor: Predictor, has_rivals: bool = False) -> Scored:
        batch = self._batch_of(predictor)
        outputs = OutputFinder(self._survey, batch.count)
        output = outputs.find(predictor.first)
        scored = self._read_at(task, predictor, batch, output, has_rivals)
        logits = outputs.before_its_link(output)
        if scored.reading.task.link and logits:
            exact = self._read_at(task, predictor, batch, logits, has_rivals)
            if exact.reading.task.on_output:
                return _with_link_of(scored, exact)
        return scored

    def _read_at(
        self,
        task: Task,
        predictor: Predictor,
        batch: ScoredBatch,
        output: Returned,
        has_rivals: bool,
    ) -> Scored:
        outputs = OutputFinder(self._survey, batch.count)
        finder = TaskFinder(
            self._survey, batch, outputs.calls_like(output), output, outputs.layout(output)
        )
        reading = finder.read(task, predictor)
        notes = explaining.task_notes(self._survey, batch, reading, predictor, has_rivals)
        words = explaining.predictor_in_words(reading, predictor, output, self._step.graph)
        reading = replace(reading, task=replace(reading.task, predictor=words))
        return Scored(
            batch, predictor, output, reading, [*notes, *explaining.link_notes(reading.task.link)]
        )


def _with_link_of(linked: Scored, logits: Scored) -> Scored:
    """The logits' own reading, with the same last row as the probabilities would give."""
    task = replace(logits.reading.task, link=link_before(linked.reading.task.link))
    return replace(logits, reading=replace(logits.reading, task=task), notes=linked.notes)
