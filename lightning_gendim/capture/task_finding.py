"""Works out the loss and the labels from what the validation step did with the output."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_gendim.capture.labels import (
    Link,
    Task,
    check_labels_fit,
    fetch_labels,
    per_sample_axes,
)
from lightning_gendim.capture.structures import Path, leaves
from lightning_gendim.diagnostics import UnmeasurableError, explain
from lightning_gendim.lipschitz.graph import Graph, Node, lineage
from lightning_gendim.lipschitz.operations import CASTS, DROPOUTS, RESHAPES, names
from lightning_gendim.options import Options

_LOSS_OPERATIONS = {
    **dict.fromkeys(names("cross_entropy nll_loss"), "cross_entropy"),
    **dict.fromkeys(
        names("binary_cross_entropy binary_cross_entropy_with_logits"), "binary_cross_entropy"
    ),
    **dict.fromkeys(names("mse_loss l1_loss smooth_l1_loss huber_loss"), "mse"),
}
_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
LINKS = names("softmax log_softmax sigmoid")
SAME_VALUES = RESHAPES | CASTS | DROPOUTS
_SAME_LABELS = SAME_VALUES | names("long int one_hot")
_SMALLEST_RECONSTRUCTION = 16
_PER_POSITION = "the output has a label for each token or pixel"


def origin_of(node: Node, operations: frozenset[str]) -> Node:
    *_, origin = lineage(node, lambda step: step.op in operations)
    return origin


@dataclass(frozen=True)
class SeenLoss:
    """A call of one of torch's losses in the step."""

    node: Node
    prediction: Node
    target: Path | None
    """Its place in the batch, if the step only reshaped or cast it."""


def find_loss(graph: Graph, downstream_of: Node | None = None) -> SeenLoss | None:
    """The step's first loss on the batch's own values, else its first loss."""
    nodes = graph.nodes if downstream_of is None else graph.descendants(downstream_of)
    seen = []
    for node in sorted(nodes, key=lambda node: node.index):
        prediction, target = node.arg(0, "input"), node.arg(1, "target")
        if node.op in _LOSS_OPERATIONS and isinstance(prediction, Node):
            source = origin_of(target, _SAME_LABELS).source if isinstance(target, Node) else None
            seen.append(SeenLoss(node, prediction, source))
    return min(seen, key=lambda loss: loss.target is None, default=None)


@dataclass(frozen=True)
class Evidence:
    """What the first batch showed."""

    batch: Any
    outputs: Tensor
    """Batch first."""
    graph: Graph
    output: Node | None
    two_views: bool

    def model_inputs(self) -> list[Node]:
        upstream = self.graph.ancestors(self.output) if self.output else set()
        return [node for node in upstream if node.source is not None]


def find_task(options: Options, evidence: Evidence) -> tuple[Task, str | None]:
    """The task, and a problem worth a warning if labels were asked for but cannot be used."""
    if options.loss == "none":
        return _with_link(Task(), evidence), None
    seen = find_loss(evidence.graph, evidence.output) if evidence.output else None
    try:
        task = _labelled_task(options, evidence, seen)
    except Exception as error:
        asked = options.loss != "auto" or options.targets is not None
        note = f"the bound is label-free: {explain(error)}"
        return _with_link(Task(notes=(note,)), evidence), note if asked else None
    return _with_link(task, evidence), None


def _labelled_task(options: Options, evidence: Evidence, seen: SeenLoss | None) -> Task:
    outputs = evidence.outputs
    named = options.loss if isinstance(options.loss, str) and options.loss != "auto" else None
    # With both options the user vouches for treating the whole map as one vector.
    vouched = named not in (None, "cross_entropy") and options.targets is not None
    if per_sample_axes(tuple(outputs.shape)) > 1 and not vouched:
        raise UnmeasurableError(_PER_POSITION)
    targets = options.targets
    path = _find_targets(evidence, seen, named is not None) if targets is None else targets
    labels = fetch_labels(evidence.batch, path)
    count, width = len(outputs), outputs[0].numel()
    loss = named or (_LOSS_OPERATIONS[seen.node.op] if seen else _guess(labels, count, width))
    check_labels_fit(labels, loss, count, width)
    notes = _differences(seen, evidence.output) if seen and not named else []
    if options.loss == "auto":
        basis = f"the step's call of `{seen.node.op}`" if seen else "the labels' shape and values"
        notes.insert(0, f"loss='auto' chose {loss}, from {basis}")
    ignore_index = seen.node.kwargs.get("ignore_index", -100) if seen else -100
    return Task(loss, path, ignore_index, notes=tuple(notes))


