"""Train on partly random labels. The last layers memorise them, so put a head on an inner one."""

import lightning as L
import torch
from quickstart import Classifier
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor, fit_probe


def main() -> None:
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, x_held, x_test = torch.tensor(images / 16).float()[order].chunk(3)
    y, y_held, y_test = torch.tensor(labels)[order].chunk(3)
    y = torch.where(torch.rand(len(y)) < 0.4, torch.randint_like(y, 10), y)

    model, monitor = Classifier(), GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(max_epochs=150, check_val_every_n_epoch=10, devices=1, callbacks=[monitor])
    held_out = DataLoader(TensorDataset(x_held, y_held), 256)
    trainer.fit(model, DataLoader(TensorDataset(x, y), 32, shuffle=True), held_out)

    probe = fit_probe(model.net, held_out)
    print(f"\nA head on layer {probe.layer} errs at most {probe.certified_error:.1%}. On new data:")
    for name, classifier in (("network", model.net), ("probe", probe)):
        print(f"  {name:8}{(classifier(x_test).argmax(dim=1) != y_test).float().mean():.1%}")


if __name__ == "__main__":
    main()
