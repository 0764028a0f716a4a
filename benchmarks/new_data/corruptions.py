"""Corruptions of images in [0, 1], each at a strength of 1, 2 or 3."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Corruption = Callable[[Tensor, int], Tensor]


def _noise(x: Tensor, strength: int) -> Tensor:
    scale = 0.04 if x.shape[1] == 3 else 0.15
    return x + scale * strength * torch.randn_like(x)


def _blur(x: Tensor, strength: int) -> Tensor:
    weights = torch.exp(-0.5 * (torch.arange(-4, 5) / (0.2 + 0.45 * strength)) ** 2)
    kernel = torch.outer(weights, weights) / weights.sum() ** 2
    channels = x.shape[1]
    padded = F.pad(x, [4] * 4, "replicate")
    return F.conv2d(padded, kernel.expand(channels, 1, 9, 9), groups=channels)


def _contrast(x: Tensor, strength: int) -> Tensor:
    mean = x.mean(dim=(1, 2, 3), keepdim=True)
    return mean + (x - mean) * (0.7, 0.45, 0.25)[strength - 1]


def _warped(x: Tensor, angle: Tensor, shift: Tensor, zoom: float = 1.0) -> Tensor:
    cos, sin = angle.cos() / zoom, angle.sin() / zoom
    matrices = torch.stack([cos, -sin, shift[:, 0], sin, cos, shift[:, 1]], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(matrices, list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=False)


def _signs(*shape: int) -> Tensor:
    return 2.0 * torch.randint(2, shape) - 1


def _rotation(x: Tensor, strength: int) -> Tensor:
    return _warped(x, _signs(len(x)) * math.radians(14 * strength), torch.zeros(len(x), 2))


def _translation(x: Tensor, strength: int) -> Tensor:
    return _warped(x, torch.zeros(len(x)), _signs(len(x), 2) * 0.08 * strength)


def _zoom(x: Tensor, strength: int) -> Tensor:
    return _warped(x, torch.zeros(len(x)), torch.zeros(len(x), 2), 1 + 0.2 * strength)


def _impulses(x: Tensor, strength: int) -> Tensor:
    share = (0.015 if x.shape[1] == 3 else 0.06) * strength
    return torch.where(torch.rand_like(x) < share, torch.rand_like(x).round(), x)


def _pixelation(x: Tensor, strength: int) -> Tensor:
    small = F.interpolate(x, (20, 14, 10)[strength - 1], mode="area")
    return F.interpolate(small, x.shape[2:])


def _occlusion(x: Tensor, strength: int) -> Tensor:
    side, places = 3 + 4 * strength, torch.arange(x.shape[2])
    starts = torch.randint(2, x.shape[2] - side - 1, (2, len(x), 1))
    rows, columns = (places >= starts) & (places < starts + side)
    return x.masked_fill(rows[:, None, :, None] & columns[:, None, None, :], 0.5)


def _brightness(x: Tensor, strength: int) -> Tensor:
    return x + 0.13 * strength


CHOSEN_ON: dict[str, Corruption] = {
    "noise": _noise,
    "blur": _blur,
    "contrast": _contrast,
    "rotation": _rotation,
    "occlusion": _occlusion,
}
"""The kinds that the method was chosen on."""
JUDGED_ON: dict[str, Corruption] = {
    "impulses": _impulses,
    "pixelation": _pixelation,
    "brightness": _brightness,
    "translation": _translation,
    "zoom": _zoom,
}
