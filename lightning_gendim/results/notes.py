"""Notes as data. Users get their texts, and code reads their codes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

from lightning_gendim._support.faults import Failure, explain


class Code(Enum):
    """What a note is about."""

    NOT_MEASURED = auto()
    """A whole row has no numbers."""
    NO_VALUE = auto()
    """One quantity is None."""
    APPROXIMATE = auto()
    """A number is there, but is less than its name promises."""
    SAMPLES = auto()
    """Which samples count."""
    CHOICE = auto()
    """What an automatic option chose."""
    LOSS = auto()
    """Which loss the labels were taken to be for."""
    LABEL_FREE = auto()
    """Why the labels are not used."""
    LAYERS = auto()
    """Why a layer has no row."""
    EXTRA_PASS = auto()
    """Why the monitor's own forward passes gave nothing."""


@dataclass(frozen=True)
class Note:
    """One remark on a report, or on its row `layer`."""

    code: Code
    text: str
    layer: str | None = None
    warns: bool = False
    """Whether the user is also warned, once for each `topic`."""
    subject: str = ""
    """Tells apart the warnings of one code that are about no layer."""

    @property
    def topic(self) -> tuple[object, ...]:
        if self.layer is not None:
            return (self.layer,)
        return self.code, self.subject

    @property
    def warning(self) -> str:
        if self.layer is None:
            return self.text
        if self.code is Code.NO_VALUE:
            return f"layer {self.layer!r}: {self.text}; if it recurs, leave it out of `layers`"
        return f"layer {self.layer!r}: {self.text}"


def texts(notes: Iterable[Note]) -> tuple[str, ...]:
    """What users see: each text once, in order."""
    return tuple(dict.fromkeys(note.text for note in notes))


T = TypeVar("T")


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise Failure("it is not finite")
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
            foreseen = isinstance(error, Failure)
            self.note(Code.NO_VALUE, f"no {quantity}: {explain(error)}", warns=not foreseen)
            return None

    def number(self, quantity: str, compute: Callable[[], float] | None) -> float | None:
        """As `value`, for a number that must be finite."""
        if compute is None:
            return None
        return self.value(quantity, lambda: finite(compute()))
