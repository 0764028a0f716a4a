"""The hooks around one step, from before it runs until its batch is stored."""

from collections.abc import Callable
from typing import Any

from lightning_gendim.capture.batch import CandidateRows, CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.masks import may_reveal_padding
from lightning_gendim.options import Options
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.planner import make_plan
from lightning_gendim.planning.survey import Survey
from lightning_gendim.tracing.hooks import Observer, Watch
from lightning_gendim.tracing.naming import Selection
from lightning_gendim.tracing.tracer import Tracer


class PlanningStep:
    """A run's first step: every module is watched, and the plan is made from what ran."""

    def __init__(
        self,
        selection: Selection,
        options: Options,
        sampler: Sampler,
        batch: Any,
        tracer: Tracer,
        announced_batch_size: int | None,
        in_step: Callable[[], bool],
    ) -> None:
        self._survey = Survey(selection, options, tracer, batch, announced_batch_size)
        opened = sampler.open(batch, self._survey.size)
        self._rows = CandidateRows(self._survey, opened)
        observers = [tracer, opened.masks, self._survey, self._rows]
        self.watch = Watch(
            selection.modules, selection.wrapped, observers, tracer.recorder, in_step
        )

    def finish(self) -> tuple[Plan, CapturedBatch]:
        self.watch.finish()
        plan = make_plan(self._survey, self._rows.unreadable)
        return plan, self._rows.captured(plan)


class PlannedStep:
    """A later step: only the plan's modules are watched, unless the step is also traced."""

    def __init__(
        self,
        selection: Selection,
        collector: Collector,
        batch: Any,
        tracer: Tracer | None = None,
        in_step: Callable[[], bool] = lambda: True,
    ) -> None:
        self._plan = plan = collector.plan
        self._rows = collector.open(batch)
        observers: list[Observer] = [self._rows]
        names = {row.key[0] for row in plan.rows}
        if plan.pools_tokens:
            observers.insert(0, self._rows.opened.masks)
            names.update(name for name, m in selection.modules.items() if may_reveal_padding(m))
        modules, recorder = {name: selection.modules[name] for name in names}, None
        if tracer is not None:  # the graph is the first batch's only if every module is watched
            modules, recorder = selection.modules, tracer.recorder
            observers.insert(0, tracer)
        self.watch = Watch(modules, selection.wrapped, observers, recorder, in_step)

    def finish(self) -> tuple[Plan, CapturedBatch]:
        self.watch.finish()
        return self._plan, self._rows.captured()
