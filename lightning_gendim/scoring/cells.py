"""Which value of the model's output each scored prediction is.

The step's own slices, reshapes and masks are run again on the output's indices. A class axis has
size 1 among those, so a large vocabulary costs nothing.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim.scoring.comparisons import (
    CHOICES,
    FORMS_OF_SCORES,
    THRESHOLDS,
    VIEWS,
    Comparison,
    Form,
    before_optional_sigmoid,
)
from lightning_gendim.tracing.graph import Node, Weight
from lightning_gendim.tracing.kept_tensors import ValueKeeper
from lightning_gendim.tracing.operations import CLAMPS, MOVES, RESHAPES, names
from lightning_gendim.tracing.rerun import rerun


class NotTheOutputError(Failure):
    """The prediction is something else than the output's own values."""

    def __init__(self, node: Node) -> None:
        super().__init__(f"the step applies `{node.op}` to the output before it scores it")


@dataclass(frozen=True)
class Cells:
    """Indices in the shape of a tensor, but for the size 1 along its class axis."""

    indices: Tensor
    class_axis: int | None


def _passed_by(comparison: Comparison) -> frozenset[str]:
    """The operations after which the output is still the prediction."""
    if comparison.kind == "mse":
        return VIEWS
    passed = VIEWS | names("softmax log_softmax log")
    if comparison.kind == "binary_cross_entropy":
        passed = VIEWS | names("sigmoid")
    if comparison.form is Form.BY_HAND:
        passed |= FORMS_OF_SCORES
    if comparison.form is Form.ACCURACY:
        passed |= CHOICES | THRESHOLDS
    if comparison.node.op in ("nll_loss", "binary_cross_entropy"):  # it keeps a logarithm finite
        passed |= CLAMPS
    return passed


def _inputs(node: Node, passed: frozenset[str]) -> list[Node]:
    if "sigmoid" in passed and (before := before_optional_sigmoid(node)):
        return [before]
    found = [argument for argument in node.data_arguments if isinstance(argument, Node)]
    if node.op not in passed or not found or len(found) < len(node.data_arguments):
        raise NotTheOutputError(node)
    return found


def steps_from(outputs: Collection[Node], comparison: Comparison) -> list[Node]:
    """The outputs that the prediction consists of and all that follows them, in order."""
    passed, found, pending = _passed_by(comparison), set(), [comparison.prediction]
    while pending:
        node = pending.pop()
        if node not in found and node not in outputs:
            pending += _inputs(node, passed)
        found.add(node)
    return sorted(found, key=lambda node: node.index)


def cells_of(comparison: Comparison, outputs: Mapping[Node, Cells], values: ValueKeeper) -> Tensor:
    """The indices of the comparison's prediction."""
    known, passed = dict(outputs), _passed_by(comparison)
    for node in steps_from(outputs, comparison):
        if node not in known:
            known[node] = _after(node, _inputs(node, passed)[0], known, values)
    cells = known[comparison.prediction]
    if cells.class_axis != comparison.class_axis:
        raise NotTheOutputError(comparison.prediction)
    return cells.indices


def _after(node: Node, before: Node, known: Mapping[Node, Cells], values: ValueKeeper) -> Cells:
    cells = known[before]
    axis = cells.class_axis
    if node.op in MOVES:
        return _moved(node, before, known, values)
    if node.op in RESHAPES:
        return _reshaped(node, before, cells)
    if node.op in CHOICES | names("softmax log_softmax"):
        along = node.arg(1, "dim")
        if node.op == "topk":
            along = node.arg(2, "dim", -1)
        if along is None and len(before.shape) <= 2 and node.op not in CHOICES:
            along = -1
        if not isinstance(along, int) or along % len(before.shape) != axis:
            raise NotTheOutputError(node)
    if node.op == "topk":
        return Cells(cells.indices.expand(node.shape), None)
    if node.op in CHOICES:
        return Cells(cells.indices.reshape(node.shape), None)
    if node.shape != before.shape:
        raise NotTheOutputError(node)
    return cells


def _reshaped(node: Node, before: Node, cells: Cells) -> Cells:
    if cells.class_axis is None:
        return Cells(cells.indices.reshape(node.shape), None)
    classes, earlier = before.shape[cells.class_axis], math.prod(before.shape[: cells.class_axis])
    for axis, size in enumerate(node.shape):
        if size == classes and math.prod(node.shape[:axis]) == earlier:
            return Cells(
                cells.indices.reshape(*node.shape[:axis], 1, *node.shape[axis + 1 :]), axis
            )
    raise NotTheOutputError(node)


def _moved(node: Node, before: Node, known: Mapping[Node, Cells], values: ValueKeeper) -> Cells:
    axis = known[before].class_axis
    if axis is not None and _picks_among_classes(node, before, axis):
        raise NotTheOutputError(node)

    def tensor_for(argument: Node | Weight) -> Tensor:
        if isinstance(argument, Node) and argument in node.data_arguments:
            return known[argument].indices
        return values[argument]

    try:
        indices = rerun(node, tensor_for)
    except (IndexError, RuntimeError) as error:
        raise NotTheOutputError(node) from error
    if axis is None:
        return Cells(indices, None)
    shrunk = [i for i, size in enumerate(node.shape) if indices.shape[i : i + 1] != (size,)]
    if len(shrunk) != 1 or (indices.shape[shrunk[0]], node.shape[shrunk[0]]) != (
        1,
        before.shape[axis],
    ):
        raise NotTheOutputError(node)
    return Cells(indices, shrunk[0])


def _picks_among_classes(node: Node, before: Node, axis: int) -> bool:
    """Asked before the operation runs: on a GPU, an index out of range would end the process."""
    if node.op == "index_select":
        return bool(node.arg(1, "dim") % len(before.shape) == axis)
    if node.op != "getitem":
        return node.op == "masked_select"
    item = index_by_axis(node)[axis]
    classes = before.shape[axis]
    return not isinstance(item, slice) or item.indices(classes) != (0, classes, 1)


def index_by_axis(node: Node) -> list[object]:
    """What a `getitem` applies to each axis of its tensor."""
    items = node.args[1]
    if not isinstance(items, tuple):
        items = (items,)
    by_axis: list[object] = []
    for item in items:
        if isinstance(item, Node | Weight) and item.dtype == torch.bool:
            by_axis += [item] * len(item.shape)
        elif item is not None:
            by_axis.append(item)
    if not any(isinstance(item, EllipsisType) for item in by_axis):
        by_axis.append(...)
    at = next(i for i, item in enumerate(by_axis) if isinstance(item, EllipsisType))
    by_axis[at : at + 1] = [slice(None)] * (len(node.args[0].shape) - len(by_axis) + 1)
    return by_axis
