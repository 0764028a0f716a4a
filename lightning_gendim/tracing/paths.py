"""The operations that a step runs, in a form that is cheap enough to compare in every batch.

Spectral constants come from the first batch's graph, and hold for a later batch only if it has
taken the same path.
"""

from collections.abc import Callable, Collection
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gendim._support.structures import leaves, tensors_in
from lightning_gendim.tracing.hooks import Call, Observer
from lightning_gendim.tracing.modes import PausableMode, is_being_traced
from lightning_gendim.tracing.operations import operation_name
from lightning_gendim.tracing.tracer import UNRECORDED

Operation = tuple[Any, ...]
_SCALED_BY_INTEGERS = ("mul", "div", "pow", "add", "sub")


class Paths(PausableMode, Observer):
    """Notes operations from the return of a module in `starts` to that of `end`, or else all."""

    def __init__(self, starts: Collection[str] | None = None, end: str | None = None) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.returns: dict[Call, int] = {}
        """How many operations there were when each call returned."""
        self._starts, self._end = starts, end
        self._is_on = self._is_wanted = False
        self._fused: Call | None = None
        self._activations = WeakIdKeyDictionary()

    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._fused is None and isinstance(call.module, UNRECORDED):
            self._fused = call
        self._is_wanted |= self._starts is None
        self._switch()

    def exit(self, call: Call, output: Any) -> None:
        self.returns[call] = len(self.operations)
        if self._starts is None or call is self._fused or call.name in self._starts:
            for _, tensor in leaves(output):
                self._activations[tensor] = True
        if call is self._fused:
            self._fused = None
        if self._starts is not None and call.name in self._starts:
            self._is_wanted = True
        if call.name == self._end:
            self._is_wanted = False
        self._switch()

    def close(self) -> None:
        self._is_wanted = False
        self._switch()

    def _switch(self) -> None:
        is_on = self._is_wanted and self._fused is None
        if is_on and not self._is_on:
            self.start()
        elif self._is_on and not is_on:
            self.stop()
        self._is_on = is_on

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        results = tensors_in(result)
        if getattr(func, "__name__", "") == "__setitem__":
            results = tensors_in(args[:1])
        # Work on weights alone, such as gathering them or filling a cache, is no part of a path.
        is_on_the_path = results and any(map(self._activations.__contains__, tensors_in(arguments)))
        if is_on_the_path and not is_being_traced():
            self.operations.append(_described(func, arguments))
            for tensor in results:
                self._activations[tensor] = True
        return result


def _described(func: Callable[..., Any], arguments: tuple[Any, ...]) -> Operation:
    """With its weights and factors. Other integers are mostly sizes, which vary with the batch."""
    found: list[Any] = [func]
    for argument in arguments:
        if isinstance(argument, nn.Parameter):
            found.append(id(argument))
        elif isinstance(argument, float | bool):
            found.append(repr(argument))  # NaN equals itself as text
        elif isinstance(argument, int) and operation_name(func) in _SCALED_BY_INTEGERS:
            found.append(argument)
    return tuple(found)
