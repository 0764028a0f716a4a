"""An activation to one vector for each kept sample. Nothing here waits for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.precision import at_least_float32, rounding_of
from lightning_gendim.capture.masks import MaskFinder
from lightning_gendim.capture.sampling import Admission
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.planning.layout import Layout
from lightning_gendim.tracing.hooks import Call


@dataclass(frozen=True)
class Activation:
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


class ActivationReader:
    """Copies and reduces the kept samples' activations during one batch."""

    def __init__(self, admission: Admission, sketcher: Sketcher, masks: MaskFinder) -> None:
        self._admission, self._sketch, self._masks = admission, sketcher, masks

    def read(self, call: Call, output: Any, layout: Layout) -> Activation:
        tensor, mask = layout.batch_first(output, self._admission.batch_size)
        rounding = rounding_of(tensor.dtype)
        if layout.token_axis is not None:
            tokens = self._admission.pick(tensor.movedim(layout.token_axis, 1))
            return Activation(tokens, tokens.shape[2], rounding, call, layout, mask)
        if layout.reduce == "mean":
            tensor = tensor.flatten(2).mean(dim=2, dtype=at_least_float32(tensor.dtype))
        return self.read_vectors(call, tensor, layout, rounding)

    def read_vectors(
        self, call: Call, tensor: Tensor, layout: Layout, rounding: float
    ) -> Activation:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        admission, width = self._admission, tensor.shape[1:].numel()
        # Whichever order makes the smaller temporary.
        if 2 * admission.count >= admission.batch_size:
            vectors = admission.pick(self._sketch(_as_rows(tensor, width)))
        else:
            vectors = self._sketch(_as_rows(admission.pick(tensor), width))
        return Activation(
            vectors.to(at_least_float32(vectors.dtype)), width, rounding, call, layout
        )

    def vectors(self, taken: Activation, sequence_first: bool) -> tuple[Tensor, bool]:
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
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(-1, width)
