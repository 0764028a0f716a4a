"""The pipeline that the callback and `analyze` share: capture, measure, bound, report."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from lightning_gendim._support.diagnostics import UnmeasurableError, Warner, explain
from lightning_gendim._support.isolation import private_randomness
from lightning_gendim._support.structures import map_tensors
from lightning_gendim.capture.collector import Collector
from lightning_gendim.capture.samples import Samples
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.lipschitz.norms import NormCache
from lightning_gendim.measure.assembly import Occasion
from lightning_gendim.options import Options
from lightning_gendim.pipeline.extra_passes import JACOBIAN_SAMPLES, ExtraPasses
from lightning_gendim.pipeline.host import Host
from lightning_gendim.pipeline.merging import Share
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.pipeline.reporting import Conclusion, Findings, RankResult
from lightning_gendim.pipeline.subsets import FixedSubset, sample_count
from lightning_gendim.pipeline.tails import find_tails
from lightning_gendim.planning.plan import Plan
from lightning_gendim.report import Report
from lightning_gendim.tracing.naming import select
from lightning_gendim.tracing.tracer import Tracer, is_sharded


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
                "the wrapper that gathers its sharded weights, which is not supported. "
                "Use `analyze` on a checkpoint."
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
                limit = host.trained_samples if loader is host.train_loader else None
                subset = FixedSubset(loader, self.options.max_samples, self.options.seed, limit)
            self._subsets[option] = subset
        return self._subsets[option]


class Pass:
    """One pass over one loader."""

    def __init__(self, analysis: Analysis, ranks: Ranks, loader_index: int = 0) -> None:
        self.failure: Exception | None = None
        self._findings = Findings()
        self._analysis, self._ranks, self._index = analysis, ranks, loader_index
        self._options, self._warner = analysis.options, analysis.warner
        self._tracer: Tracer | None = None
        self._first_batch: Any = None
        self._extra: dict[str, Samples] = {}

    def start(self, host: Host, numbering: Numbering, loader: Any) -> None:
        self._host = host
        self._collector = Collector(
            self._analysis.selection,
            self._options,
            self._analysis.plans.get(self._index),
            numbering,
            getattr(loader, "batch_size", None),
            host.in_step,
        )

    @contextmanager
    def capturing(self) -> Iterator[None]:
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
        if hasattr(self, "_collector"):  # else `start` is what failed
            self._collector.abandon()
        self._tracer = self._first_batch = None

    def before_batch(self, batch: Any) -> None:
        if self.failure is None:
            with self.capturing():
                self._tracer = None if self._findings.tails else Tracer(self._analysis.model, batch)
                if self._tracer and self._analysis.runs_the_model:  # the step may change it
                    self._first_batch = map_tensors(batch, lambda _, tensor: tensor.clone())
                self._collector.open(batch, self._tracer)

    def after_batch(self) -> None:
        if self.failure is None:
            with self.capturing():
                self._collector.close()
                tracer, self._tracer = self._tracer, None
                if tracer is not None:
                    batch, self._first_batch = self._first_batch, None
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
        findings.training_size = self._host.trained_samples or sample_count(self._host.train_loader)
        if self._analysis.runs_the_model and self._collector.latest_output is not None:
            passes = ExtraPasses(self._analysis.selection, self._options, plan, self._host)
            with self._optional("the monitor's own forward passes"):
                if plan.replay.arguments is None or tracer.recorder.weights.overwritten:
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
        if self._options.lipschitz == "jacobian":
            count = int((self._collector.latest_positions < JACOBIAN_SAMPLES).sum())
            if self._ranks.size == 1 and count < JACOBIAN_SAMPLES:
                self.note(f"the Jacobians are those of the first batch's {count} samples")
            with self._optional("Jacobians"):
                # A rank without such a sample still runs the model, as the others do.
                for name, norm in passes.jacobians(batch, max(count, 1)).items():
                    findings.tails[name] = replace(findings.tails[name], jacobian=norm)

    @contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.note(f"left out {what}: {explain(error)}", warn=True)

    def finish(self, occasion: Occasion) -> Report:
        """Every rank must call this. It raises only once no collective call is left."""
        own: RankResult | str | None = None
        with self.capturing():
            if self.failure is None and self._collector.n:
                own = self._result()
        if self.failure:
            own = explain(self.failure)
        methods = self._analysis.methods
        return Conclusion(self._options, self._warner, self._ranks, occasion, methods).report(own)

    def _result(self) -> RankResult:
        collector, samples = self._collector, self._collector.samples()
        checksum = None if collector.checksum is None else tuple(collector.checksum.tolist())
        share = Share(replace(samples, columns={}), collector.reservoir.keys, checksum)
        extra = self._extra.get("train_data"), self._extra.get("reference_data")
        return RankResult(samples, share, self._findings, *extra)
