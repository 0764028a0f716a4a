"""Keeping the monitor's own work from changing the state of a run."""

import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import nn

from lightning_gendim._support import private


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards, also after an exception."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        if device.type != "cpu" and hasattr(torch, device.type):
            restore.enter_context(torch.random.fork_rng([device], device_type=device.type))
            state = torch.Generator(device).manual_seed(seed).get_state()
            getattr(torch, device.type).set_rng_state(state, device)
        else:  # by default `fork_rng` would initialise every GPU
            restore.enter_context(torch.random.fork_rng([], device_type="cpu"))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would seed every GPU too
        yield


def random_state(device: torch.device) -> list[bytes]:
    """The states of torch's generators on the host and on `device`."""
    states = [torch.get_rng_state()]
    if device.type != "cpu" and hasattr(torch, device.type):
        states.append(getattr(torch, device.type).get_rng_state(device))
    return [state.numpy().tobytes() for state in states]


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Run in eval mode, then give each module its own mode back."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # Parents come first, so each module ends in its own mode, and overrides of train() run.
        for module, training in modes:
            if module.training != training:
                module.train(training)


class _EagerStance:
    """The compiler's stance is global: the first thread to enter sets it, the last resets it."""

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
    """Run compiled modules eagerly, because a compiled graph would skip the watchers."""
    if not private.compiler_may_be_loaded():
        yield
        return
    with _EAGER.held():
        yield


def is_compiled(model: nn.Module) -> bool:
    """Whether it, one of its parts, or one of their methods has been through `torch.compile`."""
    for module in model.modules():
        methods = [*vars(module).values(), *vars(type(module)).values()]
        if any(map(private.is_compiled_function, filter(callable, methods))):
            return True
    return False
