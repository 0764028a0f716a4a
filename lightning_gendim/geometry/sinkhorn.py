"""Sinkhorn iterations that return a proven bracket around the exact transport cost.

Convergence is never assumed. The lower end is the dual value of feasible potentials, and the
upper end the cost of a feasible plan, both evaluated in float64.
"""

import torch
from torch import Tensor

TOLERANCE = 0.02
MAX_STEPS = 4000
STEPS_PER_CHECK = 100
_ANNEALING_STEPS = 10
# Stronger once a problem has proved slow, as those on a line do.
_OVER_RELAXATION, _LATE_OVER_RELAXATION, _LATE_STEP = 1.8, 1.96, 400
# Keeps float32 kernels, scalings and their products clear of overflow and of slow denormals.
_SMALLEST_EXPONENT = -55.0
_LARGEST_SCALING = 1e10
_ROUNDING_MARGIN, _POTENTIAL_ROUNDING = 1e-11, 1e-14
# Of the mean cost. Equal clouds have a cost of 0, which no relative bracket can reach.
_NEGLIGIBLE = 1e-6


def sinkhorn_brackets(costs: Tensor, max_steps: int = MAX_STEPS) -> tuple[Tensor, Tensor]:
    """Lower and upper bounds for each (n, m) float64 matrix of `costs`, with uniform weights.

    Each problem has its own regularization and stops on its own, whatever else is in the batch.
    """
    lower, upper = costs.new_zeros(len(costs)), costs.mean(dim=(1, 2))
    negligible = _NEGLIGIBLE * upper
    active = torch.nonzero(upper > 0)[:, 0]
    if len(active) == 0:
        return lower, upper
    if len(active) < len(costs):
        costs = costs[active]
    nearest_cost = (costs.amin(dim=2).mean(dim=1) + costs.amin(dim=1).mean(dim=1)) / 2
    # Repeated points and tight clusters have no nearest-neighbour cost to speak of.
    temperature = torch.maximum(nearest_cost / 2, 0.02 * upper[active])[:, None, None]
    f, g = _annealed_potentials(costs, temperature)
    for step in range(0, max_steps, STEPS_PER_CHECK):
        kernel = _gibbs_kernel(costs, f, g, temperature)
        relaxation = _OVER_RELAXATION
        if step >= _LATE_STEP:
            relaxation = _LATE_OVER_RELAXATION
        u, v = _balance(kernel, STEPS_PER_CHECK, relaxation)
        f, g = f + temperature * u.double().log(), g + temperature * v.double().log()
        plan_cost, repair_cost = _feasible_plan_cost(kernel.double().mul_(u).mul_(v), costs)
        dual = _feasible_dual_value(costs, g)
        lower[active] = torch.fmax(lower[active], dual)
        upper[active] = torch.fmin(upper[active], plan_cost + repair_cost)
        # Cool down only when the blur, not the marginal error, is what keeps the bracket wide.
        repair_share = repair_cost / (plan_cost + repair_cost - dual)
        cooling = torch.where(repair_share < 0.5, torch.where(repair_share < 0.01, 0.3, 0.6), 1.0)
        temperature = temperature * cooling[:, None, None]
        enough = torch.maximum((1 + TOLERANCE) * lower, negligible)
        still_open = torch.nonzero((upper > enough)[active])[:, 0]
        if len(still_open) == 0:
            break
        if len(still_open) < len(active):
            active, costs, f, g, temperature = (
                tensor[still_open] for tensor in (active, costs, f, g, temperature)
            )
    return lower * (1 - _ROUNDING_MARGIN), upper * (1 + _ROUNDING_MARGIN)


def _annealed_potentials(costs: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    from geomloss import ot

    # One call a problem: geomloss's batched solver shares a schedule between problems.
    solutions = [
        ot.solve((cost / unit).float(), reg=1.0, max_iter=_ANNEALING_STEPS)
        for cost, unit in zip(costs, temperature, strict=True)
    ]
    f = torch.stack([solution.potential_a for solution in solutions])[:, :, None]
    g = torch.stack([solution.potential_b for solution in solutions])[:, None, :]
    return f * temperature, g * temperature


def _gibbs_kernel(costs: Tensor, f: Tensor, g: Tensor, temperature: Tensor) -> Tensor:
    exponent = (f - costs).add_(g).div_(temperature).float()
    return exponent.clamp_(_SMALLEST_EXPONENT, 30).exp_()


def _balance(kernel: Tensor, steps: int, relaxation: float) -> tuple[Tensor, Tensor]:
    """u (b, n, 1) and v (b, 1, m) that give `u * kernel * v` rows and columns of mean 1."""
    batch, n, m = kernel.shape
    u, v = kernel.new_ones(batch, 1, n), kernel.new_ones(batch, 1, m)

    def updated(scaling: Tensor, target: Tensor, power: float) -> Tensor:
        step = (target / scaling).pow_(power)
        return step.mul_(scaling).clamp_(1 / _LARGEST_SCALING, _LARGEST_SCALING)

    with torch.autocast(kernel.device.type, enabled=False):
        for step in range(steps):
            # Plain steps first, while far from balance, and last, to land on the marginals.
            power = 1.0
            if 2 <= step < steps - 2:
                power = relaxation
            u = updated(u, m / torch.bmm(v, kernel.mT), power)
            v = updated(v, n / torch.bmm(u, kernel), power)
    return u.mT, v


def _feasible_plan_cost(density: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
    """Round to exact marginals (Altschuler, Weed and Rigollet, 2017): trim, then fill."""
    density.div_(density.mean(dim=2, keepdim=True).clamp_(min=1))
    density.div_(density.mean(dim=1, keepdim=True).clamp_(min=1))
    row_deficit = (1 - density.mean(dim=2)).clamp_(min=0)
    column_deficit = (1 - density.mean(dim=1)).clamp_(min=0)
    spread = torch.bmm(row_deficit[:, None, :], costs)[:, 0] / costs.shape[1]
    repair = (spread * column_deficit).sum(dim=1) / column_deficit.sum(dim=1).clamp(min=1e-300)
    return density.mul_(costs).mean(dim=(1, 2)), repair


def _feasible_dual_value(costs: Tensor, g: Tensor) -> Tensor:
    """Two c-transforms make f_i + g_j <= cost_ij hold for every pair."""
    f = (costs - g).amin(dim=2, keepdim=True)
    g = (costs - f).amin(dim=1, keepdim=True)
    # Beside a far point, the potentials are huge and cancel.
    rounding = _POTENTIAL_ROUNDING * (f.abs().mean(dim=(1, 2)) + g.abs().mean(dim=(1, 2)))
    return f.mean(dim=(1, 2)) + g.mean(dim=(1, 2)) - rounding
