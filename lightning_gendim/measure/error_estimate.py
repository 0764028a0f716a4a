"""An estimate of a classifier's error on data without labels. docs/unlabeled.md explains it."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_gendim._support.precision import to_float64
from lightning_gendim.geometry.distances import cross_distances, self_distances
from lightning_gendim.geometry.exact import partners
from lightning_gendim.geometry.mixtures import MixtureTest
from lightning_gendim.results.examples import Change

# Fitting the shares takes away some of what chance gives, so that test has the lower limit.
_OTHER_INPUTS, _OTHER_SHARES = 1.5, 4.0
_WEIGHT_OF_MATCHING = 2 / 3
_LEAST_SKILL = 0.05


@dataclass(frozen=True)
class Classified:
    """Samples in a random order: their last hidden vectors, and their logits."""

    vectors: Tensor
    logits: Tensor

    @property
    def predicted(self) -> Tensor:
        return self.logits.argmax(dim=1).cpu()


@dataclass(frozen=True)
class Estimate:
    error: float
    change: Change


def estimate_error(held: Classified, labels: Tensor, error: float, new: Classified) -> Estimate:
    """`labels` and `error` are the held-out ones."""
    classes = labels.unique(return_inverse=True)[1]
    test = MixtureTest(
        self_distances(held.vectors, fast=True),
        self_distances(new.vectors, fast=True),
        cross_distances(held.vectors, new.vectors, fast=True),
        classes,
    )
    fitted, unchanged = test.best_fit(), test.as_held_out()
    change: Change = "none"
    if fitted.misfit > _OTHER_INPUTS:
        change, by_confidence = "inputs", _by_confidence(held, labels, new)
        by_matching = _by_matching(held, labels, error, new)
        error = by_confidence
        if by_matching is not None:
            error += _WEIGHT_OF_MATCHING * (by_matching - by_confidence)
    elif unchanged.misfit > _OTHER_SHARES:
        change = "class_shares"
        by_class = classes.bincount((held.predicted != labels).double()) / classes.bincount()
        error += float((fitted.shares - unchanged.shares) @ by_class)
    return Estimate(min(max(error, 0.0), 1.0), change)


def _by_matching(held: Classified, labels: Tensor, error: float, new: Classified) -> float | None:
    """How often a prediction differs from the label of its partner in the plan behind W1.

    That reads high on unchanged data, so it is scaled to run from `error` to chance.
    """
    ours, theirs = (F.normalize(x - x.mean(dim=0)) for x in (held.vectors, new.vectors))
    m = min(len(ours) // 2, len(theirs))
    first, last = slice(None, m), slice(-m, None)

    def matched(a: Tensor, b: Tensor) -> Tensor:
        return torch.from_numpy(partners(cross_distances(a, b, fast=True).cpu().numpy()))

    def differing(predicted: Tensor, their_labels: Tensor) -> float:
        return float((predicted != their_labels).double().mean())

    within = matched(ours[first], ours[last])
    unchanged = differing(held.predicted[first], labels[last][within]) / 2
    unchanged += differing(held.predicted[last][within], labels[first]) / 2
    chance = 1 - float((labels.bincount().double() / len(labels)).square().sum())
    if chance - unchanged < _LEAST_SKILL:
        return None
    found = sum(
        differing(new.predicted[part], labels[part][matched(theirs[part], ours[part])]) / 2
        for part in (first, last)
    )
    return error + (found - unchanged) * (chance - error) / (chance - unchanged)


def _by_confidence(held: Classified, labels: Tensor, new: Classified) -> float:
    """COTT, by Lu et al.: moving predictions onto the held-out class shares costs 1 - p."""
    import ot
    from scipy.optimize import minimize_scalar

    ours, theirs = (to_float64(samples.logits).cpu() for samples in (held, new))

    def loss(log_temperature: float) -> float:
        return float(F.cross_entropy(ours / np.exp(log_temperature), labels))

    temperature = np.exp(minimize_scalar(loss, bounds=(-3, 3)).x)
    classes, counts = labels.unique(return_counts=True)

    def costs(logits: Tensor) -> np.ndarray:
        cost = 1 - (logits / temperature).softmax(dim=1)[:, classes].numpy()
        shares = counts.numpy() / len(labels) * len(cost)
        plan = ot.emd(np.ones(len(cost)), shares, np.ascontiguousarray(cost), numItermax=10**9)
        found: np.ndarray = (plan * cost).sum(axis=1)
        return found

    accuracy = float((held.predicted == labels).double().mean())
    return float(np.mean(costs(theirs) > np.quantile(costs(ours), accuracy)))
