"""Measures the terms of each row from the kept samples."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim.capture.samples import LABELLED, LABELS, Samples
from lightning_gendim.geometry.cloud import Cloud, make_cloud
from lightning_gendim.geometry.dimension import estimate_dimension
from lightning_gendim.geometry.distances import cross_distances, self_distances
from lightning_gendim.geometry.noise import label_noise
from lightning_gendim.geometry.transport import Ticket, TransportQueue
from lightning_gendim.lipschitz.empirical import empirical_constant
from lightning_gendim.measure.classes import Classes, classes_of, measure_classes
from lightning_gendim.measure.draft import Draft
from lightning_gendim.measure.scoring import Scorer
from lightning_gendim.measure.splits import halves, mean_transport
from lightning_gendim.measure.training_gap import TrainingComparison
from lightning_gendim.options import Options
from lightning_gendim.pipeline.tails import Tail
from lightning_gendim.results.records import OUTPUT


@dataclass(frozen=True)
class Evidence:
    """Everything that one report is made from."""

    held: Samples
    train: Samples | None
    reference: Samples | None
    tails: dict[str, Tail]
    lipschitz_method: str
    scorer: Scorer | None
    options: Options

    @property
    def transport_size(self) -> int:
        """m, the samples a side in W1."""
        if self.reference is None:
            return len(self.held) // 2
        return min(len(self.held), len(self.reference))

    @property
    def gap(self) -> float | None:
        sides = (self.held, self.train)
        if self.train is None or not all(s and s.has_labels and s.totals.labelled for s in sides):
            return None
        return self.held.labelled_mean_loss() - self.train.labelled_mean_loss()


def vectors_of(samples: Samples, name: str, where: str = "") -> Tensor:
    if samples.rows[name].problem or name not in samples.columns:
        raise UnmeasurableError(samples.rows[name].problem or "its samples did not arrive")
    vectors = samples[name]
    if not torch.stack(torch.aminmax(vectors)).isfinite().all():
        raise UnmeasurableError(f"it holds NaN or inf{where}; check the model for overflow")
    return vectors


class RowMeasurer:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._options, self._held = evidence, evidence.options, evidence.held
        self._queue = TransportQueue(evidence.options.transport)
        self._distances: Tensor | None = None  # each row overwrites the last: fresh pages are slow

    def measure(self, names: Sequence[str]) -> dict[str, Draft]:
        drafts = {name: Draft(name) for name in names}
        with torch.no_grad():
            for draft in drafts.values():
                self._measure(draft)
            for draft in drafts.values():
                draft.settle()
        return drafts

    @functools.cached_property
    def _output_distances(self) -> Tensor:
        try:
            return self_distances(vectors_of(self._held, OUTPUT)).float()
        except UnmeasurableError as error:
            raise UnmeasurableError("the output was not measured") from error

    @functools.cached_property
    def _held_classes(self) -> Classes:
        return classes_of(self._held)

    @functools.cached_property
    def _train_classes(self) -> Classes:
        assert self._evidence.train is not None
        return classes_of(self._evidence.train)

    def _measure(self, draft: Draft) -> None:
        info, options = self._held.rows[draft.name], self._options
        try:
            vectors = vectors_of(self._held, draft.name)
            self._distances = self_distances(vectors, out=self._distances)
            cloud = make_cloud(vectors, options.neighbors, info.rounding, self._distances)
        except Exception as error:
            draft.fail(explain(error))
            return
        draft.notes += [*info.notes, *self._cloud_notes(cloud, info.width)]
        draft.values.update(collapsed=cloud.collapsed, width=info.width)
        with draft.attempt("dimension"):
            draft.set("dimension", estimate_dimension(cloud, options.dimension))
        with draft.attempt("diameter"):
            draft.set("diameter", 0.0 if cloud.collapsed else float(cloud.distances.amax()))
        with draft.attempt("wasserstein"):
            self._wasserstein(draft, cloud)
        with draft.attempt("lipschitz"):
            self._lipschitz(draft, cloud)
        if self._held.has_labels:
            with draft.attempt("label_noise"):
                noise, error_of_mean = label_noise(cloud, self._held[LABELS], self._held[LABELLED])
                draft.set("label_noise", noise)
                draft.set("label_noise_stderr", error_of_mean)
        if options.per_class:
            with draft.attempt("classes"):
                self._classes(draft, cloud, info.rounding)
        to_train = self._compare_with_training(draft, cloud)
        scorer = self._evidence.scorer
        if scorer and scorer.row == draft.name:
            with draft.attempt("gap_score"):
                draft.score = scorer.score(cloud, to_train)

    def _cloud_notes(self, cloud: Cloud, width: int) -> list[str]:
        notes = []
        if width > SKETCH_WIDTH:
            notes.append(f"sketched to {SKETCH_WIDTH} values, so distances are approximate")
        if cloud.collapsed:
            return [*notes, "collapsed: every sample gives the same vector"]
        if cloud.repeats:
            notes.append(f"duplicates left out of the dimension: {cloud.repeats}")
        searched = cloud.neighbor_distances.shape[1]
        if searched < self._options.neighbors:
            notes.append(
                f"only {searched} neighbours, not {self._options.neighbors}: too few points"
            )
        return notes

    def _wasserstein(self, draft: Draft, cloud: Cloud) -> None:
        reference, m = self._evidence.reference, self._evidence.transport_size
        if reference is not None:
            theirs = vectors_of(reference, draft.name, " on the reference data")
            tickets = [self._queue.add(cross_distances(cloud.points[:m], theirs[:m]))]
        elif cloud.collapsed:
            draft.values.update(wasserstein=0.0, wasserstein_lower=0.0)
            return
        else:
            costs = halves(cloud.distances, self._options.splits, self._options.seed)
            tickets = [self._queue.add(cost) for cost in costs]
        draft.later("wasserstein", functools.partial(_record_transport, draft, tickets))

    def _lipschitz(self, draft: Draft, cloud: Cloud) -> None:
        tail, method = self._evidence.tails[draft.name], self._evidence.lipschitz_method
        if tail.spectral.value is not None:
            draft.set("lipschitz_spectral", tail.spectral.value)
        elif method != "spectral":
            draft.notes.append(f"no spectral constant: {tail.spectral.reason}")
        if method == "jacobian" and not isinstance(tail.jacobian, float):
            draft.notes.append(f"the constant is empirical, with no Jacobian: {tail.jacobian}")
            method = "empirical"
        if draft.name == OUTPUT:
            value = 1.0
        elif method == "empirical":
            value = empirical_constant(cloud, self._output_distances)
        elif method == "jacobian" and isinstance(tail.jacobian, float):
            value = tail.jacobian
        elif tail.spectral.value is not None:
            value = tail.spectral.value
        else:
            raise UnmeasurableError(f"{tail.spectral.reason}; try lipschitz='empirical'")
        draft.set("lipschitz", value)
        draft.values["lipschitz_method"] = method
        if tail.pooled:
            draft.notes.append("pooled, so its Lipschitz constant is a heuristic")

    def _classes(self, draft: Draft, cloud: Cloud, rounding: float) -> None:
        other = self._evidence.reference
        reference = (vectors_of(other, draft.name), classes_of(other)) if other else None
        pending = measure_classes(
            cloud, rounding, self._held_classes, reference, self._options, self._queue
        )
        draft.later(
            "classes", lambda: draft.values.update(classes=tuple(c.result() for c in pending))
        )

    def _compare_with_training(self, draft: Draft, cloud: Cloud) -> Tensor | None:
        train, to_train = self._evidence.train, None
        if train is None:
            return None

        def set_later(quantity: str, read: Callable[[], float]) -> None:
            draft.later(quantity, lambda: draft.set(quantity, read()))

        with draft.attempt("train_shift"):
            theirs = vectors_of(train, draft.name, " on the training subset")
            to_train = cross_distances(cloud.points, theirs)
            comparison = TrainingComparison(cloud, to_train, self._queue)
            set_later("train_shift", comparison.shift())
            with draft.attempt("train_shift_by_class or gap_bound"):
                classes = self._held_classes, self._train_classes
                set_later("train_shift_by_class", comparison.shift_by_class(*classes))
                with draft.attempt("gap_bound"):
                    set_later("gap_bound", self._gap_bound(draft, comparison, train))
        return to_train

    def _gap_bound(
        self, draft: Draft, comparison: TrainingComparison, train: Samples
    ) -> Callable[[], float]:
        gap = self._evidence.gap
        if gap is None or not isinstance(self._options.loss, str):
            raise UnmeasurableError("the loss's values are unknown")
        if self._held.rows[OUTPUT].width > SKETCH_WIDTH:
            raise UnmeasurableError("the output is sketched")
        return comparison.gap_bound(
            self._held_classes,
            self._train_classes,
            (vectors_of(self._held, OUTPUT), vectors_of(train, OUTPUT)),
            draft.values.get("lipschitz", 0.0),
            self._held.totals.prediction_gradient,
            gap,
        )


def _record_transport(draft: Draft, tickets: list[Ticket]) -> None:
    transport = mean_transport(tickets)
    draft.set("wasserstein", transport.value)
    draft.set("wasserstein_lower", transport.lower)
    if not transport.converged:
        draft.notes.append(
            f"Sinkhorn did not close its bracket: W1 is between {transport.lower:.3g} "
            f"and {transport.upper:.3g}"
        )
