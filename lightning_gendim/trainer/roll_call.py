"""Finds out whether every rank takes part in a validation, without a collective call.

Lightning skips all validation hooks on a rank whose loader is empty, so the others would wait
for it for ever.
"""

import contextlib
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from lightning_gendim.pipeline.ranks import Ranks

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

PATIENCE = timedelta(seconds=20)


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
