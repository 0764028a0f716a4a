"""Intrinsic dimension and W1 as torchmetrics metrics, in bounded memory."""

from typing import Any, get_args

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from lightning_gendim.capture.sampling import Numbering, position_keys
from lightning_gendim.functional import intrinsic_dimension, wasserstein
from lightning_gendim.options import (
    DimensionEstimator,
    TransportMethod,
    check_choice,
    check_dimension,
    check_integer,
    check_max_samples,
)

__all__ = ["IntrinsicDimension", "WassersteinDistance"]


def _gather_any_shape(tensor: Tensor, group: Any = None) -> list[Tensor]:
    """The default gather aborts the process when one rank has had no update."""
    parts: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(parts, tensor.cpu(), group=group)
    return [part.to(tensor.device) for part in parts if part.numel()] or [tensor]


class _SampledMetric(Metric):
    """Keeps the `max_samples` rows of each cloud whose positions have the smallest hashes."""

    is_differentiable = False
    full_state_update = True

    def __init__(self, clouds: tuple[str, ...], max_samples: int, seed: int, **kwargs: Any) -> None:
        check_max_samples(max_samples)
        check_integer("seed", seed, 0)
        super().__init__(**{"dist_sync_fn": _gather_any_shape, **kwargs})
        self.max_samples, self.seed = max_samples, seed
        for cloud in clouds:
            self.add_state(f"{cloud}_rows", [], dist_reduce_fx="cat")
            self.add_state(f"{cloud}_keys", [], dist_reduce_fx="cat")
            self.add_state(f"{cloud}_seen", torch.tensor(0), dist_reduce_fx="sum")

    def _add(self, cloud: str, values: Tensor) -> None:
        if len(values) == 0:
            return
        rows, keys = getattr(self, f"{cloud}_rows"), getattr(self, f"{cloud}_keys")
        seen = getattr(self, f"{cloud}_seen")
        values = values.detach().reshape(len(values), -1)
        if rows and rows[0].shape[1] != values.shape[1]:
            raise ValueError(
                f"expected rows of size {rows[0].shape[1]}, received {values.shape[1]}"
            )
        shared = dist.is_available() and dist.is_initialized()
        numbering = Numbering(dist.get_rank(), dist.get_world_size()) if shared else Numbering()
        positions = numbering.positions(int(seen), len(values))
        rows.append(values.clone())
        keys.append(torch.from_numpy(position_keys(positions, self.seed)).to(values.device))
        setattr(self, f"{cloud}_seen", seen + len(values))
        if sum(map(len, keys)) > 2 * self.max_samples:
            rows[:], keys[:] = ([part] for part in self._kept(cloud))

    def _kept(self, cloud: str) -> tuple[Tensor, Tensor]:
        states = getattr(self, f"{cloud}_rows"), getattr(self, f"{cloud}_keys")
        if len(states[0]) == 0:
            raise ValueError("`compute` needs samples: call `update` first")
        rows, keys = (state if isinstance(state, Tensor) else torch.cat(state) for state in states)
        order = keys.argsort()[: self.max_samples]
        return rows[order], keys[order]


class IntrinsicDimension(_SampledMetric):
    """`functional.intrinsic_dimension` of a uniform sample of all rows seen.

    >>> metric = IntrinsicDimension()
    >>> metric.update(torch.rand(1000, 3, generator=torch.Generator().manual_seed(0)))
    >>> round(float(metric.compute()))
    3
    """

    def __init__(
        self,
        method: str | DimensionEstimator = "mle",
        neighbors: int = 20,
        *,
        max_samples: int = 2048,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        check_dimension(method, neighbors, "method")
        super().__init__(("x",), max_samples, seed, **kwargs)
        self.method, self.neighbors = method, neighbors

    def update(self, x: Tensor) -> None:
        """Add rows of shape (n, ...)."""
        self._add("x", x)

    def compute(self) -> Tensor:
        value = intrinsic_dimension(self._kept("x")[0], self.method, self.neighbors)
        return torch.tensor(value, device=self.device)


class WassersteinDistance(_SampledMetric):
    """`functional.wasserstein` between uniform samples of all `x` and of all `y` seen.

    >>> metric = WassersteinDistance()
    >>> metric.update(torch.zeros(4, 1), torch.ones(4, 1))
    >>> metric.compute()
    tensor(1.)
    """

    higher_is_better = False

    def __init__(
        self,
        method: TransportMethod = "auto",
        *,
        max_samples: int = 2048,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        check_choice("method", method, get_args(TransportMethod))
        super().__init__(("x", "y"), max_samples, seed, **kwargs)
        self.method = method

    def update(self, x: Tensor, y: Tensor) -> None:
        """Add rows of shapes (n, ...) and (m, ...)."""
        self._add("x", x)
        self._add("y", y)

    def compute(self) -> Tensor:
        value = wasserstein(self._kept("x")[0], self._kept("y")[0], self.method).value
        return torch.tensor(value, device=self.device)
