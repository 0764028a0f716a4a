"""Spectral norms of weights, and a cache that spares frozen ones."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from lightning_gendim._support.precision import to_float64

_LARGEST_EXACT_SIDE = 4096


def matrix_norm(matrices: Tensor) -> float:
    """The largest singular value of a matrix or of a stack of them.

    Exact up to a shorter side of 4096; above, an upper bound from blocks of rows.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mT
    total = 0.0
    for block in matrices.split(_LARGEST_EXACT_SIDE, dim=-2):
        parts = map(to_float64, block.split(_LARGEST_EXACT_SIDE, dim=-1))
        gram = functools.reduce(torch.add, (part @ part.mT for part in parts))
        if not gram.isfinite().all():
            return math.inf
        total += max(float(torch.linalg.eigvalsh(gram)[..., -1].max()), 0.0)
    return math.sqrt(total)


class NormCache:
    """Norms by the content of their weights: fused optimizers leave no other trace of a change."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, float] = {}
        self._older: dict[Hashable, float] = {}

    def get(self, weight: Tensor, setting: Hashable, compute: Callable[[], float]) -> float:
        key = (_checksum(weight), weight.shape, weight.dtype, setting)
        if key in self._older:
            self._recent[key] = self._older[key]
        elif key not in self._recent:
            self._recent[key] = compute()
        return self._recent[key]

    def forget_unused(self) -> None:
        self._recent, self._older = {}, self._recent


def _checksum(weight: Tensor) -> bytes:
    """Exact row and column sums of the bits: only these leave the device."""
    word = torch.int32
    if weight.element_size() < 4:
        word = torch.int16
    bits = weight.detach().contiguous().view(-1).view(word).view(len(weight), -1)
    sums = torch.cat([bits.sum(dim=axis) for axis in (0, 1)])
    return hashlib.blake2b(sums.cpu().numpy().tobytes(), digest_size=16).digest()
