"""How a Trainer's ranks share a validation."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.trainer.connecting import connected_ranks
from lightning_gendim.trainer.facts import evaluation_loaders
from lightning_gendim.validation.host import LoaderFacts, announced_batch_size
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.subsets import reading_order

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def ranks_of(trainer: "Trainer") -> Ranks:
    """Every rank must call this."""
    if trainer.world_size > 1 and dist.is_available() and dist.is_initialized():
        # A slow rank is waited for as long as the user's own group would.
        timeout = getattr(trainer.strategy, "_timeout", None)
        return connected_ranks(timeout or dist.constants.default_pg_timeout)
    return Ranks()


def loader_facts(trainer: "Trainer", index: int, ranks: Ranks) -> LoaderFacts:
    loaders, loader = evaluation_loaders(trainer), None
    if index < len(loaders):
        loader = loaders[index]
    numbering = _numbering_of(loader) or _data_parallel_place(trainer, ranks)
    return LoaderFacts(index, numbering, announced_batch_size(loader), reading_order(loader))


def _data_parallel_place(trainer: "Trainer", ranks: Ranks) -> Numbering:
    """Under tensor parallelism several ranks have one place, and read the same samples."""
    place = getattr(trainer.strategy, "distributed_sampler_kwargs", None) or {}
    rank, replicas = place.get("rank", ranks.rank), place.get("num_replicas", ranks.size)
    if rank < replicas < ranks.size:
        return Numbering(rank, replicas)
    return Numbering(ranks.rank, ranks.size)


def _numbering_of(loader: Any) -> Numbering | None:
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    if batcher is not None:
        sampler = getattr(batcher, "sampler", None)
    if not (isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized)):
        return None
    if batcher is None:
        return Numbering(sampler.rank, sampler.num_replicas, total_batches=len(sampler.dataset))
    return Numbering(sampler.rank, sampler.num_replicas, total=len(sampler.dataset))
