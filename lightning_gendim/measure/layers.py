"""Measures the terms of each row from the kept samples."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim.capture.samples import LABELLED, LABELS, Samples
from lightning_gendim.geometry.cloud import Cloud, make_cloud
from lightning_gendim.geometry.dimension import effective_rank, estimate_dimension
from lightning_gendim.geometry.distances import self_distances
from lightning_gendim.geometry.noise import label_noise
from lightning_gendim.geometry.transport import Transport, TransportQueue
from lightning_gendim.lipschitz.stretches import StretchCheck
from lightning_gendim.lipschitz.suffix import Spectral, Tail
from lightning_gendim.measure.classes import ClassedVectors, Classes, classes_of, measure_classes
from lightning_gendim.measure.constants import REFUTED, WITHDRAWAL, layer_constant
from lightning_gendim.measure.gap_score import GapScore, Scorer
from lightning_gendim.measure.inputs import Inputs, NotFiniteError, check_layer, vectors_of
from lightning_gendim.measure.probes import ProbeSplit, probe_gap
from lightning_gendim.measure.training_gap import TrainingComparison
from lightning_gendim.measure.unlabeled import SetInLayer, queue_sets
from lightning_gendim.measure.wasserstein import queue_wasserstein
from lightning_gendim.results.notes import Attempts, Code, Note, finite
from lightning_gendim.results.records import OUTPUT, ClassResult, LayerResult


@dataclass(frozen=True)
class MeasuredLayer:
    """A row without its bound, which needs the whole model's numbers."""

    result: LayerResult
    notes: tuple[Note, ...]
    gap_score: GapScore | None = None
    unlabeled: dict[str, SetInLayer] = field(default_factory=dict)


def unmeasured_layer(name: str, reason: str, diverged: bool = False) -> MeasuredLayer:
    note = Note(Code.NOT_MEASURED, f"not measured: {reason}", name, warns=True)
    return MeasuredLayer(LayerResult(name, diverged=diverged), (note,))


def measure_layers(inputs: Inputs, names: Sequence[str]) -> dict[str, MeasuredLayer]:
    """Every row queues its transport problems first, so that they are solved together."""
    measurer = _RowMeasurer(inputs)
    with torch.no_grad():
        finishers = {name: measurer.start(name) for name in names}
        del measurer  # and its distances, before the transport takes its memory
        return {name: finish() for name, finish in finishers.items()}


@dataclass(frozen=True)
class _QueuedTrainingTerms:
    """The ways to read a row's comparisons with the training subset."""

    shift: Callable[[], float] | None = None
    shift_by_class: Callable[[], float] | None = None
    gap_bound: Callable[[], float] | None = None


@dataclass(frozen=True)
class _QueuedRow:
    """A row's finished values, and the ways to read those that wait for transport."""

    result: LayerResult
    attempts: Attempts
    gap_score: GapScore | None
    transport: Callable[[], Transport | float] | None
    classes: Callable[[], tuple[ClassResult, ...]] | None
    training: _QueuedTrainingTerms = field(default_factory=_QueuedTrainingTerms)
    withdrawn: bool = False
    unlabeled: dict[str, Callable[[], SetInLayer]] = field(default_factory=dict)

    def finish(self) -> MeasuredLayer:
        attempts, training = self.attempts, self.training
        result = replace(
            self._with_transport(),
            classes=attempts.value("classes", self.classes),
            train_shift=attempts.number("train_shift", training.shift),
            train_shift_by_class=attempts.number("train_shift_by_class", training.shift_by_class),
            gap_bound=attempts.number("gap_bound", training.gap_bound),
        )
        notes = attempts.notes
        if self.withdrawn:
            notes += (WITHDRAWAL,)
        unlabeled = {name: read() for name, read in self.unlabeled.items()}
        return MeasuredLayer(result, notes, self.gap_score, unlabeled)

    def _with_transport(self) -> LayerResult:
        transport = self.attempts.value("wasserstein", self.transport)
        if not isinstance(transport, Transport):
            return replace(self.result, wasserstein=transport)
        if not transport.converged:
            self.attempts.note(
                Code.APPROXIMATE,
                f"Sinkhorn did not close its bracket: W1 is between {transport.lower:.3g} "
                f"and {transport.upper:.3g}",
            )
        return replace(self.result, wasserstein=transport.value, wasserstein_lower=transport.lower)


