"""`Step`, which is what a rule returns for one operation, and helpers for writing rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.tracing.graph import Node, Weight

Gain = float | Callable[[NormCache], float]
"""A constant, or a function for it, so that no norm is computed for a tail without a constant."""


@dataclass(frozen=True)
class Step:
    """The result moves by at most the sum of gain times movement over `edges`."""

    edges: tuple[tuple[Node, Gain], ...]
    orthogonal: bool = False
    """The inputs land in separate places, so their squares add up."""


Rule = Callable[[Node], Step]


def through_input(node: Node, gain: Gain) -> Step:
    first = node.arg(0, "input")
    if not isinstance(first, Node):
        return Step(())
    return Step(((first, gain),))


def unbounded(node: Node, why: str) -> Failure:
    return Failure(f"`{node.op}` {why}")


def weight_of(node: Node, value: Any) -> Tensor:
    if not isinstance(value, Weight):
        raise unbounded(node, "multiplies values that both depend on the input")
    if value.tensor is None:
        raise unbounded(node, "has computed or gathered weights that were too large to keep")
    if type(value.tensor).__name__ not in ("Tensor", "Parameter", "Buffer"):
        raise unbounded(node, f"has sharded or quantized weights ({type(value.tensor).__name__})")
    return value.tensor


def largest_magnitude(node: Node, value: Any) -> Gain:
    if value is None:
        return 1.0
    if isinstance(value, int | float):
        return abs(float(value))
    tensor = weight_of(node, value)
    if tensor.is_floating_point():
        return lambda _: float(tensor.abs().max())
    return lambda _: float(tensor.long().abs().max())


def scaled(gain: Gain, factor: float) -> Gain:
    if callable(gain):
        return lambda cache: factor * gain(cache)
    return factor * gain


def copies(node: Node, parent: Node) -> float:
    """The gain of broadcasting `parent` to the shape of `node`."""
    return math.sqrt(math.prod(node.shape) / max(math.prod(parent.shape), 1))


def per_axis(value: Any, dimensions: int) -> tuple[int, ...]:
    """A size, stride or padding for each spatial axis, from one for all or one for each."""
    if not isinstance(value, tuple | list):
        return (value,) * dimensions
    if len(value) == 1:
        return tuple(value) * dimensions
    return tuple(value)
