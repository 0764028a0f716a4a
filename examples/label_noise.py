"""Train on partly random labels. The last layers memorise them, so probe an inner one."""

import lightning as L
import torch
from quickstart import Classifier
from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor


def main() -> None:
    L.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x, x_held = torch.tensor(images / 16).float()[order].chunk(2)
    y, y_held = torch.tensor(labels)[order].chunk(2)
    y = torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)

    model, monitor = Classifier(), GeneralizationMonitor(train_data="trainer")
    trainer = L.Trainer(max_epochs=100, check_val_every_n_epoch=10, devices=1, callbacks=[monitor])
    train = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    trainer.fit(model, train, DataLoader(TensorDataset(x_held, y_held), 256))

    print(monitor.report)
    print(f"\nTake features from {monitor.report.best_probe_layer}. A check, by 5-NN error:")
    for row in monitor.report.layers:
        end = None if row.name == "output" else int(row.name.removeprefix("net.")) + 1
        features = model.net[:end](x_held).detach().numpy()
        accuracy = cross_val_score(KNeighborsClassifier(5), features, y_held.numpy()).mean()
        print(f"  {row.name:8}{1 - accuracy:.1%}")


if __name__ == "__main__":
    main()
