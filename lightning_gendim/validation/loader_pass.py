"""One pass over one held-out loader, on one rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim._support.isolation import is_compiled, random_state
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.batch import CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.lipschitz.suffix import Spectral, Tail
from lightning_gendim.planning.planner import PlanningResult
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.paths import Operation
from lightning_gendim.validation.extra_batches import labelled_share
from lightning_gendim.validation.extra_passes import ExtraResults, FirstBatch, run_extra_passes
from lightning_gendim.validation.host import Host, LoaderFacts
from lightning_gendim.validation.run import MonitoredRun
from lightning_gendim.validation.steps import FirstStep, LaterStep, PlannedPass, modules_to_watch
from lightning_gendim.validation.subsets import sample_count
from lightning_gendim.validation.tails import find_tails

_OTHER_PATHS = "the operations after it differ between batches"
_MOST_TRIES = 3
"""On how many batches a step may leave its labels unscored before it is taken to have no loss."""


@dataclass(frozen=True)
class ModelFacts:
    """What a rank learns on its first batch, while the weights that made it are in place."""

    tails: dict[str, Tail]
    notes: tuple[Note, ...]
    output_module: str
    predictor: str | None
    training_size: int | None
    knows_indices: bool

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
    unlabeled: dict[str, Samples | Failure]
    is_augmented: bool | None


class LoaderPass:
    """Call `before_batch` and `after_batch` around each step. Neither raises.

    A pass with a gap in it would give wrong numbers, so any fault ends it.
    """

    def __init__(self, run: MonitoredRun, host: Host, loader: LoaderFacts) -> None:
        run.follow_the_model()
        self.failure = ""
        self._run, self._host, self._loader = run, host, loader
        self._sampler = Sampler(run.options.max_samples, run.options.seed, loader.numbering)
        self._planned: PlannedPass | None = None
        self._facts: ModelFacts | None = None
        self._extra = ExtraResults()
        self._step: FirstStep | LaterStep | None = None
        self._first_batch: Any = None
        self._tries_left = _MOST_TRIES
        self._paths: dict[str, list[Operation]] = {}
        self._random_state: list[bytes] = []

    def fail(self, reason: str) -> None:
        """Frees all samples at once: running out of memory is the likeliest fault."""
        self.failure = reason
        self.abandon()
        self._planned, self._extra = None, ExtraResults()
        self._sampler.forget_samples()

    def abandon(self) -> None:
        if self._step is not None:
            self._step.watch.close()
        self._step = self._first_batch = None

    @contextmanager
    def _ending_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(explain(error))

    def before_batch(self, batch: Any) -> None:
        if self.failure:
            return
        run, announced = self._run, self._loader.batch_size
        with self._ending_on_a_fault():
            if self._planned is not None and not self._tries_left:
                self._step = LaterStep(self._planned, batch)
                return
            if is_compiled(run.model):
                self._random_state = random_state(self._host.device)
            if run.needs_extra_passes:  # the step may change it
                self._first_batch = map_tensors(batch, lambda _, tensor: tensor.clone())
            self._step = FirstStep(
                run.selection, run.options, self._host, self._sampler, batch, announced
            )

    def after_batch(self, returned: Any) -> None:
        """`returned` is the step's result."""
        with self._ending_on_a_fault():
            if isinstance(self._step, FirstStep):
                self._make_the_plan(self._step, returned)
            elif self._step is not None and self._planned is not None:
                self._add(self._planned, self._step.finish(returned))
        self.abandon()

    def _add(self, planned: PlannedPass, captured: CapturedBatch) -> None:
        planned.collector.add(captured)
        self._compare_paths(captured)

    def _compare_paths(self, captured: CapturedBatch) -> None:
        for name, path in self._paths.items():
            differs = any(paths.get(name, path) != path for paths in captured.paths)
            if differs and self._facts is not None:
                tail = replace(self._facts.tails[name], spectral=Spectral(None, _OTHER_PATHS))
                self._facts = replace(self._facts, tails={**self._facts.tails, name: tail})

    def _make_the_plan(self, step: FirstStep, returned: Any) -> None:
        planned, captured = step.finish(returned)
        if planned is None:
            self._sampler.advance(captured.size)
            return
        self._tries_left -= 1
        if self._planned is None or planned.plan.task.loss != "none":
            self._adopt(planned, captured, step)
        elif planned.plan.hidden == self._planned.collector.plan.hidden:
            self._add(self._planned, captured)
        else:
            self._sampler.advance(captured.size)

    def _adopt(self, planned: PlanningResult, captured: CapturedBatch, step: FirstStep) -> None:
        """Start collecting, and learn what needs this step's weights to be in place."""
        run, host, tracer = self._run, self._host, step.tracer
        if not planned.is_provisional:
            self._tries_left = 0
        self._sampler.forget_samples()
        plan, positions = planned.plan, self._sampler.positions(captured.size)
        collector = Collector(plan, self._sampler, run.options.loss_clip)
        collector.add(captured)
        tails = find_tails(planned, tracer, run.norms)
        bounded = [name for name, tail in tails.items() if tail.spectral.value is not None]
        self._paths = {name: captured.paths[0].get(name, []) for name in bounded if name != OUTPUT}
        with_constants = None
        if self._paths:
            with_constants = frozenset(row.key[0] for row in plan.hidden if row.name in bounded)
        self._planned = PlannedPass(
            collector,
            modules_to_watch(run.selection, plan),
            run.selection.wrapped,
            run.options.scored,
            host.in_step,
            with_constants=with_constants,
            buffers=step.buffers,
        )
        notes = [*plan.notes, *self._notes_on_compiling()]
        if run.needs_extra_passes and len(positions) and captured.excerpt is not None:
            is_swapped = tracer.recorder.weights.overwritten
            labelled = 1.0
            if run.options.unlabeled_sets:
                labelled = labelled_share(plan, captured)
            first = FirstBatch(self._first_batch, positions, captured.excerpt, is_swapped, labelled)
            self._extra = run_extra_passes(run, host, planned, first, self._loader.numbering.ranks)
        for name, norm in self._extra.jacobians.items():
            tails[name] = replace(tails[name], jacobian=norm)
        size = host.trained_samples or sample_count(host.train_loader) or self._extra.training_size
        self._facts = ModelFacts(
            tails,
            (*notes, *self._extra.notes),
            plan.output.module,
            plan.task.predictor,
            size,
            self._loader.order is not None,
        )
        self._compare_paths(captured)

    def _notes_on_compiling(self) -> list[Note]:
        if not self._random_state or self._random_state == random_state(self._host.device):
            return []
        text = (
            "the model is compiled, and its validation draws random numbers. The monitor runs it "
            "eagerly, which draws them in another way, so training will differ from a run without "
            "the monitor. Draw them under `torch.random.fork_rng()`"
        )
        return [Note(Code.APPROXIMATE, text, warns=True, subject="compiled")]

    def _indexed(self, samples: Samples) -> Samples:
        fingerprints, decisions = (
            log and log.indexed(self._loader.numbering, self._loader.order)
            for log in (samples.fingerprints, samples.decisions)
        )
        return replace(samples, fingerprints=fingerprints, decisions=decisions)

    def result(self, notes: Sequence[Note] = ()) -> RankResult | Failure | None:
        """The samples, why there are none, or None if no batch came. `notes` join the report's."""
        with self._ending_on_a_fault():
            if not self.failure and self._facts and self._planned and self._planned.collector.n:
                held = self._indexed(self._planned.collector.samples())
                if held.label_problem and len(held) < MIN_SAMPLES:
                    raise Failure(held.label_problem)
                facts = replace(self._facts, notes=(*self._facts.notes, *notes))
                extra = self._extra
                return RankResult(
                    held, facts, extra.train, extra.reference, extra.unlabeled, extra.is_augmented
                )
        if self.failure:
            return Failure(self.failure)
        if self._sampler.real_batches and self._planned is None:
            return Failure("no module of the model ran in the step")
        return None
