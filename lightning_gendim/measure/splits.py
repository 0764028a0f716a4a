"""Fixed random halves of a sample, and the mean W1 over them."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.geometry.transport import Ticket, Transport
from lightning_gendim.measure.attempts import finite


def halves(distances: Tensor, splits: int, seed: int) -> Iterator[Tensor]:
    """The costs between two halves, for each split. The samples are in a random order already."""
    m = len(distances) // 2
    yield distances[:m, m : 2 * m]
    for split in range(1, splits):
        shuffled = np.random.default_rng([seed, split]).permutation(len(distances))
        order = torch.from_numpy(shuffled).to(distances.device)
        yield distances[order[:m, None], order[m : 2 * m]]


def mean_transport(tickets: Sequence[Ticket]) -> Transport:
    results = [ticket.result() for ticket in tickets]
    lower, upper = fmean(r.lower for r in results), fmean(r.upper for r in results)
    return Transport(finite(lower), finite(upper), results[0].method)
