"""Forward passes that the monitor runs itself: training and reference data, and Jacobians."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.isolation import evaluation_mode, preserved_state, private_randomness
from lightning_gendim._support.precision import rounding_of
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.batch import CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.pipeline.host import Host
from lightning_gendim.pipeline.jacobians import JACOBIAN_SAMPLES, largest_jacobians
from lightning_gendim.pipeline.run import MonitoredRun
from lightning_gendim.pipeline.steps import PlannedStep
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.replay import NEEDS_FORWARD_FN
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.tracing.tracer import Tracer


@dataclass(frozen=True)
class ExtraResults:
    """What the passes gave. Each that gave nothing has a note."""

    train: Samples | None = None
    reference: Samples | None = None
    training_size: int | None = None
    jacobians: dict[str, float | str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()


def run_extra_passes(
    run: MonitoredRun,
    host: Host,
    plan: Plan,
    batch: Any,
    captured: CapturedBatch,
    tracer: Tracer,
    ranks: int,
) -> ExtraResults:
    """`batch` is the first held-out one, as it was before the step that gave `captured`."""
    passes = _ExtraPasses(run, host, plan)
    train = reference = size = None
    jacobians: dict[str, float | str] = {}
    with passes.optional("the monitor's own forward passes"):
        is_in_doubt = plan.replay.arguments is None or tracer.recorder.weights.overwritten
        if is_in_doubt and run.options.forward_fn is None and captured.output is not None:
            passes.check_default_forward(batch, captured.output.excerpt)
        train, size = passes.samples_of("train_data")
        reference, _ = passes.samples_of("reference_data")
        if run.options.lipschitz == "jacobian":
            count = int((captured.opened.positions < JACOBIAN_SAMPLES).sum())
            jacobians = passes.jacobians(batch, count, ranks)
    return ExtraResults(train, reference, size, jacobians, tuple(passes.notes))


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _ExtraPasses:
    """Runs the model so that it leaves no trace."""

    def __init__(self, run: MonitoredRun, host: Host, plan: Plan) -> None:
        self.notes: list[Note] = []
        self._run, self._options, self._host, self._plan = run, run.options, host, plan

    @contextmanager
    def optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            text = f"left out {what}: {explain(error)}"
            self.notes.append(Note(Code.EXTRA_PASS, text, warns=True, subject=what))

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        model = self._run.model
        with (
            private_randomness(self._options.seed, self._host.device),
            evaluation_mode(model),
            preserved_state(model),
            torch.no_grad(),
        ):
            if hasattr(model, "log_dict"):  # a `forward` that logs would spoil the user's metrics
                vars(model).update(log=_log_nothing, log_dict=_log_nothing)
            yield

    def _forward(self, batch: Any) -> None:
        with self._host.precision():
            if self._options.forward_fn is None:
                self._plan.replay.run(self._run.selection.modules, batch)
            else:
                self._options.forward_fn(self._run.model, batch)

    def _new_collector(self) -> Collector:
        sampler = Sampler(self._options.max_samples, self._options.seed, Numbering())
        return Collector(self._plan, sampler, self._options.loss_clip)

    def _capture(self, collector: Collector, shared: Any) -> CapturedBatch:
        batch = map_tensors(shared, lambda _, tensor: tensor.clone())  # it may change in place
        step = PlannedStep(self._run.selection, collector, batch)
        try:
            self._forward(batch)
        finally:
            step.watch.close()
        _, captured = step.finish()
        collector.add(captured)
        return captured

    def check_default_forward(self, batch: Any, expected: Tensor) -> None:
        """A step that prepares its input itself would make the monitor's passes silently wrong."""
        try:
            with self._isolated():
                found = self._capture(self._new_collector(), batch).output
        except Exception as error:
            raise UnmeasurableError(f"{explain(error)}; {NEEDS_FORWARD_FN}") from error
        tolerance = max(1e-3, 8 * rounding_of(expected.dtype)) * expected.float().norm()
        if found is None or not (found.excerpt.float() - expected.float()).norm() <= tolerance:
            raise UnmeasurableError(
                f"calling the model gives another output than the step's; {NEEDS_FORWARD_FN}"
            )

    def samples_of(self, option: str) -> tuple[Samples | None, int | None]:
        """The samples of an option's fixed subset, and the size of the data that it is from."""
        if getattr(self._options, option) is None:
            return None, None
        with self.optional(f"`{option}`"):
            subset, collector = self._run.subset(option, self._host), self._new_collector()
            with self._isolated(), subset.reading() as loader:
                for batch in loader:
                    self._capture(collector, self._host.prepare_batch(batch))
                    if subset.is_stream and collector.n >= self._options.max_samples:
                        break
            if collector.n == 0:
                raise UnmeasurableError("the loader gave no samples")
            if subset.is_stream:
                text = f"`{option}` is a stream: its first samples are used"
                self.notes.append(Note(Code.SAMPLES, text))
            return collector.samples(), subset.source_size
        return None, None

    def jacobians(self, batch: Any, count: int, ranks: int) -> dict[str, float | str]:
        if ranks == 1 and count < JACOBIAN_SAMPLES:
            text = f"the Jacobians are those of the first batch's {count} samples"
            self.notes.append(Note(Code.SAMPLES, text))
        with self.optional("Jacobians"), self._isolated():
            # A rank without such a sample still runs the model, as the others do.
            return largest_jacobians(
                self._run.selection, self._plan, self._forward, batch, max(count, 1)
            )
        return {}
