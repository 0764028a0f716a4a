"""Classifiers, each with a labelled held-out set and the new sets whose error is estimated."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

from benchmarks import models, small_nets
from benchmarks.backbones import Backbone
from benchmarks.new_data.corruptions import CHOSEN_ON, JUDGED_ON
from examples.paper.data import load_images

HELD_OUT, NEW, POOL = 2048, 1500, 7952
MODELS = [
    ("mnist", "mlp"),
    ("mnist", "cnn"),
    ("cifar10", "cnn"),
    ("cifar10", "resnet-50"),
    ("cifar100", "cnn"),
    ("cifar100", "resnet-50"),
]
Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    """The last two layers of a classifier, and data that has been through those before them."""

    head: nn.Module
    held: Labelled
    pool: Labelled
    """Unchanged data that is not held out."""
    changed: dict[str, Labelled]


def load_case(dataset: str, model: str, data: Path, cache: Path) -> Case:
    path = cache / f"{dataset}-{model}.pt"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        torch.save(vars(_made(dataset, model, data)), path)
    return Case(**torch.load(path, weights_only=False))


def _made(dataset: str, model: str, data: Path) -> Case:
    x, y, x_test, y_test = load_images(dataset, data)
    order = torch.randperm(len(y_test))
    x_test, y_test = x_test[order], y_test[order]
    body, last = _classifier(model, x[:5000], y[:5000])
    changed = {}
    for kind, corrupt in (CHOSEN_ON | JUDGED_ON).items():
        for strength in (1, 2, 3):
            rows = HELD_OUT + torch.randperm(POOL)[:NEW]
            images = corrupt(x_test[rows], strength).clamp(0, 1)
            changed[f"{kind}-{strength}"] = body(images), y_test[rows]
    if dataset == "mnist":
        images, labels = load_digits(return_X_y=True)
        small = torch.tensor(images / 16).float().view(-1, 1, 8, 8)
        resized = F.pad(F.interpolate(small, 20, mode="bilinear"), [4] * 4)
        changed["digits"] = body(resized), torch.tensor(labels)
    clean = body(x_test)
    held, pool = (clean[:HELD_OUT], y_test[:HELD_OUT]), (clean[HELD_OUT:], y_test[HELD_OUT:])
    return Case(nn.Sequential(nn.Identity(), last).eval(), held, pool, changed)


def _classifier(model: str, x: Tensor, y: Tensor) -> tuple[Callable[[Tensor], Tensor], nn.Module]:
    classes = int(y.max()) + 1
    if model == "resnet-50":
        body = _in_batches(Backbone("microsoft/resnet-50", 48))
        last = nn.Linear(2048, classes)
        return body, small_nets.trained(last, body(x), y, 20, weight_decay=1e-3)
    net = small_nets.cnn(x.shape[1], classes)
    if model == "mlp":
        net = nn.Sequential(nn.Flatten(), *models.mlp(784, 256, 128, classes))
    small_nets.trained(net, x, y, 15)
    return _in_batches(net[:-1]), net[-1]


def _in_batches(net: nn.Module) -> Callable[[Tensor], Tensor]:
    @torch.no_grad()
    def run(images: Tensor) -> Tensor:
        return torch.cat([net(batch) for batch in images.split(128)])

    return run


def with_other_shares(data: Labelled, size: int) -> Labelled:
    """Draws without replacement, with class weights that are log-normal."""
    x, y = data
    weights = (1.5 * torch.randn(int(y.max()) + 1)).exp()
    rows = torch.multinomial(weights[y], size)
    return x[rows], y[rows]
