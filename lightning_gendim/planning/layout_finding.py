"""Works out, on the first batch, where the samples and the tokens of an activation are."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.structures import Path, at, candidate_tensors, children, leaves
from lightning_gendim.options import Options, Reducer
from lightning_gendim.planning.layout import Layout
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.hooks import Call
from lightning_gendim.tracing.naming import matches, split_call

_CHANNELS_FIRST = (
    *(nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d),
    *(nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d),
)
_SEQUENCE_MODULES = (nn.Embedding, nn.RNNBase, nn.MultiheadAttention)


def is_sequence_first(module: nn.Module) -> bool:
    return any(
        isinstance(inner, nn.RNNBase | nn.MultiheadAttention) and not inner.batch_first
        for inner in module.modules()
    )


@dataclass(frozen=True)
class BatchSize:
    """The place in a batch that tells how many samples it has."""

    path: Path
    axis: int = 0

    def of(self, batch: Any) -> int:
        value = at(batch, self.path)
        if isinstance(value, PackedSequence):
            return int(value.batch_sizes[0])
        if isinstance(value, Tensor):
            return value.size(self.axis)
        return len(value)

    @classmethod
    def find(cls, batch: Any, sequence_first: bool, announced: int | None) -> "BatchSize":
        """`announced` is the loader's batch size, if it has one."""
        tensors = [(path, tensor) for path, tensor in leaves(batch) if tensor.ndim]
        if batch is None:
            raise UnmeasurableError("a step that takes `dataloader_iter` hides its batches")
        if not tensors:  # raw text, say
            columns = [key for key, item in children(batch) if isinstance(item, list | tuple)]
            return cls(tuple(columns[:1]))
        path, first = tensors[0]
        if first.is_nested or isinstance(at(batch, path), PackedSequence):
            return cls(path)
        if len(first) == announced and not sequence_first:
            return cls(path)
        # One value a sample, such as a label or a length, is right in every layout.
        for vector_path, vector in reversed(tensors):
            if vector.ndim == 1 and len(vector) <= max(first.shape[:2]):
                return cls(vector_path)
        if sequence_first and first.ndim > 1:
            by_label = any(t.ndim == 2 and len(t) == first.shape[1] for _, t in tensors[1:])
            if len(first) != first.shape[1] and (first.shape[1] == announced or by_label):
                return cls(path, 1)
        return cls(path)


def reducer_for_output(options: Options) -> Reducer:
    if isinstance(options.reduce, Mapping):
        return options.reduce.get(OUTPUT, "auto")
    return "auto"


def reducer_for(options: Options, call: Call) -> Reducer:
    if not isinstance(options.reduce, Mapping):
        return options.reduce
    for pattern in sorted(options.reduce, key=lambda pattern: "*" in pattern):
        name, occurrence = split_call(pattern)
        if pattern != OUTPUT and occurrence in (None, call.occurrence) and matches(name, call.name):
            return options.reduce[pattern]
    return "auto"


class LayoutFinder:
    """Finds the layout of each call's result. It must `notice` every call, in order."""

    def __init__(self, model: nn.Module, batch_size: int) -> None:
        self.sequence_first = is_sequence_first(model)
        self._batch_size = batch_size
        self._has_sequences = any(
            isinstance(module, _SEQUENCE_MODULES) or "Attention" in type(module).__name__
            for module in model.modules()
        )
        self._channels_first: set[torch.Size] = set()

    def notice(self, call: Call, output: Any) -> None:
        """Whatever follows a 1-D convolution in the same shape has its channels first too."""
        if isinstance(output, Tensor) and not output.is_nested:
            if isinstance(call.module, _CHANNELS_FIRST):
                self._channels_first.add(output.shape)
            elif isinstance(call.module, nn.Linear | nn.Embedding | nn.LayerNorm):
                self._channels_first.discard(output.shape)

    def find(
        self, call: Call, output: Any, reduce: Reducer, views: int, path: Path | None = None
    ) -> Layout:
        if callable(reduce):
            return Layout(reduce)
        paths = [p for p, _ in candidate_tensors(output)] if path is None else [path]
        shapes = []
        for candidate in paths:
            value = at(output, candidate)
            if isinstance(value, PackedSequence) or value.is_nested:
                return Layout("mean" if reduce == "auto" else reduce, candidate, 0, 1)
            shapes.append(tuple(value.shape))
            for copies in dict.fromkeys((1, views)):
                axis = self._batch_axis(call, value, self._batch_size * copies)
                if axis is not None:
                    return self._pooling(value, Layout(reduce, candidate, axis, views=copies))
        what = f"shape {shapes[0]}" if shapes else f"type {type(output).__name__}"
        raise UnmeasurableError(
            f"its output, of {what}, has no floating-point tensor with an axis of "
            f"{self._batch_size} samples; pass a `reduce` function for it"
        )

    def _batch_axis(self, call: Call, tensor: Tensor, size: int) -> int | None:
        axes = [axis for axis in range(min(tensor.ndim, 2)) if tensor.shape[axis] == size]
        if tensor.ndim < 3:
            return 0 if 0 in axes else None
        if len(axes) < 2 or not self.sequence_first or size == 1:
            return axes[0] if axes else None
        built_in = (nn.RNNBase, nn.MultiheadAttention, nn.TransformerEncoderLayer)
        for outer in call.enclosing():
            if isinstance(outer.module, (*built_in, nn.TransformerEncoder)):
                return int(is_sequence_first(outer.module))
        raise UnmeasurableError(
            f"either of the first two axes of {tuple(tensor.shape)} could be the batch; "
            "pass a `reduce` function for it"
        )

    def _pooling(self, tensor: Tensor, layout: Layout) -> Layout:
        channels_first = tensor.shape in self._channels_first
        reduce = layout.reduce
        if tensor.ndim <= 2:
            reduce = "flatten"
        elif reduce == "auto":
            is_tokens = tensor.ndim == 3 and self._has_sequences and not channels_first
            reduce = "mean" if is_tokens else "flatten"
        if tensor.ndim > 3 and reduce in ("first", "last"):
            raise UnmeasurableError(
                f"reduce={reduce!r} needs a sequence, not {tuple(tensor.shape)}"
            )
        token_axis = 1 + channels_first if tensor.ndim == 3 and reduce != "flatten" else None
        return Layout(reduce, layout.path, layout.batch_axis, token_axis, layout.views)
