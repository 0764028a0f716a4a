"""Notes as data. Users get their texts, and code reads their codes."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto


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
