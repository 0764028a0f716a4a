"""A small residual CNN on CIFAR-10, stopped on the certified error, with results by class."""

import argparse
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping
from paper.data import load_images
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
    )


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow = convolution(inputs, outputs, stride=2)
        self.branch = convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.narrow(x)
        return x + self.branch(x)


class Network(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.stages = nn.Sequential(Stage(3, 16), Stage(16, 32), Stage(32, 64))
        self.head = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stages(x).mean(dim=(2, 3)))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    L.seed_everything(0)
    x, y, x_test, y_test = load_images("cifar10", arguments.data)

    monitor = GeneralizationMonitor(train_data="trainer", per_class=True)
    key = "gendim/held_out_loss"
    trainer = L.Trainer(
        max_epochs=arguments.epochs,
        callbacks=[monitor, EarlyStopping(key), monitor.checkpoint()],
    )
    train = DataLoader(TensorDataset(x, y), 64, shuffle=True)
    trainer.fit(Network(), train, DataLoader(TensorDataset(x_test, y_test), 256))
    trainer.print(monitor.report)


if __name__ == "__main__":
    main()
