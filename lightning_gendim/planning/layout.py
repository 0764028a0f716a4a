"""Where the samples and the tokens are in a module's result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.structures import Path, at
from lightning_gendim.options import Reducer


@dataclass(frozen=True)
class Layout:
    """How to read a module's output."""

    reduce: Reducer
    path: Path = ()
    batch_axis: int = 0
    token_axis: int | None = None
    """Once the batch axis is first; None unless tokens are pooled."""
    views: int = 1
    """Augmented copies stacked along the batch axis. They are not independent: the first counts."""

    @property
    def pooled(self) -> bool:
        return self.reduce != "flatten"

    def batch_first(self, output: Any, size: int) -> tuple[Tensor, Tensor | None]:
        """The `size` samples along the first axis, and a packed sequence's mask."""
        if callable(self.reduce):
            return _reduced_by_the_user(self.reduce(output), size), None
        tensor, mask = _densify(at(output, self.path))
        tensor, axis = tensor.detach(), self.batch_axis
        if size == 1 and tensor.ndim < 2:  # squeeze() has taken the batch axis as well
            return tensor.reshape(1, -1), mask
        if mask is not None:
            axis, mask = 0, mask[:size]
        if tensor.ndim <= axis or tensor.shape[axis] != size * self.views:
            raise UnmeasurableError(
                f"its shape {tuple(tensor.shape)} does not fit a batch of {size}; "
                "pass a `reduce` function for it"
            )
        if axis or self.views > 1:
            tensor = tensor.movedim(axis, 0)[:size]
        return tensor, mask


def _reduced_by_the_user(result: Any, size: int) -> Tensor:
    if not isinstance(result, Tensor):
        got = type(result).__name__
    elif result.shape[:1] != (size,):
        got = str(tuple(result.shape))
    else:
        return result.detach()
    raise UnmeasurableError(f"`reduce` must return {size} vectors, and returned {got}")


def _densify(activation: Any) -> tuple[Tensor, Tensor | None]:
    """A packed or nested sequence as a batch-first tensor and its mask; others as they are."""
    if isinstance(activation, PackedSequence):
        return _pad(activation, activation.data), real_tokens(activation)
    if activation.is_nested:
        padded = activation.to_padded_tensor(0.0)
        return padded, torch.ones_like(activation).to_padded_tensor(0.0)[..., 0] > 0
    return activation, None


def real_tokens(sequence: PackedSequence) -> Tensor:
    """Padding ones gives the mask on the device; asking for the lengths would wait for it."""
    return _pad(sequence, sequence.data.new_ones(len(sequence.data))) > 0


def _pad(sequence: PackedSequence, data: Tensor) -> Tensor:
    padded, _ = pad_packed_sequence(PackedSequence(data, sequence.batch_sizes), batch_first=True)
    if sequence.unsorted_indices is None:
        return padded
    return padded.index_select(0, sequence.unsorted_indices)
