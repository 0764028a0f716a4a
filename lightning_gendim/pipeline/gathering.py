"""Brings each row's kept samples, from every rank, to the rank that measures it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_gendim._support.diagnostics import Failure, UnmeasurableError, Warner
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.samples import Samples
from lightning_gendim.pipeline.loader_pass import ModelFacts, RankResult
from lightning_gendim.pipeline.merging import Parcel, SampleMerge
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.results.notes import Code, Note


@dataclass(frozen=True)
class _Offer:
    """A rank's pass, without its vectors."""

    samples: Samples
    facts: ModelFacts


@dataclass(frozen=True)
class Gathered:
    """What all ranks have agreed on, and the parcels that this one has received."""

    merge: SampleMerge
    facts: ModelFacts
    parcels: list[Parcel]

    def held(self, own: Samples) -> Samples:
        if not self.parcels:  # there is no other rank
            return own
        return self.merge.assemble(self.parcels, own)


def gather(
    ranks: Ranks, own: RankResult | Failure | None, capacity: int, warner: Warner
) -> Gathered:
    """Every rank must call this. From the same offers, all of them raise or none does."""
    offer: _Offer | Failure | None
    if isinstance(own, RankResult):
        offer = _Offer(replace(own.held, columns={}), own.facts)
    else:
        offer = own
    merge, facts = _agree(ranks.all_gather(offer), capacity)
    received: list[Parcel] = []
    if ranks.size == 1:
        return Gathered(merge, facts, received)
    for receiver in range(ranks.size):
        parcel: Parcel = {}
        if isinstance(own, RankResult):
            with warner.guard("send samples to another rank"):
                parcel = merge.parcel(own.held, ranks.rank, receiver)
        received += ranks.gather(parcel, receiver)
    return Gathered(merge, facts, received)


def _agree(
    offers: Sequence[_Offer | Failure | None], capacity: int
) -> tuple[SampleMerge, ModelFacts]:
    usable = {rank: offer for rank, offer in enumerate(offers) if isinstance(offer, _Offer)}
    failures = {
        rank: offer.reason for rank, offer in enumerate(offers) if isinstance(offer, Failure)
    }
    if not usable:
        raise UnmeasurableError(next(iter(failures.values()), "the loader gave no samples"))
    merge = SampleMerge({rank: offer.samples for rank, offer in usable.items()}, capacity)
    if len(merge.samples) < MIN_SAMPLES:
        raise UnmeasurableError(
            f"{len(merge.samples)} samples are too few; at least {MIN_SAMPLES} are needed"
        )
    facts = functools.reduce(ModelFacts.merged, (offer.facts for offer in usable.values()))
    notes = list(facts.notes)
    for rank, reason in failures.items():
        text = f"rank {rank}'s samples are left out: {reason}"
        notes.append(Note(Code.SAMPLES, text, warns=True, subject=f"rank {rank}"))
    if merge.has_repeats:
        text = "several ranks read the same samples, so those are counted once"
        notes.append(Note(Code.SAMPLES, text))
    return merge, replace(facts, notes=tuple(notes))
