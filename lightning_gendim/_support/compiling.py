"""Running compiled models eagerly, where the monitor must see inside them."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn


class _EagerStance:
    """The stance belongs to the process, so the first thread in sets it and the last resets it."""

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if self._users == 0:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self._users == 0:
                    self._stance.close()


_EAGER = _EagerStance()


@contextmanager
def eager_execution() -> Iterator[None]:
    """A compiled graph would skip the watchers."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes a second
        yield
        return
    with _EAGER.held():
        yield


def is_compiled(model: nn.Module) -> bool:
    """Whether it, one of its parts, or one of their methods has been through `torch.compile`."""
    for module in model.modules():
        methods = [*vars(module).values(), *vars(type(module)).values()]
        if any(
            "_torchdynamo_orig_callable" in getattr(m, "__dict__", ())
            for m in methods
            if callable(m)
        ):
            return True
    return False
