"""A seeded family of small classifiers whose generalization gaps differ widely."""

import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from examples.paper.data import load_images

TRAINING_SIZES = (500, 1500, 4500)


@dataclass(frozen=True)
class Recipe:
    index: int
    kind: str
    width: int
    depth: int
    training_size: int
    weight_decay: float
    learning_rate: float
    epochs: int
    label_noise: float


@dataclass(frozen=True)
class Member:
    recipe: Recipe
    model: nn.Module
    train: TensorDataset
    test: TensorDataset


def draw_recipe(dataset: str, index: int) -> Recipe:
    draw = random.Random(f"{dataset}-{index}").choice
    kind = "cnn" if index // len(TRAINING_SIZES) % 3 == 2 else "mlp"
    return Recipe(
        index=index,
        kind=kind,
        width=draw((8, 16) if kind == "cnn" else (32, 128, 256)),
        depth=draw((2, 3) if kind == "cnn" else (1, 2, 4)),
        training_size=TRAINING_SIZES[index % len(TRAINING_SIZES)],
        weight_decay=draw((0.0, 1e-4, 3e-3)),
        learning_rate=draw((3e-4, 1e-3, 3e-3)),
        epochs=draw((5, 15, 40)),
        label_noise=draw((0.0, 0.0, 0.1, 0.3)),
    )


def build(recipe: Recipe, shape: torch.Size) -> nn.Module:
    layers: list[nn.Module] = []
    if recipe.kind == "cnn":
        channels, side = shape[0], shape[1]
        for level in range(recipe.depth):
            wider = recipe.width * 2**level
            layers += [nn.Conv2d(channels, wider, 3, stride=2, padding=1), nn.ReLU()]
            channels, side = wider, (side + 1) // 2
        widths = [channels * side * side, 64]
    else:
        widths = [shape.numel()] + [recipe.width] * recipe.depth
    layers.append(nn.Flatten())
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


def fit(model: nn.Module, recipe: Recipe, x: Tensor, y: Tensor) -> None:
    optimizer = torch.optim.Adam(
        model.parameters(), recipe.learning_rate, weight_decay=recipe.weight_decay, fused=True
    )
    for _ in range(recipe.epochs):
        for batch in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()


def with_random_labels(y: Tensor, share: float) -> Tensor:
    return torch.where(torch.rand(len(y)) < share, torch.randint_like(y, int(y.max()) + 1), y)


def members(dataset: str, seeds: range, data: Path, cache: Path) -> Iterator[Member]:
    """Yield trained models. Label noise is applied to both sides, so that they stay i.i.d."""
    torch.set_flush_denormal(True)  # weight decay drives unused weights into slow denormals
    x_train, y_train, x_test, y_test = load_images(dataset, data)
    mean, std = x_train.mean(), x_train.std()
    x_test = (x_test - mean) / std
    cache.mkdir(parents=True, exist_ok=True)
    for index in seeds:
        recipe = draw_recipe(dataset, index)
        torch.manual_seed(index)
        chosen = torch.randperm(len(x_train))[: recipe.training_size]
        x = (x_train[chosen] - mean) / std
        y = with_random_labels(y_train[chosen], recipe.label_noise)
        test = TensorDataset(x_test, with_random_labels(y_test, recipe.label_noise))
        model = build(recipe, x.shape[1:])
        weights = cache / f"{dataset}-{zlib.crc32(repr(recipe).encode()):08x}.pt"
        if weights.exists():
            model.load_state_dict(torch.load(weights, weights_only=True))
        else:
            fit(model, recipe, x, y)
            torch.save(model.state_dict(), weights)
        yield Member(recipe, model.eval(), TensorDataset(x, y), test)
