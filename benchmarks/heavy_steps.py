"""Steps that are large in one way each: their labels, their model calls, or one weight."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks import models

Batch = tuple[Tensor, Tensor]


class Stepping(L.LightningModule):
    def __init__(self, net: nn.Module, step: Callable[[nn.Module, Batch], Tensor]) -> None:
        super().__init__()
        self.net, self.step = net, step

    def validation_step(self, batch: Batch) -> Tensor:
        return self.step(self.net, batch)


@dataclass(frozen=True)
class Job:
    module: L.LightningModule
    batch: Callable[[], Batch]
    count: int

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch() for _ in range(self.count))


def multi_label(width: int) -> Job:
    module = Stepping(
        models.mlp(32, 64, width),
        lambda net, b: F.binary_cross_entropy_with_logits(net(b[0]), b[1]),
    )
    return Job(module, lambda: (torch.randn(64, 32), (torch.rand(64, width) < 0.01).float()), 32)


def regression(width: int) -> Job:
    module = Stepping(models.mlp(32, 64, width), lambda net, b: F.mse_loss(net(b[0]), b[1]))
    return Job(module, lambda: (torch.randn(64, 32), torch.rand(64, width)), 32)


def sampling_loop(calls: int) -> Job:
    """A denoiser on 64 images of 3 x 64 x 64, whose loss comes after the loop."""

    def step(net: nn.Module, batch: Batch) -> Tensor:
        images = torch.randn_like(batch[0])
        for _ in range(calls):
            images = images - net(images) / calls
        return F.mse_loss(net(batch[0]), batch[1])

    net = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 3, 1))
    return Job(Stepping(net, step), lambda: tuple(torch.randn(2, 64, 3, 64, 64)), 2)


def generation(tokens: int) -> Job:
    def step(net: nn.Module, batch: Batch) -> Tensor:
        loss = net(batch[0], labels=batch[0]).loss
        net.generate(batch[0][:2, :4], min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
        return loss

    sizes = {"n_embd": 64, "n_layer": 4, "n_head": 2, "n_positions": 4096}
    net = GPT2LMHeadModel(GPT2Config(vocab_size=500, bos_token_id=0, eos_token_id=0, **sizes))
    return Job(Stepping(net, step), lambda: tuple(torch.randint(500, (2, 16, 16))), 2)


def square_weight(side: int) -> Job:
    module = models.Classifier(models.mlp(32, side, side, 10))
    return Job(module, lambda: (torch.randn(128, 32), torch.randint(10, (128,))), 2)


JOBS: dict[str, tuple[Callable[[int], Job], tuple[int, ...]]] = {
    "multi-label outputs": (multi_label, (5_000, 50_000)),
    "regression outputs": (regression, (400, 4_000, 10_000, 100_000)),
    "model calls in a sampling loop": (sampling_loop, (50, 500)),
    "generated tokens beside the loss": (generation, (256, 2_560)),
    "rows and columns of a weight": (square_weight, (2_590, 4_096, 8_192)),
}
