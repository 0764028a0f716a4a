"""Finds out whether every rank takes part in a validation, without a collective call.

Lightning skips all validation hooks on a rank whose loader is empty, so the others would wait
for it for ever.
"""

import contextlib
from datetime import timedelta
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch.distributed as dist

from lightning_gendim.validation.ranks import Ranks

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

PATIENCE = timedelta(seconds=20)
_MOST_MISSES = 3
_calls: WeakKeyDictionary[object, int] = WeakKeyDictionary()


class Attendance:
    """The ranks of one `fit`, `validate` or `test`. Every rank must make one, in `setup`."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._misses, self._name = ranks, 0, ""
        if ranks.size > 1:  # the store keeps the answers of earlier calls
            world = dist.group.WORLD
            _calls[world] = _calls.get(world, 0) + 1
            self._name = f"call/{_calls[world]}"

    def present(self, trainer: "Trainer", module: "LightningModule", validation: int) -> Ranks:
        """All ranks, or this one alone. One that keeps missing is no longer waited for."""
        if self._ranks.size == 1 or not may_have_absent_ranks(trainer, module):
            return self._ranks
        if self._misses < _MOST_MISSES:
            self._misses += 1
            if everyone_is_present(self._ranks, f"{self._name}/{validation}"):
                self._misses = 0
                return self._ranks
        return Ranks()


def may_have_absent_ranks(trainer: "Trainer", module: "LightningModule") -> bool:
    """Lightning refuses an empty loader on one rank unless this flag is set."""
    owners = (module, getattr(trainer, "datamodule", None))
    flag = "allow_zero_length_dataloader_with_multiple_devices"
    return any(getattr(owner, flag, False) for owner in owners)


def everyone_is_present(ranks: Ranks, occasion: str) -> bool:
    """All ranks that ask get the same answer: the first verdict written stands."""
    store = dist.distributed_c10d._get_default_store()
    names = [f"lightning_gendim/{occasion}/{rank}" for rank in range(ranks.size)]
    store.set(names[ranks.rank], "here")
    with contextlib.suppress(RuntimeError):  # the time ran out
        store.wait(names, PATIENCE)
    verdict = str(store.check(names))
    return bool(store.compare_set(f"lightning_gendim/{occasion}/all", "", verdict) == b"True")
