"""Euclidean distances in float64."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lightning_gendim._support.precision import float64_device, to_float64

# The Gram formula errs by about 1e-16 of the squared norms, so below this share of them a
# squared distance has lost too many digits and is computed again from differences.
_CANCELLATION = 1e-9
# Beyond these norms, squares overflow or lose their digits.
_SHORTEST, _LONGEST = 1e-140, 1e140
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
        squared.fill_diagonal_(torch.inf)
        block = _roots(squared, x[start:stop, -1], points[start:stop], points[start:])
        block.fill_diagonal_(0)
        distances[stop:, start:stop] = block[:, stop - start :].T
    return distances


def cross_distances(first: Tensor, second: Tensor) -> Tensor:
    """The (n, m) distances from the rows of `first` to the rows of `second`."""
    x, y = _lifted(first, second)
    squared = _squared_distances(x, y, x.new_empty(len(x), len(y)))
    return _roots(squared, x[:, -1], first, second)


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
        norms = torch.linalg.vector_norm(z.sub_(centre), dim=1)
        if points.dtype == torch.float64:  # NaN sends all of a row's pairs to their differences
            out_of_range = (norms > _LONGEST) | ((norms < _SHORTEST) & z.any(dim=1))
            norms = norms.masked_fill(out_of_range, torch.nan)
        rows[:, -1] = norms.square()
        lifted.append(rows)
    return lifted


def _squared_distances(x: Tensor, y: Tensor, out: Tensor) -> Tensor:
    """Rounding can leave close pairs negative."""
    partner = -2 * x
    partner[:, -2], partner[:, -1] = x[:, -1], 1
    return torch.mm(partner, y.T, out=out)


def _roots(squared: Tensor, squared_norms: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """In place. Doubtful pairs come from the points as given: centring loses digits too."""
    limit = _CANCELLATION * squared_norms
    suspects = torch.nonzero(~(squared.amin(dim=1) >= limit))[:, 0]
    if len(suspects) == 0:
        return squared.sqrt_()
    rows, columns = torch.nonzero(~(squared[suspects] >= limit[suspects, None]), as_tuple=True)
    rows, distances = suspects[rows], squared.sqrt_()
    for part in row_blocks(len(rows), first.shape[1]):
        i, j = rows[part], columns[part]
        differences = to_float64(first[i]).sub_(to_float64(second[j]))
        unit = differences.new_ones(len(i))
        if torch.float64 in (first.dtype, second.dtype):
            unit = differences.abs().amax(dim=1).clamp_(1e-300, 1e300)
            differences /= unit[:, None]
        distances[i, j] = unit * torch.linalg.vector_norm(differences, dim=1)
    return distances
