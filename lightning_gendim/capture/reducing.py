"""An activation to one vector for each kept sample. Nothing here waits for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.precision import at_least_float32, rounding_of
from lightning_gendim._support.structures import Path, at
from lightning_gendim.capture.masks import MaskFinder, densify
from lightning_gendim.capture.sampling import Admission
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.options import Reducer
from lightning_gendim.tracing.hooks import Call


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


@dataclass
class Taken:
    """The kept samples of one activation. Tokens wait here until the step has shown its masks."""

    values: Tensor
    width: int
    rounding: float
    call: Call
    layout: Layout
    mask: Tensor | None = None

    @property
    def awaits_mask(self) -> bool:
        return self.values.ndim > 2


class Taker:
    """Takes activations during one batch."""

    def __init__(self, admission: Admission, sketcher: Sketcher, masks: MaskFinder) -> None:
        self._admission, self._sketch, self._masks = admission, sketcher, masks

    def batch_first(self, output: Any, layout: Layout) -> tuple[Tensor, Tensor | None]:
        size = self._admission.batch_size
        if callable(layout.reduce):
            tensor, mask = layout.reduce(output), None
            if not isinstance(tensor, Tensor) or tensor.shape[:1] != (size,):
                got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
                raise UnmeasurableError(f"`reduce` must return {size} vectors, and returned {got}")
        else:
            tensor, mask = densify(at(output, layout.path))
        tensor = tensor.detach()
        if size == 1 and tensor.ndim < 2:  # squeeze() has taken the batch axis as well
            return tensor.reshape(1, -1), mask
        axis = layout.batch_axis if mask is None else 0
        if tensor.ndim <= axis or tensor.shape[axis] != size * layout.views:
            raise UnmeasurableError(
                f"its shape {tuple(tensor.shape)} does not fit a batch of {size}; "
                "pass a `reduce` function for it"
            )
        if axis or layout.views > 1:
            tensor = tensor.movedim(axis, 0)[:size]
        return tensor, mask if mask is None else mask[:size]

    def take(self, call: Call, output: Any, layout: Layout) -> Taken:
        tensor, mask = self.batch_first(output, layout)
        rounding = rounding_of(tensor.dtype)
        if layout.token_axis is not None:
            tokens = self._admission.pick(tensor.movedim(layout.token_axis, 1))
            return Taken(tokens, tokens.shape[2], rounding, call, layout, mask)
        if layout.reduce == "mean":
            tensor = tensor.flatten(2).mean(dim=2, dtype=at_least_float32(tensor.dtype))
        return self.take_vectors(call, tensor, layout, rounding)

    def take_vectors(self, call: Call, tensor: Tensor, layout: Layout, rounding: float) -> Taken:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        admission, width = self._admission, tensor.shape[1:].numel()
        # Whichever order makes the smaller temporary.
        if 2 * admission.count >= admission.batch_size:
            vectors = admission.pick(self._sketch(_as_rows(tensor, width)))
        else:
            vectors = self._sketch(_as_rows(admission.pick(tensor), width))
        return Taken(vectors.to(at_least_float32(vectors.dtype)), width, rounding, call, layout)

    def vectors(self, taken: Taken, sequence_first: bool) -> tuple[Tensor, bool]:
        """The finished vectors, and whether tokens were pooled without a mask."""
        if not taken.awaits_mask:
            return taken.values, False
        tokens = taken.values.to(at_least_float32(taken.values.dtype))
        mask = taken.mask
        if mask is None:
            mask = self._masks.tokens_of(taken.call, tokens.shape[1], sequence_first)
        if mask is None:
            real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
        else:
            real = self._admission.pick(mask).to(tokens.device)
        if taken.layout.reduce == "first":
            real = real & (real.cumsum(dim=1) == 1)
        elif taken.layout.reduce == "last":
            real = real & (real.cumsum(dim=1) == real.sum(dim=1, keepdim=True))
        # `where`, not a product: padded positions may hold NaN.
        total = torch.where(real[:, :, None], tokens, 0).sum(dim=1)
        return self._sketch(total / real.sum(dim=1, keepdim=True).clamp(min=1)), mask is None


def _as_rows(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, width)
