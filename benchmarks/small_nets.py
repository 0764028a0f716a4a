"""Small networks, and a plain training loop for the benchmarks that need no Trainer."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def cnn(channels: int, classes: int, width: int = 16) -> nn.Sequential:
    """For images of 28 or 32 pixels."""

    def block(before: int, after: int) -> nn.Module:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        pool = nn.MaxPool2d(2, ceil_mode=True)
        return nn.Sequential(convolution, nn.BatchNorm2d(after), nn.ReLU(), pool)

    return nn.Sequential(
        block(channels, width),
        block(width, 2 * width),
        block(2 * width, 4 * width),
        nn.Sequential(nn.Flatten(), nn.Linear(64 * width, 128), nn.ReLU()),
        nn.Linear(128, classes),
    )


def classification_loss(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(net(x), y)


def jittered(images: Tensor) -> Tensor:
    """Each shifted by up to two pixels, with a tenth of its pixels dropped."""
    shifts = torch.randint(-2, 3, (len(images), 2)).tolist()
    moved = [image.roll(shift, (1, 2)) for image, shift in zip(images, shifts, strict=True)]
    return torch.stack(moved) * (torch.rand_like(images) > 0.1)


def contrastive_loss(net: nn.Module, x: Tensor, _: Tensor | None = None) -> Tensor:
    first, second = (F.normalize(net(jittered(x))) for _ in range(2))
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(x)))


def trained(
    net: nn.Module,
    x: Tensor,
    y: Tensor,
    epochs: int,
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = classification_loss,
    weight_decay: float = 0.0,
) -> nn.Module:
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, weight_decay=weight_decay)
    for _ in range(epochs):
        for batch in torch.randperm(len(x)).split(128):
            optimizer.zero_grad()
            loss(net, x[batch], y[batch]).backward()
            optimizer.step()
    return net.eval()
