"""What the validation step does with the model's output, read from the recorded graph."""

import math
from dataclasses import dataclass

from lightning_gendim._support.structures import Path
from lightning_gendim.tracing.graph import Graph, Node, lineage, origin_of
from lightning_gendim.tracing.operations import CLAMPS, SAME_VALUES, names

_LOSS_OPERATIONS = {
    **dict.fromkeys(names("cross_entropy nll_loss"), "cross_entropy"),
    **dict.fromkeys(
        names("binary_cross_entropy binary_cross_entropy_with_logits"), "binary_cross_entropy"
    ),
    **dict.fromkeys(names("mse_loss l1_loss smooth_l1_loss huber_loss"), "mse"),
}
_SAME_LABELS = SAME_VALUES | names("long int")
# What may stand between an output and each loss while the output stays its prediction.
_PART_OF_THE_LOSS = {
    "cross_entropy": CLAMPS | names("softmax log_softmax log"),
    "binary_cross_entropy": CLAMPS | names("sigmoid"),
    "mse": frozenset[str](),
}
# What a hand-written loss or metric does first to an output of each kind.
_SIGNS = {
    "cross_entropy": names("softmax log_softmax logsumexp argmax max topk gather log"),
    "binary_cross_entropy": names("sigmoid log_sigmoid softplus gt ge log round"),
}


@dataclass(frozen=True)
class SeenLoss:
    """A call of one of torch's losses in the step."""

    node: Node
    prediction: Node
    target: Path | None
    """Its place in the batch, if the step only reshaped or cast it."""

    @property
    def kind(self) -> str:
        return _LOSS_OPERATIONS[self.node.op]

    def steps_from(self, output: Node) -> list[Node]:
        """The operations that change values between `output` and the loss, in order."""
        between = list(lineage(self.prediction, lambda step: step is not output))[-2::-1]
        return [step for step in between if not _keeps_values(step)]

    def foreign_steps(self, output: Node) -> list[Node]:
        """Those of them that make something else than `output` the step's prediction."""
        return [s for s in self.steps_from(output) if s.op not in _PART_OF_THE_LOSS[self.kind]]


def _keeps_values(node: Node) -> bool:
    takes_all = node.op == "getitem" and math.prod(node.shape) == math.prod(node.parents[0].shape)
    return node.op in SAME_VALUES or (takes_all and len(node.parents) == 1)


def scalar_factor(node: Node) -> float | None:
    """c, if the operation multiplies by the Python number c."""
    number = node.arg(1, "other")
    if node.op not in ("mul", "div") or not isinstance(number, int | float) or number == 0:
        return None
    return float(number if node.op == "mul" else 1 / number)


def find_losses(graph: Graph, downstream_of: Node | None = None) -> list[SeenLoss]:
    """The step's losses, the main one first: on the batch's own labels, weighted most, deepest."""
    nodes = graph.nodes if downstream_of is None else graph.descendants(downstream_of)
    seen = [_seen(node) for node in nodes if node.op in _LOSS_OPERATIONS]
    weights = {node.parents[0]: scalar_factor(node) for node in graph.nodes if node.parents}

    def rank(loss: SeenLoss) -> tuple[bool, float, int, int]:
        weight = weights.get(loss.node) or 1.0
        return loss.target is None, -weight, -len(graph.ancestors(loss.prediction)), loss.node.index

    return sorted(filter(None, seen), key=rank)


def _seen(node: Node) -> SeenLoss | None:
    prediction, target = node.arg(0, "input"), node.arg(1, "target")
    kind = _LOSS_OPERATIONS[node.op]
    unchanged = _SAME_LABELS | {"one_hot"} if kind == "cross_entropy" else _SAME_LABELS

    def source(value: object) -> Path | None:
        return origin_of(value, unchanged).source if isinstance(value, Node) else None

    if kind == "mse" and source(prediction) is not None:  # symmetric, so often written in reverse
        prediction, target = target, prediction
    return SeenLoss(node, prediction, source(target)) if isinstance(prediction, Node) else None


def inputs_used_with(graph: Graph, output: Node) -> dict[Path, set[Node]]:
    """For each tensor of the batch, the operations that combine it with `output`."""
    after_output = graph.descendants(output) - {output}
    own_inputs = graph.ancestors(output)
    return {
        node.source: meetings
        for node in graph.nodes
        if node.source is not None and node not in own_inputs
        if (meetings := graph.descendants(node) & after_output)
    }


def looks_like(kind: str, graph: Graph, output: Node, labels: Path, meetings: set[Node]) -> bool:
    """Whether a loss written by hand treats `output` as the prediction of that kind of loss."""
    values = origin_of(output, SAME_VALUES)
    for node in graph.descendants(output) - {output}:
        operands = [origin_of(parent, _SAME_LABELS) for parent in node.parents]
        if values not in operands:
            continue
        is_residual = node.op == "sub" and any(x.source == labels for x in operands)
        if (is_residual and node in meetings) or node.op in _SIGNS.get(kind, ()):
            return True
    return False
