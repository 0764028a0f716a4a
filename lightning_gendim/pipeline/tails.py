"""Which Lipschitz constant a row's bound uses, and what the report says about it."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gendim._support.diagnostics import explain
from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.lipschitz.suffix import NO_ATTENTION_CONSTANT, Spectral, SuffixProducts
from lightning_gendim.planning.plan import Plan
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.graph import Node, origin_of
from lightning_gendim.tracing.operations import CLAMPS, LINKS, SAME_VALUES
from lightning_gendim.tracing.tracer import Tracer


@dataclass(frozen=True)
class Tail:
    """What is known about the map from one row to the output, before any sample is compared."""

    spectral: Spectral
    pooled: bool = False
    aliases_output: bool = False
    jacobian: float | str | None = None
    """The estimate, or the reason why there is none."""

    def merged(self, other: "Tail") -> "Tail":
        """Ranks can differ in their BatchNorm statistics, and do in their Jacobians' samples."""
        spectral = max(self.spectral, other.spectral, key=lambda s: (s.value is None, s.value))
        jacobians = [x for x in (self.jacobian, other.jacobian) if isinstance(x, float)]
        jacobian = max(jacobians, default=self.jacobian or other.jacobian)
        return Tail(spectral, self.pooled, self.aliases_output, jacobian)


def find_tails(plan: Plan, tracer: Tracer, cache: NormCache) -> dict[str, Tail]:
    output = _logits_node(plan, tracer)
    products = SuffixProducts(tracer.graph, output, cache) if output else None
    output_pooled = bool(plan.output.layout and plan.output.layout.pooled)
    tails = {}
    for row in plan.rows[:-1]:
        pooled = bool(row.layout and row.layout.pooled)
        node = tracer.node(row.key, row.layout.path) if row.layout else None
        if products is None:
            failure = tracer.recorder.failure
            by_hand = f" (its {plan.task.link} is written by hand)" if plan.task.link else ""
            detail = f" ({explain(failure)})" if failure else by_hand
            spectral = Spectral(None, f"the forward pass could not be followed{detail}")
        elif products.attention_after(node):
            spectral = Spectral(None, NO_ATTENTION_CONSTANT)
        elif pooled or output_pooled:
            what = "the layer" if pooled else "the output"
            spectral = Spectral(None, f"{what} is pooled, which the weights' norms do not cover")
        else:
            spectral = products.of(node)
        tails[row.name] = Tail(spectral, pooled, row.aliases_output)
    return {**tails, OUTPUT: Tail(Spectral(1.0), aliases_output=True, jacobian=1.0)}


def _logits_node(plan: Plan, tracer: Tracer) -> Node | None:
    node = tracer.node(plan.output.key, plan.output.layout.path) if plan.output.layout else None
    if node is None or plan.task.link is None:
        return node
    # Clamping a sigmoid clamps its logit, which stretches nothing.
    last = origin_of(node, SAME_VALUES | CLAMPS if plan.task.link == "sigmoid" else SAME_VALUES)
    if last.op in LINKS:
        return last.parents[0]
    # Centring cannot stretch logits, but the logarithm of a hand-written softmax has no rule.
    return node if plan.task.link == "log_softmax" else None


def automatic_method(tails: dict[str, Tail], measured: Sequence[str]) -> tuple[str, str]:
    """One method for all rows, so that they can be compared, and the reason for it."""
    for name in measured:
        spectral = tails[name].spectral
        if spectral.value is None:
            return "empirical", f"{name} has no spectral constant: {spectral.reason}"
        if spectral.normalizer:
            return "empirical", (
                f"the tail of {name} holds `{spectral.normalizer}`, whose constant is huge"
            )
    return "spectral", "every tail has a finite product of norms"
