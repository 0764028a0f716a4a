"""The MNIST runs behind docs/bound.md and docs/dashboard.md, with their logs and pictures.

python -m benchmarks.mnist_runs --data DIR; tensorboard --logdir results/mnist
"""

import argparse
import io
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks import command, models
from benchmarks.zoo import with_random_labels
from lightning_gendim import GeneralizationMonitor, analyze

# Share of random labels in the training and held-out sets, training size, epochs.
SCENARIOS = {
    "healthy": (0.0, 0.0, 20_000, 6),
    "overfitting": (0.3, 0.3, 5000, 61),
    "label-noise": (0.3, 0.0, 5000, 61),
    "collapsed": (0.0, 0.0, 5000, 10),
}


def paper_mlp(data: Path, out: Path) -> None:
    monitor, logger = (
        GeneralizationMonitor(train_data="trainer"),
        TensorBoardLogger(out, "paper", ""),
    )
    net = models.trained_paper_mlp(data, monitor, logger=logger)
    print(monitor.report)
    events = EventAccumulator(logger.log_dir).Reload()
    for row in monitor.report.layers:
        curve = [f"{event.value:.0f}" for event in events.Scalars(f"gendim_bound/{row.name}")]
        print(f"bound of {row.name}, from the event file: {' '.join(curve)}")
    print("best layers by epoch:", [report.best_layer for report in monitor.history])

    x, y = models.flat_mnist(data)[2:]
    untrained = analyze(models.mlp(*models.PAPER_MLP), models.batches(x, y), progress=False)
    print(f"min_bound of an untrained network: {untrained.min_bound:.2f}")
    predicted, measured = [], []
    for seed in range(8):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        small, large = (
            analyze(net, models.batches(x[part]), max_samples=4096, progress=False)
            for part in (order[:1024], order[1024 : 5 * 1024])
        )
        predicted.append([row.wasserstein for row in small.forecast(4096).layers])
        measured.append([row.wasserstein for row in large.layers])
    means = (map(fmean, zip(*draws, strict=True)) for draws in (predicted, measured))
    print(
        "forecast W1 over measured, 1,024 to 4,096:",
        [f"{a / b:.3f}" for a, b in zip(*means, strict=True)],
    )


def scenario(name: str, data: Path, out: Path) -> None:
    train_noise, held_noise, size, epochs = SCENARIOS[name]
    L.seed_everything(0, verbose=False)
    x, y, x_test, y_test = models.flat_mnist(data)
    train = models.batches(x[:size], with_random_labels(y[:size], train_noise), shuffle=True)
    held = models.batches(x_test, with_random_labels(y_test, held_noise))

    def kill_a_layer(trainer: L.Trainer, module: models.Classifier) -> None:
        if name == "collapsed" and trainer.current_epoch == 5:
            module.net[4].bias.data -= 1000

    monitor = GeneralizationMonitor(train_data="trainer", every_n_validations=1 + 3 * (epochs > 20))
    logger, saboteur = (
        TensorBoardLogger(out, name, ""),
        LambdaCallback(on_train_epoch_start=kill_a_layer),
    )
    trainer = models.quiet_trainer(monitor, saboteur, max_epochs=epochs, logger=logger)
    trainer.fit(models.Classifier(models.mlp(784, *[256] * 4, 10)), train, held)
    print(f"\n== {name}\n{monitor.report}")
    for report in monitor.history:
        first, last = report.layers[0], report.layers[-1]
        shifts = (first.train_shift_by_class, last.train_shift_by_class, last.train_shift)
        print(
            f"epoch {report.epoch}: gap {report.gap:.2f}, class shifts and shift",
            [s and round(s, 2) for s in shifts],
        )
    events = EventAccumulator(logger.log_dir).Reload()
    for figure in ("depth", "history"):
        image = Image.open(io.BytesIO(events.Images(f"gendim/{figure}")[-1].encoded_image_string))
        image.quantize(128).save(out / f"{name}-{figure}.png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--out", type=Path, default=Path("results/mnist"))
    arguments = parser.parse_args()
    paper_mlp(arguments.data, arguments.out)
    for name in SCENARIOS:
        scenario(name, arguments.data, arguments.out)


if __name__ == "__main__":
    main()
