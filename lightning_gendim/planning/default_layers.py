"""Chooses layers when the user names none: block outputs that are cuts, spread over the depth."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import nn

from lightning_gendim.lipschitz.rules import RULES
from lightning_gendim.tracing.graph import ATTENTION, Graph, Node, origin_of
from lightning_gendim.tracing.hooks import Call
from lightning_gendim.tracing.naming import AUTOMATIC_LAYERS
from lightning_gendim.tracing.operations import (
    MIXING,
    SAME_VALUES,
)
from lightning_gendim.tracing.tracer import TracedCall

_MOST_LAYERS = AUTOMATIC_LAYERS - 1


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


def choose_layers(
    candidates: Sequence[TracedCall],
    blocks: set[Call],
    graph: Graph,
    output: Node | None,
    fills_up: bool,
) -> list[Call]:
    """`candidates` are in the order in which they returned.

    `fills_up` adds other layers to the cuts, of which a U-Net or a decoder has few.
    """
    if output is None:
        return _spread([traced.call for traced in candidates], _MOST_LAYERS)
    cuts = _spread(_among(graph.cuts(output), candidates, blocks, graph, output), _MOST_LAYERS)
    if cuts and not fills_up:
        return cuts
    others = _among(graph.ancestors(output), candidates, blocks, graph, output)
    chosen = {*cuts, *_spread([c for c in others if c not in cuts], _MOST_LAYERS - len(cuts))}
    return [traced.call for traced in candidates if traced.call in chosen]


def _among(
    eligible: set[Node],
    candidates: Sequence[TracedCall],
    blocks: set[Call],
    graph: Graph,
    output: Node,
) -> list[Call]:
    """One layer a depth, so that a ReLU stands for the convolution and the norm before it."""
    depth = _mixing_depths(graph)
    around_blocks = {outer for block in blocks for outer in block.enclosing()}
    chosen: dict[tuple[int, bool], tuple[Node, Call]] = {}
    for traced in candidates:
        node = next((n for n in traced.outputs.values() if n in eligible), None)
        if node is None or not 0 < depth[node] < depth[output]:
            continue
        values, is_block = origin_of(node, SAME_VALUES), traced.call in blocks
        same_depth = (chosen.get((depth[node], flag)) for flag in (True, False))
        twin = next((other[1] for other in same_depth if other and other[0] is values), None)
        if is_block or twin is None or _is_better_name(traced.call, twin, around_blocks):
            chosen[depth[node], is_block] = (values, traced.call)
    return _prefer_blocks(chosen)


def _is_better_name(outer: Call, inner: Call, around_blocks: set[Call]) -> bool:
    """`embeddings` says more than `embeddings.dropout`, but `net` less than `net.3`."""
    is_own_unit = not (outer in around_blocks or isinstance(outer.module, nn.Sequential))
    return is_own_unit and outer in inner.enclosing()


def _prefer_blocks(chosen: Mapping[tuple[int, bool], tuple[Node, Call]]) -> list[Call]:
    """Where there are blocks, only their outputs count, with what comes before and after them."""
    ordered = sorted(chosen.items(), key=lambda item: item[1][0].index)
    depths = sorted(depth for depth, is_block in chosen if is_block)
    return [
        call
        for position, ((depth, is_block), (_, call)) in enumerate(ordered)
        if is_block
        or position == len(ordered) - 1
        or not (depths and depths[0] <= depth <= depths[-1])
    ]


def _mixing_depths(graph: Graph) -> dict[Node, int]:
    """How many weight matrices lie on the longest path to each node."""
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        opaque = bool(node.parents) and not node.args and node.op not in RULES
        mixes = node.op in MIXING or opaque
        depth[node] = max((depth[parent] for parent in node.parents), default=0) + mixes
    return depth


def _spread(calls: list[Call], count: int) -> list[Call]:
    last = len(calls) - 1
    if len(calls) <= count:
        return calls
    return [calls[round(step * last / max(count - 1, 1))] for step in range(count)]
