"""One number for each example's input, the same in any batch. Nothing waits for the device."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.structures import Path, at, leaves
from lightning_gendim.capture.sketch import hashed
from lightning_gendim.planning.predictor_finding import LABEL_KEYS

_GRAPH_KEYS = ("edge_index", "adj_t", "batch")


class Fingerprinter:
    """Finds the input in the first batch that it is given."""

    def __init__(self) -> None:
        self._is_new = True
        self._path: Path | None = None
        self._mask: Path | None = None
        self._weights: dict[tuple[int, torch.device], Tensor] = {}

    def __call__(self, batch: Any) -> Tensor | None:
        """None if the batch has no tensor with a row for each example."""
        if self._is_new:
            self._is_new = False
            self._find_the_input(batch)
        if self._path is None:
            return None
        try:
            values = at(batch, self._path).detach().flatten(1)
            if self._mask is not None:
                return _of_tokens(values, at(batch, self._mask) != 0)
            return self._of_values(values)
        except (LookupError, AttributeError, TypeError, RuntimeError):  # a batch of another form
            return None

    def _find_the_input(self, batch: Any) -> None:
        tensors = dict(leaves(batch))
        if any(path[-1:] == (key,) for path in tensors for key in _GRAPH_KEYS):
            return
        paths = [path for path, tensor in tensors.items() if _may_be_the_input(path, tensor)]
        if isinstance(batch, Mapping):
            paths.sort(key=lambda path: not tensors[path].is_floating_point())
        if not paths:
            return
        self._path, mask = paths[0], (*paths[0][:-1], "attention_mask")
        ids = tensors[self._path]
        if mask in tensors and tensors[mask].shape == ids.shape and not ids.is_floating_point():
            self._mask = mask

    def _of_values(self, values: Tensor) -> Tensor:
        """A product with a weight for each place rounds in one way only, and fills all bits.

        Sums of those bits as integers are exact in any order, and zero padding adds nothing.
        """
        if values.shape[1] % 2:
            values = F.pad(values, (0, 1))
        key = values.shape[1], values.device
        if key not in self._weights:
            places = torch.arange(values.shape[1], device=values.device)
            self._weights = {key: 1 + (hashed(places, 0) >> 9).float() / 2**23}
        return (values * self._weights[key]).contiguous().view(torch.int64).sum(dim=1)


def _may_be_the_input(path: Path, tensor: Tensor) -> bool:
    if path and (path[-1] in LABEL_KEYS or str(path[-1]).endswith("mask")):
        return False
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.ndim >= 2 and not tensor.is_complex()


def _of_tokens(ids: Tensor, real: Tensor) -> Tensor:
    """Padding on either side changes nothing."""
    places = real.cumsum(dim=1)
    return ((ids + 1) * real * (hashed(places, 0) << 31 ^ hashed(places, 1))).sum(dim=1)
