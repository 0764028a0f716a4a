"""The hooks around one step, from before it runs until its batch is captured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.structures import Path, at, leaves
from lightning_gendim.capture.batch import CapturedBatch, Keeping, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.masks import may_reveal_padding
from lightning_gendim.capture.observers import CandidateRows, PlannedRows
from lightning_gendim.options import Options, ScoredFunction, Targets
from lightning_gendim.pipeline.host import Host
from lightning_gendim.planning.explaining import PASS_SCORED
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.planner import Planned, make_plan
from lightning_gendim.planning.predictor_finding import StepEnd
from lightning_gendim.planning.replay import NEEDS_FORWARD_FN, Replay
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task import ScoredBatch, with_labels
from lightning_gendim.scoring.given import as_tensor, fetch_labels, given_comparison
from lightning_gendim.scoring.pairs import Pairs
from lightning_gendim.scoring.predictors import Predictor, StepScores
from lightning_gendim.tracing.graph import Node
from lightning_gendim.tracing.hooks import Observer, Watch
from lightning_gendim.tracing.naming import ROOT, Selection
from lightning_gendim.tracing.recorder import Recorder
from lightning_gendim.tracing.tracer import UNRECORDED, Tracer

_NOT_THE_SAME = f"the step does not score the same prediction in every batch; {PASS_SCORED}"


def _targets_of(batch: Any, targets: Path | Targets, recorder: Recorder) -> Node:
    """Before the step, which may take the labels out of the batch."""
    try:
        with recorder.recording():
            return recorder.add_kept(fetch_labels(batch, targets))
    except Exception as error:
        raise UnmeasurableError(
            f"the labels could not be taken from a batch: {explain(error)}"
        ) from error


def _scored_by(
    function: ScoredFunction, returned: Any, batch: Any, recorder: Recorder
) -> tuple[Node, Node]:
    """Recorded, so that the pair can be followed back to the output and the batch."""
    try:
        with recorder.recording():
            predictions, labels = map(as_tensor, function(returned, batch))
            return recorder.add_kept(predictions), recorder.add_kept(labels)
    except Exception as error:
        hint = ""
        if returned is None:
            hint = " (the step returned None)"
        raise UnmeasurableError(
            f"`scored` gave no (predictions, labels){hint}: {explain(error)}"
        ) from error


class PlanningStep:
    """A pass's first step: every module is watched, and the plan is made from what ran."""

    def __init__(
        self,
        selection: Selection,
        options: Options,
        host: Host,
        sampler: Sampler,
        batch: Any,
        announced: int | None,
    ) -> None:
        self.tracer = Tracer.of_everything(selection.modules[ROOT], batch)
        self._survey = survey = Survey(selection, options, self.tracer, batch, announced)
        self._end = StepEnd(host.has_a_step, ())
        graph_of = None
        keeping: Keeping = "unknown"
        if survey.graphs is not None:  # a mask may choose few of many nodes
            keeping = "positions"
        if survey.graphs is not None and survey.graphs.index is not None:
            graph_of = survey.tensors[survey.graphs.index]
        self._opened = sampler.open(batch, survey.size, graph_of, keeping)
        self._rows = CandidateRows(survey, self._opened)
        if options.targets is not None:
            try:
                self._end = replace(
                    self._end, targets=_targets_of(batch, options.targets, self.tracer.recorder)
                )
            except UnmeasurableError as error:
                self._end = replace(self._end, problem=str(error))
        observers = [self.tracer, self._opened.masks, survey, self._rows]
        self.watch = Watch(
            selection.modules, selection.wrapped, observers, self.tracer.recorder, host.in_step
        )

    def finish(self, returned: Any) -> tuple[Planned | None, CapturedBatch]:
        """There is no plan yet if the step has skipped this batch."""
        self.watch.finish()
        survey, recorder = self._survey, self.tracer.recorder
        if not survey.returned:
            return None, CapturedBatch(self._opened, survey.size, {}, is_skipped=True)
        nodes = [recorder.node_of(tensor) for _, tensor in leaves(returned)]
        end = replace(self._end, returned=list(filter(None, nodes)))
        if survey.options.scored is not None:
            try:
                end = replace(
                    end, scored=_scored_by(survey.options.scored, returned, survey.batch, recorder)
                )
            except UnmeasurableError as error:
                end = replace(end, problem=str(error))
        planned = make_plan(survey, self._rows.shapes, end)
        rows, excerpt = self._rows.rows(planned.plan, planned.forwards)
        return planned, CapturedBatch(self._opened, planned.count, rows, excerpt, planned.pairs)


