"""The plan of a loader's first batch, and the way to tap each of its rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.batch import CapturedBatch, Sampler
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.options import LayerPattern, Options
from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.plan import Plan
from lightning_gendim.probing.tap import Tap
from lightning_gendim.results.notes import Code
from lightning_gendim.results.records import INPUT, OUTPUT
from lightning_gendim.tracing.hooks import Call
from lightning_gendim.validation.standalone import Standalone, checked_options
from lightning_gendim.validation.steps import FirstStep


def options_for(layer: LayerPattern | None, options: dict[str, Any]) -> Options:
    """With `layer` among the rows. What would only run the model on other data is left out."""
    layers = options.pop("layers", None)
    checked = checked_options(layers, options)
    checked = replace(
        checked, train_data=None, reference_data=None, unlabeled_data=None, lipschitz="auto"
    )
    if layer is None:
        return checked
    if not isinstance(layer, str):
        raise ValueError(f"expected `layer` to be a layer's name, in quotes, received {layer!r}")
    if layer == INPUT:
        return replace(checked, layers=[OUTPUT], include_input=True)
    return replace(checked, layers=[layer], include_input=False)


@dataclass(frozen=True)
class TrialRun:
    """A batch as it was before the model ran on it, and what that run has shown."""

    batch: Any
    plan: Plan
    calls: dict[tuple[str, int], Call]
    samples: Samples
    captured: CapturedBatch

    @classmethod
    def of(cls, runner: Standalone, batches: Iterator[Any]) -> "TrialRun":
        batch, options = next(batches, None), runner.run.options
        if batch is None:
            raise Failure("the loader gave no samples")
        sampler = Sampler(options.max_samples, options.seed, runner.loader.numbering)
        used = copy_of(batch)
        step = FirstStep(
            runner.run.selection, options, runner.host, sampler, used, runner.loader.batch_size
        )
        try:
            returned = runner.forward(used)
        finally:
            step.watch.close()
        planned, captured = step.finish(returned)
        if planned is None:
            raise Failure("no module of the model ran")
        collector = Collector(planned.plan, sampler, None)
        collector.add(captured)
        calls = {key: traced.call for key, traced in step.tracer.calls.items()}
        return cls(batch, planned.plan, calls, collector.samples(), captured)

    def layer_named(self, layer: str) -> str:
        """A report may add `#0`, or call a shared module by its other name."""
        rows = [row.name for row in self.plan.hidden]
        if layer in self.samples.layers:
            rows = [layer]
        if len(rows) > 1:
            raise Failure(f"{layer!r} stands for several layers; choose one of {rows}")
        if not rows:
            reasons = [note.text for note in self.plan.notes if note.code is Code.LAYERS]
            raise Failure(f"{layer!r} gives no vectors: {'; '.join(reasons)}")
        if problem := self.samples.layers[rows[0]].problem:
            raise Failure(f"{layer!r} gives no vectors: {problem}")
        return rows[0]

    def tap(self, name: str) -> tuple[Tap, Call | None]:
        """And the call that returns the row; None for the input."""
        plan = self.plan
        if name == OUTPUT:
            return self._tap_of_the_output(), self.calls[plan.output.key]
        if name == INPUT and plan.parts.input is not None:
            layout, call = plan.parts.input.layout, None
        else:
            row = next(row for row in plan.hidden if row.name == name)
            layout, call = row.layout, self.calls[row.key]
        assert layout is not None
        return Tap(layout, plan.sequence_first, None, self._is_masked_later(name, layout)), call

    def _is_masked_later(self, name: str, layout: Layout) -> bool:
        activation = self.captured.layers[name][0]
        if isinstance(activation, str) or activation.call is None or activation.values.ndim < 3:
            return False
        opened, call, order = self.captured.opened, activation.call, list(self.calls)
        shape = opened.reader.rows_of(activation, layout), activation.values.shape[1]
        if layout.batch_axis != activation.layout.batch_axis:
            shape = shape[0], len(activation.values)
        mask = opened.masks.best(call, *shape, self.plan.sequence_first)
        if mask is None or mask.call is None or call in mask.call.enclosing():
            return False
        return activation.mask is None and order.index(mask.call.key) > order.index(call.key)

    def _tap_of_the_output(self) -> Tap:
        plan, layout, axes = self.plan, self.plan.output.layout, self.plan.task.arrangement
        if plan.task.by_position and axes.grid_axes and not plan.output.is_read_as_returned:
            layout = Layout("flatten", layout.path, layout.batch_axis, by_position=True)
            if axes.channel_axis == axes.ndim - 1:
                layout = replace(layout, token_axis=1)
        return Tap(layout, plan.sequence_first, plan.output_link)


def copy_of(batch: Any) -> Any:
    """The model may change a batch in place."""
    return map_tensors(batch, lambda _, tensor: tensor.clone())
