"""Lets one class serve both of Lightning's packages, each of which has its own base classes."""

import sys
from typing import Any


def legacy_bases(name: str) -> tuple[type, ...]:
    """That class of `pytorch_lightning`, if it is in use. Importing it for everyone is slow."""
    found = getattr(sys.modules.get("pytorch_lightning.callbacks"), name, None)
    return () if found is None else (found,)


def with_bases(kind: type[Any], bases: tuple[type, ...]) -> type[Any]:
    """`kind`, or a subclass of it that has these bases too, and is pickled as `kind`."""
    missing = tuple(base for base in bases if not issubclass(kind, base))
    if not missing:
        return kind

    def pickled_as_the_original(self: Any) -> tuple[Any, ...]:
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return object.__new__, (kind,), state

    members = {"__module__": kind.__module__, "__reduce__": pickled_as_the_original}
    return type(kind.__name__, (kind, *missing), members)
