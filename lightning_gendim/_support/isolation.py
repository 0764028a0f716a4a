"""Keeping the monitor's own work from changing the state of a run."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def private_randomness(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators, and put them back afterwards, also after an exception."""
    accelerator = None if device.type == "cpu" else getattr(torch, device.type, None)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    device_state = accelerator.get_rng_state(device) if accelerator else None
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if accelerator:
            accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
        if accelerator:
            accelerator.set_rng_state(device_state, device)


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
            (container.extend if isinstance(container, list) else container.update)(before)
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
