"""What to capture in every batch of a run. It is made once, from the first batch."""

from dataclasses import dataclass
from functools import cached_property

from lightning_gendim.capture.labels import Task
from lightning_gendim.capture.reducing import Layout
from lightning_gendim.planning.layouts import BatchSize
from lightning_gendim.planning.replay import Replay
from lightning_gendim.tracing.naming import CallKey


@dataclass(frozen=True)
class RowPlan:
    name: str
    key: CallKey
    layout: Layout | None
    """None if the row cannot be captured; `problem` then says why."""
    problem: str = ""
    aliases_output: bool = False


@dataclass(frozen=True)
class Plan:
    rows: tuple[RowPlan, ...]
    """In execution order, the output last."""
    task: Task
    batch_size: BatchSize
    sequence_first: bool
    replay: Replay
    problems: tuple[str, ...] = ()

    @property
    def output(self) -> RowPlan:
        return self.rows[-1]

    @cached_property
    def pools_tokens(self) -> bool:
        return any(row.layout and row.layout.token_axis is not None for row in self.rows)
