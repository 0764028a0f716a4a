"""The whole model's numbers, and the report that joins them with the rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.limits import MIN_SAMPLES, SKETCH_WIDTH
from lightning_gendim.bound.certificates import (
    bounded_mean,
    clopper_pearson,
    empirical_bernstein,
)
from lightning_gendim.bound.theorem import LossConstants
from lightning_gendim.capture.samples import LABELLED, LABELS, Samples
from lightning_gendim.losses import LOSSES
from lightning_gendim.measure.classes import classes_of
from lightning_gendim.measure.gap_score import Scorer
from lightning_gendim.measure.inputs import Inputs, NotFiniteError, ReportHeader, check_layer
from lightning_gendim.measure.layers import MeasuredLayer
from lightning_gendim.measure.leaks import Sighting
from lightning_gendim.measure.probes import ProbeSplit
from lightning_gendim.measure.suspects import with_suspects
from lightning_gendim.measure.unlabeled import unlabeled_result, usable_sets
from lightning_gendim.measure.wasserstein import standing_of
from lightning_gendim.results.notes import Attempts, Code, Note, finite, texts
from lightning_gendim.results.records import (
    MISSING_TERM_NOTE,
    OUTPUT,
    LayerResult,
    ReportData,
    with_bounds,
)

_ROUTINE = (Code.CHOICE, Code.LOSS)


def summarize(
    inputs: Inputs,
    header: ReportHeader,
    rows: Mapping[str, MeasuredLayer],
    notes: Sequence[Note],
    sightings: Sequence[Sighting] = (),
) -> tuple[ReportData, list[Note]]:
    """The report, and every note in it. `notes` are those from before the measuring."""
    held, attempts = inputs.held, Attempts()
    ordered = [rows[name] for name in held.layers]
    report = _bare_report(inputs, header, tuple(row.result for row in ordered))
    report = _with_gap_score(report, inputs, ordered, attempts)
    report = with_bounds(_with_label_terms(report, inputs, attempts))
    searched = attempts.value(
        "suspects", lambda: with_suspects(report, inputs, sightings, attempts)
    )
    report = _with_unlabeled(searched or report, inputs, rows)
    _note_the_methods(inputs, attempts)
    if held.other_task:
        notes = [note for note in notes if note.code is not Code.LOSS]
    layers = tuple(_finished(row, rows[row.name].notes, inputs) for row in report.layers)
    model_notes = sorted([*attempts.notes, *notes], key=lambda note: note.code in _ROUTINE)
    layer_notes = [note for row in ordered for note in row.notes]
    return replace(report, layers=layers, notes=texts(model_notes)), [
        *model_notes,
        *layer_notes,
        *_warnings_on_sets(inputs),
    ]


def summarize_without_layers(
    inputs: Inputs, header: ReportHeader, notes: Sequence[Note], sightings: Sequence[Sighting]
) -> tuple[ReportData, list[Note]]:
    """The error, the loss and their certificates, and what could void those."""
    attempts, output = Attempts(), LayerResult(OUTPUT)
    try:
        check_layer(inputs.held, OUTPUT)
    except Failure as error:
        output = LayerResult(OUTPUT, diverged=isinstance(error, NotFiniteError))
    bare = _with_label_terms(_bare_report(inputs, header, (output,)), inputs, attempts)
    report = attempts.value("suspects", lambda: with_suspects(bare, inputs, sightings, attempts))
    shown = [*attempts.notes, *(note for note in notes if note.warns)]
    text = "the layers were not measured, to stay within `time_budget`"
    return replace(report or bare, has_layers=False, notes=(text, *texts(shown))), shown


def _bare_report(
    inputs: Inputs, header: ReportHeader, layers: tuple[LayerResult, ...]
) -> ReportData:
    held, options = inputs.held, inputs.options
    return ReportData(
        stage=header.stage,
        dataloader_idx=header.dataloader_idx,
        epoch=header.epoch,
        step=header.step,
        n=held.n,
        n_kept=len(held),
        transport_size=inputs.transport_size,
        layers=layers,
        output_module=inputs.output_module,
        unit=_unit(inputs),
        delta=options.delta,
        certificate_delta=inputs.certificate_delta,
        includes_input=options.include_input,
        rate_epsilon=options.rate_epsilon,
        bayes_lipschitz_ratio=options.bayes_lipschitz_ratio,
    )


def _with_unlabeled(
    report: ReportData, inputs: Inputs, rows: Mapping[str, MeasuredLayer]
) -> ReportData:
    results = (
        unlabeled_result(name, samples, {row: rows[row].unlabeled.get(name) for row in report})
        for name, samples in usable_sets(inputs).items()
    )
    return replace(report, unlabeled=tuple(results))


def _warnings_on_sets(inputs: Inputs) -> list[Note]:
    return [
        Note(Code.EXTRA_PASS, f"left out the unlabelled set {name!r}: {s.reason}", None, True, name)
        for name, s in usable_sets(inputs).items()
        if isinstance(s, Failure)
    ]


def _note_the_methods(inputs: Inputs, attempts: Attempts) -> None:
    split = attempts.value("probes", lambda: ProbeSplit.of(inputs.held))
    if split is not None and split.shortage:
        attempts.note(Code.SAMPLES, split.shortage)
    if not isinstance(inputs.options.transport, str):
        attempts.note(Code.APPROXIMATE, standing_of(inputs.options.transport))


def _finished(row: LayerResult, notes: tuple[Note, ...], inputs: Inputs) -> LayerResult:
    if row.bound is None and all(note.code is not Code.NOT_MEASURED for note in notes):
        notes += (Note(Code.NO_VALUE, MISSING_TERM_NOTE, row.name),)
    is_alias = row.name != OUTPUT and inputs.tails[row.name].aliases_output
    return replace(row, aliases_output=is_alias, notes=texts(notes))


def _with_gap_score(
    report: ReportData, inputs: Inputs, rows: Sequence[MeasuredLayer], attempts: Attempts
) -> ReportData:
    scorer = attempts.value("gap_score", lambda: Scorer.choose(inputs))
    if scorer is None:
        return report
    if scorer.row is None:
        score = attempts.value("gap_score", scorer.with_training_data)
    elif not (score := next((row.gap_score for row in rows if row.gap_score), None)):
        attempts.note(Code.NO_VALUE, f"no gap_score: it could not be measured in {scorer.row}")
    if score is None:
        return report
    return replace(report, gap_score=score.value, gap_score_formula=score.formula)


def _unit(inputs: Inputs) -> str:
    if inputs.held.has_positions and inputs.options.keeps_positions:
        return "position"
    return "example"


def _with_label_terms(report: ReportData, inputs: Inputs, attempts: Attempts) -> ReportData:
    held, options = inputs.held, inputs.options
    if held.skipped_batches:
        text = f"batches that the step did not score, and that are left out: {held.skipped_batches}"
        attempts.note(Code.SAMPLES, text)
    if isinstance(options.loss, LossConstants):
        report = replace(report, loss="custom", loss_constants=options.loss)
    if held.other_task:
        text = "the model has no error of its own, and only the probes use the labels: "
        attempts.note(Code.LABEL_FREE, text + held.other_task)
    if held.label_problem or (held.is_scored and not held.totals.labelled):
        reason = held.label_problem or "every label is ignored"
        attempts.note(
            Code.LABEL_FREE, f"the bound is label-free, with no error: {reason}", warns=True
        )
    if not held.is_scored or not held.totals.labelled:
        return report
    report = _with_error(replace(report, predictor=inputs.predictor), held, attempts)
    if held.has_losses and not isinstance(options.loss, LossConstants):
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


def _variance(total: float, squares: float, n: float) -> float:
    return max(squares - total**2 / n, 0) / max(n - 1, 1)


def _with_error(report: ReportData, held: Samples, attempts: Attempts) -> ReportData:
    """Positions of one example depend on each other, so certificates count examples."""
    totals, delta = held.totals, report.certificate_delta
    n = int(totals.labelled)
    report = replace(report, n_labeled=n)
    if held.has_positions or totals.pairs > n:
        report = replace(report, n_positions=int(totals.pairs))
    if n < held.n:
        text = f"samples with an ignored label, left out of label terms: {held.n - n}"
        if held.has_positions:
            text = f"examples with no labelled position, left out of label terms: {held.n - n}"
        attempts.note(Code.SAMPLES, text)
    if LOSSES[held.loss].mistake is None:
        return report
    report = replace(report, error=totals.mistakes / totals.pairs)
    if report.n_positions is None:
        return replace(report, certified_error=clopper_pearson(totals.mistakes, n, delta))
    mean, variance = totals.error / n, _variance(totals.error, totals.error_squares, n)
    return replace(
        report, example_error=mean, certified_error=bounded_mean(mean, variance, n, delta)
    )


def _with_losses(report: ReportData, held: Samples, attempts: Attempts) -> ReportData:
    if held.has_labels:
        if held.label_width > SKETCH_WIDTH:
            text = f"labels are sketched to {SKETCH_WIDTH} values: label_noise is approximate, "
            attempts.note(Code.APPROXIMATE, text + "and reads high for labels other than 0 and 1")
        constants = attempts.value("loss constants", lambda: _loss_constants(held))
        report = replace(report, loss=held.loss, loss_constants=constants)
    delta = report.certificate_delta
    report = replace(
        report,
        held_out_loss=attempts.number("held_out_loss", held.labelled_mean_loss),
        certified_loss=attempts.number("certified_loss", lambda: _certified_loss(held, delta)),
    )
    if report.held_out_loss is not None:
        report = replace(report, held_out_loss_stderr=_loss_stderr(held))
    if report.certified_loss is None or held.loss_clip is None:
        return report
    return replace(report, loss_clip=float(held.loss_clip))


def _loss_stderr(held: Samples) -> float | None:
    totals = held.totals
    if not math.isfinite(totals.example_loss_squares):
        return None
    variance = _variance(totals.example_loss, totals.example_loss_squares, totals.labelled)
    return math.sqrt(variance / totals.labelled)


def _loss_constants(held: Samples) -> LossConstants:
    totals = held.totals
    if not math.isfinite(totals.prediction_gradient + totals.label_gradient):
        raise Failure("the output holds NaN or inf")
    labels = held[LABELS][held[LABELLED]]
    if held.loss == "mse" and len(labels) == 0:
        raise Failure("no kept sample has all of its labels")
    diameter = LOSSES[held.loss].label_diameter(labels, held.label_width)
    return LossConstants(totals.prediction_gradient, totals.label_gradient, diameter)


def _certified_loss(held: Samples, delta: float) -> float:
    totals, n = held.totals, held.totals.labelled
    if held.loss_clip is None:
        raise Failure("squared error has no natural ceiling; pass `loss_clip`")
    if math.isnan(totals.clipped):
        raise Failure("the loss is NaN")
    variance = _variance(totals.clipped, totals.clipped_squares, n)
    return empirical_bernstein(totals.clipped / n, variance, n, held.loss_clip, delta)


def _with_gap(report: ReportData, inputs: Inputs, attempts: Attempts) -> ReportData:
    train = inputs.train
    if train is None:
        return report

    def training_loss() -> float:
        if not train.has_losses:
            raise Failure(train.label_problem or "the training subset has no labels")
        return finite(train.labelled_mean_loss())

    train_loss = attempts.value("gap", training_loss)
    if train_loss is None:
        return report
    if report.held_out_loss is None:
        return replace(report, train_loss=train_loss)
    return replace(report, train_loss=train_loss, gap=inputs.gap)