class _RowMeasurer:
    """Holds what the rows of one report share."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self._options, self._held = inputs, inputs.options, inputs.held
        self._queue = TransportQueue(inputs.options.solver)
        self._scorer = Attempts().value(
            "gap_score", lambda: Scorer.choose(inputs)
        )  # the summary says why not
        self._split = Attempts().value("probes", lambda: ProbeSplit.of(inputs.held))  # here too
        self._distances: Tensor | None = None  # on a CPU rows share one: fresh pages are slow

    def start(self, name: str) -> Callable[[], MeasuredLayer]:
        info = self._held.layers[name]
        self._queue.make_room()
        attempts = Attempts(name)
        try:
            check_layer(self._held, name)
            probed = self._with_probe(LayerResult(name), attempts)  # while no cloud takes memory
            vectors = self._held[name]
            distances = self_distances(vectors, out=self._distances, fast=True)
            if distances.is_cpu:
                self._distances = distances
            cloud = make_cloud(
                vectors, self._options.neighbors, info.rounding, distances, self._held.groups
            )
        except Exception as error:
            diverged = isinstance(error, NotFiniteError)
            return functools.partial(unmeasured_layer, name, explain(error), diverged)
        return self._measure(probed, cloud, attempts).finish

    def _measure(self, probed: LayerResult, cloud: Cloud, attempts: Attempts) -> _QueuedRow:
        name, method = probed.name, self._options.dimension
        self._describe(name, cloud, attempts)
        dimension = attempts.number("dimension", lambda: estimate_dimension(cloud, method))
        diameter = attempts.number("diameter", lambda: _diameter(cloud))
        transport = attempts.value(
            "wasserstein", lambda: queue_wasserstein(self._inputs, name, cloud, self._queue)
        )
        tail = self._inputs.tails[name]
        withdrawn = attempts.value("check of the constant", lambda: self._is_refuted(name, cloud))
        if withdrawn:
            tail = replace(tail, spectral=Spectral(None, REFUTED))
        lipschitz, lipschitz_method = self._lipschitz(name, tail, cloud, attempts)
        noise, noise_stderr = self._label_noise(cloud, attempts)
        result = replace(
            probed,
            dimension=dimension,
            diameter=diameter,
            lipschitz=lipschitz,
            lipschitz_method=lipschitz_method,
            lipschitz_spectral=tail.spectral.value,
            label_noise=noise,
            label_noise_stderr=noise_stderr,
            width=self._held.layers[name].width,
            collapsed=cloud.has_few_points,
            effective_rank=attempts.number("effective_rank", lambda: effective_rank(cloud.points)),
        )
        classes = None
        if self._options.per_class:
            classes = attempts.value("classes", lambda: self._queue_classes(name, cloud))
        training = self._compare_with_training(result, cloud, attempts)
        gap_score = None
        if (scorer := self._scorer) and scorer.row == name:
            gap_score = attempts.value("gap_score", lambda: scorer.without_training_data(cloud))
        unlabeled = queue_sets(self._inputs, name, cloud, self._queue)
        return _QueuedRow(
            result, attempts, gap_score, transport, classes, training, bool(withdrawn), unlabeled
        )

    @functools.cached_property
    def _output_distances(self) -> Tensor:
        try:
            return self_distances(vectors_of(self._held, OUTPUT), fast=True).float()
        except Failure as error:
            raise Failure("the output was not measured") from error

    @functools.cached_property
    def _witnesses(self) -> StretchCheck | None:
        try:
            return StretchCheck(vectors_of(self._held, OUTPUT), self._held.layers[OUTPUT].rounding)
        except Failure:  # the output's own row says why
            return None

    @functools.cached_property
    def _held_classes(self) -> Classes:
        return classes_of(self._held)

    @functools.cached_property
    def _train_classes(self) -> Classes:
        assert self._inputs.train is not None
        return classes_of(self._inputs.train)

    def _describe(self, name: str, cloud: Cloud, attempts: Attempts) -> None:
        info, wanted = self._held.layers[name], self._options.neighbors
        if self._held.by_position and self._held.has_positions and info.pooled:
            text = "no cell of it belongs to one position, so each position has its example's mean"
            attempts.note(Code.APPROXIMATE, text)
        if info.unmasked:
            attempts.note(Code.APPROXIMATE, "no padding mask was found, so every token counts")
        if info.width > SKETCH_WIDTH:
            text = f"sketched to {SKETCH_WIDTH} values, so distances are approximate"
            attempts.note(Code.APPROXIMATE, text)
        if cloud.collapsed:
            attempts.note(Code.SAMPLES, "collapsed: every sample gives the same vector")
            return
        if cloud.has_few_points:
            text = f"collapsed: the samples give only {len(cloud.distinct)} distinct vectors"
            attempts.note(Code.SAMPLES, text)
        elif cloud.repeats:
            attempts.note(Code.SAMPLES, f"duplicates left out of the dimension: {cloud.repeats}")
        searched = cloud.neighbor_distances.shape[1]
        if searched < wanted:
            attempts.note(Code.SAMPLES, f"only {searched} neighbours, not {wanted}: too few points")

    def _with_probe(self, row: LayerResult, attempts: Attempts) -> LayerResult:
        split, train, delta = self._split, self._inputs.train, self._inputs.certificate_delta
        if split is None:
            return row
        probe = attempts.value(
            "probe", lambda: split.probe(row.name, delta, len(self._held.layers))
        )
        if probe is None:
            return row
        gap = None
        if train is not None:
            gap = attempts.number("probe_gap", lambda: probe_gap(probe, train, row.name))
        return replace(
            row, probe_error=probe.error, certified_probe_error=probe.certified_error, probe_gap=gap
        )

    def _is_refuted(self, name: str, cloud: Cloud) -> bool:
        spectral, rows = self._inputs.tails[name].spectral, self._held.layers
        if name == OUTPUT or spectral.value is None or self._witnesses is None:
            return False
        sketched = max(rows[name].width, rows[OUTPUT].width) > SKETCH_WIDTH
        return self._witnesses.refute(spectral, cloud, sketched)

    def _lipschitz(
        self, name: str, tail: Tail, cloud: Cloud, attempts: Attempts
    ) -> tuple[float | None, str | None]:
        method = self._inputs.lipschitz_method
        if name == OUTPUT:
            return 1.0, method
        if tail.spectral.reason == REFUTED and self._options.lipschitz == "auto":
            method = "empirical"
        return layer_constant(tail, method, cloud, lambda: self._output_distances, attempts)

    def _label_noise(self, cloud: Cloud, attempts: Attempts) -> tuple[float | None, float | None]:
        if not self._held.has_labels:
            return None, None

        def compute() -> tuple[float, float]:
            noise, stderr = label_noise(
                cloud, self._held[LABELS], self._held[LABELLED], self._held.label_width
            )
            return finite(noise), finite(stderr)

        return attempts.value("label_noise", compute) or (None, None)

    def _queue_classes(self, name: str, cloud: Cloud) -> Callable[[], tuple[ClassResult, ...]]:
        other, reference = self._inputs.reference, None
        if other is not None:
            reference = ClassedVectors(vectors_of(other, name), classes_of(other))
        rounding = self._held.layers[name].rounding
        pending = measure_classes(
            cloud, rounding, self._held_classes, reference, self._options, self._queue
        )
        return lambda: tuple(one_class.result() for one_class in pending)

    def _compare_with_training(
        self, row: LayerResult, cloud: Cloud, attempts: Attempts
    ) -> _QueuedTrainingTerms:
        """Each term as far as the one before it went."""
        train = self._inputs.train
        if train is None:
            return _QueuedTrainingTerms()

        def compare() -> tuple[TrainingComparison, Callable[[], float]]:
            theirs = vectors_of(train, row.name, " on the training subset")
            if theirs.shape[1] != cloud.points.shape[1]:
                raise Failure("the layer has another size on the training subset")
            found = TrainingComparison(cloud, theirs, self._queue, self._held.groups)
            return found, found.shift()

        compared = attempts.value("train_shift", compare)
        if compared is None:
            return _QueuedTrainingTerms()
        comparison, shift = compared
        by_class = attempts.value(
            "train_shift_by_class or gap_bound",
            lambda: comparison.shift_by_class(self._held_classes, self._train_classes),
        )
        gap_bound = None
        if by_class is not None:
            gap_bound = attempts.value("gap_bound", lambda: self._gap_bound(row, comparison, train))
        return _QueuedTrainingTerms(shift, by_class, gap_bound)

    def _gap_bound(
        self, row: LayerResult, comparison: TrainingComparison, train: Samples
    ) -> Callable[[], float]:
        gap = self._inputs.gap
        if gap is None or not isinstance(self._options.loss, str):
            raise Failure("the loss's values are unknown")
        if self._held.layers[OUTPUT].width > SKETCH_WIDTH:
            raise Failure("the output is sketched")
        return comparison.gap_bound(
            self._held_classes,
            self._train_classes,
            (vectors_of(self._held, OUTPUT), vectors_of(train, OUTPUT)),
            row.lipschitz or 0.0,
            self._held.outcomes.steepest[0],
            gap,
        )


def _diameter(cloud: Cloud) -> float:
    if cloud.collapsed:
        return 0.0
    return float(cloud.distances.amax())
