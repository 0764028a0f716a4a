"""Train a small classifier on scikit-learn's bundled digits, with the monitor on."""

import os
import shutil
import sys

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_gendim import GeneralizationMonitor


class Classifier(L.LightningModule):
    """An ordinary LightningModule: nothing in it knows about the monitor."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(64, 128), nn.ReLU()),
            *(nn.Linear(128, 64), nn.ReLU()),
            *(nn.Linear(64, 32), nn.ReLU()),
            nn.Linear(32, 10),
        )

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def main() -> None:
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    train, validation = random_split(digits, [0.5, 0.5])

    monitor = GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(
        max_epochs=30,
        devices=1,
        log_every_n_steps=10,
        callbacks=[
            monitor,
            EarlyStopping("gendim/certified_error", patience=8),
            ModelCheckpoint(monitor="gendim/certified_error"),
        ],
    )
    trainer.fit(Classifier(), DataLoader(train, 32, shuffle=True), DataLoader(validation, 256))

    print(f"\n{monitor.report}\n")
    print(f"Best layer: {monitor.report.best_layer}")
    print(f"See the curves with: {tensorboard_command()} --logdir lightning_logs")


def tensorboard_command() -> str:
    """`make demo` installs into an environment that is not on the PATH."""
    beside_python = shutil.which("tensorboard", path=os.path.dirname(sys.executable))
    return beside_python or "tensorboard"


if __name__ == "__main__":
    main()
