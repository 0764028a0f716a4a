"""Collects the samples of one pass over a loader, one batch at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.precision import widest_float
from lightning_gendim.capture.batch import CapturedBatch, OpenBatch, Output, PlannedRows, Sampler
from lightning_gendim.capture.columns import has_own_pages
from lightning_gendim.capture.label_store import LabelStore
from lightning_gendim.capture.reducing import Activation
from lightning_gendim.capture.samples import RowInfo, Samples, Totals
from lightning_gendim.capture.sampling import Admission
from lightning_gendim.planning.plan import Plan, RowPlan
from lightning_gendim.planning.task import fetch_labels

_MISSING = "it did not run in every batch; leave it out of `layers`"


class Collector:
    """Stores what a plan asks for: `open` a batch, run its step under hooks, then `add` it."""

    def __init__(self, plan: Plan, sampler: Sampler, loss_clip: float | None) -> None:
        self.plan = plan
        self.n = 0
        self._sampler, self._reservoir, self._loss_clip = sampler, sampler.reservoir, loss_clip
        self._checksum: Tensor | None = None
        self._rows: dict[str, RowInfo] = {}
        self._labels: LabelStore | None = None
        self._label_problem = ""

    def open(self, batch: Any) -> PlannedRows:
        opened = self._sampler.open(batch, self.plan.batch_size.of(batch))
        return PlannedRows(self.plan, opened, partial(self._store_now, opened.admission))

    def add(self, captured: CapturedBatch) -> None:
        opened = captured.opened
        if len(opened.positions) == 0:
            return
        if captured.output is None:
            name = self.plan.output.key[0]
            raise UnmeasurableError(
                f"the output module {name!r} did not run in every batch; pass `output`"
            )
        self._store_output(captured.output, opened)
        if opened.admission.count:
            for row in self.plan.hidden:
                self._store_row(row, captured.rows.get(row.key, row.problem or _MISSING), opened)
        self.n += len(opened.positions)

    def _store_output(self, output: Output, opened: OpenBatch) -> None:
        if self._sampler.numbering.may_repeat:
            values = widest_float(output.excerpt)
            sums = torch.stack([values.sum(), values.abs().sum(), values.square().sum()])
            if self._checksum is not None:
                sums += self._checksum
            self._checksum = sums
        self._store_row(self.plan.output, output.row, opened)
        if output.predictions is None or self._label_problem:
            return
        task, width = self.plan.task, output.predictions.shape[1]
        with self._reading_labels():
            if self._labels is None:
                self._labels = LabelStore(task, width, self._loss_clip, self._reservoir)
            labels = fetch_labels(opened.batch, task.targets)
            self._labels.add(output.predictions, labels, opened.admission, len(opened.positions))

    @contextmanager
    def _reading_labels(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._label_problem = explain(error)

    def _store_now(self, admission: Admission, name: str, activation: Activation) -> bool:
        """Inside the hook: a large row that waited for the step's end would fragment the heap."""
        column = self._reservoir.columns.get(name)
        if column is None or not has_own_pages(column):
            return False
        if activation.awaits_mask or activation.width != self._rows[name].width:
            return False
        try:
            self._reservoir.write(name, admission, activation.values)
        except RuntimeError:  # inside a `torch.func` transform, or outside inference mode
            return False
        return True

    def _store_row(
        self, row: RowPlan, activation: Activation | str | None, opened: OpenBatch
    ) -> None:
        info = self._rows.get(row.name)
        if activation is None or (info and info.problem):
            return
        try:
            if isinstance(activation, str):
                raise UnmeasurableError(activation)
            if info and info.width != activation.width:
                raise UnmeasurableError(
                    "its size differs between batches; pool it, with `reduce='mean'` for example"
                )
            vectors, unmasked = opened.reader.vectors(activation, self.plan.sequence_first)
            self._reservoir.write(row.name, opened.admission, vectors)
            always_unmasked = unmasked and (info is None or info.unmasked)
            self._rows[row.name] = RowInfo(activation.width, activation.rounding, always_unmasked)
        except Exception as error:
            self._rows[row.name] = RowInfo(problem=explain(error))
            self._reservoir.drop(row.name)

    def samples(self) -> Samples:
        loss, totals, clip, checksum = self.plan.task.loss, Totals(), None, None
        if self._labels is not None:
            with self._reading_labels():
                self._labels.flush()
            totals, clip = self._labels.tally.totals(), self._labels.tally.clip
        problem = self._label_problem
        if totals.invalid:
            problem = f"some labels are out of range for {loss}; pass `targets` or `loss`"
        if self._checksum is not None:
            checksum = tuple(self._checksum.tolist())
        rows = {row.name: self._rows.get(row.name, RowInfo()) for row in self.plan.rows}
        keys, columns = self._reservoir.keys, self._reservoir.columns
        return Samples(self.n, keys, columns, rows, loss, totals, clip, problem, checksum)
