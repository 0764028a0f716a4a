"""Chooses layers when the user names none: block outputs that are cuts, spread over the depth."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from lightning_gendim.lipschitz.rules import RULES
from lightning_gendim.tracing.graph import ATTENTION, Graph, Node, Weight, origin_of
from lightning_gendim.tracing.hooks import Call
from lightning_gendim.tracing.naming import AUTOMATIC_ROWS
from lightning_gendim.tracing.operations import (
    FEATURE_MAKERS,
    SAME_VALUES,
    TRANSPOSED_CONVOLUTIONS,
    names,
)
from lightning_gendim.tracing.tracer import TracedCall

_MIXING = FEATURE_MAKERS | TRANSPOSED_CONVOLUTIONS | names(f"{ATTENTION} matmul addmm einsum")


def repeated_modules(model: nn.Module) -> set[int]:
    """Ids of composite modules that stand in a list, or beside another of their class."""
    found = set()
    for parent in model.modules():
        classes = Counter(type(child) for child in parent.children())
        listed = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        for child in parent.children():
            if (listed or classes[type(child)] > 1) and any(True for _ in child.children()):
                found.add(id(child))
    return found


def merges_paths(nodes: Sequence[Node]) -> bool:
    return any(
        node.op == ATTENTION or sum(parent.carries_features for parent in set(node.parents)) > 1
        for node in nodes
    )


def is_reordered(node: Node, graph: Graph, output: Node | None, batch_size: int) -> bool:
    """Whether the samples are permuted before `node`, and again between it and the output."""
    permutations = [other for other in graph.nodes if _permutes(other, batch_size)]
    if output is None or len(permutations) < 2:
        return False
    tail = graph.descendants(node) & graph.ancestors(output) - {node}
    return not (graph.ancestors(node).isdisjoint(permutations) or tail.isdisjoint(permutations))


def _permutes(node: Node, batch_size: int) -> bool:
    if node.op not in ("getitem", "index_select") or node.arg(0, "input") not in node.parents:
        return False
    index = node.args[1] if node.op == "getitem" else node.arg(2, "index")
    items = index if isinstance(index, tuple) else (index,)
    tensors = [item for item in items if isinstance(item, Node | Weight)]
    same_shape = node.shape == node.parents[0].shape
    return same_shape and [tuple(item.shape) for item in tensors] == [(batch_size,)]


def choose_layers(
    candidates: Sequence[TracedCall], blocks: set[Call], graph: Graph, output: Node | None
) -> list[Call]:
    """`candidates` are in the order in which they returned."""
    if output is None:
        return _spread([traced.call for traced in candidates])
    depth = _mixing_depths(graph)
    for eligible in (graph.cuts(output), graph.ancestors(output)):
        # One layer a depth, so that a ReLU stands for the convolution and the norm before it.
        chosen: dict[tuple[int, bool], tuple[Node, Call]] = {}
        for traced in candidates:
            node = next((n for n in traced.outputs.values() if n in eligible), None)
            if node is None or not 0 < depth[node] < depth[output]:
                continue
            values, is_block = origin_of(node, SAME_VALUES), traced.call in blocks
            same_depth = (chosen.get((depth[node], flag)) for flag in (True, False))
            twin = next((other[1] for other in same_depth if other and other[0] is values), None)
            if is_block or twin is None or _is_better_name(traced.call, twin, blocks):
                chosen[depth[node], is_block] = (values, traced.call)
        if chosen:
            return _prefer_blocks(chosen)
    return []


def _is_better_name(outer: Call, inner: Call, blocks: set[Call]) -> bool:
    """`embeddings` says more than `embeddings.dropout`, but `net` less than `net.3`."""
    wraps_blocks = any(outer in block.enclosing() for block in blocks)
    is_own_unit = not (wraps_blocks or isinstance(outer.module, nn.Sequential))
    return is_own_unit and outer in inner.enclosing()


def _prefer_blocks(chosen: Mapping[tuple[int, bool], tuple[Node, Call]]) -> list[Call]:
    """Where there are blocks, only their outputs count, with what comes before and after them."""
    ordered = sorted(chosen.items(), key=lambda item: item[1][0].index)
    depths = [depth for depth, is_block in chosen if is_block]
    kept = [
        call
        for position, ((depth, is_block), (_, call)) in enumerate(ordered)
        if is_block
        or position == len(ordered) - 1
        or not (depths and min(depths) <= depth <= max(depths))
    ]
    return _spread(kept)


def _mixing_depths(graph: Graph) -> dict[Node, int]:
    """How many weight matrices lie on the longest path to each node."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        opaque = bool(node.parents) and not node.args and node.op not in RULES
        mixes = node.op in _MIXING or opaque
        depth[node] = max((depth[parent] for parent in node.parents), default=0) + mixes
    return depth


def _spread(calls: list[Call]) -> list[Call]:
    count, last = AUTOMATIC_ROWS - 1, len(calls) - 1
    if len(calls) <= count:
        return calls
    return [calls[round(step * last / (count - 1))] for step in range(count)]
