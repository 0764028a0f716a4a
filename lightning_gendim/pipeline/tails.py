"""The spectral constant of each row of a plan, from a recorded batch."""

from lightning_gendim._support.diagnostics import explain
from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.lipschitz.suffix import NO_ATTENTION_CONSTANT, Spectral, SuffixProducts
from lightning_gendim.lipschitz.tails import Tail
from lightning_gendim.planning.plan import Plan, RowPlan
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.graph import Node, origin_of
from lightning_gendim.tracing.operations import CLAMPS, LINKS, SAME_VALUES
from lightning_gendim.tracing.tracer import Tracer


def find_tails(plan: Plan, tracer: Tracer, cache: NormCache) -> dict[str, Tail]:
    output, products = _logits_node(plan, tracer), None
    if output is not None:
        products = SuffixProducts(tracer.graph, output, cache)
    tails = {
        row.name: Tail(_spectral(row, plan, tracer, products), row.pooled, row.aliases_output)
        for row in plan.hidden
    }
    return {**tails, OUTPUT: Tail(Spectral(1.0), aliases_output=True, jacobian=1.0)}


def _spectral(
    row: RowPlan, plan: Plan, tracer: Tracer, products: SuffixProducts | None
) -> Spectral:
    if products is None:
        reason = "the forward pass could not be followed"
        if tracer.recorder.failure:
            reason += f" ({explain(tracer.recorder.failure)})"
        elif plan.task.link:
            reason += f" (its {plan.task.link} is written by hand)"
        return Spectral(None, reason)
    node = row.node(tracer)
    if products.attention_after(node):
        return Spectral(None, NO_ATTENTION_CONSTANT)
    if row.pooled:
        return Spectral(None, "the layer is pooled, which the weights' norms do not cover")
    if plan.output.pooled:
        return Spectral(None, "the output is pooled, which the weights' norms do not cover")
    return products.of(node)


def _logits_node(plan: Plan, tracer: Tracer) -> Node | None:
    node, link = plan.output.node(tracer), plan.task.link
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
