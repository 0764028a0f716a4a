"""The data sets, each with a small network and a schedule on which that network learns it."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import Tensor, nn

from benchmarks import models
from examples.paper.data import load_images, load_mnli, load_sst2

Examples = tuple[Tensor, Tensor]
WORDS, WIDTH = 2000, 64


@cache
def images(name: str, folder: Path) -> Examples:
    x, y, x_test, y_test = load_images(name, folder)
    x, y = torch.cat([x[:25_000], x_test]), torch.cat([y[:25_000], y_test])
    return (x, y) if name == "mnist" else (4 * F.avg_pool2d(x, 2) - 2, y)


def table(make: Callable[..., Any], *size: int, **options: Any) -> Callable[[Path], Examples]:
    """One of scikit-learn's sets, standardised. With a `size`, `make` is a generator."""

    def load(_: Path) -> Examples:
        settings = {"random_state": 0} if size else {"return_X_y": True}
        x, y = map(torch.tensor, make(*size, **settings, **options))
        x = ((x - x.mean(0)) / x.std(0).clamp(min=0.3 * x.std(0).median())).float()
        return x, ((y - y.mean()) / y.std()).float() if y.is_floating_point() else y.long()

    return load


def segmentation(first: Tensor, second: Tensor) -> Examples:
    """A bright shape (class 1) and a dark one (class 2) on a noisy background."""
    y = torch.where(first, 1, 2 * second.long())
    return (torch.tensor([0.0, 1.0, -1.0])[y] + 0.4 * torch.randn(y.shape))[:, None], y


def discs(_: Path) -> Examples:
    grid = torch.cartesian_prod(torch.arange(12.0), torch.arange(12.0))
    inside = torch.cdist(12 * torch.rand(12_000, 2), grid) < 2 + 2 * torch.rand(12_000, 1)
    return segmentation(*inside.view(2, -1, 12, 12))


def canvases(folder: Path) -> Examples:
    ink = F.avg_pool2d(images("mnist", folder)[0][:12_000, 0], 2) > 0.3
    return segmentation(F.pad(ink[:6000], (0, 2, 0, 2)), F.pad(ink[6000:], (2, 0, 2, 0)))


def encoded(labelled: list[tuple[str, int]]) -> Examples:
    """The first 16 words of each distinct sentence. 0 is padding, and 1 an uncommon word."""
    sentences = [re.findall("[a-z]+", text.lower())[:16] for text, _ in labelled]
    common = Counter(word for words in sentences for word in words).most_common(WORDS - 2)
    ids = {word: index for index, (word, _) in enumerate(common, 2)}
    rows = {
        (*(ids.get(word, 1) for word in words), *[0] * (16 - len(words))): label
        for words, (_, label) in zip(sentences, labelled, strict=True)
    }
    return torch.tensor(list(rows)), torch.tensor(list(rows.values()))


def reviews(folder: Path) -> Examples:
    """Is a sentence from a film review (about one in four), or from MNLI?"""
    others = [(hypothesis, 0) for _, hypothesis in load_mnli(folder)[0][:3000]]
    return encoded(others + [(sentence, 1) for sentence in load_sst2(folder)[0]])


def grammar(folder: Path) -> Examples:
    """Is a sentence negated (class 2), else in the past tense (1), or neither?"""
    texts = [" ".join(re.findall("[a-z]+", text.lower())[:16]) for _, text in load_mnli(folder)[0]]
    negated, past = re.compile(r"\b(not|no|never|t)\b"), re.compile(r"\b(was|were|had|did)\b")
    return encoded([(t, 2 if negated.search(t) else int(bool(past.search(t)))) for t in texts])


def mlp(x: Tensor) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *models.mlp(x[0].numel(), 2 * WIDTH, WIDTH), nn.ReLU())


def cnn(x: Tensor) -> nn.Module:
    first, second = nn.Conv2d(x.shape[1], 8, 4, x.shape[2] // 7), nn.Conv2d(8, 24, 3, 2)
    front = nn.Sequential(first, nn.BatchNorm2d(8), nn.ReLU(), second, nn.ReLU(), nn.Flatten())
    return nn.Sequential(*front, nn.Linear(front(x[:2]).shape[1], WIDTH), nn.ReLU())


def pixelwise(_: Tensor) -> nn.Module:
    first, second = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())


def bag_of_words(_: Tensor) -> nn.Module:
    embedding, mean = nn.Embedding(WORDS, 32), nn.AvgPool2d((16, 1))
    nn.init.normal_(embedding.weight, std=0.1)
    return nn.Sequential(embedding, mean, *mlp(torch.empty(1, 32)))


@dataclass(frozen=True)
class Family:
    load: Callable[[Path], Examples]
    backbone: Callable[[Tensor], nn.Module]
    task: Literal["classes", "binary", "pixels", "regression", "views"]
    size: int = 3000
    held_out: int = 1000
    epochs: int = 6
    rate: float = 2e-3
    batch: int = 64


_MIXED = {"n_informative": 8, "n_clusters_per_class": 1, "flip_y": 0}
_SKEWED = table(datasets.make_classification, 30_000, weights=[0.93], class_sep=1.2, **_MIXED)
_FAINT = table(datasets.make_classification, 60_000, class_sep=0.4, flip_y=0)
_LINEAR = table(datasets.make_regression, 30_000, n_features=20, noise=100)
_BLOBS = table(datasets.make_blobs, 30_000, n_features=16, centers=5, cluster_std=7)
_MOONS = table(datasets.make_moons, 60_000, noise=0.55)
_FRIEDMAN = table(datasets.make_friedman1, 30_000, noise=2)
FAMILIES = {
    "mnist_mlp": Family(lambda folder: images("mnist", folder), mlp, "classes"),
    "mnist_cnn": Family(lambda folder: images("mnist", folder), cnn, "classes", epochs=5),
    "mnist_views": Family(lambda folder: images("mnist", folder), mlp, "views", 2000, epochs=5),
    "digits": Family(table(datasets.load_digits), mlp, "classes", 1000, 700),
    "skewed": Family(_SKEWED, mlp, "binary", held_out=2000, rate=7e-4),
    "faint": Family(_FAINT, mlp, "binary", held_out=2000, rate=5e-4),
    "linear": Family(_LINEAR, mlp, "regression", rate=1e-3),
    "discs": Family(discs, pixelwise, "pixels", 400, 200, rate=1e-2, batch=16),
    "cifar_cnn": Family(lambda folder: images("cifar10", folder), cnn, "classes", 4000, 2000, 5),
    "cifar_mlp": Family(
        lambda folder: images("cifar10", folder), mlp, "classes", 4000, 2000, 5, 5e-4
    ),
    "cancer": Family(table(datasets.load_breast_cancer), mlp, "binary", 320, 249, rate=1e-3),
    "blobs": Family(_BLOBS, mlp, "classes", rate=1e-3),
    "moons": Family(_MOONS, mlp, "binary", held_out=2000),
    "reviews": Family(reviews, bag_of_words, "binary", 2600, 1200, 5, 1e-3),
    "grammar": Family(grammar, bag_of_words, "classes"),
    "friedman": Family(_FRIEDMAN, mlp, "regression"),
    "diabetes": Family(table(datasets.load_diabetes), mlp, "regression", 220, 220, rate=1e-3),
    "canvases": Family(canvases, pixelwise, "pixels", 400, 200, rate=1e-2, batch=16),
}


@cache
def examples(family: str, folder: Path) -> Examples:
    torch.manual_seed(0)
    return FAMILIES[family].load(folder)
