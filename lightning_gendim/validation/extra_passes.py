"""Forward passes that the monitor runs itself: on extra data, and for Jacobians."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim._support.isolation import private_randomness
from lightning_gendim._support.precision import rounding_of
from lightning_gendim._support.snapshot import preserved_state
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.batch import CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Indices, Numbering
from lightning_gendim.planning.planner import PlanningResult
from lightning_gendim.planning.replay import NEEDS_FORWARD_FN, Replay
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.validation.extra_batches import (
    check_positions_compare,
    classes_in,
    shaped_like,
)
from lightning_gendim.validation.host import Host
from lightning_gendim.validation.jacobians import JACOBIAN_SAMPLES, largest_jacobians
from lightning_gendim.validation.run import MonitoredRun
from lightning_gendim.validation.steps import LaterStep, PlannedPass, modules_to_watch
from lightning_gendim.validation.subsets import FixedSubset


@dataclass(frozen=True)
class ExtraResults:
    """What the passes gave. Each that gave nothing has a note."""

    train: Samples | None = None
    reference: Samples | None = None
    training_size: int | None = None
    jacobians: dict[str, float | str] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    unlabeled: dict[str, Samples | Failure] = field(default_factory=dict)
    is_augmented: bool | None = None


@dataclass(frozen=True)
class FirstBatch:
    """The first held-out batch as it was before its step, and what that step made of it."""

    batch: Any
    positions: Indices
    excerpt: Tensor
    weights_were_swapped: bool
    labelled_share: float


def run_extra_passes(
    run: MonitoredRun, host: Host, planned: PlanningResult, first: FirstBatch, ranks: int
) -> ExtraResults:
    passes = _ExtraPasses(run, host, planned, first)
    train = reference = size = None
    jacobians: dict[str, float | str] = {}
    left_out = Failure("the monitor's own forward passes were left out")
    unlabeled: dict[str, Samples | Failure] = dict.fromkeys(run.options.unlabeled_sets, left_out)
    with passes.optional("the monitor's own forward passes"):
        is_in_doubt = planned.replay.arguments is None or first.weights_were_swapped
        if is_in_doubt and run.options.forward_fn is None:
            passes.check_default_forward(first.batch, first.excerpt)
        train, size = passes.samples_of("train_data")
        reference, _ = passes.samples_of("reference_data")
        unlabeled = {name: passes.unlabeled(name) for name in unlabeled}
        if run.options.lipschitz == "jacobian":
            jacobians = passes.jacobians(
                first.batch, int((first.positions < JACOBIAN_SAMPLES).sum()), ranks
            )
    return ExtraResults(
        train, reference, size, jacobians, tuple(passes.notes), unlabeled, passes.is_augmented
    )


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _ExtraPasses:
    """Runs the model, in the modes that its validation has set, so that it leaves no trace."""

    def __init__(
        self, run: MonitoredRun, host: Host, planned: PlanningResult, first: FirstBatch
    ) -> None:
        self.notes: list[Note] = []
        self.is_augmented: bool | None = None
        self._first = first
        self._run, self._options, self._host, self._plan = run, run.options, host, planned.plan
        self._replay, self._modules = planned.replay, modules_to_watch(run.selection, planned.plan)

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
            preserved_state(model),
            torch.no_grad(),
        ):
            if hasattr(model, "log_dict"):  # a `forward` that logs would spoil the user's metrics
                vars(model).update(log=_log_nothing, log_dict=_log_nothing)
            yield

    def _forward(self, batch: Any) -> Any:
        """What `forward_fn` returns, if there is one."""
        with self._host.precision():
            if self._options.forward_fn is not None:
                return self._options.forward_fn(self._run.model, batch)
            self._replay.run(self._run.selection.modules, batch)
        return None

    def _new_pass(self, replay: Replay, reads_labels: bool = True) -> PlannedPass:
        options = self._options
        sampler = Sampler(options.max_samples, options.seed, Numbering())
        collector = Collector(self._plan, sampler, options.loss_clip)
        return PlannedPass(
            collector,
            self._modules,
            self._run.selection.wrapped,
            options.scored,
            replay=replay,
            reads_labels=reads_labels,
        )

    def _capture(
        self, shared: PlannedPass, batch: Any, classes: Tensor | None = None
    ) -> CapturedBatch:
        batch = map_tensors(batch, lambda _, tensor: tensor.clone())  # it may change in place
        step = LaterStep(shared, batch)
        returned = None
        try:
            returned = self._forward(batch)
        except Exception:  # without labels, `forward_fn` may fail in its loss
            if shared.reads_labels or not step.has_an_output:
                raise
        finally:
            step.watch.close()
        with self._host.precision():
            captured = step.finish(returned)
        if classes is not None and len(classes) == captured.size:
            captured = replace(captured, classes=classes)
        shared.collector.add(captured)
        return captured

    def _replay_for(self, option: str) -> Replay:
        """A mask that picks the held-out samples would pick them in a training batch too."""
        task = self._plan.task
        is_by_token = task.has_positions and self._plan.examples.form != "graphs"
        if option != "train_data" or not task.masks or is_by_token:
            return self._replay
        if self._options.forward_fn is None:
            raise Failure(
                "the step chooses its samples by a mask, and which are for training is not known; "
                "pass `forward_fn(module, batch)` that computes the training loss"
            )
        return replace(self._replay, results=())

    def check_default_forward(self, batch: Any, expected: Tensor) -> None:
        """A step that prepares its input itself would make the monitor's passes silently wrong."""
        try:
            with self._isolated():
                found = self._capture(self._new_pass(self._replay), batch).excerpt
        except Exception as error:
            raise Failure(f"{explain(error)}; {NEEDS_FORWARD_FN}") from error
        tolerance = max(1e-3, 8 * rounding_of(expected.dtype)) * expected.float().norm()
        is_alike = found is not None and found.shape == expected.shape
        if (
            found is None
            or not is_alike
            or not (found.float() - expected.float()).norm() <= tolerance
        ):
            raise Failure(
                f"calling the model gives another output than the step's; {NEEDS_FORWARD_FN}"
            )

    def _read(self, name: str, subset: FixedSubset, shared: PlannedPass) -> Samples:
        collector = shared.collector
        hides_labels = not shared.reads_labels and self._options.forward_fn is None
        with self._isolated(), subset.reading() as loader:
            for batch in loader:
                classes = None
                if shared.reads_labels:
                    classes = classes_in(batch, self._plan, self._options)
                batch = shaped_like(batch, self._first.batch, hides_labels=hides_labels)
                self._capture(shared, self._host.prepare_batch(batch), classes)
                if subset.is_stream and collector.n >= self._options.max_samples:
                    break
        if collector.n == 0:
            raise Failure("the loader gave no samples")
        if subset.is_stream:
            self.notes.append(Note(Code.SAMPLES, f"{name} is a stream: its first samples are used"))
        samples = collector.samples()
        if len(samples) == 0:
            raise Failure(samples.label_problem or "it has no labelled sample")
        return samples

    def samples_of(self, option: str) -> tuple[Samples | None, int | None]:
        """The samples of an option's fixed subset, and the size of the data that it is from."""
        source, name = getattr(self._options, option), f"`{option}`"
        if source is None:
            return None, None
        with self.optional(name):
            subset = self._run.subset(name, source, self._host)
            shared = self._new_pass(self._replay_for(option))
            samples = self._read(name, subset, shared)
            if option == "train_data":
                with private_randomness(self._options.seed, self._host.device):
                    self.is_augmented = subset.is_random
            if option == "train_data" and samples.label_problem:
                text = f"no gap: {samples.label_problem}"
                self.notes.append(Note(Code.EXTRA_PASS, text, warns=True, subject="gap"))
            return samples, subset.source_size
        return None, None

    def unlabeled(self, key: str) -> Samples | Failure:
        source, name = self._options.unlabeled_sets[key], f"the unlabelled set {key!r}"
        try:
            check_positions_compare(self._first.labelled_share)
            subset = self._run.subset(name, source, self._host)
            return self._read(name, subset, self._new_pass(self._replay, False))
        except Failure as error:
            return Failure(str(error))
        except Exception as error:
            return Failure(
                f"it could not be run through the model ({explain(error)}); its batches must be "
                "like the held-out ones, with or without their labels"
            )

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
