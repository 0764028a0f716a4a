"""Small fits of four families. A seed decides the sizes, and whether data is augmented."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from benchmarks import models, small_nets
from benchmarks.new_data.corruptions import CHOSEN_ON, JUDGED_ON
from benchmarks.zoo import with_random_labels
from examples.paper.data import load_images
from lightning_gendim import GeneralizationMonitor, Report

FAMILIES = ("mlp", "cnn", "transformer", "self-supervised")


@dataclass(frozen=True)
class Run:
    family: str
    trouble: str
    """A finding's kind, or "none"."""
    seed: int

    @property
    def is_augmented(self) -> bool:
        """Never where that would hide the trouble by design."""
        return self.seed // 2 % 2 == 1 and self.trouble not in ("leak", "overfitting")


class Transformer(nn.Module):
    """Takes a 28 x 28 image as 16 patches."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.places = nn.Conv2d(1, 48, 7, 7), nn.Parameter(torch.randn(16, 48) / 5)
        layer = nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT + self.places).mean(dim=1))


class Module(models.Classifier):
    def __init__(self, net: nn.Module, run: Run, learning_rate: float) -> None:
        super().__init__(net, learning_rate)
        self.run = run

    def training_step(self, batch: Any) -> Tensor:
        if self.run.family != "self-supervised":
            return super().training_step(batch)
        if self.run.trouble != "collapse":
            return small_nets.contrastive_loss(self.net, batch[0])
        views = (self.net(small_nets.jittered(batch[0])) for _ in range(2))
        return -F.cosine_similarity(*views).mean()  # without negative pairs

    def on_train_epoch_start(self) -> None:
        """A supervised run collapses by a spike in the learning rate."""
        if self.run.trouble == "collapse" and self.run.family != "self-supervised":
            rate = 1.0 if self.current_epoch == 2 else self.learning_rate
            self.trainer.optimizers[0].param_groups[0]["lr"] = rate


def network(family: str, draw: random.Random) -> nn.Module:
    if family == "cnn":
        return small_nets.cnn(1, 10, draw.choice((4, 8)))
    if family == "transformer":
        return Transformer()
    widths = [draw.choice((64, 128, 256))] * draw.choice((2, 3))
    return nn.Sequential(nn.Flatten(), *models.mlp(784, *widths, 10 if family == "mlp" else 32))


def augmented(examples: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    x, y = default_collate(examples)
    return [small_nets.jittered(x), y]


def history(run: Run, data: Path) -> list[Report]:
    draw = random.Random(repr(run))
    L.seed_everything(draw.randrange(2**31), verbose=False)
    x, y, x_test, y_test = load_images("mnist", data)
    size, epochs, every = draw.choice((5000, 8000)), draw.choice((4, 6)), 1
    if run.trouble in ("overfitting", "better_layer"):
        size, epochs, every = draw.choice((500, 1000)), 80, 10
    rows, others = torch.randperm(len(y))[:size], torch.randperm(len(y_test))
    held, new = others[: draw.choice((600, 1000, 2000))], others[-800:]
    x, y, x_held, y_held, x_new = x[rows], y[rows], x_test[held], y_test[held], x_test[new]
    options: dict[str, Any] = {"max_samples": 1024, "verbose": False}
    if draw.random() < 0.6:
        options["train_data"] = "trainer"
    if run.family == "self-supervised":  # the monitor cannot repeat a step's random views
        options["forward_fn"] = lambda module, batch: module.net(small_nets.jittered(batch[0]))
    if run.trouble == "overfitting":
        noise = draw.choice((0.1, 0.2))
        y, y_held = with_random_labels(y, noise), with_random_labels(y_held, noise)
    elif run.trouble == "better_layer":
        y = with_random_labels(y, draw.choice((0.4, 0.6)))
    elif run.trouble == "mislabeled":
        y_held = with_random_labels(y_held, draw.choice((0.04, 0.08, 0.15)))
    elif run.trouble == "leak":
        count = int(len(held) * draw.choice((0.03, 0.1, 0.2)))
        x_held[:count], y_held[:count] = x[:count], y[:count]
        if "train_data" in options and count > 50 and draw.random() < 0.5:
            x_held[:count] += 0.03 * torch.randn_like(x[:count])
    elif run.trouble == "shift":
        x_new = draw.choice(list((CHOSEN_ON | JUDGED_ON).values()))(x_new, 2).clamp(0, 1)
    if run.trouble == "shift" or draw.random() < 0.3:
        options["unlabeled_data"] = models.batches(x_new)
    monitor, collate = GeneralizationMonitor(**options), augmented if run.is_augmented else None
    trainer = models.quiet_trainer(monitor, max_epochs=epochs, check_val_every_n_epoch=every)
    trainer.fit(
        Module(network(run.family, draw), run, draw.choice((1e-3, 2e-3))),
        DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate),
        models.batches(x_held, y_held, size=250),
    )
    return monitor.history


def runs(half: int) -> list[Run]:
    """Half 0 set the thresholds, and half 1 judges them."""
    healthy = [Run(family, "none", seed) for family in FAMILIES for seed in range(half, 16, 2)]
    planted = []
    for family in FAMILIES:
        kinds = ["collapse", "leak", "shift"]
        if family != "self-supervised":
            kinds += ["overfitting", "mislabeled", "better_layer"]
        for kind in kinds:
            seeds = (half, half + 2) if kind in ("collapse", "shift", "mislabeled") else (half,)
            planted += [Run(family, kind, seed) for seed in seeds]
    return healthy + planted
