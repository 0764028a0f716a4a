"""Nearest neighbours, read from a matrix of distances."""

import torch
from torch import Tensor

from lightning_gendim.geometry.distances import row_blocks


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
