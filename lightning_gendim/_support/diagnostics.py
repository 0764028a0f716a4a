"""How the monitor reports trouble without ending a run."""

import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


class GeneralizationWarning(UserWarning):
    """Something could not be measured, or a leak or a collapse was found. Training goes on.

    Each topic warns once in a run. Where warnings are errors, the message goes to the
    `lightning_gendim` logger instead.
    """


class UnmeasurableError(ValueError):
    """A quantity has no trustworthy value; the message is the reason shown to the user."""


@dataclass(frozen=True)
class Failure:
    """Stands in for a result. Unlike an exception it holds no tensors, and can go to any rank."""

    reason: str


def explain(error: Exception) -> str:
    if isinstance(error, UnmeasurableError):
        return str(error)
    first_line = str(error).strip().partition("\n")[0][:300]
    return f"{type(error).__name__}: {first_line}"


class Warner:
    """Warns once for each topic."""

    def __init__(self, silent: bool = False) -> None:
        self._silent = silent
        self._topics: set[Hashable] = set()

    def warn(self, topic: Hashable, message: str) -> None:
        if topic in self._topics or self._silent:
            return
        self._topics.add(topic)
        try:
            warnings.warn(f"lightning_gendim: {message}", GeneralizationWarning, stacklevel=2)
        except GeneralizationWarning:  # `-W error` must not turn a diagnostic into a crash
            logging.getLogger("lightning_gendim").warning(message)

    @contextmanager
    def guard(self, activity: str, remedy: str = "") -> Iterator[None]:
        """Turn any exception into one warning."""
        try:
            yield
        except Exception as error:
            logging.getLogger("lightning_gendim").debug("could not %s", activity, exc_info=True)
            self.warn(activity, f"could not {activity}: {explain(error)}. {remedy}".strip())
