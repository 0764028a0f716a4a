"""Collects the samples of one pass over a loader, one batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.precision import widest_float
from lightning_gendim._support.structures import leaves
from lightning_gendim.capture.columns import has_own_pages
from lightning_gendim.capture.discovery import Discovery
from lightning_gendim.capture.label_store import LabelStore
from lightning_gendim.capture.labels import fetch_labels
from lightning_gendim.capture.masks import MaskFinder, may_reveal_padding
from lightning_gendim.capture.reducing import Taken, Taker
from lightning_gendim.capture.samples import RowInfo, Samples
from lightning_gendim.capture.sampling import Admission, Numbering, Reservoir
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.capture.takes import PlannedTakes, TakenOutput, take_output
from lightning_gendim.options import Options
from lightning_gendim.planning.layouts import BatchSize, is_sequence_first
from lightning_gendim.planning.plan import Plan, RowPlan
from lightning_gendim.tracing.hooks import Watch, needing_a_wrapper
from lightning_gendim.tracing.naming import ROOT, Selection
from lightning_gendim.tracing.tracer import Tracer

_NO_MASK = "no padding mask was found, so every token counts"


class Collector:
    """Call `open` before the step and `close` after it. Without a plan, it makes one."""

    def __init__(
        self,
        selection: Selection,
        options: Options,
        plan: Plan | None,
        numbering: Numbering | None = None,
        announced_batch_size: int | None = None,
        in_step: Callable[[], bool] = lambda: True,
    ) -> None:
        self.plan = plan
        self.n = 0
        self.reservoir = Reservoir(options.max_samples, options.seed)
        self.latest_output: Tensor | None = None
        self.checksum: Tensor | None = None
        """Sums over all outputs, the same on ranks that read the same samples."""
        self.latest_positions = np.empty(0, dtype=np.int64)
        self._selection, self._options = selection, options
        self._numbering = numbering or Numbering()
        self._announced, self._in_step = announced_batch_size, in_step
        self._wrapped = needing_a_wrapper(selection.modules)
        self._sketcher = Sketcher(options.seed)
        self._watched: dict[str, nn.Module] | None = None
        self._dealt = self._batches = 0
        self._rows: dict[str, RowInfo] = {}
        self._labels: LabelStore | None = None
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
        positions = self._numbering.positions(self._dealt, size, self._batches)
        admission = self.reservoir.admit(positions, size)
        for _, tensor in leaves(batch):  # so that no hook has to copy from the host
            admission.on(tensor.device)
        masks = MaskFinder(batch, size)
        taker = Taker(admission, self._sketcher, masks)
        takes: Discovery | PlannedTakes
        if plan is None:
            tracer = tracer or Tracer(model, batch)
            takes = Discovery(self._selection, self._options, tracer, taker, size)
        else:
            store_now = partial(self._store_now, admission)
            takes = PlannedTakes(plan, taker, admission.count > 0, store_now)
        self._watch = watch = Watch(
            self._modules_to_watch(tracer is not None),
            self._wrapped,
            [*filter(None, [tracer, masks if plan is None or plan.pools_tokens else None]), takes],
            tracer.recorder.deaf if tracer else nullcontext,
            self._in_step,
        )
        if tracer:
            tracer.record_during(watch)
        yield
        watch.close()
        self._watch = None
        if watch.failure:
            raise watch.failure
        self._dealt += size
        self._batches += 1
        output: TakenOutput | None
        if isinstance(takes, Discovery):
            self.plan = takes.plan(batch, sizing)
            output = take_output(self.plan, taker, *takes.returned(self.plan.output.key))
        else:
            output = takes.output
        self.latest_positions = positions
        if len(positions):
            self._store_output(batch, output, taker, admission)
            self._store_hidden(takes, taker, admission)
            self.n += len(positions)

    def _modules_to_watch(self, tracing: bool) -> dict[str, nn.Module]:
        modules = self._selection.modules
        if self.plan is None:
            return modules
        if self._watched is None:
            names = {row.key[0] for row in self.plan.rows}
            self._watched = {
                name: module
                for name, module in modules.items()
                if name in names or (self.plan.pools_tokens and may_reveal_padding(module))
            }
        # The graph is the same as on the first batch only if every module is watched again.
        return modules if tracing else self._watched

    def _store_output(
        self, batch: Any, output: TakenOutput | None, taker: Taker, admission: Admission
    ) -> None:
        assert self.plan is not None
        if output is None:
            name = self.plan.output.key[0]
            raise UnmeasurableError(
                f"the output module {name!r} did not run in every batch; pass `output`"
            )
        self.latest_output = output.excerpt
        if self._numbering.may_repeat:
            values = widest_float(output.excerpt)
            sums = torch.stack([values.sum(), values.abs().sum(), values.square().sum()])
            self.checksum = sums if self.checksum is None else self.checksum + sums
        self._store_row(self.plan.output, output.row, taker, admission)
        if output.predictions is not None and not self._label_problem:
            task, predictions = self.plan.task, output.predictions
            with self._reading_labels():
                if self._labels is None:
                    clip = self._options.loss_clip
                    self._labels = LabelStore(task, predictions.shape[1], clip, self.reservoir)
                labels = fetch_labels(batch, task.targets)
                self._labels.add(predictions, labels, admission, len(self.latest_positions))

    @contextmanager
    def _reading_labels(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._label_problem = explain(error)

    def _store_now(self, admission: Admission, name: str, taken: Taken) -> bool:
        """Inside the hook: a large row that waited for the step's end would fragment the heap."""
        column = self.reservoir.columns.get(name)
        if column is None or not has_own_pages(column):
            return False
        if taken.awaits_mask or taken.width != self._rows[name].width:
            return False
        try:
            self.reservoir.write(name, admission, taken.values)
        except RuntimeError:  # inside a `torch.func` transform, or outside inference mode
            return False
        return True

    def _store_hidden(
        self, takes: Discovery | PlannedTakes, taker: Taker, admission: Admission
    ) -> None:
        assert self.plan is not None
        stored = takes.stored if isinstance(takes, PlannedTakes) else ()
        for row in self.plan.rows[:-1] if admission.count else ():
            missing = row.problem or "it did not run in every batch; leave it out of `layers`"
            if row.key not in stored:
                self._store_row(row, takes.taken.get(row.key, missing), taker, admission)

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
        if self._labels is not None:
            with self._reading_labels():
                self._labels.flush()
            tally = self._labels.tally
            samples = replace(samples, totals=tally.totals(), loss_clip=tally.clip)
        samples.label_problem = self._label_problem
        if samples.totals.invalid:
            samples.label_problem = (
                f"some labels are out of range for {samples.loss}; pass `targets` or `loss`"
            )
        return samples
