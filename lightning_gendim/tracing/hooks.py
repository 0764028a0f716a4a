"""Forward hooks that exist for one batch, and tell observers about each module call."""

import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from lightning_gendim._support.isolation import eager_execution
from lightning_gendim.tracing.naming import CallKey
from lightning_gendim.tracing.recorder import Recorder


@dataclass(eq=False)
class Call:
    """One run of a module: the `occurrence`-th in its batch, from 0."""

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
    """Is told of each watched call."""

    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Before the module runs."""

    def exit(self, call: Call, output: Any) -> Any:
        """After it has run. A result other than None replaces its output."""


class _OpenWatches(threading.local):
    """This thread's watches, oldest first."""

    def __init__(self) -> None:
        self.stack: list[Watch] = []


_open = _OpenWatches()


def close_all_watches() -> None:
    """Newest first, as the wrappers require; no monitor then sees another's extra passes."""
    while _open.stack:
        _open.stack[-1].close()


class Watch:
    """Hooks on `modules`, and `recorder` running, from construction to `close`.

    An observer's fault never reaches the step: `finish` raises it.
    """

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        wrapped: frozenset[str],
        observers: Sequence[Observer],
        recorder: Recorder | None = None,
        in_step: Callable[[], bool] = lambda: True,
    ) -> None:
        self._failure: Exception | None = None
        self._cleanup = ExitStack()
        self._observers, self._in_step = observers, in_step
        self._unrecorded: Callable[[], AbstractContextManager[object]] = nullcontext
        self._running: list[Call] = []
        self._counts: Counter[str] = Counter()
        self._thread: int | None = threading.get_ident()
        _open.stack.append(self)
        self._cleanup.callback(self._forget)
        try:
            self._cleanup.enter_context(eager_execution())
            for name, module in modules.items():
                if name in wrapped:
                    self._wrap(name, module)
                else:
                    self._hook(name, module)
            if recorder is not None:
                self._unrecorded = recorder.deaf
                self._cleanup.enter_context(recorder.recording())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._cleanup.close()

    def finish(self) -> None:
        self.close()
        if self._failure is not None:
            raise self._failure

    def _forget(self) -> None:
        self._thread = None
        _open.stack.remove(self)

    def _hook(self, name: str, module: nn.Module) -> None:
        def before(caller: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if caller is module:  # and not a copy that the step has made
                self.enter(name, module, args, kwargs)

        def after(caller: nn.Module, _: Any, output: Any) -> Any:
            if caller is module:
                return self.exit(name, output)
            return None

        self._cleanup.callback(module.register_forward_pre_hook(before, with_kwargs=True).remove)
        self._cleanup.callback(module.register_forward_hook(after).remove)

    def _wrap(self, name: str, module: nn.Module) -> None:
        attributes = vars(module)
        if "forward" in attributes:
            self._cleanup.callback(attributes.__setitem__, "forward", attributes["forward"])
        else:
            self._cleanup.callback(attributes.pop, "forward", None)
        attributes["forward"] = _WatchedForward(self, name, module)

    def enter(
        self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self._thread != threading.get_ident() or not self._in_step():
            return
        call = Call(name, self._counts[name], module, next(reversed(self._running), None))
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
        with self._unrecorded():
            for observer in self._observers:
                try:
                    answer = message(observer)
                    if answer is not None:
                        replacement = answer
                except Exception as error:
                    self._failure = self._failure or error
        return replacement


class _WatchedForward:
    """Stands in for a module's `forward`, and does what its hooks would."""

    def __init__(self, watch: Watch, name: str, module: nn.Module) -> None:
        self._watch, self._name, self._module = watch, name, module
        self.__wrapped__ = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._watch.enter(self._name, self._module, args, kwargs)
        output = self.__wrapped__(*args, **kwargs)
        replacement = self._watch.exit(self._name, output)
        if replacement is None:
            return output
        return replacement

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model that the step makes gets its own, unwatched `forward`."""
        return getattr, (self._module, "forward")


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """Of the module's `forward`. TorchScript has no Python signature, and so none."""
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):
        return ()
    return _names_after_self(forward)


@functools.lru_cache(maxsize=512)
def _names_after_self(method: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]
