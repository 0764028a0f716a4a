"""The value of a user's `geomloss.SamplesLoss`, in place of a bracketed W1."""

import copy
from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.precision import to_float64


def loss_between(loss: Any, first: Tensor, second: Tensor) -> float:
    loss = copy.copy(loss)
    loss.potentials = False
    if loss.backend == "auto":  # above 5,000 points a side it would need KeOps
        loss.backend = "tensorized"
    with torch.no_grad():  # geomloss leaves grad mode switched on
        value = float(loss(to_float64(first), to_float64(second)))
    if not 0 <= value < torch.inf:
        raise UnmeasurableError(f"the SamplesLoss returned {value:.3g}")
    return value


def standing_of(loss: Any) -> str:
    text = "wasserstein is the SamplesLoss's estimate, with no bracket"
    if loss.loss != "sinkhorn" or loss.p != 1 or loss.cost is not None:
        return f"{text}, and of another distance than the bound's W1, which takes 'sinkhorn', p=1"
    if loss.debias:
        return f"{text}; debiasing can put it far under W1, and the bound with it"
    return text
