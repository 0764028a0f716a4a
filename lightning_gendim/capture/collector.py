"""Collects the samples of one pass over a loader, one batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gendim.bound.losses import LOSSES as LOSS_TABLE
from lightning_gendim.capture.discovery import Discovery
from lightning_gendim.capture.hooks import Call, Observer, Watch, needing_a_wrapper
from lightning_gendim.capture.labels import fetch_labels, read_labels, to_logits
from lightning_gendim.capture.layouts import BatchSize, is_sequence_first
from lightning_gendim.capture.masks import MaskFinder, may_reveal_padding
from lightning_gendim.capture.naming import ROOT, CallKey, Selection
from lightning_gendim.capture.plan import Plan, RowPlan
from lightning_gendim.capture.reducing import Taken, Taker
from lightning_gendim.capture.samples import LABELLED, LABELS, LOSSES, RowInfo, Samples, Tally
from lightning_gendim.capture.sampling import Admission, Numbering, Reservoir
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.capture.structures import leaves, map_tensors
from lightning_gendim.capture.tracing import Tracer
from lightning_gendim.diagnostics import UnmeasurableError, explain
from lightning_gendim.options import Options
from lightning_gendim.precision import rounding_of, to_float64

_NO_MASK = "no padding mask was found, so every token counts"


class _PlannedTakes(Observer):
    def __init__(self, plan: Plan, taker: Taker, keeps_any: bool) -> None:
        self.taken: dict[CallKey, Taken | str] = {}
        self.outputs: dict[CallKey, Any] = {}
        self._layouts = {r.key: r.layout for r in plan.rows[:-1] if r.layout and keeps_any}
        self._output, self._taker = plan.output, taker

    def exit(self, call: Call, output: Any) -> None:
        layout = self._output.layout
        if call.key == self._output.key and layout:
            self.outputs[call.key] = map_tensors(
                output, lambda path, t: t.detach().clone() if path == layout.path else t
            )
        if call.key in self._layouts:
            try:
                self.taken[call.key] = self._taker.take(call, output, self._layouts[call.key])
            except Exception as error:
                self.taken[call.key] = explain(error)


class _CallIndex(Observer):
    def __init__(self) -> None:
        self.calls: dict[CallKey, Call] = {}

    def exit(self, call: Call, output: Any) -> None:
        self.calls[call.key] = call


class Collector:
    """Call `open` before the step and `close` after it. Without a plan, it makes one."""

    def __init__(
        self,
        selection: Selection,
        options: Options,
        plan: Plan | None,
        numbering: Numbering | None = None,
        announced_batch_size: int | None = None,
    ) -> None:
        self.plan = plan
        self.n = 0
        self.reservoir = Reservoir(options.max_samples, options.seed)
        self.latest_output: Tensor | None = None
        self.latest_positions = np.empty(0, dtype=np.int64)
        self._selection, self._options = selection, options
        self._numbering = numbering or Numbering()
        self._announced = announced_batch_size
        self._wrapped = needing_a_wrapper(selection.modules)
        self._sketcher = Sketcher(options.seed)
        self._watched: dict[str, nn.Module] | None = None
        self._dealt = 0
        self._rows: dict[str, RowInfo] = {}
        self._tally: Tally | None = None
        self._label_problem = ""
        self._open: Iterator[None] | None = None
        self._watch: Watch | None = None

    def open(self, batch: Any, tracer: Tracer | None = None) -> None:
        self._open = self._capture(batch, tracer)
        next(self._open)

    def close(self) -> None:
        capture, self._open = self._open, None
        if capture is not None:
            next(capture, None)

    def abandon(self) -> None:
        self._open = None
        if self._watch is not None:
            self._watch.close()

    @contextmanager
    def capturing(self, batch: Any) -> Iterator[None]:
        try:
            self.open(batch)
            yield
            self.close()
        finally:
            self.abandon()

    def _capture(self, batch: Any, tracer: Tracer | None) -> Iterator[None]:
        """Pauses once, while the step runs."""
        plan, model = self.plan, self._selection.modules[ROOT]
        sizing = (
            plan.batch_size
            if plan
            else BatchSize.find(batch, is_sequence_first(model), self._announced)
        )
        size = sizing.of(batch)
        positions = self._numbering.positions(self._dealt, size)
        admission = self.reservoir.admit(positions, size)
        for _, tensor in leaves(batch):  # so that no hook has to copy from the host
            admission.on(tensor.device)
        masks, index = MaskFinder(batch, size), _CallIndex()
        taker = Taker(admission, self._sketcher, masks)
        takes: Discovery | _PlannedTakes
        if plan is None:
            tracer = tracer or Tracer(model, batch)
            takes = Discovery(self._selection, self._options, tracer, taker, size)
        else:
            takes = _PlannedTakes(plan, taker, admission.count > 0)
        self._watch = watch = Watch(
            self._modules_to_watch(tracer is not None),
            self._wrapped,
            [*filter(None, [tracer]), masks, index, takes],
            tracer.recorder.deaf if tracer else nullcontext,
        )
        if tracer:
            tracer.record_during(watch)
        yield
        watch.close()
        self._watch = None
        if watch.failure:
            raise watch.failure
        self._dealt += size
        if isinstance(takes, Discovery):
            self.plan = takes.plan(batch, sizing)
        self.latest_positions = positions
        if len(positions):
            self._store_output(batch, takes.outputs, index, taker, admission)
            self._store_hidden(takes.taken, taker, admission)
            self.n += len(positions)

    def _modules_to_watch(self, tracing: bool) -> dict[str, nn.Module]:
        modules = self._selection.modules
        if self.plan is None:
            return modules
        if self._watched is None:
            names = {row.key[0] for row in self.plan.rows}
            pools = any(row.layout and row.layout.token_axis for row in self.plan.rows)
            self._watched = {
                name: module
                for name, module in modules.items()
                if name in names or (pools and may_reveal_padding(module))
            }
        # The graph is the same as on the first batch only if every module is watched again.
        return modules if tracing else self._watched

    def _store_output(
        self,
        batch: Any,
        outputs: dict[CallKey, Any],
        index: _CallIndex,
        taker: Taker,
        admission: Admission,
    ) -> None:
        assert self.plan is not None and self.plan.output.layout is not None
        row, layout, task = self.plan.output, self.plan.output.layout, self.plan.task
        if row.key not in outputs:
            raise UnmeasurableError(
                f"the output module {row.key[0]!r} did not run in every batch; pass `output`"
            )
        call = index.calls[row.key]
        tensor, _ = taker.batch_first(outputs[row.key], layout)
        self.latest_output = tensor
        rounding = rounding_of(tensor.dtype)
        if task.link:
            tensor = to_logits(tensor.reshape(len(tensor), -1), task.link)
        if layout.pooled and not task.link:
            taken = taker.take(call, outputs[row.key], layout)
        else:
            taken = taker.take_vectors(call, tensor, layout, rounding)
        self._store_row(row, taken, taker, admission)
        if task.loss != "none" and not self._label_problem:
            try:
                self._store_labels(batch, to_float64(tensor.reshape(len(tensor), -1)), admission)
            except Exception as error:
                self._label_problem = explain(error)

    def _store_labels(self, batch: Any, outputs: Tensor, admission: Admission) -> None:
        assert self.plan is not None
        task = self.plan.task
        labels, labelled, invalid = read_labels(fetch_labels(batch, task.targets), task, outputs)
        if self._tally is None:
            loss = LOSS_TABLE[task.loss]
            self._tally = Tally(
                loss, self._options.loss_clip or loss.default_clip(outputs.shape[1])
            )
        losses = self._tally.add(outputs, labels, labelled, invalid, len(self.latest_positions))
        for column, values in ((LABELS, labels), (LABELLED, labelled), (LOSSES, losses)):
            self.reservoir.write(column, admission, admission.pick(values))

    def _store_hidden(
        self, taken: dict[CallKey, Taken | str], taker: Taker, admission: Admission
    ) -> None:
        assert self.plan is not None
        for row in self.plan.rows[:-1] if admission.count else ():
            missing = row.problem or "it did not run in every batch; leave it out of `layers`"
            self._store_row(row, taken.get(row.key, missing), taker, admission)

    def _store_row(
        self, row: RowPlan, taken: Taken | str, taker: Taker, admission: Admission
    ) -> None:
        assert self.plan is not None
        info = self._rows.get(row.name)
        if info and info.problem:
            return
        try:
            if isinstance(taken, str):
                raise UnmeasurableError(taken)
            if info and info.width != taken.width:
                raise UnmeasurableError(
                    "its size differs between batches; pool it, with `reduce='mean'` for example"
                )
            vectors, unmasked = taker.vectors(taken, self.plan.sequence_first)
            self.reservoir.write(row.name, admission, vectors)
            masked_before = info is not None and not info.notes
            notes = (_NO_MASK,) if unmasked and not masked_before else ()
            self._rows[row.name] = RowInfo(taken.width, taken.rounding, notes)
        except Exception as error:
            self._rows[row.name] = RowInfo(problem=explain(error))
            self.reservoir.columns.pop(row.name, None)

    def samples(self) -> Samples:
        assert self.plan is not None
        order = torch.from_numpy(np.argsort(self.reservoir.keys))
        rows = {row.name: self._rows.get(row.name, RowInfo()) for row in self.plan.rows}
        samples = Samples(self.n, order, self.reservoir.columns, rows, self.plan.task.loss)
        if self._tally is not None:
            samples = replace(samples, totals=self._tally.totals(), loss_clip=self._tally.clip)
        samples.label_problem = self._label_problem
        if samples.totals.invalid:
            samples.label_problem = (
                f"some labels are out of range for {samples.loss}; pass `targets` or `loss`"
            )
        return samples
