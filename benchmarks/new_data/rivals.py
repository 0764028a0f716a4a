"""The published estimators, on probabilities with a temperature fitted to the held-out set."""

import numpy as np
import ot
import torch.nn.functional as F
from scipy.optimize import minimize_scalar
from torch import Tensor


def rival_estimates(held: Tensor, labels: Tensor, new: Tensor) -> dict[str, float]:
    """From logits. ATC is by Garg et al. (2022), and COT and COTT are by Lu et al. (2023)."""
    fitted = minimize_scalar(
        lambda log: float(F.cross_entropy(held / np.exp(log), labels)), bounds=(-3, 3)
    )
    p_held, p_new = ((x.double() / np.exp(fitted.x)).softmax(dim=1).numpy() for x in (held, new))
    error = float((held.argmax(dim=1) != labels).double().mean())
    shares = np.bincount(labels, minlength=held.shape[1]) / len(labels)

    def certainty(p: np.ndarray) -> np.ndarray:
        return (p * np.log(p + 1e-300)).sum(axis=1)

    def costs(p: np.ndarray) -> np.ndarray:
        plan = ot.emd(np.full(len(p), 1 / len(p)), shares, 1 - p, numItermax=10**8)
        return len(p) * (plan * (1 - p)).sum(axis=1)

    moved = costs(p_new)
    return {
        "ATC": float(np.mean(certainty(p_new) < np.quantile(certainty(p_held), error))),
        "COT": float(moved.mean()),
        "COTT": float(np.mean(moved > np.quantile(costs(p_held), 1 - error))),
    }
