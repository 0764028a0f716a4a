"""From each rank's samples to one report. Every collective call is in this file.

All ranks make the same calls whatever has failed on them, so that none can hang.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from lightning_gendim._support.diagnostics import UnmeasurableError, Warner, explain
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.capture.samples import Samples
from lightning_gendim.measure.assembly import Occasion, assemble, summarize_model
from lightning_gendim.measure.draft import Draft
from lightning_gendim.measure.rows import Evidence, RowMeasurer
from lightning_gendim.measure.scoring import Scorer
from lightning_gendim.options import Options
from lightning_gendim.pipeline.merging import Parcel, Pool, Share
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.pipeline.tails import Tail, automatic_method
from lightning_gendim.report import Report, as_report


@dataclass
class Findings:
    """What a rank learns on its first batch, while the weights that made it are in place."""

    tails: dict[str, Tail] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    output_module: str = ""
    training_size: int | None = None

    def merged(self, other: "Findings") -> "Findings":
        tails = {
            name: tail.merged(other.tails.get(name, tail)) for name, tail in self.tails.items()
        }
        return replace(self, tails=tails, notes=[*self.notes, *other.notes])


@dataclass(frozen=True)
class RankResult:
    samples: Samples
    share: Share
    findings: Findings
    train: Samples | None
    reference: Samples | None


@dataclass
class Conclusion:
    options: Options
    warner: Warner
    ranks: Ranks
    occasion: Occasion
    automatic_methods: dict[int, tuple[str, str]]
    """By loader; it outlives the pass, so that a run keeps its first choice."""

    def report(self, own: RankResult | str | None) -> Report:
        """`own` is this rank's result, why it failed, or None if it saw no sample."""
        result = own if isinstance(own, RankResult) else None
        offers = self.ranks.all_gather((result.share, result.findings) if result else own)
        # From the same offers every rank reaches the same verdict, so all raise or none does.
        pool, findings = self._agree(offers)
        parcels = self._exchange(pool, result)
        evidence, drafts = None, dict[str, Draft]()
        outcome: Report | str = "no rank could make the report"
        try:
            if result and (names := pool.rows_of(self.ranks.rank)):
                held = pool.assemble(parcels, result.samples) if parcels else result.samples
                evidence = self._evidence(held, result, findings)
                drafts = RowMeasurer(evidence).measure(names)
        except Exception as error:
            evidence, outcome = None, explain(error)
        drafts = {name: d for part in self.ranks.all_gather(drafts) for name, d in part.items()}
        # One rank writes the report and hands it out, so that all have the very same one.
        try:
            if evidence and self.ranks.rank == pool.lead:
                outcome = self._assemble(evidence, drafts, findings)
        except Exception as error:
            outcome = explain(error)
        outcome = self.ranks.all_gather(outcome)[pool.lead]
        if isinstance(outcome, str):
            raise UnmeasurableError(outcome)
        return outcome

    def _agree(self, offers: Sequence[object]) -> tuple[Pool, Findings]:
        usable = {rank: offer for rank, offer in enumerate(offers) if isinstance(offer, tuple)}
        failures = {rank: offer for rank, offer in enumerate(offers) if isinstance(offer, str)}
        if not usable:
            raise UnmeasurableError(next(iter(failures.values()), "the loader gave no samples"))
        pool = Pool({rank: share for rank, (share, _) in usable.items()}, self.options.max_samples)
        if len(pool.samples) < MIN_SAMPLES:
            raise UnmeasurableError(
                f"{pool.samples.n} samples are too few; at least {MIN_SAMPLES} are needed"
            )
        findings = functools.reduce(Findings.merged, (found for _, found in usable.values()))
        for rank, reason in failures.items():
            findings.notes.append(f"rank {rank}'s samples are left out: {reason}")
            self.warner.warn(f"rank {rank}", findings.notes[-1])
        findings.notes += pool.notes
        return pool, findings

    def _exchange(self, pool: Pool, result: RankResult | None) -> list[Parcel]:
        """Send each rank the kept samples of its rows."""
        ranks, received = self.ranks, list[Parcel]()
        for receiver in range(ranks.size) if ranks.size > 1 else ():
            parcel: Parcel = {}
            with self.warner.guard("send samples to another rank"):
                parcel = pool.parcel(result.samples, ranks.rank, receiver) if result else {}
            parcels = ranks.gather(parcel, receiver)
            received = parcels if receiver == ranks.rank else received
        return received

    def _evidence(self, held: Samples, result: RankResult, findings: Findings) -> Evidence:
        options, tails = self.options, findings.tails
        method: str = options.lipschitz
        captured = [name for name, info in held.rows.items() if not info.problem]
        if method == "auto":
            choice = automatic_method(tails, captured)
            method, reason = self.automatic_methods.setdefault(self.occasion.dataloader_idx, choice)
            findings.notes.append(f"lipschitz='auto' chose {method}: {reason}")
        try:
            hidden = [name for name in captured if not tails[name].aliases_output]
            scorer = Scorer.choose(hidden, held, result.train, findings.training_size, options)
        except UnmeasurableError as error:
            scorer = None
            findings.notes.append(f"no gap_score: {error}")
        return Evidence(held, result.train, result.reference, tails, method, scorer, options)

    def _assemble(self, evidence: Evidence, drafts: dict[str, Draft], found: Findings) -> Report:
        for name in evidence.held.rows.keys() - drafts.keys():
            drafts[name] = Draft(name)
            drafts[name].fail("the rank that had this row failed")
        rows = [drafts[name] for name in evidence.held.rows]
        model = summarize_model(evidence, self.occasion)
        for draft in (*rows, model):
            if draft.fault:
                subject = draft.name if draft is model else f"layer {draft.name!r}"
                self.warner.warn(subject, f"{subject}: {draft.fault}")
        return as_report(
            assemble(evidence, self.occasion, model, rows, found.notes, found.output_module)
        )
