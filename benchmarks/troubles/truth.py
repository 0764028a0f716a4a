"""Whether a run is what it claims to be, by torch and scikit-learn alone."""

from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import recall_score
from torch import Tensor

from benchmarks.troubles.families import examples
from benchmarks.troubles.runs import Run
from benchmarks.troubles.training import Module, fit, shifted, split


@dataclass
class Figures:
    error: float
    """For a regression, the squared error. For an encoder, that of a linear probe."""
    baseline: float
    loss: float
    calibrated: float
    least_recall: float = 1.0

    def __str__(self) -> str:
        return " ".join(f"{name} {value:.3f}" for name, value in vars(self).items())


@torch.no_grad()
def figures(module: Module, x: Tensor, y: Tensor) -> Figures:
    output = module(x).nan_to_num()
    if module.task == "regression":
        error = float((output.flatten() - y).square().mean())
        return Figures(error, float(y.var()), error, error)
    if module.task == "views":
        loss = calibrated = float(module.batch_loss(x[:1000], y))
        probe = RidgeClassifier().fit(output[::2], y[::2])
        predicted, y = torch.tensor(probe.predict(output[1::2])), y[1::2]
    else:
        losses = [float(module.loss(output * 2 ** (step / 4), y)) for step in range(-20, 5)]
        loss, calibrated = losses[20], min(losses)
        threshold = 0.5 if module.fault == "sigmoid" else 0
        predicted = (output > threshold).long() if module.task == "binary" else output.argmax(1)
    predicted, y = predicted.flatten(), y.flatten()
    error, baseline = float((predicted != y).float().mean()), 1 - int(y.bincount().max()) / len(y)
    return Figures(error, baseline, loss, calibrated, min(recall_score(y, predicted, average=None)))


class Curve(L.Callback):
    """The figures on unseen examples at each validation."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y, self.points = x, y, []

    def on_validation_epoch_end(self, _: L.Trainer, module: Module) -> None:
        with torch.random.fork_rng():
            self.points.append(figures(module, self.x, self.y))


def measured(run: Run, folder: Path) -> list[Figures]:
    parts = split(run, folder)
    fit(run, parts, curve := Curve(*parts.unseen))
    return curve.points


def check(run: Run, folder: Path) -> tuple[bool, str]:
    """Whether the run is as healthy or as troubled as it is meant to be, and its figures."""
    parts = split(run, folder)
    module = fit(run, parts, curve := Curve(*parts.unseen))
    last, (x, y), group = curve.points[-1], parts.unseen, run.group
    error_rise, loss_rise, calibrated_rise = (
        getattr(last, name) / max(1e-3, min(getattr(point, name) for point in curve.points))
        for name in ("error", "loss", "calibrated")
    )
    learned, at_baseline = last.error < 0.8 * last.baseline, last.error > 0.93 * last.baseline
    seen = {row.numpy().tobytes() for row in parts.training[0]}
    copies = sum(row.numpy().tobytes() in seen for row in parts.held_out[0])
    text = f"{last}; rises {error_rise:.2f} {loss_rise:.2f} {calibrated_rise:.2f}; {copies} copies"
    kind = run.trouble.expected[0].split("/")[0] if run.trouble else None
    if kind is None:
        is_steady = last.loss - last.loss / loss_rise < max(0.05 * last.loss, 0.005)
        holds = learned and is_steady and last.least_recall > 0.1
    elif group.endswith("backbone"):
        holds = last.error > measured(run.mended(), folder)[-1].error + 0.05
    elif kind == "not_learning" or group == "broadcast":
        holds = at_baseline
    elif kind == "ignored_class":
        holds = last.least_recall < 0.05 and (learned or module.task == "binary")
        is_missing = len(parts.training[1].unique()) < parts.classes
        holds = holds and is_missing == (group == "missing_class")
    elif group == "dropout_left_on":
        holds = not torch.equal(module(x), module(x))
    elif kind == "step_bug":
        holds = bool(module(x).min() >= 0 and module(x).max() <= 1)
    elif kind == "overconfident":
        holds = loss_rise > 1.2 and max(error_rise, calibrated_rise) < 1.1
    elif kind == "overfitting":
        holds = loss_rise > 1.2 and max(error_rise, calibrated_rise) > 1.15
    elif kind == "collapse":
        holds = bool(F.normalize(module(x)).mean(0).norm() > 0.99)
    elif kind == "shift":
        holds = figures(module, shifted(x), y).error > last.error + 0.05
    else:  # a leak, or wrong labels in a task that can still be learned
        labels = parts.held_out if kind == "mislabeled" else parts.training
        holds = learned and (kind == "leak" or _wrong_share(run, folder, *labels) > 0.07)
    return holds and (copies > 0) == (kind == "leak"), text


def _wrong_share(run: Run, folder: Path, x: Tensor, y: Tensor) -> float:
    source = zip(*examples(run.family, folder), strict=True)
    true = {row.numpy().tobytes(): int(label) for row, label in source}
    return float((torch.tensor([true[row.numpy().tobytes()] for row in x]) != y).float().mean())
