"""The networks that the benchmarks run, and a LightningModule for any of them."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from examples.paper.data import load_images, load_sst2

PAPER_MLP = (784, 100, 100, 100, 100, 100, 10)
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.net, self.learning_rate = net, learning_rate

    def training_step(self, batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            return self.net(**batch).loss
        output = self.net(batch[0])
        return F.cross_entropy(getattr(output, "logits", output), batch[1])

    def validation_step(self, batch: Any) -> None:
        labels = batch["labels"] if isinstance(batch, Mapping) else batch[1]
        self.log("val_loss", self.training_step(batch), batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def quiet_trainer(*callbacks: L.Callback, **settings: Any) -> L.Trainer:
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    settings = {**quiet, "devices": 1, "num_sanity_val_steps": 0, **settings}
    return L.Trainer(callbacks=list(callbacks), **settings)


def batches(*tensors: Tensor, size: int = 128, shuffle: bool = False) -> DataLoader:
    return DataLoader(TensorDataset(*tensors), size, shuffle)


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def flat_mnist(data: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, y, x_test, y_test = load_images("mnist", data)
    return x.flatten(1), y, x_test.flatten(1), y_test


def trained_paper_mlp(data: Path, *callbacks: L.Callback, **settings: Any) -> nn.Sequential:
    L.seed_everything(0, verbose=False)
    x, y, x_test, y_test = flat_mnist(data)
    module = Classifier(mlp(*PAPER_MLP))
    trainer = quiet_trainer(*callbacks, max_epochs=10, **settings)
    trainer.fit(module, batches(x, y, shuffle=True), batches(x_test, y_test))
    return module.net.cpu()


def short_cifar(data: Path) -> tuple[DataLoader, DataLoader]:
    x, y, x_test, y_test = load_images("cifar10", data)
    return batches(x[:5000], y[:5000]), batches(x_test[:2048], y_test[:2048])


def resnet(depth: int, cifar: bool = False) -> nn.Module:
    """With random weights. For CIFAR, the usual 3x3 stem without pooling."""
    from transformers import ResNetConfig, ResNetForImageClassification

    small = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = ResNetConfig(num_labels=10 if cifar else 1000, **(small if depth == 18 else {}))
    net = ResNetForImageClassification(config)
    if cifar:
        net.resnet.embedder.embedder.convolution = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        net.resnet.embedder.pooler = nn.Identity()
    return net


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(normed(before, width, 1), nn.ReLU()),
            *(normed(width, width, 3, stride), nn.ReLU()),
            normed(width, 4 * width, 1),
        )
        self.skip = nn.Identity() if before == 4 * width else normed(before, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.branch(x) + self.skip(x))


def normed(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(after))


def resnet50(channels: int, classes: int = 1000) -> nn.Module:
    layers, before = [normed(3, channels, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], channels
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            layers.append(Bottleneck(before, channels << stage, 1 + (stage > 0 and block == 0)))
            before = 4 * channels << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(before, classes))


def distilbert_on_sst2(data: Path, **padding: Any) -> tuple[nn.Module, DataLoader]:
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer, (sentences, labels) = AutoTokenizer.from_pretrained(DISTILBERT), load_sst2(data)
    encoded = [
        {
            **tokenizer(sentences[i : i + 32], return_tensors="pt", **padding or {"padding": True}),
            "labels": torch.tensor(labels[i : i + 32]),
        }
        for i in range(0, len(labels), 32)
    ]
    net = AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return net, DataLoader(encoded, batch_size=None)
