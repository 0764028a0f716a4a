"""Keeping the monitor's own work from changing the state of a run."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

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
    """Undo what extra forward passes do to buffers and attributes (counters, hidden states)."""
    namespaces = [
        (namespace, dict(namespace))
        for module in model.modules()
        for namespace in (vars(module), module._buffers)
    ]
    buffers = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for namespace, before in namespaces:
            namespace.clear()
            namespace.update(before)
        for buffer, values in buffers:
            if buffer.layout == torch.strided and not torch.equal(buffer, values):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.detach().copy_(values)


@contextmanager
def eager_execution() -> Iterator[None]:
    """Run compiled modules eagerly: a hook added after tracing would otherwise never fire."""
    if "torch._dynamo" not in sys.modules:  # nothing is compiled, and the import takes a second
        yield
        return
    with torch.compiler.set_stance("force_eager"):
        yield
