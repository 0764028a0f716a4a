"""Forward passes that the monitor runs itself: training and reference data, and Jacobians."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.isolation import evaluation_mode, preserved_state, private_randomness
from lightning_gendim._support.precision import rounding_of
from lightning_gendim._support.structures import at, map_tensors
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.reducing import Layout
from lightning_gendim.capture.samples import Samples
from lightning_gendim.lipschitz.jacobian import differentiable, jacobian_norms
from lightning_gendim.options import Options
from lightning_gendim.pipeline.host import Host
from lightning_gendim.pipeline.subsets import FixedSubset
from lightning_gendim.planning.plan import Plan
from lightning_gendim.tracing.hooks import Call, Observer, Watch, needing_a_wrapper
from lightning_gendim.tracing.naming import ROOT, CallKey, Selection

JACOBIAN_SAMPLES = 16
_NEEDS_FORWARD_FN = "pass `forward_fn(module, batch)` that runs the model as the step does"


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


@dataclass(frozen=True)
class ExtraPasses:
    selection: Selection
    options: Options
    plan: Plan
    host: Host

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        model = self.selection.modules[ROOT]
        with (
            private_randomness(self.options.seed, self.host.device),
            evaluation_mode(model),
            preserved_state(model),
            torch.no_grad(),
        ):
            if hasattr(model, "log_dict"):  # a `forward` that logs would spoil the user's metrics
                vars(model).update(log=_log_nothing, log_dict=_log_nothing)
            yield

    def _forward(self, batch: Any) -> None:
        with self.host.precision():
            if self.options.forward_fn is None:
                self.plan.replay.run(self.selection.modules, batch)
            else:
                self.options.forward_fn(self.selection.modules[ROOT], batch)

    def _collect(self, batches: Iterable[Any], enough: float = float("inf")) -> Collector:
        collector = Collector(self.selection, self.options, self.plan)
        for shared in batches:
            batch = map_tensors(shared, lambda _, tensor: tensor.clone())  # may change in place
            with collector.capturing(batch):
                self._forward(batch)
            if collector.n >= enough:
                break
        return collector

    def check_default_forward(self, batch: Any, expected: Tensor) -> None:
        """A step that prepares its input itself would make the monitor's passes silently wrong."""
        if self.options.forward_fn is not None:
            return
        try:
            with self._isolated():
                found = self._collect([batch]).latest_output
        except Exception as error:
            raise UnmeasurableError(f"{explain(error)}; {_NEEDS_FORWARD_FN}") from error
        tolerance = max(1e-3, 8 * rounding_of(expected.dtype)) * expected.float().norm()
        if found is None or not (found.float() - expected.float()).norm() <= tolerance:
            raise UnmeasurableError(
                f"calling the model gives another output than the step's; {_NEEDS_FORWARD_FN}"
            )

    def samples_of(self, subset: FixedSubset) -> Samples:
        enough = self.options.max_samples if subset.is_stream else float("inf")
        with self._isolated(), subset.reading() as loader:
            collector = self._collect(map(self.host.prepare_batch, loader), enough)
        if collector.n == 0:
            raise UnmeasurableError("the loader gave no samples")
        return collector.samples()

    def jacobians(self, batch: Any, count: int) -> dict[str, float | str]:
        """For each hidden row, the largest norm over the first `count` samples, or a reason."""
        plan, size = self.plan, self.plan.batch_size.of(batch)
        if plan.output.layout is None or plan.output.layout.pooled:
            raise UnmeasurableError("the output is pooled")
        shifts = _Shifts(plan)

        def first_samples(_: object, tensor: Tensor) -> Tensor:
            can_cut = not plan.sequence_first and tensor.shape[:1] == (size,)
            return (tensor[:count] if can_cut else tensor).clone()  # no longer an inference tensor

        with self._isolated(), differentiable():
            modules = {row.key[0]: self.selection.modules[row.key[0]] for row in plan.rows}
            watch = Watch(modules, needing_a_wrapper(self.selection.modules), [shifts])
            try:
                batch = map_tensors(batch, first_samples)
                self._forward(batch)
            finally:
                watch.close()
            if watch.failure or shifts.output is None:
                raise watch.failure or UnmeasurableError(_NEEDS_FORWARD_FN)
            size = plan.batch_size.of(batch)
            outputs = shifts.output.movedim(plan.output.layout.batch_axis, 0)
            outputs = to_logits(
                outputs.reshape(size * plan.output.layout.views, -1), plan.task.link
            )
            return {
                row.name: shifts.largest_norm(row.key, outputs, count) for row in plan.rows[:-1]
            }


class _Shifts(Observer):
    """Adds a zero to each row's activation, to differentiate the output by."""

    def __init__(self, plan: Plan) -> None:
        self.output: Tensor | None = None
        self._plan = plan
        self._layouts = {row.key: row.layout for row in plan.rows[:-1]}
        self._shifts: dict[CallKey, Tensor] = {}

    def exit(self, call: Call, output: Any) -> Any:
        layout = self._layouts.get(call.key)
        if layout and layout.reduce in ("flatten", "mean"):
            output = map_tensors(
                output, lambda path, t: self._shifted(call, t, layout) if path == layout.path else t
            )
        if call.key == self._plan.output.key and self._plan.output.layout:
            self.output = at(output, self._plan.output.layout.path).clone()
        return output

    def _shifted(self, call: Call, activation: Tensor, layout: Layout) -> Tensor:
        if layout.token_axis and activation.ndim != 3:  # a packed sequence
            return activation
        shape = list(activation.movedim(layout.batch_axis, 0).shape)
        if layout.pooled:  # moving every position by the same vector moves their mean by it
            for axis in [layout.token_axis] if layout.token_axis else range(2, len(shape)):
                shape[axis] = 1
        shift = self._shifts[call.key] = activation.new_zeros(shape, requires_grad=True)
        return activation + shift.movedim(0, layout.batch_axis)

    def largest_norm(self, key: CallKey, outputs: Tensor, count: int) -> float | str:
        if key not in self._shifts:
            return "a Jacobian needs a dense activation that is flattened or averaged"
        try:
            return float(jacobian_norms(outputs, self._shifts[key])[:count].max())
        except Exception as error:
            return explain(error)
