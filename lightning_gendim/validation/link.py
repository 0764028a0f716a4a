"""Moves bytes between processes, through host memory alone."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch

Buffer = bytearray | memoryview
_MESSAGE_BYTES = 512


class Link:
    """A gloo group that carries nothing but the monitor's data."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        self._group, self._timeout = group, timeout
        # Made now, so that a rank that is out of memory can still say so.
        self._messages = [bytearray(_MESSAGE_BYTES) for _ in range(group.size())]

    def tell(self, text: str) -> list[str]:
        """Every rank's short text. Every rank must call this."""
        others = dict(enumerate(self._messages))
        own = others.pop(self._group.rank())
        own[:] = text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        self.transfer(dict.fromkeys(others, own), others)
        return [message.decode(errors="ignore").rstrip() for message in self._messages]

    def transfer(self, outgoing: Mapping[int, Buffer], incoming: Mapping[int, Buffer]) -> None:
        """Unlike gloo's collectives, sending and receiving make no buffers of their own."""
        pending = [
            start([torch.frombuffer(buffer, dtype=torch.uint8)], rank, 0)
            for start, buffers in ((self._group.recv, incoming), (self._group.send, outgoing))
            for rank, buffer in buffers.items()
        ]
        for work in pending:
            work.wait(self._timeout)
