"""Follows a fixed sample of each parameter, to tell whether training changes it."""

import math
import statistics
from itertools import count

import torch
from torch import Tensor, nn

from lightning_gendim.results.examples import WeightChange
from lightning_gendim.tracing.naming import clean_name
from lightning_gendim.tracing.tracer import is_sharded

_SAMPLED, _MOST_NAMED = 64, 3


class WeightWatch:
    """Make one when a fit starts."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first = {} if is_sharded(model) else self._samples()

    def _matrices(self) -> dict[str, nn.Parameter]:
        """Biases and gains are few, and start at 0 or 1, so they tell little."""
        found = self._model.named_parameters()
        return {
            name: parameter
            for name, parameter in found
            if type(parameter) is nn.Parameter and parameter.is_floating_point()
            if parameter.ndim > 1 and parameter.numel()
        }

    def _samples(self) -> dict[str, Tensor]:
        matrices = self._matrices()
        parts = [_sample(parameter) for parameter in matrices.values()]
        if not parts:
            return {}
        joined = torch.cat([part.to(parts[0].device, torch.float32) for part in parts]).cpu()
        return dict(zip(matrices, joined.split([len(part) for part in parts]), strict=True))

    def change(self) -> WeightChange | None:
        """None if the weights cannot be followed, as when they are sharded."""
        now = self._samples() if self._first else {}
        names = [
            name
            for name in now
            if name in self._first and now[name].shape == self._first[name].shape
        ]
        if not names:
            return None
        matrices, moves, frozen, stuck = self._matrices(), [], [], []
        for name in names:
            before, after = self._first[name], now[name]
            if not torch.equal(before, after):
                size = float(before.norm())
                if size:  # one that starts at zero has no scale to compare with
                    moves.append(float(((after - before).norm() / size).nan_to_num(1e30, 1e30)))
            elif not matrices[name].requires_grad:
                frozen.append(name)
            elif not _is_a_table(self._model, name):
                stuck.append(name)
        has_moved = len(frozen) + len(stuck) < len(names)
        return WeightChange(
            moved=statistics.median(moves) if moves else (None if has_moved else 0.0),
            matrices=len(names),
            frozen=len(frozen),
            stuck=len(stuck),
            unchanged=tuple(clean_name(name) for name in max(stuck, frozen, key=len)[:_MOST_NAMED]),
        )


def _sample(parameter: Tensor) -> Tensor:
    values = parameter.detach().reshape(-1)
    strides = count(max(1, len(values) // _SAMPLED))
    stride = next(s for s in strides if math.gcd(s, len(values)) == 1)  # or it stays in few columns
    return values[::stride][:_SAMPLED]


def _is_a_table(model: nn.Module, name: str) -> bool:
    """The sampled rows of an embedding may belong to tokens that never occur."""
    return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding | nn.EmbeddingBag)
