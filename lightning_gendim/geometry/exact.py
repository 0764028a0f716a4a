"""Exact transport on the CPU: SciPy's assignment for equal sizes, POT's simplex otherwise."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim.diagnostics import UnmeasurableError
from lightning_gendim.geometry.sinkhorn import balance, gibbs_kernel

_Array = npt.NDArray[np.float64]
_WARM_START_SIDE = 256
_WARM_START_STEPS = 20


def exact_costs(costs: Sequence[Tensor]) -> list[float]:
    """The optimal cost of each matrix, with uniform weights."""
    problems = [(cost.cpu().numpy(), _column_prices(cost)) for cost in costs]
    large = sum(min(cost.shape) >= _WARM_START_SIDE for cost in costs)
    workers = min(torch.get_num_threads(), large)
    if workers < 2:
        return [_solve(*problem) for problem in problems]
    with ThreadPoolExecutor(workers) as pool:  # both solvers release the GIL
        return list(pool.map(lambda problem: _solve(*problem), problems))


def _column_prices(cost: Tensor) -> _Array | None:
    """Nearly optimal dual prices. Subtracting them leaves the optimum, and shortens the search."""
    n, m = cost.shape
    if n != m or n < _WARM_START_SIDE:
        return None
    unit = cost.amax().clamp(min=1e-300)
    scaled = (cost / unit).float()[None]
    f = scaled.amin(dim=2, keepdim=True)
    g = (scaled - f).amin(dim=1, keepdim=True)
    spread = scaled.mean() - f.mean() - g.mean()
    for share in (0.1, 0.03):
        temperature = (share * spread).clamp(min=1e-6)
        u, v = balance(gibbs_kernel(scaled, f, g, temperature), _WARM_START_STEPS, 1.7)
        f, g = f + temperature * u.log(), g + temperature * v.log()
    prices: _Array = (g[0].double() * unit).nan_to_num(0, 0, 0).cpu().numpy()
    return prices


def _solve(cost: _Array, prices: _Array | None) -> float:
    n, m = cost.shape
    if n == m:
        from scipy.optimize import linear_sum_assignment

        rows, columns = linear_sum_assignment(cost if prices is None else cost - prices)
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
