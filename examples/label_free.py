"""Contrastive learning with two views a batch and no labels, on scikit-learn's digits."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, random_split

from lightning_gendim import GeneralizationMonitor


class Contrastive(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
        self.projector = nn.Linear(64, 16)

    def forward(self, x: Tensor) -> Tensor:
        return self.projector(self.encoder(x))

    def training_step(self, views: list[Tensor]) -> Tensor:
        first, second = (F.normalize(self(view)) for view in views)
        matches = torch.arange(len(first), device=self.device)
        return F.cross_entropy(first @ second.T / 0.2, matches)

    def validation_step(self, views: list[Tensor]) -> None:
        self.log("val_loss", self.training_step(views))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


def two_views(images: list[Tensor]) -> list[Tensor]:
    return [F.dropout(torch.stack(images), 0.2) for _ in range(2)]


def main() -> None:
    L.seed_everything(0)
    train, validation = random_split(torch.tensor(load_digits().data / 16).float(), [0.5, 0.5])

    monitor = GeneralizationMonitor()
    trainer = L.Trainer(max_epochs=15, callbacks=[monitor])
    trainer.fit(
        Contrastive(),
        DataLoader(train, 64, shuffle=True, collate_fn=two_views),
        DataLoader(validation, 128, collate_fn=two_views),
    )
    trainer.print(monitor.report)


if __name__ == "__main__":
    main()
