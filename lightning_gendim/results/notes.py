"""The notes of a report, and `Attempts`, which writes one for each value that fails.

Users get a note's text. Code reads its `Code`, and never the text.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ParamSpec, TypeVar

from lightning_gendim._support.faults import Failure, UnexpectedFailure, attempt

T = TypeVar("T")
P = ParamSpec("P")
NO_ERROR = "could not compute the error, so nothing is certified"


class Code(Enum):
    """What a note is about."""

    NOT_MEASURED = auto()
    """A whole layer has no numbers."""
    NO_VALUE = auto()
    """One quantity is None."""
    APPROXIMATE = auto()
    """A number is an approximation or a heuristic."""
    SAMPLES = auto()
    """Which samples count."""
    CHOICE = auto()
    """What an automatic option chose."""
    LOSS = auto()
    """Which loss the labels were taken to be for."""
    LABEL_FREE = auto()
    """Why the labels are not used."""
    LAYERS = auto()
    """Why a layer is not in the report."""
    EXTRA_PASS = auto()
    """Why the monitor's own forward passes gave nothing."""
    STEP_BUG = auto()
    """A mistake in the user's step. The note's `subject` says which."""


@dataclass(frozen=True)
class Note:
    """One remark on a report, or on one of its layers."""

    code: Code
    text: str
    layer: str | None = None
    warns: bool = False
    """Whether the user is also warned, once for each `topic`."""
    subject: str = ""
    """Separates warnings that have the same code and no layer, so that each is given."""

    @property
    def topic(self) -> tuple[object, ...]:
        if self.layer is not None:
            return (self.layer,)
        return self.code, self.subject

    @property
    def is_about_the_method(self) -> bool:
        """Whether it only says how the monitor measured, and nothing about the user's run."""
        methods = (Code.CHOICE, Code.LOSS, Code.APPROXIMATE, Code.NO_VALUE)
        return self.code in methods and not self.warns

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


def finite(value: float) -> float:
    if not math.isfinite(value):
        raise Failure("it is not finite")
    return float(value)


class Attempts:
    """The notes of one layer, or of the whole model, with one for each value that failed."""

    def __init__(self, layer: str | None = None) -> None:
        self._layer = layer
        self._notes: list[Note] = []

    @property
    def notes(self) -> tuple[Note, ...]:
        return tuple(self._notes)

    def note(self, code: Code, text: str, *, warns: bool = False) -> None:
        self._notes.append(Note(code, text, self._layer, warns, text))

    def value(
        self, quantity: str, compute: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T | None:
        """The result of the call, or None and a note. Only an unexpected failure also warns."""
        result = attempt(compute, *args, **kwargs)
        if not isinstance(result, Failure):
            return result
        warns = isinstance(result, UnexpectedFailure)
        self.note(Code.NO_VALUE, f"no {quantity}: {result.reason}", warns=warns)
        return None

    def number(
        self, quantity: str, compute: Callable[P, float], *args: P.args, **kwargs: P.kwargs
    ) -> float | None:
        """As `value`, for a number that must be finite."""
        return self.value(quantity, lambda: finite(compute(*args, **kwargs)))
