"""The pipeline that the callback and `analyze` share: capture, measure, bound, report."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.extra_passes import JACOBIAN_SAMPLES, ExtraPasses
from lightning_gendim.capture.host import Host
from lightning_gendim.capture.naming import select
from lightning_gendim.capture.plan import Plan
from lightning_gendim.capture.ranks import Pool, Share, share_of
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.capture.subsets import FixedSubset, sample_count
from lightning_gendim.capture.tracing import Tracer, is_sharded
from lightning_gendim.diagnostics import UnmeasurableError, Warner, explain
from lightning_gendim.isolation import private_randomness
from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.measure.assembly import Occasion, assemble, summarize_model
from lightning_gendim.measure.constants import Tail, automatic_method, find_tails
from lightning_gendim.measure.draft import Draft
from lightning_gendim.measure.rows import Evidence, RowMeasurer
from lightning_gendim.measure.scoring import Scorer
from lightning_gendim.options import MIN_SAMPLES, Options
from lightning_gendim.report import Report


class Analysis:
    """What lasts for a run. Construction raises if the options do not fit the model."""

    def __init__(self, model: nn.Module, options: Options, warner: Warner) -> None:
        self.model, self.options, self.warner = model, options, warner
        self.selection = select(model, options)
        self.norms = NormCache()
        self.plans: dict[int, Plan] = {}
        self.methods: dict[int, tuple[str, str]] = {}
        self._subsets: dict[str, FixedSubset] = {}
        if self.runs_the_model and is_sharded(model):
            raise ValueError(
                "`train_data`, `reference_data` and lipschitz='jacobian' run the model outside "
                "its FSDP wrapper, which is not supported. Use `analyze` on a checkpoint."
            )

    @property
    def runs_the_model(self) -> bool:
        options = self.options
        has_data = options.train_data is not None or options.reference_data is not None
        return has_data or options.lipschitz == "jacobian"

    def subset(self, option: str, host: Host) -> FixedSubset:
        if option not in self._subsets:
            source = getattr(self.options, option)
            if isinstance(source, str):
                source = host.train_loader
                if source is None:
                    raise UnmeasurableError("'trainer' needs a fit with a single DataLoader")
            with private_randomness(self.options.seed, host.device):
                is_factory = callable(source) and not hasattr(source, "__iter__")
                loader = source() if is_factory else source
                subset = FixedSubset(loader, self.options.max_samples, self.options.seed)
            self._subsets[option] = subset
        return self._subsets[option]


@dataclass
class _Findings:
    """What a rank learns on its first batch, while the weights that made it are in place."""

    tails: dict[str, Tail] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    output_module: str = ""
    training_size: int | None = None


class Pass:
    """One pass over one loader."""

    def __init__(
        self,
        analysis: Analysis,
        host: Host,
        loader_index: int = 0,
        numbering: Numbering | None = None,
        batch_size: int | None = None,
    ) -> None:
        self.failure: Exception | None = None
        self._findings = _Findings()
        self._analysis, self._host, self._index = analysis, host, loader_index
        self._options, self._warner = analysis.options, analysis.warner
        plan = analysis.plans.get(loader_index)
        self._collector = Collector(analysis.selection, self._options, plan, numbering, batch_size)
        self._tracer: Tracer | None = None
        self._extra: dict[str, Samples] = {}

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        """A pass with a gap in it would give wrong numbers, so any fault ends it."""
        try:
            yield
        except Exception as error:
            self.failure = error
            self.abandon()

    def note(self, text: str, *, warn: bool = False) -> None:
        self._findings.notes.append(text)
        if warn:
            self._warner.warn(text.partition(":")[0], text)

    def abandon(self) -> None:
        self._collector.abandon()
        self._tracer = None

    def before_batch(self, batch: Any) -> None:
        if self.failure is None:
            with self._capturing():
                self._tracer = None if self._findings.tails else Tracer(self._analysis.model, batch)
                self._collector.open(batch, self._tracer)

    def after_batch(self, batch: Any) -> None:
        if self.failure is None:
            with self._capturing():
                self._collector.close()
                tracer, self._tracer = self._tracer, None
                if tracer is not None:
                    self._study_first_batch(batch, tracer)

    def _study_first_batch(self, batch: Any, tracer: Tracer) -> None:
        plan, findings = self._collector.plan, self._findings
        assert plan is not None
        self._analysis.plans[self._index] = plan
        for problem in plan.problems:
            self._warner.warn(problem, problem)
        findings.notes += [*plan.task.notes, *plan.problems]
        findings.output_module = plan.output.key[0]
        findings.tails = find_tails(plan, tracer, self._analysis.norms)
        findings.training_size = sample_count(self._host.train_loader)
        if self._analysis.runs_the_model and self._collector.latest_output is not None:
            passes = ExtraPasses(self._analysis.selection, self._options, plan, self._host)
            with self._optional("the monitor's own forward passes"):
                passes.check_default_forward(batch, self._collector.latest_output)
                self._run_extra_passes(passes, batch)

    def _run_extra_passes(self, passes: ExtraPasses, batch: Any) -> None:
        findings = self._findings
        for option in ("train_data", "reference_data"):
            if getattr(self._options, option) is None:
                continue
            with self._optional(f"`{option}`"):
                subset = self._analysis.subset(option, self._host)
                self._extra[option] = passes.samples_of(subset)
                if subset.is_stream:
                    findings.notes.append(f"`{option}` is a stream: its first samples are used")
                if option == "train_data":
                    findings.training_size = findings.training_size or subset.source_size
        count = int((self._collector.latest_positions < JACOBIAN_SAMPLES).sum())
        if self._options.lipschitz == "jacobian" and count:
            with self._optional("Jacobians"):
                for name, norm in passes.jacobians(batch, count).items():
                    findings.tails[name] = replace(findings.tails[name], jacobian=norm)

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(f"left out {what}: {explain(error)}", warn=True)

    def finish(self, occasion: Occasion) -> Report:
        """Every rank must call this. It raises only once no collective call is left."""
        ranks, local = self._host.ranks, None
        offer: tuple[Share, _Findings] | str | None = None
        with self._capturing():
            if self.failure is None and self._collector.n:
                local = self._collector.samples()
                offer = (
                    share_of(local, self._collector.reservoir.keys, ranks.size == 1),
                    self._findings,
                )
        offers = ranks.all_gather(explain(self.failure) if self.failure else offer)
        usable = {rank: o for rank, o in enumerate(offers) if isinstance(o, tuple)}
        failures = {rank: o for rank, o in enumerate(offers) if isinstance(o, str)}
        if not usable:
            reason = next(iter(failures.values()), "the loader gave no samples")
            raise UnmeasurableError(reason) from self.failure
        pool = Pool({rank: share for rank, (share, _) in usable.items()}, self._options.max_samples)
        if len(pool.samples) < MIN_SAMPLES:
            raise UnmeasurableError(
                f"{pool.samples.n} samples are too few; at least {MIN_SAMPLES} are needed"
            )
        findings = _merged([found for _, found in usable.values()])
        for rank, reason in failures.items():
            findings.notes.append(f"rank {rank}'s samples are left out: {reason}")
            self._warner.warn(f"rank {rank}", findings.notes[-1])
        findings.notes += pool.notes
        return self._report(pool, local, findings, occasion)

    def _report(
        self, pool: Pool, local: Samples | None, findings: _Findings, occasion: Occasion
    ) -> Report:
        ranks = self._host.ranks
        names = pool.rows_of(ranks.rank)
        parcels = pool.exchange(ranks, local) if ranks.size > 1 else None
        drafts: dict[str, Draft] = {}
        outcome: Report | str = "no rank could make the report"
        try:
            if local is not None and names:
                held = local if parcels is None else pool.assemble(parcels, local)
                evidence = self._evidence(held, findings)
                drafts = RowMeasurer(evidence).measure(names)
        except Exception as error:
            outcome = explain(error)
        drafts = {name: d for part in ranks.all_gather(drafts) for name, d in part.items()}
        # One rank writes the report and hands it out, so that all have the very same one.
        lead = next(rank for rank in range(ranks.size) if pool.rows_of(rank))
        try:
            if ranks.rank == lead and names[0] in drafts:
                outcome = self._assemble(evidence, drafts, findings, occasion)
        except Exception as error:
            outcome = explain(error)
        outcome = ranks.all_gather(outcome)[lead]
        if isinstance(outcome, str):
            raise UnmeasurableError(outcome)
        return outcome

    def _evidence(self, held: Samples, findings: _Findings) -> Evidence:
        options, tails = self._options, findings.tails
        method: str = options.lipschitz
        captured = [name for name, info in held.rows.items() if not info.problem]
        if method == "auto":
            methods = self._analysis.methods
            method, reason = methods.setdefault(self._index, automatic_method(tails, captured))
            findings.notes.append(f"lipschitz='auto' chose {method}: {reason}")
        train, reference = self._extra.get("train_data"), self._extra.get("reference_data")
        try:
            hidden = [name for name in captured if not tails[name].aliases_output]
            scorer = Scorer.choose(hidden, held, train, findings.training_size, options)
        except UnmeasurableError as error:
            scorer = None
            findings.notes.append(f"no gap_score: {error}")
        return Evidence(held, train, reference, tails, method, scorer, options)

    def _assemble(
        self, evidence: Evidence, drafts: dict[str, Draft], findings: _Findings, occasion: Occasion
    ) -> Report:
        for name in evidence.held.rows.keys() - drafts.keys():
            drafts[name] = Draft(name)
            drafts[name].fail("the rank that had this row failed")
        rows = [drafts[name] for name in evidence.held.rows]
        model = summarize_model(evidence, occasion)
        for draft in (*rows, model):
            if draft.fault:
                subject = draft.name if draft is model else f"layer {draft.name!r}"
                self._warner.warn(subject, f"{subject}: {draft.fault}")
        return assemble(evidence, occasion, model, rows, findings.notes, findings.output_module)


def _merged(found: list[_Findings]) -> _Findings:
    tails = {
        name: functools.reduce(Tail.merged, (f.tails[name] for f in found if name in f.tails))
        for name in found[0].tails
    }
    return replace(found[0], tails=tails, notes=[note for f in found for note in f.notes])
