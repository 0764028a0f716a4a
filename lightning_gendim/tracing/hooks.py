"""Forward hooks that exist for one batch, and tell observers about each module call."""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from lightning_gendim._support.isolation import eager_execution
from lightning_gendim.tracing.naming import ROOT, CallKey


@dataclass(eq=False)
class Call:
    name: str
    occurrence: int
    module: nn.Module = field(repr=False)
    parent: "Call | None" = field(repr=False)
    """The nearest watched call that this one runs inside."""

    @property
    def key(self) -> CallKey:
        return self.name, self.occurrence

    def enclosing(self) -> Iterator["Call"]:
        """This call, then each one around it."""
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


class Observer:
    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the module runs."""

    def exit(self, call: Call, output: Any) -> Any:
        """After it has run. A result other than None replaces its output."""


class _OpenWatches(threading.local):
    def __init__(self) -> None:
        self.stack: list[Watch] = []


_open = _OpenWatches()


def close_all_watches() -> None:
    """Newest first, as the wrappers require; no monitor then sees another's extra passes."""
    while _open.stack:
        _open.stack[-1].close()


class Watch:
    """Hooks on `modules`, from construction to `close`. An observer's fault stays in `failure`."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        wrapped: frozenset[str],
        observers: Sequence[Observer],
        quiet: Callable[[], AbstractContextManager[None]] = nullcontext,
        in_step: Callable[[], bool] = lambda: True,
    ) -> None:
        self.failure: Exception | None = None
        self.cleanup = ExitStack()
        self._observers, self._quiet, self._in_step = observers, quiet, in_step
        self._running: list[Call] = []
        self._counts: Counter[str] = Counter()
        self._thread: int | None = threading.get_ident()
        _open.stack.append(self)
        self.cleanup.callback(self._forget)
        try:
            self.cleanup.enter_context(eager_execution())
            for name, module in modules.items():
                (self._wrap if name in wrapped else self._hook)(name, module)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.cleanup.close()

    def _forget(self) -> None:
        self._thread = None
        _open.stack.remove(self)

    def _hook(self, name: str, module: nn.Module) -> None:
        def before(caller: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if caller is module:  # and not a copy that the step has made
                self.enter(name, module, args, kwargs)

        def after(caller: nn.Module, _: Any, output: Any) -> Any:
            return self.exit(name, output) if caller is module else None

        self.cleanup.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        self.cleanup.callback(module.register_forward_hook(after).remove)

    def _wrap(self, name: str, module: nn.Module) -> None:
        attributes = vars(module)
        if "forward" in attributes:
            self.cleanup.callback(attributes.__setitem__, "forward", attributes["forward"])
        else:
            self.cleanup.callback(attributes.pop, "forward", None)
        attributes["forward"] = _WatchedForward(self, name, module)

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._thread != threading.get_ident() or not self._in_step():
            return
        call = Call(name, self._counts[name], module, self._running[-1] if self._running else None)
        self._counts[name] += 1
        self._running.append(call)
        self._tell(lambda observer: observer.enter(call, args, kwargs))

    def exit(self, name: str, output: Any) -> Any:
        # Calls above it on the stack ended in an exception that the model caught.
        while self._thread == threading.get_ident() and self._running:
            call = self._running.pop()
            if call.name == name:
                return self._tell(lambda observer: observer.exit(call, output))  # noqa: B023
        return None

    def _tell(self, message: Callable[[Observer], Any]) -> Any:
        replacement = None
        with self._quiet():
            for observer in self._observers:
                try:
                    answer = message(observer)
                    replacement = replacement if answer is None else answer
                except Exception as error:
                    self.failure = self.failure or error
        return replacement


class _WatchedForward:
    def __init__(self, watch: Watch, name: str, module: nn.Module) -> None:
        self._watch, self._name, self._module = watch, name, module
        self.__wrapped__ = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.enter(self._name, self._module, args, kwargs)
        output = self.__wrapped__(*args, **kwargs)
        replacement = self._watch.exit(self._name, output)
        return output if replacement is None else replacement

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that the step makes gets its own, unwatched `forward`."""
        return getattr, (self._module, "forward")


def needing_a_wrapper(modules: Mapping[str, nn.Module]) -> frozenset[str]:
    """The modules whose `forward` is wrapped, because a registered hook would not do.

    `self.forward(x)` and `self.net.forward(x)` skip hooks, DDP routes the whole step through the
    root's, and any hook switches off an encoder layer's fused kernel, which changes its rounding.
    """
    fused = {
        id(inner)
        for module in modules.values()
        if isinstance(module, nn.TransformerEncoderLayer | torch.jit.ScriptModule)
        for inner in module.modules()
    }
    return frozenset(
        name
        for name, module in modules.items()
        if name == ROOT
        or id(module) in fused
        or ("." not in name and any(True for _ in module.children()))
    )


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """Of the module's `forward`. TorchScript has no Python signature, and so none."""
    forward = inspect.getattr_static(type(module), "forward")
    return _names_after_self(forward) if inspect.isfunction(forward) else ()


@functools.lru_cache(maxsize=512)
def _names_after_self(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]
