"""RankMe: over how many directions a layer's vectors spread."""

import functools

import torch
from torch import Tensor

from lightning_gendim._support.precision import to_float64
from lightning_gendim.geometry.distances import row_blocks

_LARGEST_SIDE = 512


def effective_rank(vectors: Tensor) -> float:
    """The exponential of the entropy of the normalized singular values, without centring.

    Of vectors wider than 512, the first 512 are used.

    >>> round(effective_rank(torch.eye(8)[:3]), 6), effective_rank(torch.zeros(4, 2))
    (3.0, 0.0)
    """
    if vectors.shape[1] > _LARGEST_SIDE:
        vectors = vectors[:_LARGEST_SIDE].T
    largest = float(torch.stack(vectors.aminmax()).abs().max())
    if largest == 0:
        return 0.0
    blocks = (to_float64(vectors[part]) / largest for part in row_blocks(*vectors.shape))
    squares = torch.linalg.eigvalsh(functools.reduce(torch.add, (x.T @ x for x in blocks)))
    singular = squares[squares > 1e-14 * squares[-1]].sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp())
