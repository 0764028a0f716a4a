"""Where the samples and the tokens are in a module's result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath, at
from lightning_gendim.options import Reducer


@dataclass(frozen=True)
class Layout:
    """How to read a module's output."""

    reduce: Reducer
    path: KeyPath = ()
    batch_axis: int = 0
    token_axis: int | None = None
    """Once the batch axis is first; None unless tokens are pooled."""
    views: int = 1
    """Augmented copies stacked along the batch axis. They are not independent: the first counts."""

    by_position: bool = False
    """Each sample is one token or pixel."""
    folded: bool = False
    """The output has one row for each token, in the order in which these are stored."""
    by_graph: bool = False
    """The rows are nodes, which are averaged over each graph."""

    @property
    def pooled(self) -> bool:
        return self.by_graph or (self.reduce != "flatten" and not self.by_position)

    def batch_first(self, output: Any, is_single: bool) -> tuple[Tensor, Tensor | None]:
        """The samples along the first axis, and a packed sequence's mask.

        `is_single` says that the batch has one example, whose axis `squeeze()` may have taken.
        """
        if callable(self.reduce):
            return _reduced_by_the_user(self.reduce(output)), None
        tensor, mask = _densify(at(output, self.path))
        tensor = tensor.detach()
        if is_single and tensor.ndim < 2:
            return tensor.reshape(1, -1), mask
        if tensor.ndim <= self.batch_axis:
            raise Failure(misfit(tuple(tensor.shape), None))
        if self.batch_axis and mask is None:
            tensor = tensor.movedim(self.batch_axis, 0)
        if self.views > 1:
            tensor = tensor[: len(tensor) // self.views]
        return tensor, mask


def misfit(shape: tuple[int, ...], size: int | None) -> str:
    samples = f"{size} samples"
    if size is None:
        samples = "samples"
    return (
        f"its output, of shape {shape}, has no axis of {samples}; pass a `reduce` function for it"
    )


def _reduced_by_the_user(result: Any) -> Tensor:
    if not isinstance(result, Tensor) or result.ndim == 0:
        raise Failure(f"`reduce` must return one vector a sample, and returned {result!r:.60}")
    return result.detach()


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
