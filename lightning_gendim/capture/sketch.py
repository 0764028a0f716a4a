"""CountSketch: narrows wide activations while nearly keeping their distances."""

import functools

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim._support.precision import at_least_float32


class Sketcher:
    """Gives each coordinate a random sign, and each run of 4096 a random cyclic shift.

    Two coordinates then share a bucket with probability at most 1/4096, as with a full hash, but
    the sum needs no scatter, so it is fast and deterministic on every device.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._signs: dict[tuple[int, torch.device, torch.dtype], Tensor] = {}

    def __call__(self, vectors: Tensor) -> Tensor:
        count, width = vectors.shape
        if width <= SKETCH_WIDTH:
            return vectors
        dtype = at_least_float32(vectors.dtype)
        key = (width, vectors.device, dtype)
        if key not in self._signs:
            self._signs[key] = _signs(width, self._seed, vectors.device).to(dtype)
        total = vectors.new_zeros(count, 2 * SKETCH_WIDTH, dtype=dtype)
        runs = zip(
            vectors.split(SKETCH_WIDTH, 1), self._signs[key].split(SKETCH_WIDTH), strict=True
        )
        for (run, signs), shift in zip(runs, _shifts(width, self._seed), strict=False):
            total[:, shift : shift + len(signs)].addcmul_(run, signs)
        return total[:, :SKETCH_WIDTH] + total[:, SKETCH_WIDTH:]


@functools.lru_cache(maxsize=256)
def _shifts(width: int, seed: int) -> tuple[int, ...]:
    draws = np.random.default_rng(seed).integers(SKETCH_WIDTH, size=width // SKETCH_WIDTH + 1)
    return tuple(draws.tolist())


def hashed(numbers: Tensor, seed: int) -> Tensor:
    """32 bits each, made on the device: a hook may not copy from the host, or use a generator."""
    low_bits = 2**32 - 1
    bits = (numbers + (seed + 1) * 0x9E3779B1 % 2**32) & low_bits
    for _ in range(3):
        bits = ((bits ^ (bits >> 16)) * 0x45D9F3B) & low_bits
    return bits


def _signs(width: int, seed: int, device: torch.device) -> Tensor:
    return 1 - 2 * (hashed(torch.arange(width, device=device), seed) >> 31)
