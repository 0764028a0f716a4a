"""Calls the model on other batches in the way that the validation step called it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_gendim._support.structures import Path, at, children
from lightning_gendim.tracing.graph import origin_of
from lightning_gendim.tracing.naming import ROOT
from lightning_gendim.tracing.operations import CASTS, RESHAPES
from lightning_gendim.tracing.recorder import Recorder

NEEDS_FORWARD_FN = "pass `forward_fn(module, batch)` that runs the model as the step does"


def default_forward(module: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return module(**batch)
    if isinstance(batch, list | tuple):
        return module(batch[0])
    return module(batch)


@dataclass(frozen=True)
class _FromBatch:
    """An argument that is a tensor of the batch, at most reshaped and cast."""

    path: Path
    dtype: torch.dtype
    sample_shape: tuple[int, ...] | None

    def read(self, batch: Any) -> Tensor:
        tensor: Tensor = at(batch, self.path).to(self.dtype)
        if self.sample_shape is None:
            return tensor
        return tensor.reshape(-1, *self.sample_shape)


Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def describe_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], recorder: Recorder
) -> Arguments | None:
    """The call's arguments in terms of the batch, or None if the step computed one of them."""

    def describe(value: Any) -> Any:
        if not isinstance(value, Tensor):
            if children(value) or not isinstance(value, bool | int | float | str | None):
                raise LookupError
            return value
        node = recorder.node_of(value)
        if node is None:
            raise LookupError
        origin = origin_of(node, RESHAPES | CASTS)
        if origin.source is None or math.prod(origin.shape) != math.prod(node.shape):
            raise LookupError
        if origin.shape == node.shape:
            return _FromBatch(origin.source, node.dtype, None)
        return _FromBatch(origin.source, node.dtype, node.shape[1:])

    try:
        return tuple(map(describe, args)), {key: describe(item) for key, item in kwargs.items()}
    except LookupError:
        return None


@dataclass(frozen=True)
class Replay:
    """The module that the step called, and its arguments if they can be rebuilt."""

    module: str = ROOT
    arguments: Arguments | None = None

    def run(self, modules: Mapping[str, nn.Module], batch: Any) -> None:
        if self.arguments is None:
            default_forward(modules[self.module], batch)
            return

        def read(value: Any) -> Any:
            if isinstance(value, _FromBatch):
                return value.read(batch)
            return value

        args, kwargs = self.arguments
        modules[self.module](*map(read, args), **{key: read(item) for key, item in kwargs.items()})
