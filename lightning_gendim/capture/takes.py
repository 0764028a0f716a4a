"""Takes the planned rows of one batch, inside the hooks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gendim.capture.hooks import Call, Observer
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.naming import CallKey
from lightning_gendim.capture.plan import Plan
from lightning_gendim.capture.reducing import Taken, Taker
from lightning_gendim.diagnostics import explain
from lightning_gendim.precision import rounding_of

_EXCERPT_WIDTH = 64


@dataclass(frozen=True)
class TakenOutput:
    row: Taken
    predictions: Tensor | None
    """Of the whole batch. Label-free outputs can be huge, and need no such copy."""
    excerpt: Tensor
    """A few values of each sample, to tell whether two passes gave the same outputs."""


def take_output(plan: Plan, taker: Taker, call: Call, output: Any) -> TakenOutput:
    layout, task = plan.output.layout, plan.task
    assert layout is not None
    tensor, _ = taker.batch_first(output, layout)
    flat = tensor.reshape(len(tensor), -1)
    logits = to_logits(flat, task.link)
    if layout.pooled and not task.link:
        row = taker.take(call, output, layout)
    else:
        row = taker.take_vectors(call, logits, layout, rounding_of(tensor.dtype))
    excerpt = flat[:, :: max(1, flat.shape[1] // _EXCERPT_WIDTH)].clone()
    return TakenOutput(row, None if task.loss == "none" else logits.clone(), excerpt)


class PlannedTakes(Observer):
    def __init__(self, plan: Plan, taker: Taker, keeps_any: bool) -> None:
        self.taken: dict[CallKey, Taken | str] = {}
        self.output: TakenOutput | None = None
        self._layouts = {r.key: r.layout for r in plan.rows[:-1] if r.layout and keeps_any}
        self._plan, self._taker = plan, taker

    def exit(self, call: Call, output: Any) -> None:
        if call.key == self._plan.output.key:
            self.output = take_output(self._plan, self._taker, call, output)
        if call.key in self._layouts:
            try:
                self.taken[call.key] = self._taker.take(call, output, self._layouts[call.key])
            except Exception as error:
                self.taken[call.key] = explain(error)
