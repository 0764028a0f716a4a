"""The error, the loss and their certificates, from the outcomes alone."""

import math
from dataclasses import replace

import numpy as np

from lightning_gendim._support.faults import Failure
from lightning_gendim.bound.certificates import bounded_mean, clopper_pearson, empirical_bernstein
from lightning_gendim.losses import LOSSES
from lightning_gendim.outcomes.table import Outcomes
from lightning_gendim.results.notes import NO_ERROR, Attempts, Code
from lightning_gendim.results.records import ReportData


def with_scores(report: ReportData, outcomes: Outcomes, attempts: Attempts) -> ReportData:
    """Fill in what the labels tell. `attempts` gets a note on whatever is missing."""
    totals = outcomes.totals
    if outcomes.skipped_batches:
        text = "batches that the step did not score, and that are left out"
        attempts.note(Code.SAMPLES, f"{text}: {outcomes.skipped_batches}")
    if outcomes.other_task:
        text = "the model has no error of its own, and only the probes use the labels"
        attempts.note(Code.LABEL_FREE, f"{text}: {outcomes.other_task}")
    if outcomes.label_problem or (outcomes.is_scored and not totals.labelled):
        reason = outcomes.label_problem or "every label is ignored"
        attempts.note(Code.LABEL_FREE, f"{NO_ERROR}: {reason}", warns=True)
    if not outcomes.is_scored or not totals.labelled:
        return report
    n = int(totals.labelled)
    report = replace(report, predictor=outcomes.predictor, n_labeled=n)
    if outcomes.has_positions or totals.pairs > n:
        report = replace(report, n_positions=int(totals.pairs))
    if n < outcomes.n:
        kind = "samples with an ignored label"
        if outcomes.has_positions:
            kind = "examples with no labelled position"
        attempts.note(Code.SAMPLES, f"{kind}, left out of label terms: {outcomes.n - n}")
    if LOSSES[outcomes.loss].mistake is not None:
        report = _with_error(report, outcomes)
    if outcomes.has_losses and report.loss != "custom":
        report = _with_losses(report, outcomes, attempts)
    return report


def _variance(total: float, squares: float, n: float) -> float:
    return max(squares - total**2 / n, 0) / max(n - 1, 1)


def _with_error(report: ReportData, outcomes: Outcomes) -> ReportData:
    """The tokens or pixels of one example depend on each other, so certificates count examples."""
    totals, delta, n = outcomes.totals, report.certificate_delta, outcomes.totals.labelled
    report = replace(report, error=totals.mistakes / totals.pairs)
    if report.n_positions is None:
        return replace(report, certified_error=clopper_pearson(totals.mistakes, n, delta))
    mean, variance = totals.error / n, _variance(totals.error, totals.error_squares, n)
    certified = bounded_mean(mean, variance, n, delta)
    return replace(report, example_error=mean, certified_error=certified)


def _with_losses(report: ReportData, outcomes: Outcomes, attempts: Attempts) -> ReportData:
    totals, delta, n = outcomes.totals, report.certificate_delta, outcomes.totals.labelled
    loss = attempts.number("held_out_loss", lambda: totals.mean_loss)
    certified = attempts.number("certified_loss", lambda: _certified_loss(outcomes, delta))
    report = replace(report, held_out_loss=loss, certified_loss=certified)
    if len(broken := outcomes.rows["index"][~np.isfinite(outcomes.rows["loss"])]):
        text = f"examples whose loss is NaN or inf: {len(broken):,}, the first at index {broken[0]}"
        attempts.note(Code.SAMPLES, text)
        report = replace(report, n_not_finite=len(broken))
    if loss is not None and math.isfinite(totals.example_loss_squares):
        variance = _variance(totals.example_loss, totals.example_loss_squares, n)
        report = replace(report, held_out_loss_stderr=math.sqrt(variance / n))
    if certified is not None and outcomes.loss_clip is not None:
        report = replace(report, loss_clip=float(outcomes.loss_clip))
    return report


def _certified_loss(outcomes: Outcomes, delta: float) -> float:
    totals, n = outcomes.totals, outcomes.totals.labelled
    if outcomes.loss_clip is None:
        raise Failure("squared error has no natural ceiling; pass `loss_clip`")
    if math.isnan(totals.clipped):
        raise Failure("the loss is NaN")
    variance = _variance(totals.clipped, totals.clipped_squares, n)
    return empirical_bernstein(totals.clipped / n, variance, n, outcomes.loss_clip, delta)
