"""Spectral norms of weights, and a cache so that frozen weights are not measured again."""

import functools
import hashlib
import math
from collections.abc import Callable, Hashable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.precision import to_float64

_LARGEST_EXACT_SIDE = 4096
_LARGEST_SIDE_FOR_A_CPU = 128
_BLOCK_ROWS = 256  # a larger matrix costs twice this many operations an entry
_WORDS_A_SUM, _WORDS_AT_ONCE = 2**12, 2**19
_MULTIPLIERS = np.random.default_rng(0).integers(-(2**63), 2**63, _WORDS_A_SUM)


def matrix_norm(matrices: Tensor) -> float:
    """The largest singular value of a matrix or of a stack of them.

    Exact up to a shorter side of 4096; above, an upper bound from blocks of rows, since
    ‖Wx‖² is the sum of ‖Bx‖² over the blocks B.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        matrices = matrices.mT
    rows = _LARGEST_EXACT_SIDE
    if matrices.shape[-2] > rows:
        rows = _BLOCK_ROWS
    total = 0.0
    for block in matrices.split(rows, dim=-2):
        parts = map(to_float64, block.split(_LARGEST_EXACT_SIDE, dim=-1))
        gram = functools.reduce(torch.add, (part @ part.mT for part in parts))
        if not gram.isfinite().all():
            return math.inf
        total += max(largest_eigenvalue(gram), 0.0)
    return math.sqrt(total)


def largest_eigenvalue(matrices: Tensor) -> float:
    """Stacks and small matrices go to the CPU, since cuSOLVER is slow and wasteful on them."""
    if matrices.shape[:-2].numel() > 1 or matrices.shape[-1] <= _LARGEST_SIDE_FOR_A_CPU:
        matrices = matrices.cpu()
    return float(torch.linalg.eigvalsh(matrices)[..., -1].max())


class NormCache:
    """Keyed by a checksum of the weights, as fused optimizers leave no other sign of a change."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, float] = {}
        self._older: dict[Hashable, float] = {}

    def get(self, weight: Tensor, setting: Hashable, compute: Callable[[], float]) -> float:
        key = (_checksum(weight), weight.shape, weight.stride(), weight.dtype, setting)
        if key in self._older:
            self._recent[key] = self._older[key]
        elif key not in self._recent:
            self._recent[key] = compute()
        return self._recent[key]

    def forget_unused(self) -> None:
        self._recent, self._older = {}, self._recent


def _checksum(weight: Tensor) -> bytes:
    """Sums of the bits times random multipliers, modulo 2**64: only these leave the device.

    Whatever the pattern of a change, a sum that it touches stays with a chance of 2**-33 at most.
    """
    word = {1: torch.int8, 2: torch.int16}.get(weight.element_size(), torch.int32)
    as_stored = sorted(range(weight.ndim), key=weight.stride, reverse=True)  # spares a copy
    bits = weight.detach().permute(as_stored).contiguous().view(-1).view(word)
    multipliers = torch.from_numpy(_MULTIPLIERS).to(weight.device)
    sums = []
    for part in bits.split(_WORDS_AT_ONCE):
        words = F.pad(part, (0, -len(part) % _WORDS_A_SUM)).view(-1, _WORDS_A_SUM).long()
        sums.append(words.mul_(multipliers).sum(dim=1))
    return hashlib.blake2b(torch.cat(sums).cpu().numpy().tobytes(), digest_size=16).digest()
