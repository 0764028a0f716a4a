"""How many of the first 100 suspects are flipped labels, beside cleanlab's; and what the search
for leaks adds to an epoch.

python -m benchmarks.suspects --data DIR    (needs cleanlab)
"""

import argparse
import time
from statistics import median

import torch
from cleanlab.filter import find_label_issues
from torch import Tensor, nn

from benchmarks import command, models, small_nets
from examples.paper.data import load_images
from lightning_gendim import GeneralizationMonitor, analyze


def precisions(net: nn.Module, x: Tensor, y: Tensor) -> tuple[float, float]:
    flipped = torch.randperm(len(y))[: len(y) // 50]
    labels = y.index_put((flipped,), (y[flipped] + torch.randint(1, 10, flipped.shape)) % 10)
    report = analyze(net, models.batches(x, labels), progress=False)
    ours = [suspect.index for suspect in report.suspects if suspect.kind == "mislabeled"]
    probabilities = net(x).detach().double().softmax(dim=1).numpy()
    theirs = find_label_issues(
        labels.numpy(), probabilities, return_indices_ranked_by="self_confidence", n_jobs=1
    )
    wanted = set(flipped.tolist())
    return len(wanted.intersection(ours)), len(wanted.intersection(theirs[:100].tolist()))


def first_epoch_share(net: nn.Module, x: Tensor, y: Tensor) -> float:
    """The time inside the monitor's training hook, over the rest of the epoch."""
    inside = []

    class Timed(GeneralizationMonitor):
        def on_train_batch_start(self, *arguments: object) -> None:
            started = time.perf_counter()
            super().on_train_batch_start(*arguments)
            inside.append(time.perf_counter() - started)

    trainer = models.quiet_trainer(Timed(), max_epochs=1, limit_val_batches=0)
    started = time.perf_counter()
    trainer.fit(models.Classifier(net), models.batches(x, y, shuffle=True))
    return sum(inside) / (time.perf_counter() - started - sum(inside))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    command.quieten_and_seed()
    x, y, x_test, y_test = load_images("mnist", parser.parse_args().data)
    print(
        "| Model | Error | Ours | cleanlab | Fingerprints, of the first epoch |\n"
        + "|---" * 5
        + "|"
    )
    nets = {
        "MLP": nn.Sequential(nn.Flatten(), *models.mlp(*models.PAPER_MLP)),
        "CNN": small_nets.cnn(1, 10),
    }
    for name, net in nets.items():
        small_nets.trained(net, x[:20_000], y[:20_000], 4)
        error = float((net(x_test).argmax(dim=1) != y_test).float().mean())
        found = zip(*(precisions(net, x_test, y_test) for _ in range(5)), strict=True)
        ours, theirs = (f"{min(counts)} to {max(counts)}" for counts in found)
        share = median(first_epoch_share(net.train(), x[:20_000], y[:20_000]) for _ in range(3))
        print(f"| {name} | {error:.1%} | {ours} | {theirs} | {share:.1%} |", flush=True)


if __name__ == "__main__":
    main()
