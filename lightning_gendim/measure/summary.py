"""The whole model's numbers, and the report that joins them with the rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.bound.certificates import clopper_pearson, delta_at, empirical_bernstein
from lightning_gendim.bound.theorem import LossConstants
from lightning_gendim.capture.samples import LABELLED, LABELS, Samples
from lightning_gendim.losses import LOSSES
from lightning_gendim.measure.attempts import Attempts, finite
from lightning_gendim.measure.classes import classes_of
from lightning_gendim.measure.inputs import Inputs, ReportHeader
from lightning_gendim.measure.rows import MeasuredRow
from lightning_gendim.measure.scoring import Scorer
from lightning_gendim.results.notes import Code, Note, texts
from lightning_gendim.results.records import (
    MISSING_TERM_NOTE,
    OUTPUT,
    LayerResult,
    ReportData,
    with_bounds,
)


def summarize(
    inputs: Inputs, header: ReportHeader, rows: Mapping[str, MeasuredRow], notes: Sequence[Note]
) -> tuple[ReportData, list[Note]]:
    """The report, and every note in it. `notes` are those from before the measuring."""
    held, options, attempts = inputs.held, inputs.options, Attempts()
    ordered = [rows[name] for name in held.rows]
    report = ReportData(
        stage=header.stage,
        dataloader_idx=header.dataloader_idx,
        epoch=header.epoch,
        step=header.step,
        n=held.n,
        n_kept=len(held),
        transport_size=inputs.transport_size,
        layers=tuple(row.result for row in ordered),
        output_module=inputs.output_module,
        delta=options.delta,
        certificate_delta=delta_at(options.delta, header.validation),
        rate_epsilon=options.rate_epsilon,
        bayes_lipschitz_ratio=options.bayes_lipschitz_ratio,
    )
    report = _with_gap_score(report, inputs, ordered, attempts)
    report = with_bounds(_with_label_terms(report, inputs, attempts))
    layers = tuple(_finished(row, rows[row.name].notes, inputs) for row in report.layers)
    model_notes = [*notes, *attempts.notes]
    row_notes = [note for row in ordered for note in row.notes]
    return replace(report, layers=layers, notes=texts(model_notes)), [*model_notes, *row_notes]


def _finished(row: LayerResult, notes: tuple[Note, ...], inputs: Inputs) -> LayerResult:
    if row.bound is None and all(note.code is not Code.NOT_MEASURED for note in notes):
        notes += (Note(Code.NO_VALUE, MISSING_TERM_NOTE, row.name),)
    is_alias = row.name != OUTPUT and inputs.tails[row.name].aliases_output
    return replace(row, aliases_output=is_alias, notes=texts(notes))


def _with_gap_score(
    report: ReportData, inputs: Inputs, rows: Sequence[MeasuredRow], attempts: Attempts
) -> ReportData:
    scorer = attempts.value("gap_score", lambda: Scorer.choose(inputs))
    for row in rows:
        if scorer and row.gap_score is not None and math.isfinite(row.gap_score):
            return replace(report, gap_score=row.gap_score, gap_score_formula=scorer.formula)
    return report


def _with_label_terms(report: ReportData, inputs: Inputs, attempts: Attempts) -> ReportData:
    held, options = inputs.held, inputs.options
    if isinstance(options.loss, LossConstants):
        report = replace(report, loss="custom", loss_constants=options.loss)
    if held.label_problem or (held.has_labels and not held.totals.labelled):
        reason = held.label_problem or "every label is ignored"
        attempts.note(Code.LABEL_FREE, f"the bound is label-free: {reason}", warns=True)
    if not held.has_losses:
        return report
    report = _with_error(report, held, attempts)
    if not isinstance(options.loss, LossConstants):
        report = _with_gap(_with_losses(report, held, attempts), inputs, attempts)
    if options.per_class:
        skipped = attempts.value("classes", lambda: classes_of(held).too_small)
        report = replace(report, classes_skipped=skipped)
    if report.classes_skipped:
        attempts.note(
            Code.SAMPLES,
            f"classes left out for having fewer than {MIN_SAMPLES} kept samples: "
            f"{report.classes_skipped}; raise `max_samples`",
        )
    return report


def _with_error(report: ReportData, held: Samples, attempts: Attempts) -> ReportData:
    n, mistakes = int(held.totals.labelled), held.totals.mistakes
    report = replace(report, n_labeled=n)
    if n < held.n:
        text = f"samples with an ignored label, left out of label terms: {held.n - n}"
        attempts.note(Code.SAMPLES, text)
    if LOSSES[held.loss].mistake is None:
        return report
    certified = clopper_pearson(mistakes, n, report.certificate_delta)
    return replace(report, error=mistakes / n, certified_error=certified)


def _with_losses(report: ReportData, held: Samples, attempts: Attempts) -> ReportData:
    delta = report.certificate_delta
    report = replace(
        report,
        loss=held.loss,
        loss_constants=attempts.value("loss constants", lambda: _loss_constants(held)),
        held_out_loss=attempts.number("held_out_loss", held.labelled_mean_loss),
        certified_loss=attempts.number("certified_loss", lambda: _certified_loss(held, delta)),
    )
    if report.certified_loss is None:
        return report
    return replace(report, loss_clip=held.loss_clip)


def _loss_constants(held: Samples) -> LossConstants:
    totals = held.totals
    if not math.isfinite(totals.prediction_gradient + totals.label_gradient):
        raise UnmeasurableError("the output holds NaN or inf")
    diameter = LOSSES[held.loss].label_diameter(held[LABELS][held[LABELLED]])
    return LossConstants(totals.prediction_gradient, totals.label_gradient, diameter)


def _certified_loss(held: Samples, delta: float) -> float:
    totals, n = held.totals, held.totals.labelled
    if held.loss_clip is None:
        raise UnmeasurableError("squared error has no natural ceiling; pass `loss_clip`")
    if math.isnan(totals.clipped):
        raise UnmeasurableError("the loss is NaN")
    mean = totals.clipped / n
    variance = max(totals.clipped_squares - n * mean**2, 0) / max(n - 1, 1)
    return empirical_bernstein(mean, variance, n, held.loss_clip, delta)


def _with_gap(report: ReportData, inputs: Inputs, attempts: Attempts) -> ReportData:
    train = inputs.train
    if train is None:
        return report

    def training_loss() -> float:
        if not train.has_losses:
            raise UnmeasurableError(train.label_problem or "the training subset has no labels")
        return finite(train.labelled_mean_loss())

    train_loss = attempts.value("gap", training_loss)
    if train_loss is None:
        return report
    gap = attempts.number("gap", lambda: inputs.held.labelled_mean_loss() - train_loss)
    return replace(report, train_loss=train_loss, gap=gap)
