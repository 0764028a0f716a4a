"""Tries each value on its own, so that a fault costs that value alone."""

import math
from collections.abc import Callable
from typing import TypeVar

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim.results.notes import Code, Note

T = TypeVar("T")


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise UnmeasurableError("it is not finite")
    return float(value)


class Attempts:
    """The notes of one row, or of the whole model, with one for each value that failed."""

    def __init__(self, layer: str | None = None) -> None:
        self._layer = layer
        self._notes: list[Note] = []

    @property
    def notes(self) -> tuple[Note, ...]:
        return tuple(self._notes)

    def note(self, code: Code, text: str, *, warns: bool = False) -> None:
        self._notes.append(Note(code, text, self._layer, warns, text))

    def value(self, quantity: str, compute: Callable[[], T] | None) -> T | None:
        """The result of `compute`, or None if it fails. Only an unforeseen fault warns."""
        if compute is None:
            return None
        try:
            return compute()
        except Exception as error:
            foreseen = isinstance(error, UnmeasurableError)
            self.note(Code.NO_VALUE, f"no {quantity}: {explain(error)}", warns=not foreseen)
            return None

    def number(self, quantity: str, compute: Callable[[], float] | None) -> float | None:
        """As `value`, for a number that must be finite."""
        if compute is None:
            return None
        return self.value(quantity, lambda: finite(compute()))
