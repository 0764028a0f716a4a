"""Which of an unreduced loss's values the step goes on to count.

The way from the loss to its sum is run again on ones. A value counts if that sum has a gradient
in it, whatever form the mask takes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor

from lightning_gendim.scoring.comparisons import Comparison, Consumers
from lightning_gendim.tracing.graph import Node, Weight
from lightning_gendim.tracing.operations import MOVES, PICKS, RESHAPES, names
from lightning_gendim.tracing.rerun import rerun, tensor_arguments
from lightning_gendim.tracing.values import ValueKeeper

_SUMS = names("sum mean nansum nanmean dot matmul")
_NORMS = names("norm linalg_norm linalg_vector_norm")
_MASKINGS = names("mul and where masked_fill setitem dot matmul")
_MOST_WAYS = 256


@dataclass(frozen=True)
class Way:
    """The operations from a comparison's result towards one number."""

    nodes: tuple[Node, ...]

    def operands(self, values: ValueKeeper) -> list[Node | Weight]:
        """The tensors that mask or weigh the losses."""
        found = []
        for before, step in pairwise(self.nodes):
            if step.op in _MASKINGS | PICKS:
                others = tensor_arguments((step.args, step.kwargs))
                found += [x for x in others if x is not before and x in values]
        return found

    def selects(self, values: ValueKeeper) -> bool:
        drops = any(step.op in PICKS | {"setitem"} for step in self.nodes[1:])
        return drops or bool(self.operands(values))

    def reweighs_by_the_model(self, values: ValueKeeper) -> bool:
        """As a focal loss does."""
        return any(
            step.op == "mul" and any(p is not before and p not in values for p in step.parents)
            for before, step in pairwise(self.nodes)
        )


def ways_of(comparison: Comparison, consumers: Consumers) -> list[Way]:
    """Those that end in one number, or if there are none, those that the step leaves unfinished."""
    start = comparison.node

    def continues(before: Node, step: Node) -> bool:
        if start.dtype.is_floating_point and not step.dtype.is_floating_point:
            return False
        if step.op in MOVES:
            return before in step.data_arguments
        return step.op in _SUMS | _NORMS | RESHAPES | _MASKINGS or step.shape == before.shape

    def extended(nodes: tuple[Node, ...]) -> Iterator[Way]:
        steps = [step for step in consumers[nodes[-1]] if continues(nodes[-1], step)]
        if not steps or (not nodes[-1].shape and len(nodes) > 1):
            yield Way(nodes)
            return
        for step in steps:
            yield from extended((*nodes, step))

    if not start.shape:
        return [Way((start,))]
    ways = list(islice(extended((start,)), _MOST_WAYS))
    return [way for way in ways if not way.nodes[-1].shape] or ways


def weights_of(way: Way, values: ValueKeeper, device: torch.device) -> Tensor:
    """What each value of the comparison's result adds to the way's end."""
    with torch.inference_mode(False), torch.enable_grad():
        ones = torch.ones(
            way.nodes[0].shape, dtype=torch.float32, device=device, requires_grad=True
        )
        value = ones
        for before, step in pairwise(way.nodes):
            value = _apply(step, before, value, values)
        return torch.autograd.grad(value.sum(), ones)[0]


def _apply(step: Node, before: Node, value: Tensor, values: ValueKeeper) -> Tensor:
    def tensor_for(argument: Node | Weight) -> Tensor:
        if argument is before:
            return value.clone()
        if argument not in values:
            return value.new_zeros(argument.shape)
        tensor = values[argument].clone()  # no longer an inference tensor
        if tensor.is_floating_point() or step.op in ("mul", "and", "dot", "matmul"):
            return tensor.to(value)
        return tensor

    if step.op in RESHAPES:
        return value.reshape(step.shape)
    if step.op in ("mul", "and"):
        factors = [x for x in tensor_arguments(step.args) if x is not before and x in values]
        for factor in factors:
            value = value * tensor_for(factor)
        return value.expand(step.shape)
    if step.op in _SUMS | _NORMS | _MASKINGS | MOVES:
        return rerun(step, tensor_for)
    return value
