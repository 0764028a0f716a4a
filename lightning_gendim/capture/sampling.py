"""A uniform sample of bounded size: the samples whose positions have the smallest hashes."""

import functools
import mmap
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import storage_address

Indices = npt.NDArray[np.int64]
_HOST = torch.device("cpu")
EXAMPLE_BITS = 47
"""A position's key is its rank within its example, above this many bits of the example's key."""


def _mix(values: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint64]:
    """SplitMix64."""
    values = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@functools.lru_cache(maxsize=16)
def _salt(seed: int) -> np.uint64:
    return np.uint64(_mix(np.array([seed % 2**64], dtype=np.uint64))[0])


def position_keys(positions: Indices, seed: int) -> Indices:
    return (_mix(positions.astype(np.uint64) + _salt(seed)) >> np.uint64(1)).view(np.int64)


@dataclass(frozen=True)
class Numbering:
    """Where a rank's samples stand in the whole pass, as a DistributedSampler deals them.

    Ranks with equal numberings read the same samples, as under tensor parallelism.
    """

    rank: int = 0
    ranks: int = 1
    total: int | None = None
    """Positions from here on are the sampler's padding."""
    total_batches: int | None = None
    """The same for a sampler that deals whole batches."""

    @property
    def may_repeat(self) -> bool:
        """Whether other ranks may read the same samples, with no sampler known to split them."""
        return self.ranks > 1 and self.total is None and self.total_batches is None

    def positions(self, first: int, count: int, batch: int = 0) -> Indices:
        if self.total_batches is not None and batch * self.ranks + self.rank >= self.total_batches:
            count = 0
        start, stop = first * self.ranks + self.rank, (first + count) * self.ranks
        if self.total is not None:
            stop = min(stop, self.total)
        return np.arange(start, stop, self.ranks, dtype=np.int64)


class HostIndices:
    """Indices that are decided on the host, and copied to a device once."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self._on_device = {_HOST: torch.from_numpy(indices)}

    def __len__(self) -> int:
        return len(self.indices)

    def on(self, device: torch.device) -> Tensor:
        if device not in self._on_device:
            on_host = self._on_device[_HOST]
            self._on_device[device] = on_host.to(device, non_blocking=device.type == "cuda")
        return self._on_device[device]

    def of(self, values: Tensor) -> Tensor:
        """A copy of those rows, which a later in-place operation cannot reach."""
        return values.index_select(0, self.on(values.device))


class Reservoir:
    """The `capacity` samples with the smallest keys so far, in columns on the device."""

    def __init__(self, capacity: int) -> None:
        self.keys: Indices = np.empty(0, dtype=np.int64)
        self.columns: dict[object, Tensor] = {}
        self.capacity = capacity

    def could_admit(self, keys: Indices, *, all_come: bool) -> Indices:
        """Which of these keys may be kept. Unless `all_come`, any of them may be left out first."""
        contenders = self.keys
        if all_come:
            contenders = np.concatenate([self.keys, keys])
        if len(contenders) < self.capacity:
            return np.arange(len(keys))
        return np.flatnonzero(
            keys <= np.partition(contenders, self.capacity - 1)[self.capacity - 1]
        )

    def admit(self, new: Indices) -> tuple[Indices, Indices]:
        """Which of the `new` keys are kept, and their slots."""
        held, keys = len(self.keys), np.concatenate([self.keys, new])
        if len(keys) <= self.capacity:
            self.keys = keys
            return np.arange(len(new)), np.arange(held, len(keys))
        leaving = np.sort(np.argpartition(keys, self.capacity - 1)[self.capacity :])
        evicted = leaving.searchsorted(held)
        stays = np.ones(len(new), dtype=bool)
        stays[leaving[evicted:] - held] = False
        rows = stays.nonzero()[0]
        slots = np.concatenate([leaving[:evicted], np.arange(held, self.capacity)])
        self.keys = keys[: self.capacity]
        self.keys[slots] = new[rows]
        return rows, slots

    def drop(self, column: object) -> None:
        self.columns.pop(column, None)

    def write(self, column: object, slots: HostIndices, values: Tensor) -> None:
        if column not in self.columns:
            self.columns[column] = new_column(values, self.capacity)
        stored = self.columns[column]
        if stored.shape[1:] != values.shape[1:]:
            raise Failure("its size differs between batches")
        # Copying unwraps a tensor that was made under `torch.func.functionalize`.
        values = values.to(stored, copy=not storage_address(values))
        stored[slots.on(stored.device)] = values


_LARGE_BYTES = 2**22


def new_column(like: Tensor, capacity: int) -> Tensor:
    shape = torch.Size([capacity, *like.shape[1:]])
    size = shape.numel() * like.element_size()
    if not like.is_cpu or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
