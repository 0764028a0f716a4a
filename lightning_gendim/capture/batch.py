"""Reads the rows of one batch, inside the hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gendim._support.diagnostics import explain
from lightning_gendim._support.precision import rounding_of
from lightning_gendim._support.structures import leaves
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.masks import MaskFinder
from lightning_gendim.capture.reducing import Activation, ActivationReader
from lightning_gendim.capture.sampling import Admission, Indices, Numbering, Reservoir
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.survey import Survey
from lightning_gendim.tracing.hooks import Call, Observer
from lightning_gendim.tracing.naming import CallKey

_EXCERPT_WIDTH = 64


@dataclass(frozen=True)
class OpenBatch:
    """A batch whose step is about to run, and which of its samples are kept."""

    batch: Any
    positions: Indices
    """In the whole pass, without a sampler's padding."""
    admission: Admission
    masks: MaskFinder
    reader: ActivationReader


class Sampler:
    """Numbers the samples of a pass, and admits them to its reservoir."""

    def __init__(self, capacity: int, seed: int, numbering: Numbering) -> None:
        self.numbering = numbering
        self.reservoir = Reservoir(capacity, seed)
        self._sketcher = Sketcher(seed)
        self._samples = self._batches = 0

    def open(self, batch: Any, size: int) -> OpenBatch:
        positions = self.numbering.positions(self._samples, size, self._batches)
        self._samples += size
        self._batches += 1
        admission = self.reservoir.admit(positions, size)
        for _, tensor in leaves(batch):  # so that no hook has to copy from the host
            admission.on(tensor.device)
        masks = MaskFinder(batch, size)
        reader = ActivationReader(admission, self._sketcher, masks)
        return OpenBatch(batch, positions, admission, masks, reader)


@dataclass(frozen=True)
class Output:
    """What is kept of the output module's result."""

    row: Activation
    predictions: Tensor | None
    """Of the whole batch. Label-free outputs can be huge, and need no such copy."""
    excerpt: Tensor
    """A few values of each sample, to tell whether two passes gave the same outputs."""


@dataclass(frozen=True)
class CapturedBatch:
    """The rows of a batch whose step has run. A row is None if it is stored already."""

    opened: OpenBatch
    rows: dict[CallKey, Activation | str | None]
    output: Output | None


def _read_output(plan: Plan, opened: OpenBatch, call: Call, result: Any) -> Output:
    layout, task = plan.output.layout, plan.task
    assert layout is not None
    tensor, _ = layout.batch_first(result, opened.admission.batch_size)
    flat = tensor.reshape(len(tensor), -1)
    logits = to_logits(flat, task.link)
    if layout.pooled and not task.link:
        row = opened.reader.read(call, result, layout)
    else:
        row = opened.reader.read_vectors(call, logits, layout, rounding_of(tensor.dtype))
    excerpt = flat[:, :: max(1, flat.shape[1] // _EXCERPT_WIDTH)].clone()
    if task.loss == "none":
        return Output(row, None, excerpt)
    return Output(row, logits.clone(), excerpt)


class CandidateRows(Observer):
    """Reads whatever the survey, which is told of each call first, holds to be a possible row."""

    def __init__(self, survey: Survey, opened: OpenBatch) -> None:
        self._survey, self._opened = survey, opened
        self._rows: dict[CallKey, Activation | str | None] = {}

    @property
    def unreadable(self) -> dict[CallKey, str]:
        return {key: row for key, row in self._rows.items() if isinstance(row, str)}

    def exit(self, call: Call, output: Any) -> None:
        candidates = self._survey.candidates
        self._rows = {key: row for key, row in self._rows.items() if key in candidates}
        layout = candidates.get(call.key)
        if isinstance(layout, Layout):
            try:
                self._rows[call.key] = self._opened.reader.read(call, output, layout)
            except Exception as error:
                self._rows[call.key] = explain(error)

    def captured(self, plan: Plan) -> CapturedBatch:
        key = plan.output.key
        call, result = self._survey.tracer.calls[key].call, self._survey.outputs[key]
        rows = {row.key: self._rows[row.key] for row in plan.hidden if row.layout}
        return CapturedBatch(self._opened, rows, _read_output(plan, self._opened, call, result))


class PlannedRows(Observer):
    """Reads a plan's rows. `store_now` may store a hidden row at once, and says whether it has."""

    def __init__(
        self, plan: Plan, opened: OpenBatch, store_now: Callable[[str, Activation], bool]
    ) -> None:
        self.opened = opened
        self._plan, self._store_now = plan, store_now
        self._wanted = {row.key: row for row in plan.hidden}
        self._rows: dict[CallKey, Activation | str | None] = {}
        self._output: Output | None = None

    def exit(self, call: Call, output: Any) -> None:
        if call.key == self._plan.output.key:
            self._output = _read_output(self._plan, self.opened, call, output)
        row = self._wanted.get(call.key)
        if row is None or row.layout is None or self.opened.admission.count == 0:
            return
        try:
            activation = self.opened.reader.read(call, output, row.layout)
            self._rows[call.key] = activation
            if self._store_now(row.name, activation):
                self._rows[call.key] = None
        except Exception as error:
            self._rows[call.key] = explain(error)

    def captured(self) -> CapturedBatch:
        return CapturedBatch(self.opened, self._rows, self._output)