def modules_to_watch(selection: Selection, plan: Plan) -> dict[str, nn.Module]:
    names = {plan.output.module, *(row.key[0] for row in plan.hidden), *plan.opaque}
    if plan.pools_tokens:
        names.update(
            name for name, module in selection.modules.items() if may_reveal_padding(module)
        )
    if plan.task.loss != "none":  # recording must pause for these
        fused = [name for name, m in selection.modules.items() if isinstance(m, UNRECORDED)]
        names.update(name for name in fused if not name.startswith(tuple(f"{f}." for f in fused)))
    return {name: module for name, module in selection.modules.items() if name in names}


@dataclass(frozen=True)
class PlannedPass:
    """What the later steps of a pass share."""

    collector: Collector
    modules: dict[str, nn.Module]
    wrapped: frozenset[str]
    scored: ScoredFunction | None
    in_step: Callable[[], bool] = lambda: True
    replay: Replay | None = None
    """In the monitor's own passes, where no step of the user's scores the output."""


class PlannedStep:
    """A later step: the plan's modules are watched, and only what lies outside them is recorded."""

    def __init__(self, shared: PlannedPass, batch: Any) -> None:
        collector, plan = shared.collector, shared.collector.plan
        self._shared, self._plan, self._batch, self._size = shared, plan, batch, plan.count(batch)
        self._is_padded = len(collector.sampler.positions(self._size)) < self._size
        graph_of = None
        if plan.graph_index is not None:
            graph_of = at(batch, plan.graph_index)
        self._opened = collector.sampler.open(batch, self._size, graph_of, collector.keeping)
        self._recorder = Recorder(None, rests=plan.ends_at_its_loss)
        self._targets: Node | None = None
        self._problem = ""
        tracer = recorder = None
        observers: list[Observer] = []
        if plan.task.loss != "none":
            tracer, recorder = Tracer(self._recorder, batch, plan.opaque), self._recorder
            observers.append(tracer)
        if plan.task.targets is not None:
            try:
                self._targets = _targets_of(batch, plan.task.targets, self._recorder)
            except UnmeasurableError as error:
                self._problem = str(error)
        if plan.pools_tokens:
            observers.append(self._opened.masks)
        with_excerpts = shared.replay is not None or collector.sampler.numbering.may_repeat
        self._rows = PlannedRows(plan, self._opened, tracer, with_excerpts)
        self.watch = Watch(
            shared.modules, shared.wrapped, [*observers, self._rows], recorder, shared.in_step
        )

    def finish(self, returned: Any) -> CapturedBatch:
        self.watch.finish()
        plan, forwards = self._plan, self._rows.forwards[:-1]
        if not forwards:
            return self._without_the_output()
        chosen, pairs, problem = [min(plan.output.forward, len(forwards) - 1)], None, self._problem
        try:
            if plan.task.loss != "none" and not problem:
                if (found := self._read(returned, chosen[0])) is None:
                    return CapturedBatch(self._opened, self._size, {}, is_skipped=True)
                pairs, chosen = found
        except Exception as error:
            problem = explain(error)
        if problem:
            pairs = self._without_labels(chosen[0])
        excerpt = forwards[chosen[0]].excerpt
        return CapturedBatch(
            self._opened, self._size, self._rows.rows(chosen), excerpt, pairs, problem
        )

    def _without_the_output(self) -> CapturedBatch:
        """The step has skipped this batch, unless it has scored some other module."""
        skipped = CapturedBatch(self._opened, self._size, {}, is_skipped=True)
        if StepScores(self._recorder, self._plan.examples).with_signature(
            self._plan.task.signature
        ):
            return replace(skipped, label_problem=_NOT_THE_SAME)
        return skipped

    def _read(self, returned: Any, planned: int) -> tuple[Pairs, list[int]] | None:
        """The pairs and their forward passes, or None if the step has scored nothing."""
        task, forwards = self._plan.task, self._rows.forwards
        if self._recorder.failure is not None:
            raise self._recorder.failure
        outputs = {f.node: index for index, f in enumerate(forwards) if f.node is not None}
        if task.source == "step":
            step, predictor = self._from_the_step(outputs, planned)
        else:
            pair = self._given_pair(returned, planned)
            step = StepScores(self._recorder, self._plan.examples)
            predictor = step.given(given_comparison(task.loss, *pair, task.channels_first))
        if predictor is None:
            return None
        batch = ScoredBatch(step, self._plan.examples, self._size, self._opened.graph_of)
        with_owners = not task.rows_are_examples or self._is_padded
        pairs = batch.pairs(task, predictor, outputs, with_owners=with_owners)
        if task.rows_are_examples and len(pairs.scores) != self._size:
            raise UnmeasurableError(
                f"the step scores {len(pairs.scores)} rows of {self._size}; {PASS_SCORED}"
            )
        if pairs.outputs and task.lined_up:
            return pairs, [outputs[node] for node in pairs.outputs]
        feeding = [
            outputs[n] for n in step.graph.ancestors(predictor.first.prediction) if n in outputs
        ]
        if feeding and planned not in feeding:
            return pairs, [max(feeding)]
        return pairs, [planned]

    def _from_the_step(
        self, outputs: dict[Node, int], planned: int
    ) -> tuple[StepScores, Predictor | None]:
        task, step = self._plan.task, StepScores(self._recorder, self._plan.examples)
        if self._shared.replay is not None and not step.with_signature(task.signature):
            self._score_as_the_step_did(planned)
            step = StepScores(self._recorder, self._plan.examples)
        predictors = step.predictors(step.with_signature(task.signature))
        if not predictors:
            return step, None
        ours = [
            p
            for p in predictors
            if not step.graph.ancestors(p.first.prediction).isdisjoint(outputs)
        ]
        index, count = task.choice
        if len(predictors) == count and any(p is predictors[index] for p in ours):
            ours = [predictors[index]]
        if len(ours) != 1:
            raise UnmeasurableError(_NOT_THE_SAME)
        step.masks(ours[0])
        if self._targets is not None:
            return step, with_labels(ours[0], self._targets)
        return step, ours[0]

    def _given_pair(self, returned: Any, planned: int) -> tuple[Node, Node]:
        output, function = self._rows.forwards[planned].node, self._shared.scored
        if function is None:
            assert output is not None and self._targets is not None
            return output, self._targets
        if self._shared.replay is not None and returned is None:
            predictions, labels = map(self._recorder.add_kept, self._score_as_the_step_did(planned))
            return predictions, labels
        return _scored_by(function, returned, self._batch, self._recorder)

    def _score_as_the_step_did(self, planned: int) -> list[Tensor]:
        replay, recorder, node = (
            self._shared.replay,
            self._recorder,
            self._rows.forwards[planned].node,
        )
        if replay is None or node is None or not replay.can_score:
            raise UnmeasurableError(
                f"the step's loss cannot be run on other data; {NEEDS_FORWARD_FN}"
            )
        output = recorder.values[node].detach()
        recorder.bind(output, node)
        try:
            with recorder.recording():
                return replay.score(self._batch, output)
        except Exception as error:
            raise UnmeasurableError(
                f"the step's loss fails on this data ({explain(error)}); "
                f"if it has labels, {NEEDS_FORWARD_FN}"
            ) from error

    def _without_labels(self, planned: int) -> Pairs | None:
        """The output alone still gives the last row, where that is what the step scores."""
        task, node, values = (
            self._plan.task,
            self._rows.forwards[planned].node,
            self._recorder.values,
        )
        if node is None or node not in values or not task.scores_the_output or task.by_position:
            return None
        return Pairs(task.arrangement.apply(values[node]))
