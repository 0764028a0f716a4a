"""Exact transport on the CPU: SciPy's assignment for equal sizes, POT's simplex otherwise."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim.geometry.prices import column_prices

_Array = npt.NDArray[np.float64]
_WARM_START_SIDE = 256


def exact_costs(costs: Sequence[Tensor]) -> list[float]:
    """The optimal cost of each matrix, with uniform weights."""
    problems = [cost.cpu().numpy() for cost in costs]
    large = [cost for cost in costs if min(cost.shape) >= _WARM_START_SIDE]
    workers = min(torch.get_num_threads(), len(large))
    if workers < 2:
        return list(map(_solve, problems))
    with ThreadPoolExecutor(workers) as pool:  # NumPy and both solvers release the GIL
        return list(pool.map(_solve, problems))


def _solve(cost: _Array) -> float:
    n, m = cost.shape
    if n == m:
        from scipy.optimize import linear_sum_assignment

        reduced = cost
        if n >= _WARM_START_SIDE:
            reduced = cost - column_prices(cost)
        rows, columns = linear_sum_assignment(reduced)
        return float(cost[rows, columns].mean())

    import ot

    unit = cost.max()
    if unit == 0:
        return 0.0
    # The simplex has absolute tolerances, so it gets costs of order one.
    value, log = ot.emd2([], [], np.ascontiguousarray(cost / unit), numItermax=10**9, log=True)
    if log["warning"]:
        raise UnmeasurableError(f"the exact solver failed: {log['warning']}")
    return float(value * unit)
