"""Train on scikit-learn's digits with a fifth of the labels random, and see what is found."""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor, dashboard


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
    order = torch.randperm(len(labels))
    x, x_held = torch.tensor(images / 16).float()[order].chunk(2)
    y, y_held = torch.tensor(labels)[order].chunk(2)
    y = torch.where(torch.rand(len(y)) < 0.2, torch.randint_like(y, 10), y)

    monitor = GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(
        max_epochs=100,
        check_val_every_n_epoch=4,
        devices=1,
        log_every_n_steps=10,
        callbacks=[monitor, monitor.checkpoint()],
    )
    train = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    trainer.fit(Classifier(), train, DataLoader(TensorDataset(x_held, y_held), 256))

    page = Path("lightning_logs/demo.html")
    dashboard(monitor.history).save(page)
    print(f"Or open this in a browser: {page.absolute().as_uri()}")


if __name__ == "__main__":
    main()
