"""The hooks around one step, from before it runs until its batch is captured."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim._support.structures import KeyPath, at, leaves, map_tensors
from lightning_gendim.capture.batch import (
    CapturedBatch,
    Keeping,
    Sampler,
    read_classes,
    read_compared_input,
    read_input,
)
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.masks import may_reveal_padding
from lightning_gendim.capture.observers import CandidateLayers, ChosenLayers, paths_to_the_output
from lightning_gendim.options import Options, ScoredFunction
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.planner import PlanningResult, make_plan
from lightning_gendim.planning.predictor_finding import StepEnd
from lightning_gendim.planning.replay import Replay
from lightning_gendim.planning.survey import Survey
from lightning_gendim.tracing.graph import Node
from lightning_gendim.tracing.hooks import Observer, Watch
from lightning_gendim.tracing.naming import ROOT, Selection
from lightning_gendim.tracing.paths import Paths
from lightning_gendim.tracing.recorder import Recorder
from lightning_gendim.tracing.tracer import UNRECORDED, Tracer
from lightning_gendim.validation.host import Host
from lightning_gendim.validation.pair_reading import RecordedStep, StepReader, scored_by, targets_of


class FirstStep:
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
        keeping: Keeping = "unknown"
        if survey.graphs is not None:  # a mask may choose few of many nodes
            keeping = "positions"
        self._opened = sampler.open(batch, survey.size, survey.graph_of, keeping)
        self._rows = CandidateLayers(survey, self._opened)
        self._batch_before = map_tensors(batch, _safe_from_the_step(options))
        if options.targets is not None:
            try:
                self._end = replace(
                    self._end, targets=targets_of(batch, options.targets, self.tracer.recorder)
                )
            except Failure as error:
                self._end = replace(self._end, problem=str(error))
        self.buffers = {id(buffer): buffer for buffer in selection.modules[ROOT].buffers()}
        self._paths = Paths(self.buffers, inputs=batch if options.include_input else None)
        observers = [self.tracer, self._paths, self._opened.masks, survey, self._rows]
        self.watch = Watch(
            selection.modules,
            selection.wrapped,
            observers,
            self.tracer.recorder,
            host.in_step,
            options.scored is None,
        )

    def finish(self, returned: Any) -> tuple[PlanningResult | None, CapturedBatch]:
        """There is no plan yet if the step has skipped this batch."""
        self.watch.finish()
        survey, recorder = self._survey, self.tracer.recorder
        if not survey.returned:
            return None, CapturedBatch(self._opened, survey.size, {}, is_skipped=True)
        nodes = [recorder.node_of(tensor) for _, tensor in leaves(returned)]
        end = replace(self._end, returned=list(filter(None, nodes)), was_cut=self.watch.was_cut)
        if survey.options.scored is not None:
            try:
                end = replace(
                    end, scored=scored_by(survey.options.scored, returned, survey.batch, recorder)
                )
            except Failure as error:
                end = replace(end, problem=str(error))
        planned = make_plan(survey, self._rows.shapes, end)
        rows, excerpt = self._rows.rows(planned.plan, planned.forwards)
        paths = paths_to_the_output(self._paths, planned.plan, planned.forwards)
        parts, batch = planned.plan.parts, self._batch_before
        rows |= read_input(parts, batch, self._opened)
        classes = read_classes(parts, batch, planned.count)
        return planned, CapturedBatch(
            self._opened,
            planned.count,
            rows,
            excerpt,
            planned.pairs,
            paths=paths,
            classes=classes,
            inputs=read_compared_input(parts, batch, self._opened),
        )


def _safe_from_the_step(options: Options) -> Callable[[KeyPath, Tensor], Tensor]:
    """Which tensors hold the labels and the input shows only after the step has run."""

    def copy(_: KeyPath, tensor: Tensor) -> Tensor:
        if options.include_input or options.train_data is not None or tensor.ndim == 1:
            return tensor.clone()
        return tensor

    return copy


def modules_to_watch(selection: Selection, plan: Plan) -> dict[str, nn.Module]:
    names = {plan.output.module, *(row.key[0] for row in plan.hidden), *plan.opaque}
    if plan.pools_tokens:
        names.update(
            name for name, module in selection.modules.items() if may_reveal_padding(module)
        )
    # Recording must pause for these.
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
    with_constants: frozenset[str] | None = None
    """The modules whose rows have spectral constants, which hold for one path only.

    None if no row has one, the input included.
    """
    buffers: dict[int, Tensor] = field(default_factory=dict)
    reads_labels: bool = True


class LaterStep:
    """A later step: the plan's modules are watched, and only what lies outside them is recorded."""

    def __init__(self, shared: PlannedPass, batch: Any) -> None:
        collector, plan = shared.collector, shared.collector.plan
        self._shared, self._plan, self._batch, self._size = shared, plan, batch, plan.count(batch)
        self._is_padded = len(collector.sampler.positions(self._size)) < self._size
        graph_of = None
        if plan.graph_index is not None:
            graph_of = at(batch, plan.graph_index)
        self._opened = collector.sampler.open(batch, self._size, graph_of, collector.keeping)
        self._input = read_input(plan.parts, batch, self._opened)
        self._inputs = self._classes = None
        if shared.reads_labels:
            self._inputs = read_compared_input(plan.parts, batch, self._opened)
            self._classes = read_classes(plan.parts, batch, self._size)
        rests_at = None
        if plan.ends_at_its_loss:
            rests_at = self._size
        self._recorder = Recorder(None, rests_at=rests_at)
        self._targets: Node | None = None
        self._problem = ""
        tracer = recorder = None
        observers: list[Observer] = []
        if plan.task.loss != "none":
            tracer, recorder = Tracer(self._recorder, batch, plan.opaque), self._recorder
            observers.append(tracer)
        if plan.task.targets is not None and shared.reads_labels:
            try:
                self._targets = targets_of(batch, plan.task.targets, self._recorder)
            except Failure as error:
                self._problem = str(error)
        if plan.pools_tokens or not shared.reads_labels:
            observers.append(self._opened.masks)
        starts, inputs = shared.with_constants or (), None
        if plan.parts.input is not None:
            inputs = batch
        self._paths = Paths(shared.buffers, starts, plan.output.module, inputs)
        if shared.with_constants is not None:
            observers.append(self._paths)
        with_excerpts = shared.replay is not None or collector.sampler.numbering.may_repeat
        self._rows = ChosenLayers(plan, self._opened, tracer, self._size, with_excerpts)
        self.watch = Watch(
            shared.modules,
            shared.wrapped,
            [*observers, self._rows],
            recorder,
            shared.in_step,
            shared.scored is None,
        )

    @property
    def has_an_output(self) -> bool:
        return len(self._rows.forwards) > 1

    def finish(self, returned: Any) -> CapturedBatch:
        self.watch.finish()
        plan, shared, forwards = self._plan, self._shared, self._rows.forwards[:-1]
        step = RecordedStep(
            self._recorder, self._batch, self._size, self._opened.graph_of, forwards, self._targets
        )
        reader = StepReader(plan, step, shared.scored, shared.replay)
        skipped = CapturedBatch(self._opened, self._size, {}, is_skipped=True)
        chosen, pairs, problem = [min(plan.output.forward, len(forwards) - 1)], None, self._problem
        try:
            if not forwards:
                reader.check_nothing_was_scored()
            elif not shared.reads_labels:
                pairs = reader.predictions_alone(chosen[0], self._opened.masks)
            elif plan.task.loss != "none" and not problem:
                found = reader.read(returned, chosen[0], self._is_padded)
                if found is None:
                    return skipped
                pairs, chosen = found
        except Exception as error:
            problem = explain(error)
        if not forwards:
            return replace(skipped, label_problem=problem)
        if problem:
            pairs = reader.without_labels(chosen[0])
        rows, excerpt = self._rows.rows(chosen) | self._input, forwards[chosen[0]].excerpt
        paths = paths_to_the_output(self._paths, plan, chosen)
        return CapturedBatch(
            self._opened,
            self._size,
            rows,
            excerpt,
            pairs,
            problem,
            paths=paths,
            classes=self._classes,
            inputs=self._inputs,
        )
