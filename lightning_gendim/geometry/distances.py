"""Euclidean distances in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gendim.precision import to_float64

# The Gram formula errs by about 1e-16 of the squared norms, so below this share of them a
# squared distance has lost too many digits and is computed again from differences.
_CANCELLATION = 1e-9
_BLOCK_ELEMENTS = 2**20
_GRAM_BLOCK_ROWS = 256


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of rows that keep each temporary small."""
    step = max(1, _BLOCK_ELEMENTS // max(columns, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def self_distances(points: Tensor, out: Tensor | None = None) -> Tensor:
    """The (n, n) distances between the rows of `points`, from half of the Gram matrix."""
    x = to_float64(points)
    x = x - x.mean(dim=0) if x.data_ptr() == points.data_ptr() else x.sub_(x.mean(dim=0))
    n = len(x)
    norms = torch.linalg.vector_norm(x, dim=1).square()
    distances = out if out is not None and out.device == x.device else x.new_empty(n, n)
    step = _GRAM_BLOCK_ROWS if x.device.type == "cpu" else 8 * _GRAM_BLOCK_ROWS
    for start in range(0, n, step):
        stop = min(start + step, n)
        squared = distances[start:stop, start:]
        _squared_distances(x[start:stop], x[start:], norms[start:stop], norms[start:], squared)
        squared.fill_diagonal_(torch.inf)
        _recompute_close_pairs(squared, x[start:stop], x[start:], norms[start:stop])
        block = squared.fill_diagonal_(0).sqrt_()
        distances[stop:, start:stop] = block[:, stop - start :].T
    return distances


def cross_distances(first: Tensor, second: Tensor) -> Tensor:
    """The (n, m) distances from the rows of `first` to the rows of `second`."""
    x, y = to_float64(first), to_float64(second)
    centre = x.mean(dim=0)
    x, y = x - centre, y - centre
    x_norms, y_norms = (torch.linalg.vector_norm(z, dim=1).square() for z in (x, y))
    squared = x.new_empty(len(x), len(y))
    _squared_distances(x, y, x_norms, y_norms, squared)
    _recompute_close_pairs(squared, x, y, x_norms)
    return squared.sqrt_()


def _squared_distances(x: Tensor, y: Tensor, x_norms: Tensor, y_norms: Tensor, out: Tensor) -> None:
    torch.add(x_norms[:, None], y_norms, out=out).addmm_(x, y.T, alpha=-2).clamp_(min=0)


def _recompute_close_pairs(squared: Tensor, x: Tensor, y: Tensor, x_norms: Tensor) -> None:
    limit = _CANCELLATION * x_norms
    suspects = torch.nonzero(squared.amin(dim=1) < limit)[:, 0]
    if len(suspects) == 0:
        return
    rows, columns = torch.nonzero(squared[suspects] < limit[suspects, None], as_tuple=True)
    rows = suspects[rows]
    for part in row_blocks(len(rows), x.shape[1]):
        i, j = rows[part], columns[part]
        squared[i, j] = (x[i] - y[j]).square().sum(dim=1)


def nearest(distances: Tensor, count: int, among: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Sorted distances to, and indices of, each point's `count` nearest other points.

    With `among`, an index tensor, only those points are searched and returned.
    """
    if among is None:
        try:
            values, indices = distances.fill_diagonal_(torch.inf).topk(count, largest=False)
        finally:
            distances.fill_diagonal_(0)
        return values, indices
    found = []
    for part in row_blocks(len(among), len(distances)):
        block = distances[among[part]][:, among]
        block[:, part].fill_diagonal_(torch.inf)
        found.append(block.topk(count, largest=False))
    return torch.cat([f.values for f in found]), among[torch.cat([f.indices for f in found])]
