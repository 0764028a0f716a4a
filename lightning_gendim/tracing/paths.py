"""The operations that a step runs, in a form that is cheap enough to compare in every batch.

Spectral constants come from the first batch's graph, and hold for a later batch only if it has
taken the same path.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_gendim._support.structures import KeyPath, leaves, tensors_in
from lightning_gendim.tracing.hooks import Call, Observer
from lightning_gendim.tracing.modes import PausableMode, unrecorded
from lightning_gendim.tracing.modes import are_modes_muted as is_being_traced
from lightning_gendim.tracing.operations import operation_name
from lightning_gendim.tracing.tracer import UNRECORDED

Operation = tuple[Any, ...]
_SCALED_BY_INTEGERS = ("mul", "div", "pow", "add", "sub", "softplus", "leaky_relu", "elu", "celu")
_UNSCALED_BY_TENSORS = ("add", "sub", "to")


class Paths(PausableMode, Observer):
    """Notes operations from the return of a module in `starts` to that of `end`, or else all."""

    def __init__(
        self,
        buffers: Mapping[int, Tensor],
        starts: Collection[str] | None = None,
        end: str | None = None,
        inputs: Any = None,
    ) -> None:
        """`buffers` are the model's, by `id`. With a batch as `inputs`, paths start at it too."""
        super().__init__()
        self._buffers = buffers
        self.operations: list[Operation] = []
        self.returns: dict[Call, int] = {}
        """How many operations there were when each call returned."""
        self.results: dict[Call, dict[KeyPath, int]] = {}
        """And when each tensor that it returned was made: a model may go on to compute its loss."""
        self._starts, self._end = starts, end
        self._is_on = self._is_wanted = False
        self._fused: Call | None = None
        self._activations = WeakIdKeyDictionary()
        for _, tensor in leaves(inputs):
            self._activations[tensor], self._is_wanted = 0, True

    def open(self) -> None:
        self._switch()

    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._fused is None and isinstance(call.module, UNRECORDED):
            self._fused = call
        self._is_wanted |= self._starts is None
        self._switch()

    def exit(self, call: Call, output: Any) -> None:
        self.returns[call] = len(self.operations)
        if self._starts is None or call is self._fused or call.name in self._starts:
            for _, tensor in leaves(output):
                self._activations.setdefault(tensor, len(self.operations))
        if self._starts is None or call.name == self._end:
            count = len(self.operations)
            self.results[call] = {at: self._activations.get(t, count) for at, t in leaves(output)}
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
        if not is_being_traced():
            try:
                with unrecorded():
                    self._note(func, (*args, *kwargs.values()), result)
            except Exception:
                self.operations.append((object(),))  # equals no other path
        return result

    def _note(self, func: Callable[..., Any], arguments: tuple[Any, ...], result: Any) -> None:
        results = tensors_in(result)
        if getattr(func, "__name__", "") == "__setitem__":
            results = tensors_in(arguments[:1])
        # Work on weights alone, such as gathering them or filling a cache, is no part of a path.
        if results and any(map(self._activations.__contains__, tensors_in(arguments))):
            self.operations.append(self._described(func, arguments))
            for tensor in results:
                self._activations[tensor] = len(self.operations)

    def _described(self, func: Callable[..., Any], arguments: tuple[Any, ...]) -> Operation:
        """With its weights and factors. Other integers are mostly sizes, which vary by batch."""
        name = operation_name(func)
        found: list[Any] = [func]
        for argument in arguments:
            if isinstance(argument, Tensor):
                if name not in _UNSCALED_BY_TENSORS and not name.endswith("_as"):
                    found.append(self._identity(argument))
            elif isinstance(argument, float | bool):
                found.append(repr(argument))  # NaN equals itself as text
            elif isinstance(argument, int) and name in _SCALED_BY_INTEGERS:
                found.append(argument)
        return tuple(found)

    def _identity(self, tensor: Tensor) -> Any:
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers:
            return id(tensor)
        if tensor in self._activations:
            # The first batch follows every module's result, also those that are weights.
            return _Anything() if self._starts is None else "activation"
        base = tensor._base
        if isinstance(base, nn.Parameter) or id(base) in self._buffers:
            return id(base), tensor.storage_offset(), tensor.shape, tensor.stride()
        return _Contents(tensor)


def without_data(operation: Operation) -> Operation:
    """For what follows the output, where a tensor that is no weight holds the batch's labels."""
    return tuple(_Anything() if isinstance(part, _Contents) else part for part in operation)


class _Anything:
    """Matches whatever another batch has in its place."""

    def __eq__(self, other: object) -> bool:
        return True


class _Contents:
    """Two checksums of a computed weight. They stay on its device until they are compared."""

    def __init__(self, tensor: Tensor) -> None:
        values = torch.atleast_2d(tensor.detach())
        if not values.is_floating_point():
            values = values.float()
        norms = torch.linalg.vector_norm(values, dim=-1).flatten().float()
        places = torch.arange(1, len(norms) + 1, device=norms.device)
        self._sums = torch.stack([(norms * places).sum(), values.sum().float()])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Contents):
            return NotImplemented
        return torch.equal(self._sums, other._sums)
