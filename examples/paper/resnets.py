"""The CIFAR classifiers of Figures 3 and 6 to 10. Their features are kept in OUT/cache."""

import functools
import hashlib
import re
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from common import (
    DEVICE,
    SPLITS,
    Script,
    UnavailableModelError,
    at_least,
    batches,
    fit,
    losses,
    predict,
)
from data import load_images
from lightning_gendim import ClassResult, analyze
from pretrained import TIMM, for_each_model, load_timm, loading, require

DEFAULT_MODELS = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"]
PAPER_MODELS = [f"timm/resnet{depth}.tv_in1k" for depth in (18, 34, 50, 101, 152)]
FINAL_LAYERS = ("output", "sigmoid")
TITLES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
# The paper's samples a class, in each of its validation and test sets, and its large K.
CLASS_SIZE = {"cifar10": 500, "cifar100": 100}
LARGE_K = {"cifar10": 400, "cifar100": 80}

_BLOCK = re.compile(r"net\.(layer\d+|encoder\.stages\.\d+\.layers)\.\d+")
_GROUP_SIZE = 500


def add_options(script: Script, models: list[str], paper_models: list[str]) -> None:
    script.option("--models", "timm/NAME, or a transformers ResNet", models, paper_models, type=str)
    script.option("--datasets", "data sets", list(TITLES), list(TITLES), type=str, choices=TITLES)
    script.option("--epochs", "epochs of training", 50, 50)
    script.option("--train-size", "most training images", 5000, 50_000)
    script.option("--pixels", "side that images are resized to", 64, 224, type=at_least(32))


