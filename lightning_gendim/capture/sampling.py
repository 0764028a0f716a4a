"""A uniform sample of bounded size: the samples whose positions have the smallest hashes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.structures import storage_address
from lightning_gendim.capture.columns import new_column

Indices = npt.NDArray[np.int64]
_HOST = torch.device("cpu")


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
    """Where a rank's samples stand in the whole pass, as a DistributedSampler deals them."""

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


class Admission:
    """Which samples of one batch are kept, and in which slots. Decided on the host."""

    def __init__(self, rows: Indices, slots: Indices, batch_size: int) -> None:
        self.rows, self.slots, self.count = rows, slots, len(rows)
        self.batch_size = batch_size
        self._on_device: dict[torch.device, Sequence[Tensor]] = {
            _HOST: (torch.from_numpy(rows), torch.from_numpy(slots))
        }

    def on(self, device: torch.device) -> Sequence[Tensor]:
        """The rows and the slots."""
        if device not in self._on_device:
            both = torch.stack(tuple(self._on_device[_HOST]))
            self._on_device[device] = both.to(device, non_blocking=device.type == "cuda").unbind()
        return self._on_device[device]

    def pick(self, values: Tensor) -> Tensor:
        """A copy of the kept samples' values, which a later in-place operation cannot reach."""
        return values.index_select(0, self.on(values.device)[0])


class Reservoir:
    """The `capacity` samples with the smallest keys so far, in columns on the device."""

    def __init__(self, capacity: int, seed: int) -> None:
        self.keys: Indices = np.empty(0, dtype=np.int64)
        self.columns: dict[object, Tensor] = {}
        self._capacity, self._seed = capacity, seed

    def admit(self, positions: Indices, batch_size: int) -> Admission:
        held, new = len(self.keys), position_keys(positions, self._seed)
        keys = np.concatenate([self.keys, new])
        if len(keys) <= self._capacity:
            self.keys = keys
            return Admission(np.arange(len(new)), np.arange(held, len(keys)), batch_size)
        leaving = np.sort(np.argpartition(keys, self._capacity - 1)[self._capacity :])
        evicted = leaving.searchsorted(held)
        stays = np.ones(len(new), dtype=bool)
        stays[leaving[evicted:] - held] = False
        rows = stays.nonzero()[0]
        slots = np.concatenate([leaving[:evicted], np.arange(held, self._capacity)])
        self.keys = keys[: self._capacity]
        self.keys[slots] = new[rows]
        return Admission(rows, slots, batch_size)

    def drop(self, column: object) -> None:
        self.columns.pop(column, None)

    def write(self, column: object, admission: Admission, values: Tensor) -> None:
        if column not in self.columns:
            self.columns[column] = new_column(values, self._capacity)
        stored = self.columns[column]
        if stored.shape[1:] != values.shape[1:]:
            raise UnmeasurableError("its size differs between batches")
        # Copying unwraps a tensor that was made under `torch.func.functionalize`.
        values = values.to(stored, copy=not storage_address(values))
        stored[admission.on(stored.device)[1]] = values
