"""Takes the planned rows of one batch, inside the hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gendim.capture.hooks import Call, Observer
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.naming import CallKey
from lightning_gendim.capture.plan import Plan, RowPlan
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
    """Hands each finished hidden row to `store` at once: held, it would fragment the heap."""

    def __init__(
        self, plan: Plan, taker: Taker, store: Callable[[RowPlan, Taken], None] | None
    ) -> None:
        self.taken: dict[CallKey, Taken | str | None] = {}
        """What is left to store; None if the row is stored already."""
        self.output: TakenOutput | None = None
        self._rows = {row.key: row for row in plan.rows[:-1]}
        self._plan, self._taker, self._store = plan, taker, store

    def exit(self, call: Call, output: Any) -> None:
        if call.key == self._plan.output.key:
            self.output = take_output(self._plan, self._taker, call, output)
        row = self._rows.get(call.key)
        if self._store is None or row is None or row.layout is None:
            return
        try:
            taken = self._taker.take(call, output, row.layout)
        except Exception as error:
            self.taken[call.key] = explain(error)
            return
        self.taken[call.key] = taken if taken.awaits_mask else None
        if not taken.awaits_mask:
            self._store(row, taken)
