"""Monitor a training loop of your own, and save the weights that are worth keeping."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from lightning_gendim import Monitor


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    train_set, held_out_set = random_split(digits, [0.5, 0.5])
    train, held_out = DataLoader(train_set, 32, shuffle=True), DataLoader(held_out_set, 256)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    with Monitor(model, held_out, log_dir="runs/digits", train_data=train) as monitor:
        for _ in range(15):
            for x, y in train:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            report = monitor.validate()
            if report is not None and report is monitor.best_report:
                torch.save(model.state_dict(), "runs/digits/best.pt")


if __name__ == "__main__":
    main()
