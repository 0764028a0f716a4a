"""A probe's copy of the model, without the weights that are only used after the cut."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_gendim._support.faults import attempt
from lightning_gendim._support.snapshot import reachable
from lightning_gendim._support.structures import tensors_in


def copied(module: nn.Module) -> nn.Module:
    """`deepcopy` refuses a tensor that is the result of an operation, as a cached weight is."""
    held = reachable(module, through_code=False)
    results = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    return copy.deepcopy(module, results)


class _Reads(TorchFunctionMode):
    """Notes which tensors go into any operation, or are asked for their type or shape."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.ids.update(map(id, tensors_in([*args, *kwargs.values()])))
        return func(*args, **kwargs)


def late_weights(
    model: nn.Module, to_the_cut: Callable[[], object], to_the_end: Callable[[], object]
) -> tuple[str, ...]:
    """The names of the parameters and buffers that only the second of two runs of `model` reads.

    Those that neither reads are not among them, since another input may be routed through them.
    """
    with _Reads() as early:
        attempt(to_the_cut)
    with _Reads() as whole:
        attempt(to_the_end)
    late_ids, names = whole.ids - early.ids, list[str]()
    for path, module in model.named_modules():
        own = dict(module.named_parameters(path, recurse=False, remove_duplicate=False))
        tensors = own | dict(module.named_buffers(path, recurse=False, remove_duplicate=False))
        ids = set(map(id, tensors.values()))
        is_all_late = ids & late_ids and not ids & early.ids  # also what only training reads
        names += [name for name, t in tensors.items() if is_all_late or id(t) in late_ids]
    return tuple(names)


def drop(model: nn.Module, names: Iterable[str]) -> None:
    """Leave an empty tensor in each place, on which any use fails. None would pass for no bias."""
    for name in names:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        empty = torch.empty(0, dtype=getattr(module, attribute).dtype)
        delattr(module, attribute)
        setattr(module, attribute, empty)
