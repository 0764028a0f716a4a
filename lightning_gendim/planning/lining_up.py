"""Whether a layer's samples, and its tokens or pixels, are those that were scored."""

from collections.abc import Callable, Collection, Sequence

from lightning_gendim.scoring.cells import index_by_axis
from lightning_gendim.tracing.graph import ATTENTION, Graph, Node, Weight
from lightning_gendim.tracing.operations import PERMUTATIONS, PICKS, names
from lightning_gendim.tracing.rerun import tensor_arguments

_READS_OTHER_SEQUENCES = names(
    f"{ATTENTION} scaled_dot_product_attention matmul einsum lstm gru rnn_tanh rnn_relu"
)
_POOLS = names("mean sum amax max")


def keeps_the_samples(graph: Graph, output: Node, prediction: Node, batch_axis: int) -> bool:
    """Whether row i of a prediction that the step has computed comes from row i of the output."""
    if not prediction.shape or output.shape[batch_axis : batch_axis + 1] != prediction.shape[:1]:
        return False
    if is_a_window(graph, output, prediction):
        return False
    size = prediction.shape[0]
    between = graph.descendants(output) & graph.ancestors(prediction)
    return not any(_may_reorder(node, size) for node in between - {output})


def is_a_window(graph: Graph, output: Node | None, prediction: Node) -> bool:
    """Whether the step pastes the output into a larger prediction, as sliding windows do.

    Such windows are not examples, even if a call happens to take as many of them.
    """
    if output is None or not 2 < len(output.shape) == len(prediction.shape):
        return False
    between = graph.descendants(output) & graph.ancestors(prediction) - {output}
    is_pasted = any(node.op in ("setitem", "a write through a view") for node in between)
    return is_pasted and output.shape[2:] != prediction.shape[2:]


def _may_reorder(node: Node, size: int) -> bool:
    if node.size > 1 and size not in node.shape[:2]:
        return True
    if node.op == "getitem" and isinstance(node.args[0], Node):
        by_axis = zip(node.args[0].shape[:2], index_by_axis(node), strict=False)
        return any(
            length == size and isinstance(item, Node | Weight | list) for length, item in by_axis
        )
    if node.op in ("index_select", "gather"):
        return bool(node.parents[0].shape[node.arg(1, "dim")] == size)
    return node.op in ("flip", "roll") and len(node.shape) <= 2


def is_reordered(node: Node, graph: Graph, output: Node, permutations: Collection[Node]) -> bool:
    """Whether the samples are permuted before `node`, and again between it and the output."""
    if len(permutations) < 2:
        return False
    tail = graph.descendants(node) & graph.ancestors(output) - {node}
    return not (graph.ancestors(node).isdisjoint(permutations) or tail.isdisjoint(permutations))


def permutations_of(graph: Graph, size: int, packings: Sequence[Node | Weight]) -> list[Node]:
    """The operations that permute `size` samples, but for torch's own around packed sequences."""
    found = []
    for node in graph.nodes:
        if node.op not in ("getitem", "index_select") or node.arg(0, "input") not in node.parents:
            continue
        indices = tensor_arguments((node.args[1:], node.kwargs))
        if node.shape == node.parents[0].shape and [tuple(i.shape) for i in indices] == [(size,)]:
            is_torchs = any(_are_one(indices[0], packing) for packing in packings)
            if not is_torchs:
                found.append(node)
    return found


def _are_one(first: Node | Weight, second: Node | Weight) -> bool:
    if isinstance(first, Weight) and isinstance(second, Weight):
        tensors = [weight.tensor for weight in (first, second) if weight.tensor is not None]
        return len(tensors) == 2 and tensors[0].data_ptr() == tensors[1].data_ptr()
    return first is second


def sharing_the_grid(graph: Graph, scores: Node, grid_axes: int) -> set[Node]:
    """The nodes from which some path to `scores` leaves every position in its place.

    With no grid the output's rows are tokens, and the path must keep their order in memory.
    """
    passes: Callable[[Node, Node], bool] = _keeps_pixels
    if grid_axes == 1:
        passes = _keeps_tokens
    elif grid_axes == 0:
        passes = _keeps_the_order
    found = {scores}
    for node in reversed(graph.nodes[: scores.index + 1]):
        if node in found:
            found.update(parent for parent in node.parents if passes(parent, node))
    return found


def _keeps_tokens(parent: Node, node: Node) -> bool:
    """Keys, values and initial states may come from another sequence, as an encoder's do."""
    if node.op in _READS_OTHER_SEQUENCES:
        return parent is node.parents[0]
    return node.op not in _POOLS


def _keeps_the_order(parent: Node, node: Node) -> bool:
    return _keeps_tokens(parent, node) and node.op not in PERMUTATIONS | PICKS


def _keeps_pixels(parent: Node, node: Node) -> bool:
    is_cropped = node.op in PICKS and node.shape[2:] != parent.shape[2:]
    return (
        min(len(parent.shape), len(node.shape)) > 2
        and not is_cropped
        and node.op not in PERMUTATIONS
    )
