"""Exact transport on the CPU: SciPy's assignment for equal sizes, POT's simplex otherwise."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim.diagnostics import UnmeasurableError

_Array = npt.NDArray[np.float64]
_WARM_START_SIDE = 256
_WARM_START_STEPS = 40
_WARM_START_BLUR = 0.02


def exact_costs(costs: Sequence[Tensor]) -> list[float]:
    """The optimal cost of each matrix, with uniform weights."""
    problems = [cost.cpu().numpy() for cost in costs]
    large = sum(min(cost.shape) >= _WARM_START_SIDE for cost in costs)
    workers = min(torch.get_num_threads(), large)
    if workers < 2:
        return list(map(_solve, problems))
    with ThreadPoolExecutor(workers) as pool:  # NumPy and both solvers release the GIL
        return list(pool.map(_solve, problems))


def _column_prices(cost: _Array) -> _Array:
    """Nearly optimal dual prices. Subtracting them leaves the optimum, and shortens the search.

    A few rough Sinkhorn steps, with `einsum`: BLAS and torch would start threads of their own.
    """
    with np.errstate(all="ignore"):
        unit = cost.max()
        kernel = np.divide(cost, unit, out=np.empty(cost.shape, np.float32), casting="same_kind")
        kernel -= kernel.min(axis=1, keepdims=True)
        prices = kernel.min(axis=0)
        kernel -= prices
        temperature = _WARM_START_BLUR * kernel.mean()
        kernel /= -temperature
        np.exp(np.maximum(kernel, -55, out=kernel), out=kernel)  # no slow denormals
        u, v = np.ones((2, len(cost)), np.float32)
        for step in range(_WARM_START_STEPS):
            power = -1.85 if 0 < step < _WARM_START_STEPS - 1 else -1
            u = np.clip(u * (u * np.einsum("ij,j", kernel, v)) ** power, 1e-10, 1e10)
            v = np.clip(v * (v * np.einsum("i,ij", u, kernel)) ** power, 1e-10, 1e10)
        found: _Array = (prices + temperature * np.log(v)).astype(np.float64) * unit
    return found if np.isfinite(found).all() else np.zeros(len(cost))


def _solve(cost: _Array) -> float:
    n, m = cost.shape
    if n == m:
        from scipy.optimize import linear_sum_assignment

        rows, columns = linear_sum_assignment(
            cost - _column_prices(cost) if n >= _WARM_START_SIDE else cost
        )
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
