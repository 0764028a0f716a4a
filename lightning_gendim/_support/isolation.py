"""Keeping the monitor's own work from changing the state of a run."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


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


@contextmanager
def preserved_state(model: nn.Module) -> Iterator[None]:
    """Undo what extra forward passes do to buffers and attributes (counters, metrics, caches)."""
    modules = list(model.modules())
    values = [value for module in modules for value in vars(module).values()]
    containers: list[Any] = [*map(vars, modules), *(v for v in values if type(v) in (list, dict))]
    contents = [container.copy() for container in containers]
    # A look-up rescales the rows of an embedding with `max_norm`.
    renormed = [m.weight for m in modules if isinstance(m, nn.Embedding) and m.max_norm]
    tensors = [*model.buffers(), *renormed, *(v for v in values if isinstance(v, torch.Tensor))]
    saved = [(t, t.detach().clone()) for t in tensors if t.layout == torch.strided]
    try:
        yield
    finally:
        for container, before in zip(containers, contents, strict=True):
            container.clear()
            if isinstance(container, list):
                container.extend(before)
            else:
                container.update(before)
        for tensor, before in saved:
            if not torch.equal(tensor, before):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(before)


@contextmanager
def eager_execution() -> Iterator[None]:
    """Run compiled modules eagerly: a hook added after tracing would otherwise never fire."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes a second
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield
