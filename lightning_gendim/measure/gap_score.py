"""A score that ranks classifiers by their generalization gap without held-out labels.

It is a heuristic, chosen on one family of models and judged on another: docs/study.md.
"""

import math

import torch
from torch import Tensor

from lightning_gendim._support.precision import to_float64

WITH_TRAINING_DATA = "neighbor_loss_gap + margin_shift"
WITHOUT_TRAINING_DATA = "neighbor_divergence / sqrt(training size)"


def log_probabilities(logits: Tensor) -> Tensor:
    logits = to_float64(logits)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits.log_softmax(dim=1)


def neighbor_loss_gap(held: Tensor, train: Tensor, labels: Tensor, nearest_train: Tensor) -> float:
    """The gap if each held-out sample had the label of its nearest training sample."""
    borrowed = held.gather(1, labels[nearest_train][:, None])
    return float(train.gather(1, labels[:, None]).mean() - borrowed.mean())


def margin_shift(held: Tensor, train: Tensor, labels: Tensor) -> float:
    """The extra share of held-out samples with a low margin, times the mean held-out margin.

    Low is the margin under which the share of training samples equals the training error.
    """
    held_margins, train_margins = (-p.topk(2).values.diff()[:, 0] for p in (held, train))
    error = (train.argmax(dim=1) != labels).double().mean()
    low = (held_margins <= train_margins.quantile(error)).double().mean()
    return float((low - error) * held_margins.mean())


def neighbor_divergence(held: Tensor, nearest_held: Tensor, training_size: int) -> float:
    """The mean KL divergence between the predictions at neighbouring samples, over sqrt(N)."""
    theirs = held[nearest_held]
    return float((theirs.exp() * (theirs - held)).sum(dim=1).mean()) / math.sqrt(training_size)
