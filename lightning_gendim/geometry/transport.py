"""Wasserstein-1 distances, solved together so that threads or a GPU have enough to do."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import Failure, UnmeasurableError, explain
from lightning_gendim.geometry.exact import exact_costs
from lightning_gendim.geometry.sinkhorn import TOLERANCE, sinkhorn_brackets

_WAITING_BYTES = {"cpu": 2**26}
_WAITING_BYTES_ELSEWHERE = 2**28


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


class TransportQueue:
    """Cost matrices that wait to be solved, grouped by what can share a batch."""

    def __init__(self, method: str) -> None:
        self._method = method
        self._waiting: dict[object, list[tuple[int, Tensor]]] = defaultdict(list)
        self._outcomes: list[Transport | Failure | None] = []
        self._bytes = 0

    def add(self, cost: Tensor, *, small: bool = False) -> Ticket:
        """Queue a float64 cost matrix. `small` ones, of which there are many, suit no GPU."""
        device = cost.device
        if small:
            device = torch.device("cpu")
        number = len(self._outcomes)
        self._outcomes.append(None)
        # A view of a distance matrix would be overwritten by the next row. `_base` cannot tell:
        # it is None in inference mode.
        if cost.untyped_storage().nbytes() > cost.nbytes:
            cost = cost.clone(memory_format=torch.contiguous_format)
        if choose_solver(self._method, device) == "exact":
            self._waiting["exact"].append((number, cost))
        else:  # Sinkhorn stacks problems of one shape
            self._waiting[cost.shape].append((number, cost))
        self._bytes += cost.nbytes
        if self._bytes >= _WAITING_BYTES.get(cost.device.type, _WAITING_BYTES_ELSEWHERE):
            self.solve_waiting()
        return Ticket(self, number)

    def result_of(self, number: int) -> Transport:
        if self._outcomes[number] is None:
            self.solve_waiting()
        outcome = self._outcomes[number]
        if isinstance(outcome, Failure):
            raise UnmeasurableError(outcome.reason)
        assert outcome is not None
        return outcome

    def solve_waiting(self) -> None:
        self._bytes = 0
        while self._waiting:
            kind, group = self._waiting.popitem()
            costs = [cost for _, cost in group]
            outcomes: list[Transport | Failure]
            try:
                if kind == "exact":
                    outcomes = list(_solve_exact(costs))
                else:
                    outcomes = list(_solve_sinkhorn(costs))
            except Exception as error:
                outcomes = [Failure(explain(error))] * len(group)
            for (number, _), outcome in zip(group, outcomes, strict=True):
                self._outcomes[number] = outcome


def _solve_exact(costs: list[Tensor]) -> list[Transport]:
    return [Transport(value, value, "exact") for value in exact_costs(costs)]


def _solve_sinkhorn(costs: list[Tensor]) -> list[Transport]:
    batches = [costs]
    if costs[0].device.type == "cpu":  # one problem fits the cache, and a batch does not
        batches = [[cost] for cost in costs]
    with torch.no_grad():
        brackets = [torch.stack(sinkhorn_brackets(torch.stack(batch)), dim=1) for batch in batches]
    return [Transport(low, high, "sinkhorn") for low, high in torch.cat(brackets).tolist()]
