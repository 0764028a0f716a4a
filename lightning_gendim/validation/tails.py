"""The spectral constant of each row of a plan, from a recorded batch."""

from dataclasses import dataclass

from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.lipschitz.rules import is_position_wise
from lightning_gendim.lipschitz.suffix import NO_ATTENTION_CONSTANT, Spectral, SuffixProducts, Tail
from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.plan import Plan
from lightning_gendim.planning.planner import PlanningResult
from lightning_gendim.planning.task import Link
from lightning_gendim.results.records import INPUT, OUTPUT
from lightning_gendim.tracing.graph import Node, origin_of
from lightning_gendim.tracing.operations import CLAMPS, LINKS, SAME_VALUES
from lightning_gendim.tracing.tracer import Tracer

_OTHER_POSITIONS = "a position's output also depends on other positions"


@dataclass(frozen=True)
class _Start:
    """Where a tail begins: at a hidden row, or at the input."""

    layout: Layout | None
    node: Node | None
    aliases_output: bool = False

    @property
    def pooled(self) -> bool:
        return self.layout is not None and self.layout.pooled


def find_tails(planned: PlanningResult, tracer: Tracer, cache: NormCache) -> dict[str, Tail]:
    plan, products = planned.plan, None
    output = _logits_node(planned.scores, plan.output_link)
    if output is not None:
        products = SuffixProducts(tracer.graph, output, cache)
    tails = {}
    starts = {
        row.name: _Start(row.layout, row.node(tracer), row.aliases_output) for row in plan.hidden
    }
    if plan.parts.input is not None:
        starts[INPUT] = _Start(plan.parts.input.layout, plan.parts.input.node)
    for name, row in starts.items():
        caveat = _caveat(row, plan, tracer, output)
        tails[name] = Tail(
            _spectral(row, plan, tracer, products, caveat), caveat, row.aliases_output
        )
    return {**tails, OUTPUT: Tail(Spectral(1.0), aliases_output=True, jacobian=1.0)}


def _caveat(row: _Start, plan: Plan, tracer: Tracer, output: Node | None) -> str:
    if row.pooled:
        return "pooled"
    if row.layout is None or not (plan.task.by_position and plan.task.has_positions):
        return ""
    node, graph = row.node, tracer.graph
    is_one_position = row.layout.by_position or not plan.task.arrangement.grid_axes
    if node is not None and output is not None and is_one_position:
        tail = graph.descendants(node) & graph.ancestors(output) - {node}
        channels_last = row.layout.token_axis == 1 or len(node.shape) == 2
        if all(is_position_wise(step, channels_last) for step in tail):
            return ""
    return _OTHER_POSITIONS


def _spectral(
    row: _Start, plan: Plan, tracer: Tracer, products: SuffixProducts | None, caveat: str
) -> Spectral:
    if products is None:
        reason = "the forward pass could not be followed"
        if tracer.recorder.failure:
            reason += f" ({tracer.recorder.failure})"
        elif plan.output_link:
            reason += f" (its {plan.output_link} is written by hand)"
        return Spectral(None, reason)
    if products.attention_after(row.node):
        return Spectral(None, NO_ATTENTION_CONSTANT)
    if row.pooled:
        return Spectral(None, "the layer is pooled, which the weights' norms do not cover")
    if plan.output.is_read_as_returned and plan.output.layout.pooled:
        return Spectral(None, "the output is pooled, which the weights' norms do not cover")
    if caveat:
        return Spectral(None, caveat)
    return products.of(row.node)


def _logits_node(node: Node | None, link: Link | None) -> Node | None:
    if node is None or link is None:
        return node
    harmless = SAME_VALUES
    if link == "sigmoid":  # clamping a sigmoid clamps its logit, which stretches nothing
        harmless |= CLAMPS
    last = origin_of(node, harmless)
    if last.op in LINKS:
        return last.parents[0]
    # Centring cannot stretch logits, but the logarithm of a hand-written softmax has no rule.
    if link == "log_softmax":
        return node
    return None
