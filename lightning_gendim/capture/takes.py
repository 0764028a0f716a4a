"""Takes the planned rows of one batch, inside the hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gendim._support.diagnostics import explain
from lightning_gendim._support.precision import rounding_of
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.reducing import Taken, Taker
from lightning_gendim.planning.plan import Plan
from lightning_gendim.tracing.hooks import Call, Observer
from lightning_gendim.tracing.naming import CallKey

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
    """`store_now` may store a hidden row at once, and says whether it has; the rest is `taken`."""

    def __init__(
        self, plan: Plan, taker: Taker, keeps_any: bool, store_now: Callable[[str, Taken], bool]
    ) -> None:
        self.taken: dict[CallKey, Taken | str] = {}
        self.stored: set[CallKey] = set()
        self.output: TakenOutput | None = None
        self._rows = {row.key: row for row in plan.rows[:-1] if keeps_any}
        self._plan, self._taker, self._store_now = plan, taker, store_now

    def exit(self, call: Call, output: Any) -> None:
        if call.key == self._plan.output.key:
            self.output = take_output(self._plan, self._taker, call, output)
        if (row := self._rows.get(call.key)) and row.layout:
            try:
                taken = self._taker.take(call, output, row.layout)
                if self._store_now(row.name, taken):
                    self.stored.add(call.key)
                else:
                    self.taken[call.key] = taken
            except Exception as error:
                self.taken[call.key] = explain(error)
