"""A torch function mode that can pause in the middle of a step."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode

_PLAIN_CALL = nn.Module.__call__


class PausableMode(TorchFunctionMode):
    """Joins and leaves torch's stack of modes in any order with other modes."""

    def __init__(self) -> None:
        super().__init__()
        self._position: int | None = None

    def start(self) -> None:
        """Join the stack, where `stop` left it."""
        above = []
        if self._position is not None:
            depth = torch._C._len_torch_function_stack()
            above = [_pop_mode() for _ in range(depth - self._position)]
        for mode in (self, *reversed(above)):
            _push_mode(mode)

    def stop(self) -> None:
        """Leave the stack. Another mode, such as a second monitor's, may lie above this one."""
        modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
        for position, mode in enumerate(modes):
            if mode is self:
                self._position = position
            else:
                _push_mode(mode)

    @contextmanager
    def recording(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()


def unrecorded() -> AbstractContextManager[object]:
    """Hides the monitor's own operations from every mode, and spares them the cost."""
    context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return context


def is_being_traced() -> bool:
    """Whether torch runs the model only to export, trace or compile it."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return True
    return nn.Module.__call__ is not _PLAIN_CALL  # as `torch.fx` patches it
