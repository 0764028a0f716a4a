"""One pass over one held-out loader, on one rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lightning_gendim._support.diagnostics import explain
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.batch import CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.lipschitz.tails import Tail
from lightning_gendim.pipeline.extra_passes import ExtraResults, run_extra_passes
from lightning_gendim.pipeline.host import Host, LoaderFacts
from lightning_gendim.pipeline.run import MonitoredRun
from lightning_gendim.pipeline.steps import PlannedStep, PlanningStep
from lightning_gendim.pipeline.subsets import sample_count
from lightning_gendim.pipeline.tails import find_tails
from lightning_gendim.planning.plan import Plan
from lightning_gendim.results.notes import Note
from lightning_gendim.tracing.tracer import Tracer


@dataclass(frozen=True)
class ModelFacts:
    """What a rank learns on its first batch, while the weights that made it are in place."""

    tails: dict[str, Tail]
    notes: tuple[Note, ...]
    output_module: str
    training_size: int | None

    def merged(self, other: "ModelFacts") -> "ModelFacts":
        tails = {
            name: tail.merged(other.tails.get(name, tail)) for name, tail in self.tails.items()
        }
        return replace(self, tails=tails, notes=(*self.notes, *other.notes))


@dataclass(frozen=True)
class RankResult:
    """All that one rank brings to a report."""

    held: Samples
    facts: ModelFacts
    train: Samples | None
    reference: Samples | None


class LoaderPass:
    """Call `before_batch` and `after_batch` around each step. Neither raises.

    A pass with a gap in it would give wrong numbers, so any fault ends it.
    """

    def __init__(self, run: MonitoredRun, host: Host, loader: LoaderFacts) -> None:
        self.failure = ""
        self._run, self._host, self._loader = run, host, loader
        self._sampler = Sampler(run.options.max_samples, run.options.seed, loader.numbering)
        self._collector: Collector | None = None
        if plan := run.plan_of(loader.index):
            self._collector = Collector(plan, self._sampler, run.options.loss_clip)
        self._facts: ModelFacts | None = None
        self._extra = ExtraResults()
        self._step: PlanningStep | PlannedStep | None = None
        self._tracer: Tracer | None = None
        self._first_batch: Any = None

    def fail(self, reason: str) -> None:
        self.failure = reason
        self.abandon()

    def abandon(self) -> None:
        if self._step is not None:
            self._step.watch.close()
        self._step = self._tracer = self._first_batch = None

    @contextmanager
    def _ending_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(explain(error))

    def before_batch(self, batch: Any) -> None:
        if self.failure:
            return
        run, in_step = self._run, self._host.in_step
        with self._ending_on_a_fault():
            if self._facts is None:
                self._tracer = Tracer(run.model, batch)
                if run.needs_extra_passes:  # the step may change it
                    self._first_batch = map_tensors(batch, lambda _, tensor: tensor.clone())
            if self._collector is not None:
                self._step = PlannedStep(
                    run.selection, self._collector, batch, self._tracer, in_step
                )
            elif self._tracer is not None:
                self._step = PlanningStep(
                    run.selection,
                    run.options,
                    self._sampler,
                    batch,
                    self._tracer,
                    self._loader.batch_size,
                    in_step,
                )

    def after_batch(self) -> None:
        if self._step is None:
            return
        with self._ending_on_a_fault():
            plan, captured = self._step.finish()
            if self._collector is None:
                self._collector = Collector(plan, self._sampler, self._run.options.loss_clip)
                self._run.keep_plan(self._loader.index, plan)
            self._collector.add(captured)
            if self._tracer is not None:
                self._study_first_batch(plan, captured, self._tracer)
        self.abandon()

    def _study_first_batch(self, plan: Plan, captured: CapturedBatch, tracer: Tracer) -> None:
        run, host = self._run, self._host
        tails = find_tails(plan, tracer, run.norms)
        if run.needs_extra_passes and len(captured.opened.positions):
            self._extra = run_extra_passes(
                run, host, plan, self._first_batch, captured, tracer, self._loader.numbering.ranks
            )
        for name, norm in self._extra.jacobians.items():
            tails[name] = replace(tails[name], jacobian=norm)
        size = host.trained_samples or sample_count(host.train_loader) or self._extra.training_size
        self._facts = ModelFacts(tails, (*plan.notes, *self._extra.notes), plan.output.key[0], size)
        run.warn_about(self._facts.notes)

    def result(self, notes: Sequence[Note] = ()) -> RankResult | str | None:
        """The samples, why there are none, or None if no batch came. `notes` join the report's."""
        with self._ending_on_a_fault():
            if not self.failure and self._facts and self._collector and self._collector.n:
                facts = replace(self._facts, notes=(*self._facts.notes, *notes))
                held = self._collector.samples()
                return RankResult(held, facts, self._extra.train, self._extra.reference)
        return self.failure or None
