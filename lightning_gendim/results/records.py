"""Frozen results. Every value is a Python float, or None with the reason in `notes`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import TypeVar

from lightning_gendim.bound.certificates import clopper_pearson
from lightning_gendim.bound.theorem import LABEL_FREE, LossConstants, Terms, Theorem

OUTPUT = "output"
"""The name of a report's last row."""
AnyReport = TypeVar("AnyReport", bound="ReportData")
_TIE = 1e-9


@dataclass(frozen=True)
class ClassResult:
    """One class in one layer, from its `n` kept samples."""

    label: int
    n: int
    dimension: float | None
    wasserstein: float | None
    radius: float | None
    loss: float | None


@dataclass(frozen=True)
class LayerResult:
    """One row. docs/report.md says what each field means."""

    name: str
    dimension: float | None = None
    wasserstein: float | None = None
    wasserstein_lower: float | None = None
    diameter: float | None = None
    lipschitz: float | None = None
    lipschitz_method: str | None = None
    lipschitz_spectral: float | None = None
    label_noise: float | None = None
    label_noise_stderr: float | None = None
    geometry: float | None = None
    bound: float | None = None
    gap_bound: float | None = None
    train_shift: float | None = None
    train_shift_by_class: float | None = None
    width: int | None = None
    collapsed: bool = False
    aliases_output: bool = False
    classes: tuple[ClassResult, ...] | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, repr=False)
class ReportData:
    """The numbers of a `Report`, without the ways to store and show them."""

    stage: str
    dataloader_idx: int
    epoch: int
    step: int
    n: int
    n_kept: int
    transport_size: float
    layers: tuple[LayerResult, ...]
    n_labeled: float = 0
    output_module: str = ""
    loss: str = "none"
    loss_constants: LossConstants | None = LABEL_FREE
    delta: float = 0.05
    certificate_delta: float = 0.05
    rate_epsilon: float = 0.0
    bayes_lipschitz_ratio: float = 0.0
    error: float | None = None
    certified_error: float | None = None
    held_out_loss: float | None = None
    certified_loss: float | None = None
    loss_clip: float | None = None
    train_loss: float | None = None
    gap: float | None = None
    gap_score: float | None = None
    gap_score_formula: str | None = None
    classes_skipped: int | None = None
    notes: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> LayerResult:
        for row in self.layers:
            if row.name == name:
                return row
        raise KeyError(f"no row {name!r}; the rows are {[row.name for row in self.layers]}")

    @property
    def best_layer(self) -> str | None:
        """The row with the smallest bound. It is nearly always the output."""
        return _least_bound(self.layers)

    @property
    def best_hidden_layer(self) -> str | None:
        """The row with the smallest bound, leaving out the output and its aliases."""
        return _least_bound(row for row in self.layers[:-1] if not row.aliases_output)

    @property
    def best_probe_layer(self) -> str | None:
        """The deepest row whose label noise is within one standard error of the least."""
        noises = [
            (row.label_noise, row.label_noise_stderr or 0.0, row.name)
            for row in self.layers
            if row.label_noise is not None and not row.collapsed
        ]
        if not noises:
            return None
        least, error, _ = min(noises)
        return next(name for noise, _, name in reversed(noises) if noise <= least + error)

    @property
    def min_bound(self) -> float | None:
        return None if self.best_layer is None else self[self.best_layer].bound

    def forecast(self: AnyReport, n: int) -> AnyReport:
        """The report to expect from `n` held-out samples of the same model.

        W1 follows n^(-1/dimension), with its two sides growing in proportion to `n`. This says
        nothing about training on more data.
        """
        if not isinstance(n, Integral) or n < 2:
            raise ValueError(f"expected `n` to be an integer >= 2, received {n!r}")
        if n == self.n:
            return self
        growth, labelled = int(n) / self.n, self.n_labeled * int(n) / self.n
        certified = None
        if self.error is not None:
            certified = clopper_pearson(self.error * labelled, labelled, self.certificate_delta)
        note = (
            f"a forecast from {self.n:,} samples: it certifies nothing, and has no certified_loss"
        )
        resized = replace(
            self,
            n=int(n),
            n_labeled=labelled,
            transport_size=self.transport_size * growth,
            layers=tuple(self._forecast_row(row, growth) for row in self.layers),
            certified_error=certified,
            certified_loss=None,
            notes=(note, *self.notes),
        )
        return with_bounds(resized)

    def _forecast_row(self, row: LayerResult, growth: float) -> LayerResult:
        wasserstein = None
        if row.wasserstein is not None and row.dimension is not None:
            wasserstein = row.wasserstein * self._theorem.shrinkage(growth, row.dimension)
        return replace(row, wasserstein=wasserstein, wasserstein_lower=None)

    @property
    def _theorem(self) -> Theorem:
        return Theorem(
            self.n,
            self.n_labeled,
            self.transport_size,
            len(self.layers),
            self.delta,
            self.rate_epsilon,
            self.bayes_lipschitz_ratio,
        )

    def _terms(self, row: LayerResult, loss: LossConstants | None) -> Terms | None:
        noise = row.label_noise if loss and loss.label_gradient else 0.0
        if row.wasserstein is None or row.dimension is None or row.diameter is None:
            return None
        if loss is None or row.lipschitz is None or noise is None:
            return None
        rate = self._theorem.rate(row.wasserstein, row.dimension)
        terms = self._theorem.terms(loss, row.lipschitz, rate, row.diameter, noise)
        return terms if math.isfinite(terms.total) else None

    def terms(self, name: str) -> dict[str, float] | None:
        """The four parts that add up to a row's bound."""
        terms = self._terms(self[name], self.loss_constants)
        return None if terms is None else dict(vars(terms))


def with_bounds(report: AnyReport) -> AnyReport:
    """The report with each row's `geometry` and `bound` computed from its other fields."""

    def total(row: LayerResult, loss: LossConstants | None) -> float | None:
        terms = report._terms(row, loss)
        if terms is None:
            return None
        return terms.total

    rows = (
        replace(row, geometry=total(row, LABEL_FREE), bound=total(row, report.loss_constants))
        for row in report.layers
    )
    return replace(report, layers=tuple(rows))


def _least_bound(rows: Iterable[LayerResult]) -> str | None:
    bounds = [(row.bound, row.name) for row in rows if row.bound is not None and not row.collapsed]
    if not bounds:
        return None
    least = min(bounds)[0]
    return next(name for bound, name in reversed(bounds) if bound <= least * (1 + _TIE))