def _find_targets(evidence: Evidence, seen: SeenLoss | None, insist: bool) -> Path:
    inputs = evidence.model_inputs()
    input_paths = {node.source for node in inputs}
    if seen and seen.target is not None:
        if seen.target in input_paths and not insist:
            raise UnmeasurableError(f"the model reconstructs its input, so {_PER_POSITION}")
        return seen.target
    if seen and not insist:
        raise UnmeasurableError("the step computes its targets itself; pass `targets` to use them")
    if evidence.two_views and not insist:
        raise UnmeasurableError("the model sees two views of each sample")
    tensors = dict(leaves(evidence.batch))
    found = [path for key in _LABEL_KEYS for path in tensors if path[-1:] == (key,)]
    if isinstance(evidence.batch, list | tuple):
        positional = [path for path in tensors if len(path) == 1 and path != (0,)]
        found += [path for path in positional if path not in input_paths]
    if not found:
        raise UnmeasurableError("no labels were found in the batch; pass `targets` if it has some")
    width = evidence.outputs[0].numel()
    same_size = any(
        tensors[p].numel() == evidence.outputs.numel() for p in input_paths if p in tensors
    )
    fits = tensors[found[0]].numel() == evidence.outputs.numel()
    if same_size and width >= _SMALLEST_RECONSTRUCTION and not (fits or insist):
        raise UnmeasurableError("the output has the input's size, as an autoencoder's does")
    return found[0]


def _guess(labels: Tensor, count: int, width: int) -> str:
    if labels.numel() == count and width > 1:
        return "cross_entropy"
    if labels.numel() != count * width or not bool(((labels == 0) | (labels == 1)).all()):
        return "mse"
    one_hot = width > 1 and bool((labels.reshape(count, width).sum(dim=1) == 1).all())
    return "cross_entropy" if one_hot else "binary_cross_entropy"


def _differences(seen: SeenLoss, output: Node | None) -> list[str]:
    """Where the step's loss is not the plain one that the report is about."""
    node, notes = seen.node, []
    options = ("weight", "pos_weight", "label_smoothing")
    if node.op in ("l1_loss", "smooth_l1_loss", "huber_loss") or any(map(node.kwargs.get, options)):
        notes.append(f"the step's `{node.op}` is not the plain loss that the numbers are about")
    between = list(lineage(seen.prediction, lambda step: step is not output))[:-1]
    changes = [step.op for step in between if step.op not in SAME_VALUES | LINKS | {"log"}]
    if changes:
        notes.append(
            f"the step applies `{changes[-1]}` to the output before its loss; "
            "the numbers are about the output as the module returned it"
        )
    last = origin_of(seen.prediction, SAME_VALUES).op
    if (node.op, last) in (
        ("cross_entropy", "softmax"),
        ("binary_cross_entropy_with_logits", "sigmoid"),
    ):
        notes.append(
            f"the step passes the probabilities of `{last}` to `{node.op}`, which expects logits; "
            "the numbers are about the logits"
        )
    return notes


def _with_link(task: Task, evidence: Evidence) -> Task:
    outputs = evidence.outputs
    last = origin_of(evidence.output, SAME_VALUES).op if evidence.output else None
    link: Link | None = None
    if task.loss == "binary_cross_entropy":
        seen = find_loss(evidence.graph, evidence.output) if evidence.output else None
        as_is = seen and origin_of(seen.prediction, SAME_VALUES).op == last
        if last == "sigmoid" or (seen and as_is and seen.node.op == "binary_cross_entropy"):
            link = "sigmoid"
    elif task.loss != "mse" and outputs.ndim == 2 and outputs.shape[1] > 1:
        if last == "log_softmax":
            link = "log_softmax"
        elif last == "softmax" or _are_probabilities(outputs):
            link = "softmax"
    if link is None:
        return task
    form = "logits" if link == "sigmoid" else "centred log-probabilities"
    return replace(
        task, link=link, notes=(*task.notes, f"the output's {link} is undone, to {form}")
    )


def _are_probabilities(outputs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(outputs.dtype).eps)
    return bool((outputs >= 0).all() & ((outputs.float().sum(dim=1) - 1).abs() < tolerance).all())
