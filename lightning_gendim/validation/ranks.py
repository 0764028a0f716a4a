"""Sending Python objects between processes, so that a fault on one leaves none waiting.

Every rank must make the same calls. Each call returns on all ranks, or raises on all.
"""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim.validation.link import Link

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that take part."""

    rank: int = 0
    size: int = 1
    link: Link | None = None
    problem: str = ""
    """Why this process is on its own, although there are others."""

    def together(self, activity: str, compute: Callable[[], T]) -> T:
        """The result of `compute`, if it has succeeded on every rank."""
        if self.link is None:
            return compute()
        reason = ""
        try:
            result = compute()
        except Exception as error:
            reason = explain(error) or type(error).__name__
        reasons = self.link.tell(reason)
        if all(reasons):
            raise Failure(reason)
        for rank, told in enumerate(reasons):
            if told:
                raise Failure(f"rank {rank} could not {activity}: {told}")
        return result

    def all_gather(self, value: T) -> list[T]:
        return self.gather(lambda: value, range(self.size))

    def gather(self, make: Callable[[], T], receivers: Sequence[int]) -> list[T]:
        """Every rank's value on the receivers, and nothing elsewhere."""
        if self.link is None:
            return [make()]
        # Nothing is sent until every rank holds all the memory that the transfer needs.
        packed = self.together("pack its data for another rank", lambda: _pack(make()))
        sizes = dict(enumerate(map(int, self.link.tell(str(len(packed))))))
        del sizes[self.rank]
        if self.rank not in receivers:
            sizes.clear()
        incoming = self.together("make room for the other ranks' data", lambda: _room_for(sizes))
        self.link.transfer({rank: packed for rank in receivers if rank != self.rank}, incoming)
        parts = []
        if self.rank in receivers:
            parts = [incoming.get(rank, packed) for rank in range(self.size)]
        return self.together("unpack the other ranks' data", lambda: list(map(_unpack, parts)))


class _HostPickler(pickle.Pickler):
    """A device's tensor would be unpickled onto the sender's device, by every receiver."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.device.type != "cpu":
            return value.detach().cpu().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _pack(value: object) -> memoryview:
    stream = io.BytesIO()
    _HostPickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getbuffer()


def _room_for(sizes: dict[int, int]) -> dict[int, memoryview]:
    return {rank: memoryview(bytearray(size)) for rank, size in sizes.items()}


def _unpack(packed: memoryview) -> Any:
    return pickle.loads(packed)
