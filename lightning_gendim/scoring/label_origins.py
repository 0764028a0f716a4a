"""Where in the batch each scored label comes from.

Each value of a batch tensor gets a tag, and the step's operations on its labels are run again on
the tags. Tags lie far above any label, so padding that the step adds has none.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.tracing.graph import Node, Weight, lineage
from lightning_gendim.tracing.kept_tensors import ValueKeeper
from lightning_gendim.tracing.operations import COPIES, MOVES, RESHAPES
from lightning_gendim.tracing.rerun import rerun

_FIRST_TAG = 2**32


def root_of(labels: Node | Weight) -> Node | None:
    """The batch's tensor that the labels are made from."""
    if isinstance(labels, Weight):
        return None
    *_, root = lineage(labels, lambda _: True)
    if root.source is not None:
        return root
    return next(map(root_of, _in_the_batch(labels)), None)


def _in_the_batch(node: Node) -> list[Node]:
    return [step for step in history_of(node) if step.source is not None]


def history_of(node: Node) -> list[Node]:
    """The node and all that it depends on, first parents first."""
    found, pending = dict[Node, None](), [node]
    while pending:
        step = pending.pop()
        if step not in found:
            found[step] = None
            pending += reversed(step.parents)
    return list(found)


def sources_of(node: Node | Weight) -> frozenset[KeyPath]:
    """The places in the batch that a tensor depends on."""
    if isinstance(node, Weight):
        return frozenset()
    return frozenset(step.source for step in _in_the_batch(node) if step.source is not None)


def trace_back(
    labels: Node | Weight, numbers: Callable[[Node], Tensor], values: ValueKeeper
) -> Tensor:
    """For each label, the number of the value that it is made from; negative for padding.

    `numbers` gives those of a batch's tensor, in its shape.
    """
    return _Tags(numbers, values, values[labels].device).of(labels) - _FIRST_TAG


class _Tags:
    """The tags of each tensor on the labels' way."""

    def __init__(
        self, numbers: Callable[[Node], Tensor], values: ValueKeeper, device: torch.device
    ) -> None:
        self._numbers, self._values, self._device = numbers, values, device
        self._known: dict[Node, Tensor] = {}

    def of(self, node: Node | Weight) -> Tensor:
        if isinstance(node, Weight) or root_of(node) is None:
            return torch.zeros(node.shape, dtype=torch.long, device=self._device)
        if node not in self._known:
            self._known[node] = self._compute(node)
        return self._known[node]

    def _compute(self, node: Node) -> Tensor:
        def tensor_for(argument: Node | Weight) -> Tensor:
            if argument in node.data_arguments:
                return self.of(argument)
            return self._values[argument]

        if node.source is not None:
            return self._numbers(node) + _FIRST_TAG
        if node.op in RESHAPES:
            return self.of(node.parents[0]).reshape(node.shape)
        if node.op in MOVES | COPIES and any(map(root_of, node.data_arguments)):
            return rerun(node, tensor_for)
        return _along_shared_axes(node, self.of)


def _along_shared_axes(node: Node, tags: Callable[[Node], Tensor]) -> Tensor:
    """Any other operation is taken to work within the leading axes that it leaves as they are."""

    def shared_axes(parent: Node) -> int:
        pairs = zip(parent.shape, node.shape, strict=False)
        same = [ours == theirs for ours, theirs in pairs]
        return [*same, False].index(False)

    parent = max(filter(root_of, node.parents), key=shared_axes)
    shared = shared_axes(parent)
    if parent.shape == node.shape:
        return tags(parent)
    if parent.size == 1 or (shared == 0 and len(node.shape) > len(parent.shape)):
        return tags(parent).expand(node.shape)
    if shared == 0:
        raise Failure(f"the labels cannot be followed through the step's `{node.op}`")
    leading = node.shape[:shared]
    first = tags(parent).reshape(*leading, math.prod(parent.shape[shared:]))[..., 0]
    return first.reshape(*leading, *[1] * (len(node.shape) - shared)).expand(node.shape)
