"""Averages maps down to a small grid, on which a linear head does better than on a sketch."""

import math

import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.precision import at_least_float32

_MOST_VALUES = 2048
_POOLS = {4: F.avg_pool2d, 5: F.avg_pool3d}


def is_a_large_map(tensor: Tensor) -> bool:
    return tensor.ndim in _POOLS and math.prod(tensor.shape[1:]) > _MOST_VALUES


def coarsened(maps: Tensor) -> Tensor:
    """One vector a sample, on the finest grid that leaves at most 2,048 values, or on one cell.

    >>> import torch
    >>> coarsened(torch.ones(5, 256, 12, 12)).shape, coarsened(torch.ones(5, 7, 7, 768)).shape
    (torch.Size([5, 1024]), torch.Size([5, 768]))
    """
    if maps.ndim == 4 and maps.shape[1] == maps.shape[2] != maps.shape[3]:  # channels last
        maps = maps.movedim(3, 1)
    grid, window = maps.shape[2:], 1
    while window < max(grid) and _size(maps, window) > _MOST_VALUES:
        window += 1
    windows = [min(window, side) for side in grid]
    maps = maps.to(at_least_float32(maps.dtype))
    pooled: Tensor = _POOLS[maps.ndim](maps, windows, ceil_mode=True)
    return pooled.flatten(1)


def _size(maps: Tensor, window: int) -> int:
    return maps.shape[1] * math.prod(math.ceil(side / window) for side in maps.shape[2:])
