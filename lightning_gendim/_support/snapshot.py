"""Undoes what the monitor's own passes do to any object that a model or a data set holds.

One walk finds the objects. Each one that has contents or a random state gets them back.
"""

import functools
import itertools
import logging
import operator
import queue
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_MOST_OBJECTS = 200_000
_LONGEST_SEARCHED = 1024
"""The items of a longer container are data."""
_MOST_COPIED_VALUES = 2**24
_PROBES = np.random.default_rng(0).random(4096)
_CONTAINERS = (list, dict, set, deque, bytearray)
_NOT_SEARCHED = (type, ModuleType, Tensor, np.ndarray, str, bytes, int, float)
_SHARED_WITH_THREADS = (logging.Logger, logging.Handler, queue.Queue, threading.Thread)
_OF_THE_FRAMEWORK = ("Trainer", "Fabric", "Logger", "Optimizer", "SummaryWriter")

Undo = Callable[[], object]


def reachable(root: Any, *, through_code: bool, skipped: tuple[type, ...] = ()) -> list[Any]:
    """`root` and what it holds, nearest first; `through_code`, also what its functions use."""
    found, pending = {id(root): root}, deque([root])
    while pending and len(found) < _MOST_OBJECTS:
        for part in _parts(pending.popleft(), through_code):
            if (
                id(part) not in found
                and not isinstance(part, skipped)
                and not _is_shared(type(part))
            ):
                found[id(part)] = part
                pending.append(part)
    return list(found.values())


def _is_shared(kind: type) -> bool:
    """The run itself goes on changing these."""
    is_the_frameworks = any(base.__name__ in _OF_THE_FRAMEWORK for base in kind.__mro__)
    return is_the_frameworks or issubclass(kind, _SHARED_WITH_THREADS)


def _parts(value: Any, through_code: bool) -> Iterable[Any]:
    if isinstance(value, _NOT_SEARCHED):
        return ()
    if isinstance(value, dict | list | tuple | set | deque) and len(value) > _LONGEST_SEARCHED:
        return ()
    if isinstance(value, dict):
        return list(dict.values(value))
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if isinstance(value, FunctionType):
        return _used_by(value, through_code)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    parts = [getattr(value, "__dict__", None), *_slots_of(value).values()]
    if through_code:
        parts += [vars(type(value)).get(name) for name in ("__getitem__", "__call__", "forward")]
    return parts


def _used_by(function: FunctionType, through_code: bool) -> list[Any]:
    """A function's closure, and the globals that it names, but for others' containers."""
    used = []
    if through_code:
        named = [function.__globals__.get(name) for name in function.__code__.co_names]
        used += [value for value in named if not isinstance(value, _CONTAINERS)]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not yet assigned
            used.append(cell.cell_contents)
    return used


def _slots_of(value: Any) -> dict[str, Any]:
    names = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {n: getattr(value, n) for n in names if not n.startswith("__") and hasattr(value, n)}


@contextmanager
def restored(objects: list[Any]) -> Iterator[None]:
    """Give a data set's containers their contents back, and its generators their states.

    Its arrays are too large to copy. If one is written to, the containers are left too: they may
    record which samples have been prepared in place.
    """
    marks = list(map(_mark_of_writes, objects))
    changes = list(map(_undo_changes, objects))

    def undo_changes() -> None:
        if marks == list(map(_mark_of_writes, objects)):
            _run_all(changes)

    with _undone([*map(_undo_draws, objects), undo_changes]):
        yield


def _mark_of_writes(value: Any) -> object:
    if isinstance(value, Tensor) and not value.is_inference():
        return value._version
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size:
        places = (_PROBES[: 4 * value.size] * value.size).astype(np.int64)
        return np.asarray(value).flat[places].tobytes()
    return None


@contextmanager
def preserved_state(model: nn.Module) -> Iterator[None]:
    """Restore all that a model holds: containers, generators, and tensors that are not trained."""
    objects = reachable(model, through_code=False, skipped=(Dataset, DataLoader))
    # A look-up rescales the rows of an embedding with `max_norm`.
    renormed = [m.weight for m in model.modules() if isinstance(m, nn.Embedding) and m.max_norm]
    arrays = {id(tensor): tensor for tensor in (*model.buffers(), *renormed, *_frozen(model))}
    arrays.update((id(value), value) for value in objects if _is_a_small_array(value))
    undos = [*map(_undo_changes, objects), *map(_undo_draws, objects)]
    with _undone([*undos, *map(_undo_writes, arrays.values())]):
        yield


def _frozen(model: nn.Module) -> list[nn.Parameter]:
    """`forward` may update these, as a codebook's. The smallest, so that no backbone is copied."""
    frozen = [p for p in model.parameters() if type(p) is nn.Parameter and not p.requires_grad]
    frozen.sort(key=Tensor.numel)
    totals = itertools.accumulate(map(Tensor.numel, frozen))
    return [p for p, total in zip(frozen, totals, strict=True) if total <= _MOST_COPIED_VALUES]


def _is_a_small_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.size <= _MOST_COPIED_VALUES
    is_state = isinstance(value, Tensor) and not isinstance(value, nn.Parameter)
    return is_state and not value.is_nested and value.numel() <= _MOST_COPIED_VALUES


@contextmanager
def _undone(undos: list[Undo | None]) -> Iterator[None]:
    try:
        yield
    finally:
        _run_all(undos)


def _run_all(undos: list[Undo | None]) -> None:
    """Also those after one that fails."""
    with ExitStack() as stack:
        for undo in filter(None, reversed(undos)):
            stack.callback(undo)


def _undo_draws(value: Any) -> Undo | None:
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, torch.Generator | np.random.RandomState):
        state: Any = value.get_state()
        return functools.partial(value.set_state, state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    return None


def _undo_changes(value: Any) -> Undo | None:
    if isinstance(value, _CONTAINERS):
        return functools.partial(_refill, value, _contents(value))
    if slots := _slots_of(value):
        return functools.partial(_reset_slots, value, slots)
    return None


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for item in container.items() for part in item]
    return list(container)


def _refill(container: Any, before: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(before[::2], before[1::2], strict=True):
            container[key] = item
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _reset_slots(value: Any, before: dict[str, Any]) -> None:
    for name, item in before.items():
        if getattr(value, name, None) is not item:
            object.__setattr__(value, name, item)


def _undo_writes(array: Any) -> Undo:
    if isinstance(array, np.ndarray):
        return functools.partial(np.copyto, array, array.copy())
    if array.layout != torch.strided or array.is_meta:
        return lambda: None
    return functools.partial(_rewrite, array, array.detach().clone())


def _rewrite(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape != before.shape:  # a quantization observer resizes its statistics
        tensor.data = before
    elif not (torch.equal(tensor, before) or _differ_only_by_nan(tensor, before)):
        with torch.inference_mode(tensor.is_inference()):
            tensor.detach().copy_(before)


def _differ_only_by_nan(tensor: Tensor, before: Tensor) -> bool:
    return tensor.is_floating_point() and torch.allclose(tensor, before, 0, 0, equal_nan=True)
