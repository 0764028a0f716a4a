"""Brings each row's kept samples, from every rank, to the rank that measures it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.tracing.tracer import is_sharded
from lightning_gendim.validation.loader_pass import ModelFacts, RankResult
from lightning_gendim.validation.merging import Parcel, SampleMerge, Share
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.run import MonitoredRun


@dataclass(frozen=True)
class _Offer:
    """A rank's pass, without its vectors."""

    share: Share
    facts: ModelFacts


@dataclass(frozen=True)
class Gathered:
    """What all ranks have agreed on, and the parcels that this one has received."""

    merge: SampleMerge
    facts: ModelFacts
    parcels: list[Parcel]
    problem: str = ""
    """Why the parcels are empty."""

    def held(self, own: Samples) -> Samples:
        if not self.parcels:  # there is no other rank
            return own
        return self.merge.assemble(self.parcels, own)


def gather(
    run: MonitoredRun, ranks: Ranks, own: RankResult | Failure | None, numbering: Numbering | None
) -> Gathered:
    """Every rank must call this. All of them raise or none does."""

    def offer() -> _Offer | Failure | None:
        if not isinstance(own, RankResult):
            return own
        has_twins = numbering is not None and numbering.ranks < ranks.size
        return _Offer(Share.of(own.held, numbering, has_twins and is_sharded(run.model)), own.facts)

    def parcel(receiver: int) -> Parcel:
        if not isinstance(own, RankResult):
            return {}
        return merge.parcel(own.held, ranks.rank, receiver)

    offers = ranks.gather(offer, range(ranks.size))
    merge, facts = ranks.together(
        "merge the ranks' samples", lambda: _agree(offers, run.options.max_samples)
    )
    gathered = Gathered(merge, facts, [])
    if ranks.size == 1:
        return gathered
    for receiver in merge.receivers:
        problem = ""
        try:
            parcels = ranks.gather(functools.partial(parcel, receiver), [receiver])
        except Failure as error:  # it costs the receiver's rows
            parcels, problem = [{}] * ranks.size, str(error)
        if receiver == ranks.rank:
            gathered = Gathered(merge, facts, parcels, problem)
    return gathered


def _agree(
    offers: Sequence[_Offer | Failure | None], capacity: int
) -> tuple[SampleMerge, ModelFacts]:
    usable = {rank: offer for rank, offer in enumerate(offers) if isinstance(offer, _Offer)}
    failures = {
        rank: offer.reason for rank, offer in enumerate(offers) if isinstance(offer, Failure)
    }
    if not usable:
        raise Failure(next(iter(failures.values()), "the loader gave no samples"))
    merge = SampleMerge({rank: offer.share for rank, offer in usable.items()}, capacity)
    if len(merge.samples) < MIN_SAMPLES:
        raise Failure(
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
