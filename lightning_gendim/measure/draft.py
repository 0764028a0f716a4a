"""A row while it is being measured: each value is tried on its own."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning_gendim._support.diagnostics import UnmeasurableError, explain


@dataclass
class Draft:
    name: str
    values: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    fault: str = ""
    """What went wrong, if it deserves a warning."""
    score: float | None = None
    _waiting: list[tuple[str, Callable[[], None]]] = field(default_factory=list)

    @contextmanager
    def attempt(self, quantity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.notes.append(f"no {quantity}: {explain(error)}")
            if not isinstance(error, UnmeasurableError):
                self.fault = (
                    self.fault or f"{self.notes[-1]}; if it recurs, leave it out of `layers`"
                )

    def fail(self, reason: str) -> None:
        self.notes.append(f"not measured: {reason}")
        self.fault = self.notes[-1]

    def set(self, quantity: str, value: float) -> None:
        if not math.isfinite(value):
            raise UnmeasurableError("it is not finite")
        self.values[quantity] = float(value)

    def later(self, quantity: str, finish: Callable[[], None]) -> None:
        """For a value that waits for transport problems, which are solved together."""
        self._waiting.append((quantity, finish))

    def settle(self) -> None:
        for quantity, finish in self._waiting:
            with self.attempt(quantity):
                finish()
        self._waiting.clear()
