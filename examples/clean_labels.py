"""From a fit on partly wrong labels to a cleaned training set, and a better model."""

import lightning as L
import torch
from quickstart import Classifier
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor, compare, find_label_errors


def fit(train: DataLoader, held_out: DataLoader) -> tuple[Classifier, GeneralizationMonitor]:
    model, monitor = Classifier(), GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(max_epochs=40, check_val_every_n_epoch=4, devices=1, callbacks=[monitor])
    trainer.fit(model, train, held_out)
    return model, monitor


def shuffled(x: Tensor, y: Tensor) -> DataLoader:
    return DataLoader(TensorDataset(x, y), 32, shuffle=True)


def main() -> None:
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, x_held = torch.tensor(images / 16).float()[order].chunk(2)
    truth, y_held = torch.tensor(labels)[order].chunk(2)
    held_out = DataLoader(TensorDataset(x_held, y_held), 256)
    # Synthetic noise: three labels in ten name the next digit.
    y = torch.where(torch.rand(len(truth)) < 0.3, (truth + 1) % 10, truth)

    model, noisy = fit(shuffled(x, y), held_out)
    found = find_label_errors(model, shuffled(x, y), held_out)
    # With real data, look at the examples in `found.indices` before you take the suggestions.
    mended = y.clone()
    mended[found.indices] = torch.from_numpy(found.suggested[found.indices])
    _, cleaned = fit(shuffled(x, mended), held_out)

    wrong, listed = y != truth, found.indices
    print(f"\n{found}")
    print(f"Of the {len(listed)} listed, {wrong[listed].sum()} are of the {wrong.sum()} flipped.")
    print(f"\n{compare(noisy, cleaned)}")


if __name__ == "__main__":
    main()
