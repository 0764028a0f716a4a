"""Nearest neighbours, read from a matrix of distances."""

import math

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.geometry.distances import row_blocks

_GROUP_SIZES = (16, 10, 8)  # best first
_CANDIDATES_AT_ONCE = 2**17


def nearest(
    distances: Tensor, count: int, among: Tensor | None = None, examples: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Sorted distances to, and indices of, each point's `count` nearest other points.

    `distances` is symmetric. With `among`, an index tensor, only those points take part.
    With `examples`, a number for each point, its neighbours are those with another number.
    """
    if among is not None:
        return _nearest_among(distances, count, among, examples)
    try:
        distances.fill_diagonal_(torch.inf)
        if size := _group_size(distances, count):
            return _nearest_by_groups(distances, count, size)
        values, indices = distances.topk(count, largest=False)
        return values, indices
    finally:
        distances.fill_diagonal_(0)


def _nearest_among(
    distances: Tensor, count: int, among: Tensor, examples: Tensor | None
) -> tuple[Tensor, Tensor]:
    found = []
    for part in row_blocks(len(among), len(distances)):
        block = distances[among[part]][:, among]
        block[:, part].fill_diagonal_(torch.inf)
        if examples is not None:
            block.masked_fill_(examples[among[part], None] == examples[among], torch.inf)
        found.append(block.topk(count, largest=False))
    return torch.cat([f.values for f in found]), among[torch.cat([f.indices for f in found])]


def _group_size(distances: Tensor, count: int) -> int | None:
    n, (row_stride, column_stride) = len(distances), distances.stride()
    if not distances.is_cpu or distances.dtype != torch.float64 or column_stride != 1:
        return None
    fitting = (size for size in _GROUP_SIZES if math.gcd(n, row_stride) % size == 0)
    return next((size for size in fitting if 3 * count * size <= n), None)


def _nearest_by_groups(distances: Tensor, count: int, size: int) -> tuple[Tensor, Tensor]:
    """A point's nearest points lie in its `count` nearest groups of `size` consecutive ones."""
    n = len(distances)
    # By symmetry, groups of rows will do; their minima vectorize, and those of columns do not.
    minima = distances.view(-1, size, n).amin(dim=1).T.contiguous()
    groups = _columns_of_smallest(minima, count)
    groups_a_row = distances.stride(0) // size
    places = groups + torch.arange(n, device="cpu")[:, None] * groups_a_row
    runs = distances.as_strided(((n - 1) * groups_a_row + n // size, size), (size, 1))
    blocks = places.split(max(1, _CANDIDATES_AT_ONCE // (count * size)))
    members = (runs.index_select(0, block.view(-1)).view(len(block), -1) for block in blocks)
    chosen = torch.cat([_columns_of_smallest(block, count) for block in members])
    indices = groups.gather(1, chosen // size) * size + chosen % size
    return distances.gather(1, indices), indices


def _columns_of_smallest(scratch: Tensor, count: int) -> Tensor:
    """Of each row, in order; `scratch` is overwritten. Values equal to 11 digits may count as tied.

    Non-negative floats sort as their bits do. With its column in a value's last bits, NumPy's
    vectorized `partition` does the work of `topk` several times faster.
    """
    keys, columns = scratch.numpy().view(np.int64), scratch.shape[1]
    column_bits = (1 << columns.bit_length()) - 1
    keys &= ~column_bits
    keys |= np.arange(columns)
    keys.partition(count - 1, axis=1)
    return torch.from_numpy(np.sort(keys[:, :count], axis=1) & column_bits)
