"""Euclidean distances in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gendim._support.precision import float64_device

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
    (x,) = _lifted(points)
    n = len(x)
    distances = out
    if distances is None or distances.device != x.device:
        stride = n
        if n % 128 == 0:  # with rows a large power of two apart, a column shares one cache set
            stride += 16
        distances = x.new_empty(n, stride)[:, :n]
    step = _GRAM_BLOCK_ROWS
    if x.device.type != "cpu":
        step *= 8
    for start in range(0, n, step):
        stop = min(start + step, n)
        squared = _squared_distances(x[start:stop], x[start:], distances[start:stop, start:])
        _recompute_close_pairs(squared.fill_diagonal_(torch.inf), x[start:stop], x[start:])
        block = squared.fill_diagonal_(0).sqrt_()
        distances[stop:, start:stop] = block[:, stop - start :].T
    return distances


def cross_distances(first: Tensor, second: Tensor) -> Tensor:
    """The (n, m) distances from the rows of `first` to the rows of `second`."""
    x, y = _lifted(first, second)
    squared = _squared_distances(x, y, x.new_empty(len(x), len(y)))
    _recompute_close_pairs(squared, x, y)
    return squared.sqrt_()


def _lifted(*clouds: Tensor) -> list[Tensor]:
    """Rows (z, 1, ‖z‖²), with z centred on the first cloud: one product then gives distances."""
    lifted, centre = [], None
    for points in clouds:
        device = float64_device(points)
        rows = torch.empty(len(points), points.shape[1] + 2, dtype=torch.float64, device=device)
        z = rows[:, :-2].copy_(points.detach().to(device))
        if centre is None:
            centre = z.mean(dim=0)
        rows[:, -2] = 1
        rows[:, -1] = torch.linalg.vector_norm(z.sub_(centre), dim=1).square()
        lifted.append(rows)
    return lifted


def _squared_distances(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    """Rounding can leave close pairs negative."""
    partner = -2 * x
    partner[:, -2], partner[:, -1] = x[:, -1], 1
    return torch.mm(partner, y.T, out=out)


def _recompute_close_pairs(squared: Tensor, x: Tensor, y: Tensor) -> None:
    limit = _CANCELLATION * x[:, -1]
    suspects = torch.nonzero(squared.amin(dim=1) < limit)[:, 0]
    if len(suspects) == 0:
        return
    rows, columns = torch.nonzero(squared[suspects] < limit[suspects, None], as_tuple=True)
    rows = suspects[rows]
    for part in row_blocks(len(rows), x.shape[1]):
        i, j = rows[part], columns[part]
        squared[i, j] = (x[i, :-2] - y[j, :-2]).square().sum(dim=1)
