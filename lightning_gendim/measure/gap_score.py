"""A score that ranks classifiers by their generalization gap without held-out labels.

It is a heuristic, chosen on some models and judged on others: docs/study.md.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.precision import to_float64
from lightning_gendim.losses import class_logits

WITH_TRAINING_DATA = "loss under guessed labels - training loss"
WITHOUT_TRAINING_DATA = "neighbor_divergence / sqrt(training size)"
_PENALTY, _MOST_LEFT_OUT = 0.03, 1024
_SHARPNESSES = tuple(2 * 20 ** (step / 13) for step in range(14))
_NOISE_SHARES = (0, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)


def log_probabilities(logits: Tensor) -> Tensor:
    return class_logits(to_float64(logits)).log_softmax(dim=1)


def guessed_labels(among_train: Tensor, to_train: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Class probabilities for the held-out inputs, from distances to the training inputs alone.

    It is ridge regression with a Laplace kernel, which knows nothing of the model.
    """
    scale = float(among_train[:_MOST_LEFT_OUT].median())
    if scale == 0:
        raise UnmeasurableError("most training inputs are the same")
    kernel = to_float64(among_train.div(-scale).exp_())
    kernel.diagonal().add_(_PENALTY)
    factor = torch.linalg.cholesky(kernel)
    del kernel
    targets = F.one_hot(labels, classes).to(factor) - 1 / classes
    weights = torch.cholesky_solve(targets, factor)
    # Leaving a sample out takes the inverse's diagonal, whose end follows from the factor's.
    last = slice(-_MOST_LEFT_OUT, None)
    diagonal = torch.cholesky_inverse(factor[last, last]).diagonal()
    sharpness, noise = _calibration(targets[last] - weights[last] / diagonal[:, None], labels[last])
    scores = to_float64(to_train.div(-scale).exp_()) @ weights
    return (1 - noise) * (sharpness * scores).softmax(dim=1) + noise / classes


def _calibration(left_out: Tensor, labels: Tensor) -> tuple[float, float]:
    """The sharpness and share of random labels that best explain each left-out training label."""
    right = torch.stack(
        [(s * left_out).softmax(dim=1).gather(1, labels[:, None])[:, 0] for s in _SHARPNESSES]
    )
    classes = left_out.shape[1]
    fits = [((1 - noise) * right + noise / classes).log().sum(dim=1) for noise in _NOISE_SHARES]
    noise, sharpness = divmod(int(torch.stack(fits).argmax()), len(_SHARPNESSES))
    return _SHARPNESSES[sharpness], _NOISE_SHARES[noise]


def guessed_gap(held: Tensor, guesses: Tensor, train: Tensor, labels: Tensor) -> float:
    """`held` and `train` are the model's log-probabilities."""
    return float(train.gather(1, labels[:, None]).mean() - (guesses * held).sum(dim=1).mean())


def neighbor_divergence(held: Tensor, nearest_held: Tensor, training_size: int) -> float:
    """The mean KL divergence between the predictions at neighbouring samples, over sqrt(N)."""
    theirs = held[nearest_held]
    return float((theirs.exp() * (theirs - held)).sum(dim=1).mean()) / math.sqrt(training_size)
