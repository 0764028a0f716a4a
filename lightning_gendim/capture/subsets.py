"""A fixed subset of a loader, read without touching the loader, its workers or its generators."""

import copy
import functools
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_gendim.capture.sampling import position_keys
from lightning_gendim.diagnostics import UnmeasurableError

_WHOLE_DATASET = (SequentialSampler, RandomSampler, DistributedSampler, WeightedRandomSampler)
_SEARCH_DEPTH = 6
_LONGEST_SEARCHED_LIST = 64


def dataset_indices(loader: Any) -> Sequence[int] | None:
    """The indices that a plain map-style loader draws from, over all ranks."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return None
    if type(loader.batch_sampler) is not BatchSampler or not isinstance(loader.dataset, Sized):
        return None
    sampler: Any = loader.batch_sampler.sampler
    # Lightning wraps a custom sampler in a distributed one.
    sampler = getattr(getattr(sampler, "dataset", None), "_sampler", sampler)
    if isinstance(sampler, SubsetRandomSampler):
        return sorted(map(int, sampler.indices))
    return range(len(loader.dataset)) if isinstance(sampler, _WHOLE_DATASET) else None


def sample_count(loader: Any) -> int | None:
    indices = dataset_indices(loader)
    dataset = getattr(loader, "dataset", None) if indices is None else indices
    return len(dataset) if isinstance(dataset, Sized) else None


class FixedSubset:
    """The same samples at every validation."""

    def __init__(self, loader: Iterable[Any], count: int, seed: int) -> None:
        if isinstance(loader, Iterator):
            raise UnmeasurableError("reading an iterator would use it up; pass a loader")
        self.source_size = sample_count(loader)
        self.is_stream = False
        """Whether only the first samples can be taken, and not a draw from all."""
        self._dataset = getattr(loader, "dataset", None)
        indices = dataset_indices(loader)
        if isinstance(loader, DataLoader) and indices is not None:
            keys = position_keys(np.arange(len(indices)), seed)
            chosen = [indices[i] for i in np.sort(np.argsort(keys)[:count]).tolist()]
            size = getattr(loader.batch_sampler, "batch_size", 1)
            batches = [chosen[start : start + size] for start in range(0, len(chosen), size)]
            loader = DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn)
        elif not isinstance(loader, Sequence):
            self.is_stream = True
            loader = _private_copy(loader)
        self._loader = loader

    @contextmanager
    def reading(self) -> Iterator[Iterable[Any]]:
        with _restored_generators(self._dataset):
            yield _private_copy(self._loader) if self.is_stream else self._loader


def _private_copy(loader: Any) -> Any:
    """A loader with its own position and sampler state, and no workers. The data is shared."""
    if not isinstance(loader, DataLoader):
        return _copy_but_share_data(loader)
    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(dataset, IterableDataset):
        return DataLoader(_copy_but_share_data(dataset), loader.batch_size, collate_fn=collate)
    if loader.batch_sampler is None:
        sampler = _copy_but_share_data(loader.sampler)
        return DataLoader(dataset, None, sampler=sampler, collate_fn=collate)
    batches = _copy_but_share_data(loader.batch_sampler)
    return DataLoader(dataset, batch_sampler=batches, collate_fn=collate)


def _copy_but_share_data(value: Any) -> Any:
    shared = {id(part): part for part in _reachable(value) if _is_data(part)}
    return copy.deepcopy(value, shared)


def _is_data(value: Any) -> bool:
    if isinstance(value, IterableDataset):
        return False
    return isinstance(value, Dataset) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 1)


def _reachable(root: Any) -> list[Any]:
    found, level = {id(root): root}, [root]
    for _ in range(_SEARCH_DEPTH):
        parts = [part for value in level for part in _parts(value)]
        level = list({id(part): part for part in parts if id(part) not in found}.values())
        found.update((id(part), part) for part in level)
    return list(found.values())


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return items if len(value) <= _LONGEST_SEARCHED_LIST else ()
    if isinstance(value, type | type(np) | Tensor):
        return ()
    own = list(getattr(value, "__dict__", {}).values())
    return [*own, *value.children()] if isinstance(value, nn.Module) else own


@contextmanager
def _restored_generators(dataset: Any) -> Iterator[None]:
    """Augmentations may own generators; drawing from them would change what training sees."""
    saved: list[tuple[Any, Any]] = []
    for part in _reachable(dataset):
        if isinstance(part, np.random.Generator):
            bits = part.bit_generator
            saved.append((functools.partial(setattr, bits, "state"), bits.state))
        elif isinstance(part, torch.Generator | np.random.RandomState):
            saved.append((part.set_state, part.get_state()))
        elif type(part) is random.Random:
            saved.append((part.setstate, part.getstate()))
    try:
        yield
    finally:
        for restore, state in saved:
            restore(state)
