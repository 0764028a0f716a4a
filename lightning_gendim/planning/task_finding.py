"""Works out the loss and the labels from the first batch. When in doubt, it uses no labels."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.structures import Path, leaves
from lightning_gendim.options import Options
from lightning_gendim.planning.step_loss import (
    SeenLoss,
    find_losses,
    inputs_used_with,
    looks_like,
    scalar_factor,
)
from lightning_gendim.planning.task import (
    Link,
    Task,
    check_labels_fit,
    fetch_labels,
    per_sample_axes,
)
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.tracing.graph import Graph, Node, origin_of
from lightning_gendim.tracing.operations import SAME_VALUES

_LABEL_KEYS = ("labels", "label", "targets", "target", "y")
_SMALLEST_RECONSTRUCTION = 16
_PER_POSITION = "the output has a label for each token or pixel"
_ROBUST_LOSSES = ("l1_loss", "smooth_l1_loss", "huber_loss")
_WANTS_LOGITS = {"cross_entropy": "softmax", "binary_cross_entropy_with_logits": "sigmoid"}


class _UnusedLabelsError(UnmeasurableError):
    """The step has labels that the monitor cannot use, which deserves a warning."""


@dataclass(frozen=True)
class FirstBatch:
    """The first batch, and the output that the model made of it."""

    batch: Any
    outputs: Tensor
    """Batch first."""
    graph: Graph
    output: Node | None
    two_views: bool

    def input_paths(self) -> set[Path]:
        upstream = self.graph.ancestors(self.output) if self.output else set()
        return {node.source for node in upstream if node.source is not None}


def find_task(options: Options, first: FirstBatch) -> tuple[Task, list[Note]]:
    """The task, and what the report says about it. Labels that cannot be used give a warning."""
    seen = None
    if first.output is not None:
        seen = next(iter(find_losses(first.graph, first.output)), None)
    task, notes = Task(), list[Note]()
    try:
        if options.loss != "none":
            task, notes = _labelled_task(options, first, seen)
    except Exception as error:
        asked = options.loss != "auto" or options.targets is not None
        warns = asked or isinstance(error, _UnusedLabelsError)
        notes = [Note(Code.LABEL_FREE, f"the bound is label-free: {explain(error)}", warns=warns)]
    link = _find_link(task, first, seen)
    if link == "sigmoid":
        notes.append(Note(Code.CHOICE, "the output's sigmoid is undone, to logits"))
    elif link is not None:
        text = f"the output's {link} is undone, to centred log-probabilities"
        notes.append(Note(Code.CHOICE, text))
    return replace(task, link=link), notes


def _labelled_task(
    options: Options, first: FirstBatch, seen: SeenLoss | None
) -> tuple[Task, list[Note]]:
    named = options.loss if isinstance(options.loss, str) and options.loss != "auto" else None
    # With both options the user vouches for treating the whole map as one vector.
    vouched = named not in (None, "cross_entropy") and options.targets is not None
    if per_sample_axes(tuple(first.outputs.shape)) > 1 and not vouched:
        raise UnmeasurableError(_PER_POSITION)
    targets = options.targets
    path = _find_targets(first, seen, named is not None) if targets is None else targets
    labels = fetch_labels(first.batch, path)
    count, width = len(first.outputs), first.outputs[0].numel()
    loss = named or (seen.kind if seen else _guess(labels, count, width))
    notes = []
    if options.loss == "auto":
        _check_the_output_is_the_prediction(first, seen, loss, path)
        basis = f"the step's call of `{seen.node.op}`" if seen else "the labels' shape and values"
        notes.append(f"loss='auto' chose {loss}, from {basis}")
    check_labels_fit(labels, loss, count, width)
    if seen and first.output:
        notes += _differences(seen, first.output, first.graph)
    ignore_index = seen.node.kwargs.get("ignore_index", -100) if seen else -100
    return Task(loss, path, ignore_index), [Note(Code.CHOICE, text) for text in notes]


def _check_the_output_is_the_prediction(
    first: FirstBatch, seen: SeenLoss | None, loss: str, labels: object
) -> None:
    """Else the error, and its certificate, would be those of some other predictor."""
    if first.output is None:
        return
    remedy = "let a module return the prediction, or pass `loss` to use the output as it is"
    for step in seen.foreign_steps(first.output) if seen else ():
        keeps_the_class = loss != "mse" and (scalar_factor(step) or 0) > 0
        if not keeps_the_class:
            raise _UnusedLabelsError(
                f"the step applies `{step.op}` to the output before its loss; {remedy}"
            )
    if seen is None and isinstance(labels, tuple):
        meetings = inputs_used_with(first.graph, first.output).get(labels)
        if meetings and not looks_like(loss, first.graph, first.output, labels, meetings):
            raise _UnusedLabelsError(f"the step's loss does not look like {loss}; {remedy}")


def _find_targets(first: FirstBatch, seen: SeenLoss | None, insist: bool) -> Path:
    inputs = first.input_paths()
    if seen and seen.target is not None:
        if seen.target in inputs and not insist:
            raise UnmeasurableError(f"the model reconstructs its input, so {_PER_POSITION}")
        return seen.target
    if seen and not insist:
        raise UnmeasurableError("the step computes its targets itself; pass `targets` to use them")
    if first.two_views and not insist:
        raise UnmeasurableError("the model sees two views of each sample")
    tensors = dict(leaves(first.batch))
    found = [path for key in _LABEL_KEYS for path in tensors if path[-1:] == (key,)]
    if isinstance(first.batch, list | tuple):
        found += [path for path in tensors if len(path) == 1 and path not in {(0,), *inputs}]
    used = inputs_used_with(first.graph, first.output) if first.output else {}
    found = [path for path in found if path in used] or list(used) or found
    if not found:
        raise UnmeasurableError("no labels were found in the batch; pass `targets` if it has some")
    size = first.outputs.numel()
    like_an_input = any(tensors[path].numel() == size for path in inputs if path in tensors)
    is_wide = first.outputs[0].numel() >= _SMALLEST_RECONSTRUCTION
    if like_an_input and is_wide and not (used or insist or tensors[found[0]].numel() == size):
        raise UnmeasurableError("the output has the input's size, as an autoencoder's does")
    return found[0]


def _guess(labels: Tensor, count: int, width: int) -> str:
    if labels.numel() == count and width > 1:
        if labels.is_floating_point() and not bool((labels == labels.round()).all()):
            raise _UnusedLabelsError(f"{width} outputs for one real-valued label fit no known loss")
        return "cross_entropy"
    if labels.numel() != count * width or not bool(((labels == 0) | (labels == 1)).all()):
        return "mse"
    one_hot = width > 1 and bool((labels.reshape(count, width).sum(dim=1) == 1).all())
    return "cross_entropy" if one_hot else "binary_cross_entropy"


def _differences(seen: SeenLoss, output: Node, graph: Graph) -> list[str]:
    """Where the step's loss is not the plain one that the report is about."""
    node, notes = seen.node, []
    weighted = any(map(node.kwargs.get, ("weight", "pos_weight", "label_smoothing")))
    if weighted or node.op in _ROBUST_LOSSES:
        notes.append(f"the step's `{node.op}` is not the plain loss that the numbers are about")
    if foreign := seen.foreign_steps(output):
        notes.append(
            f"the step applies `{foreign[0].op}` to the output before its loss; "
            "the numbers are about the output as the module returned it"
        )
    last = origin_of(seen.prediction, SAME_VALUES).op
    if _WANTS_LOGITS.get(node.op) == last:
        notes.append(
            f"the step passes the probabilities of `{last}` to `{node.op}`, which expects logits; "
            "the numbers are about the logits"
        )
    if len(find_losses(graph)) > 1:
        notes.append("the step has several losses; pass `output` to follow another head")
    return notes


def _find_link(task: Task, first: FirstBatch, seen: SeenLoss | None) -> Link | None:
    outputs, output = first.outputs, first.output
    last = origin_of(output, SAME_VALUES).op if output else None
    link: Link | None = None
    if task.loss == "binary_cross_entropy":
        steps = {step.op for step in seen.steps_from(output)} if seen and output else set()
        takes_probabilities = seen is not None and seen.node.op == "binary_cross_entropy"
        if last == "sigmoid" or (takes_probabilities and "sigmoid" not in steps):
            link = "sigmoid"
    elif task.loss != "mse" and outputs.ndim == 2 and outputs.shape[1] > 1:
        if last == "log_softmax":
            link = "log_softmax"
        elif last == "softmax" or _are_probabilities(outputs):
            link = "softmax"
    return link


def _are_probabilities(outputs: Tensor) -> bool:
    tolerance = max(1e-5, 2 * torch.finfo(outputs.dtype).eps)
    return bool((outputs >= 0).all() & ((outputs.float().sum(dim=1) - 1).abs() < tolerance).all())
