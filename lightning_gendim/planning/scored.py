"""Finds what the first batch's step scored: its predictor, its output and its pairs."""

from dataclasses import dataclass, replace

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.options import Targets
from lightning_gendim.planning import explaining
from lightning_gendim.planning.output import OutputFinder, Returned
from lightning_gendim.planning.predictor_finding import (
    NotComparedError,
    StepEnd,
    examples_of,
    labels_in_the_batch,
    step_predictors,
    vouches_for_the_output,
)
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task import Link, ScoredBatch, Task, with_labels
from lightning_gendim.planning.task_finding import Reading, TaskFinder
from lightning_gendim.results.notes import Note
from lightning_gendim.scoring.comparisons import Form
from lightning_gendim.scoring.given import fitting_loss, given_comparison
from lightning_gendim.scoring.predictors import Predictor, StepScores
from lightning_gendim.tracing.graph import Node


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


def link_before(link: Link | None) -> Link | None:
    """What is left to undo in the logits from before `link`: a softmax's are centred."""
    if link in ("softmax", "log_softmax"):
        return "log_softmax"
    return None
