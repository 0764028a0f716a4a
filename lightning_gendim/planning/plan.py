"""What to capture in every batch of a run. It is made once, from the first batch."""

from dataclasses import dataclass
from functools import cached_property

from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.layout_finding import BatchSize
from lightning_gendim.planning.replay import Replay
from lightning_gendim.planning.task import Task
from lightning_gendim.results.notes import Note
from lightning_gendim.tracing.graph import Node
from lightning_gendim.tracing.naming import CallKey
from lightning_gendim.tracing.tracer import Tracer


@dataclass(frozen=True)
class RowPlan:
    """Which call makes a row, and how to read its result."""

    name: str
    key: CallKey
    layout: Layout | None
    """None if the row cannot be captured; `problem` then says why."""
    problem: str = ""
    aliases_output: bool = False

    @property
    def pooled(self) -> bool:
        return self.layout is not None and self.layout.pooled

    def node(self, tracer: Tracer) -> Node | None:
        """The row's tensor in a recorded batch."""
        if self.layout is None:
            return None
        return tracer.node(self.key, self.layout.path)


@dataclass(frozen=True)
class Plan:
    """The rows, the task and the way to call the model again."""

    rows: tuple[RowPlan, ...]
    """In execution order, the output last."""
    task: Task
    batch_size: BatchSize
    sequence_first: bool
    replay: Replay
    notes: tuple[Note, ...] = ()

    @property
    def hidden(self) -> tuple[RowPlan, ...]:
        return self.rows[:-1]

    @property
    def output(self) -> RowPlan:
        return self.rows[-1]

    @cached_property
    def pools_tokens(self) -> bool:
        return any(row.layout and row.layout.token_axis is not None for row in self.rows)
