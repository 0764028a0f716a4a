"""How a Trainer's ranks share a validation."""

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.pipeline.host import LoaderFacts
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.trainer.facts import evaluation_loaders

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def ranks_of(trainer: "Trainer") -> Ranks:
    if trainer.world_size > 1 and dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    return Ranks()


def loader_facts(trainer: "Trainer", index: int, ranks: Ranks) -> LoaderFacts:
    loaders, loader = evaluation_loaders(trainer), None
    if index < len(loaders):
        loader = loaders[index]
    return LoaderFacts(index, _numbering_of(loader, ranks), getattr(loader, "batch_size", None))


def _numbering_of(loader: Any, ranks: Ranks) -> Numbering:
    batcher = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None)
    if batcher is not None:
        sampler = getattr(batcher, "sampler", None)
    if not (isinstance(sampler, DistributedSampler) and isinstance(sampler.dataset, Sized)):
        return Numbering(ranks.rank, ranks.size)
    if batcher is None:
        return Numbering(sampler.rank, sampler.num_replicas, total_batches=len(sampler.dataset))
    return Numbering(sampler.rank, sampler.num_replicas, total=len(sampler.dataset))
