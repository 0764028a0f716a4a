"""The monitor set up from YAML: python examples/with_cli.py fit --config examples/with_cli.yaml"""

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from quickstart import Classifier
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset, random_split


class Digits(L.LightningDataModule):
    def setup(self, stage: str) -> None:
        images, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
        self.train, self.validation = random_split(digits, [0.5, 0.5])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, 32, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, 256)


if __name__ == "__main__":
    LightningCLI(Classifier, Digits)
