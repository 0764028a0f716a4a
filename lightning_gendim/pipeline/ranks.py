"""Sending Python objects between processes. Unlike tensors, they may differ in shape."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that take part."""

    rank: int = 0
    size: int = 1

    def all_gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather(self, value: T, receiver: int) -> list[T]:
        """Every rank's value on the receiver, and nothing elsewhere."""
        if self.rank != receiver:
            dist.gather_object(value, dst=receiver)
            return []
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values, dst=receiver)
        return values
