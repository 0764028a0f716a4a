"""The data flow of one recorded forward pass: shapes and weights, but no activations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

INPUT = "input"
UNTRACED = "a tensor of unknown origin"
ATTENTION = "attention"


@dataclass(eq=False)
class Weight:
    """A tensor that does not depend on the batch. `tensor` is None if it could not be kept."""

    tensor: Tensor | None
    shape: torch.Size


@dataclass(eq=False, repr=False)
class Node:
    """A tensor that depends on the batch, and the operation that made it."""

    index: int
    op: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    parents: tuple["Node", ...] = ()
    carries_features: bool = False
    """False for context: masks and token ids are not paths from the input to the output."""
    args: tuple[Any, ...] = ()
    """The call's arguments, with a Node or a Weight in place of each tensor."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: tuple[Any, ...] | None = None
    """For an input, its place in the batch."""

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)


@dataclass
class Graph:
    """Every tensor of one step that depends on its batch."""

    nodes: list[Node] = field(default_factory=list)
    """In execution order, which is a topological order."""
    escapes: list[Node] = field(default_factory=list)
    """Places where values left torch (`item`, `numpy`), so that their flow is unknown."""

    def ancestors(self, node: Node) -> set[Node]:
        """`node` and all that it depends on."""
        found = {node}
        for earlier in reversed(self.nodes[: node.index + 1]):
            if earlier in found:
                found.update(earlier.parents)
        return found

    def descendants(self, node: Node) -> set[Node]:
        """`node` and all that depends on it."""
        found = {node}
        for later in self.nodes[node.index + 1 :]:
            if not found.isdisjoint(later.parents):
                found.add(later)
        return found

    def cuts(self, output: Node) -> set[Node]:
        """The nodes that every path from the input to `output` crosses: no edge jumps them."""
        on_a_path, cuts = {output}, set()
        earliest_source = output.index
        for node in reversed(self.nodes[: output.index + 1]):
            if node not in on_a_path:
                continue
            if node.index <= earliest_source:
                cuts.add(node)
            sources = [parent for parent in node.parents if parent.carries_features]
            on_a_path.update(sources)
            earliest_source = min(earliest_source, min((s.index for s in sources), default=-1))
        return cuts


def lineage(node: Node, passes: Callable[[Node], bool]) -> Iterator[Node]:
    """`node`, then its first parent, and so on for as long as `passes` accepts the operation."""
    yield node
    while node.parents and passes(node):
        node = node.parents[0]
        yield node


def origin_of(node: Node, operations: frozenset[str]) -> Node:
    """Where `node`'s values were before a run of `operations`."""
    *_, origin = lineage(node, lambda step: step.op in operations)
    return origin
