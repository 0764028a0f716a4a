"""Puts a watcher around a module's calls, in a way that no copy or export of it can see.

A registered hook would be copied, pickled and scripted with the module, and would switch off an
encoder layer's fused kernel. A stand-in takes the slot that `Module.compile` uses, and the module
leaves it out of its own state.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.jit._recursive import ignored_attributes
from torch.nn.utils.parametrize import is_parametrized

CALL, FORWARD, _STATE = "_compiled_call_impl", "forward", "__getstate__"
_ABSENT: Any = object()

# TorchScript would try to compile the slot's annotation.
ignored_attributes.append(CALL)

Watcher = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class StandIn:
    """Is the module's attribute `slot` until `remove`, and passes each call to `watcher`."""

    def __init__(self, module: nn.Module, slot: str, watcher: Watcher) -> None:
        self._module, self._slot = module, slot
        self._watcher: Watcher | None = watcher
        self._replaced = vars(module).get(slot, _ABSENT)
        self.__wrapped__ = getattr(module, slot) or module._call_impl
        vars(module)[slot] = self

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._watcher is None:  # someone has held on to it
            return self.__wrapped__(*args, **kwargs)
        return self._watcher(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript reads a method's source and its globals, and asks what it is first."""
        kind: type = self.__wrapped__.__class__
        return kind

    def __reduce__(self) -> tuple[Any, ...]:
        """For a module that copies its attributes itself, without asking for its state."""
        if self._slot == CALL:
            return type(None), ()
        return getattr, (self._module, self._slot)

    def remove(self) -> None:
        self._watcher, attributes = None, vars(self._module)
        value = attributes.get(self._slot, _ABSENT)
        while isinstance(value, StandIn) and value._watcher is None:
            value = value._replaced
        _put(attributes, self._slot, value)


def _put(attributes: dict[str, Any], slot: str, value: Any) -> None:
    if value is _ABSENT:
        attributes.pop(slot, None)
    else:
        attributes[slot] = value


def _state_without_stand_ins(getstate: Callable[..., Any], *_: Any) -> Any:
    state = getstate()
    if not isinstance(state, dict):
        return state
    state = state.copy()
    for slot in (CALL, FORWARD, _STATE):
        while isinstance(state.get(slot), StandIn):
            _put(state, slot, state[slot]._replaced)
    return state


def stand_ins(module: nn.Module, slot: str, watcher: Watcher) -> list[StandIn]:
    found = [StandIn(module, slot, watcher)]
    # The usual `__getstate__` drops CALL itself. That of a parametrized module only raises.
    has_own_state = type(module).__getstate__ is not nn.Module.__getstate__
    if slot != CALL or (has_own_state and not is_parametrized(module)):
        found.append(StandIn(module, _STATE, _state_without_stand_ins))
    return found
