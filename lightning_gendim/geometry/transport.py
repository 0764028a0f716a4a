"""Wasserstein-1 distances, solved together so that threads or a GPU have enough to do."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim.geometry.distances import FLOAT32_ERROR
from lightning_gendim.geometry.exact import exact_solutions
from lightning_gendim.geometry.sinkhorn import TOLERANCE, sinkhorn_brackets

_EXACT_BYTES, _BATCH_BYTES = 2**26, 2**24
_MOST_IN_A_BATCH = 16


@dataclass(frozen=True)
class Transport:
    """A W1 distance, as a bracket: `lower <= exact W1 <= upper`.

    Attributes:
        lower: A proven lower bound on W1.
        upper: A proven upper bound on W1. The exact solver makes the two equal.
        method: The solver that ran: "exact" or "sinkhorn".
    """

    lower: float
    upper: float
    method: str

    @property
    def value(self) -> float:
        """The distance to use. It is `upper`, because too small a W1 makes a bound false."""
        return self.upper

    @property
    def converged(self) -> bool:
        """Whether `upper` is within 2% of `lower`. The bracket holds either way."""
        return self.upper <= (1 + TOLERANCE + 1e-9) * self.lower


def choose_solver(method: str, device: torch.device) -> str:
    if method != "auto":
        return method
    if device.type == "cpu":
        return "exact"
    return "sinkhorn"


@dataclass(frozen=True)
class Ticket:
    """A queued problem. Asking for its result solves all that are waiting."""

    queue: "TransportQueue"
    number: int

    def result(self) -> Transport:
        return self.queue.result_of(self.number)


PlanCost = Callable[[Tensor], float]
"""The mean distance from each row's point to that of its column, in float64."""


@dataclass(frozen=True)
class _Problem:
    number: int
    cost: Tensor
    plan_cost: PlanCost | None

    def bracket(self, lower: float, upper: float, method: str) -> Transport:
        if self.plan_cost is None:
            return Transport(lower, upper, method)
        return Transport(lower / (1 + FLOAT32_ERROR), upper / (1 - FLOAT32_ERROR), method)


class _Batch:
    """Problems of one shape for Sinkhorn, written straight into one tensor."""

    def __init__(self, like: Tensor) -> None:
        room = 1  # on a CPU, one problem fits the cache and a batch does not
        if not like.is_cpu:
            room = min(max(1, _BATCH_BYTES // like.nbytes), _MOST_IN_A_BATCH)
        self.costs = like.new_empty(room, *like.shape)
        self.problems: list[_Problem] = []

    @property
    def is_full(self) -> bool:
        return len(self.problems) == len(self.costs)

    def add(self, problem: _Problem) -> None:
        self.problems.append(
            replace(problem, cost=self.costs[len(self.problems)].copy_(problem.cost))
        )


class TransportQueue:
    """Cost matrices that wait to be solved: on the host for the exact solver, or in batches."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._exact: list[_Problem] = []
        self._exact_bytes = 0
        self._batches: dict[object, _Batch] = {}
        self._outcomes: list[Transport | Failure | None] = []

    def add(
        self, cost: Tensor, *, small: bool = False, plan_cost: PlanCost | None = None
    ) -> Ticket:
        """Queue a copy of a cost matrix. `small` ones, of which there are many, suit no GPU.

        With `plan_cost`, the bracket of a float32 matrix takes its rounding in.
        """
        if cost.dtype == torch.float64:
            plan_cost = None
        problem = _Problem(len(self._outcomes), cost, plan_cost)
        self._outcomes.append(None)
        device = cost.device
        if small:
            device = torch.device("cpu")
        try:
            if choose_solver(self._method, device) == "exact":
                self._add_exact(problem)
            else:
                self._add_to_a_batch(problem)
        except torch.OutOfMemoryError:
            self._add_exact(problem)
        return Ticket(self, problem.number)

    def _add_exact(self, problem: _Problem) -> None:
        cost = problem.cost.to("cpu", memory_format=torch.contiguous_format, copy=True)
        self._exact.append(replace(problem, cost=cost))
        self._exact_bytes += cost.nbytes
        if self._exact_bytes >= _EXACT_BYTES:
            self.solve_waiting()

    def _add_to_a_batch(self, problem: _Problem) -> None:
        key = problem.cost.shape, problem.cost.dtype
        if key not in self._batches or self._batches[key].is_full:
            self.make_room()
            self._batches[key] = _Batch(problem.cost)
        self._batches[key].add(problem)

    def make_room(self) -> None:
        """Solve the batches if they are large. It takes least memory between two rows."""
        batches = self._batches.values()
        if any(b.is_full for b in batches) or sum(b.costs.nbytes for b in batches) > _BATCH_BYTES:
            self._solve_batches()

    def result_of(self, number: int) -> Transport:
        if self._outcomes[number] is None:
            self.solve_waiting()
        outcome = self._outcomes[number]
        if isinstance(outcome, Failure):
            raise Failure(outcome.reason)
        assert outcome is not None
        return outcome

    def solve_waiting(self) -> None:
        self._solve_batches()
        problems, self._exact, self._exact_bytes = self._exact, [], 0
        self._settle(problems, lambda: _solve_exactly(problems))

    def _solve_batches(self) -> None:
        while self._batches:
            _, batch = self._batches.popitem()
            costs = batch.costs[: len(batch.problems)]
            self._settle(batch.problems, partial(_solve_on_the_device, batch.problems, costs))

    def _settle(self, problems: list[_Problem], solve: Callable[[], list[Transport]]) -> None:
        outcomes: list[Transport | Failure]
        try:
            outcomes = list(solve())
        except Exception as error:
            outcomes = [Failure(explain(error))] * len(problems)
        for problem, outcome in zip(problems, outcomes, strict=True):
            self._outcomes[problem.number] = outcome


def _solve_exactly(problems: list[_Problem]) -> list[Transport]:
    found = []
    solutions = exact_solutions([problem.cost for problem in problems])
    for problem, (cost, columns) in zip(problems, solutions, strict=True):
        bracket = problem.bracket(cost, cost, "exact")
        if problem.plan_cost is not None and columns is not None:
            with suppress(torch.OutOfMemoryError):  # the wider bracket holds too
                bracket = replace(bracket, upper=problem.plan_cost(torch.from_numpy(columns)))
        found.append(bracket)
    return found


def _solve_on_the_device(problems: list[_Problem], costs: Tensor) -> list[Transport]:
    """Out of memory, one at a time; and if that fails too, on the CPU."""
    tolerance = TOLERANCE
    if costs.dtype != torch.float64:
        tolerance -= 3 * FLOAT32_ERROR
    with suppress(torch.OutOfMemoryError), torch.no_grad():
        brackets = torch.stack(sinkhorn_brackets(costs, tolerance=tolerance), dim=1).tolist()
        return [
            p.bracket(low, up, "sinkhorn") for p, (low, up) in zip(problems, brackets, strict=True)
        ]
    if len(problems) == 1:
        return _solve_exactly(problems)
    return [_solve_on_the_device([problem], problem.cost[None])[0] for problem in problems]