class Backbone(nn.Module):
    """Images in [0, 1] to the pooled features of an ImageNet ResNet."""

    def __init__(self, name: str, pixels: int) -> None:
        super().__init__()
        with loading():
            if name.startswith(TIMM):
                self.net = load_timm(name, num_classes=0)
            else:
                self.net = require("transformers").AutoModel.from_pretrained(name)
        self.pixels = pixels
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None])
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225])[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        images = nn.functional.interpolate(images, self.pixels, mode="bilinear")
        features = self.net((images - self.mean) / self.std)
        return getattr(features, "pooler_output", features).flatten(1)

    def blocks(self) -> list[str]:
        return [name for name, _ in self.named_modules() if _BLOCK.fullmatch(name)]


@dataclass(frozen=True)
class Classifier:
    """A trained model, and what it makes of the held-out images."""

    head: nn.Sequential
    backbone_state: dict[str, Tensor] | None
    """None if the backbone was frozen."""
    features: Tensor
    labels: Tensor
    train_loss: Tensor
    """The mean of each class."""

    @functools.cached_property
    def losses(self) -> Tensor:
        return losses(self.head, self.features, self.labels)

    @functools.cached_property
    def gaps(self) -> list[float]:
        """Held-out minus training loss, for each class."""
        return (class_means(self.losses, self.labels) - self.train_loss).tolist()

    @functools.cached_property
    def embeddings(self) -> dict[str, Tensor]:
        """Both readings of the paper's "final layer", by their row names."""
        hidden = predict(self.head[:2], self.features)
        return {"output": predict(self.head[2], hidden), "sigmoid": hidden}

    def class_sample(self, layer: str, label: int, dataset: str) -> Tensor:
        """As many embeddings of a class as the paper takes: a large K acts by its share of them."""
        return self.embeddings[layer][self.labels == label][: CLASS_SIZE[dataset]].to(DEVICE)


def class_means(values: Tensor, labels: Tensor) -> Tensor:
    return labels.bincount(values.double()) / labels.bincount()


def first_of_each_class(labels: Tensor, count: int) -> Tensor:
    """A mask of the first `count` samples of each class."""
    seen = nn.functional.one_hot(labels).cumsum(dim=0)
    return seen.gather(1, labels[:, None])[:, 0] <= count


def split(dataset: str, args: Namespace) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training and held-out images with their labels, each in a random order."""
    x_train, y_train, x_held, y_held = load_images(dataset, args.data)
    generator = torch.Generator().manual_seed(args.seed)
    train = torch.randperm(len(x_train), generator=generator)
    if args.full and dataset == "cifar100":
        # The paper holds out 200 images a class, and the test set has only 100.
        moved = first_of_each_class(y_train[train], CLASS_SIZE[dataset])
        if moved.all():
            raise SystemExit("error: --full needs the whole CIFAR-100 training set")
        x_held = torch.cat([x_held, x_train[train[moved]]])
        y_held = torch.cat([y_held, y_train[train[moved]]])
        train = train[~moved]
    train, held = train[: args.train_size], torch.randperm(len(x_held), generator=generator)
    if len(y_train[train].unique()) < len(y_held.unique()):
        raise SystemExit("error: a class has no training image; raise --train-size")
    return x_train[train], y_train[train], x_held[held], y_held[held]


def make_head(features: Tensor, labels: Tensor, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    width, classes = features.shape[1], int(labels.max()) + 1
    return nn.Sequential(
        OrderedDict(
            project=nn.Linear(width, 128), sigmoid=nn.Sigmoid(), classify=nn.Linear(128, classes)
        )
    )


def _fit(model: nn.Module, x: Tensor, y: Tensor, args: Namespace) -> None:
    recipe = {"learning_rate": 1e-4, "flip": True} if args.full else {"learning_rate": 1e-3}
    recipe |= {"batch_size": 256, "weight_decay": 1e-3, "cosine": True}
    fit(model, x, y, epochs=args.epochs, title="Training", **recipe)


def _extract(dataset: str, name: str, args: Namespace) -> dict[str, Any]:
    """The slow part: the backbone's features, after fine-tuning if --full."""
    backbone, stored = Backbone(name, args.pixels), {}
    x_train, y_train, x_held, y_held = split(dataset, args)
    if args.full:
        head = make_head(predict(backbone, x_train[:1]), y_train, args.seed)
        _fit(nn.Sequential(backbone, head), x_train, y_train, args)
        stored = {"backbone": backbone.state_dict(), "head": head.state_dict()}
    return stored | {
        "train": (predict(backbone, x_train, f"{name}, {dataset} training set"), y_train),
        "held": (predict(backbone, x_held, f"{name}, {dataset} held-out set"), y_held),
    }


def cache_path(dataset: str, name: str, args: Namespace) -> Path:
    tuning = args.epochs if args.full else "frozen"
    recipe = (name, args.data.resolve(), args.seed, args.train_size, args.pixels, tuning)
    key = hashlib.sha256(" ".join(map(str, recipe)).encode()).hexdigest()[:16]
    return args.out / "cache" / f"{dataset}-{key}.pt"


def _classifier(dataset: str, name: str, args: Namespace) -> Classifier:
    path = cache_path(dataset, name, args)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        torch.save(_extract(dataset, name, args), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    stored = torch.load(path, map_location="cpu", weights_only=True)
    features, labels = stored["train"]
    head = make_head(features, labels, args.seed)
    if args.full:
        head.load_state_dict(stored["head"])
    else:
        _fit(head, features, labels, args)
    train_loss = class_means(losses(head, features, labels), labels)
    return Classifier(head, stored.get("backbone"), *stored["held"], train_loss)


def classifiers(dataset: str, args: Namespace, skipped: dict[str, str]) -> dict[str, Classifier]:
    """The trained classifier of each of `args.models` that can be had."""
    names = [name for name in args.models if name not in skipped]
    found = for_each_model(names, lambda name: _classifier(dataset, name, args), skipped)
    if not found:
        raise UnavailableModelError("none of the models could be loaded")
    return found


def measure_classes(
    model: nn.Module, x: Tensor, y: Tensor, layers: Sequence[str], **options: Any
) -> dict[str, list[ClassResult]]:
    """The results of each row, in the order of the labels."""
    # `analyze` also measures its whole sample, at a cubic cost, so it gets a few classes a call.
    classes_a_call = max(1, _GROUP_SIZE // int(y.bincount().max()))
    options |= {"per_class": True, "splits": SPLITS, "loss": "cross_entropy", "progress": False}
    model.to(DEVICE)
    rows: dict[str, list[ClassResult]] = {}
    for labels in tqdm(y.unique().split(classes_a_call), desc="Measuring classes", leave=False):
        chosen = torch.isin(y, labels)
        for row in analyze(model, batches(x[chosen], y[chosen]), layers, **options).layers:
            if len(row.classes or ()) < len(labels):
                raise SystemExit(f"error: a class was not measured at {row.name}: {row.notes}")
            rows.setdefault(row.name, []).extend(sorted(row.classes, key=lambda c: c.label))
    return rows
