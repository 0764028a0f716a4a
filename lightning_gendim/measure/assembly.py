"""Puts measured rows and whole-pass totals together into a report."""

import math
from dataclasses import dataclass, replace
from typing import Any

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import MIN_SAMPLES
from lightning_gendim.bound.certificates import clopper_pearson, delta_at, empirical_bernstein
from lightning_gendim.bound.theorem import LABEL_FREE, LossConstants
from lightning_gendim.capture.samples import LABELLED, LABELS, Samples
from lightning_gendim.losses import LOSSES
from lightning_gendim.measure.classes import classes_of
from lightning_gendim.measure.draft import Draft
from lightning_gendim.measure.rows import Evidence
from lightning_gendim.results.records import OUTPUT, LayerResult, ReportData, with_bounds


@dataclass(frozen=True)
class Occasion:
    stage: str
    dataloader_idx: int = 0
    epoch: int = 0
    step: int = 0
    validation: int | None = None
    """t, if this is a fit's t-th validation."""


def summarize_model(evidence: Evidence, occasion: Occasion) -> Draft:
    """The numbers that belong to no single row."""
    draft, held, options = Draft("the model"), evidence.held, evidence.options
    delta = delta_at(options.delta, occasion.validation)
    draft.values.update(loss="none", loss_constants=LABEL_FREE, certificate_delta=delta)
    custom = options.loss if isinstance(options.loss, LossConstants) else None
    if held.label_problem or (held.has_labels and not held.totals.labelled):
        draft.fault = f"the bound is label-free: {held.label_problem or 'every label is ignored'}"
        draft.notes.append(draft.fault)
    if custom:
        draft.values.update(loss="custom", loss_constants=custom)
    if not held.has_labels or not held.totals.labelled:
        return draft
    n = draft.values["n_labeled"] = int(held.totals.labelled)
    if n < held.n:
        draft.notes.append(f"samples with an ignored label, left out of label terms: {held.n - n}")
    if LOSSES[held.loss].mistake:
        draft.set("error", held.totals.mistakes / n)
        draft.set("certified_error", clopper_pearson(held.totals.mistakes, n, delta))
    if custom is None:
        draft.values.update(loss=held.loss, loss_constants=None)
        with draft.attempt("loss constants"):
            draft.values["loss_constants"] = _loss_constants(held)
        _summarize_losses(draft, evidence, delta)
    if options.per_class:
        with draft.attempt("classes"):
            small = draft.values["classes_skipped"] = classes_of(held).too_small
            if small:
                draft.notes.append(
                    f"classes left out for having fewer than {MIN_SAMPLES} kept samples: {small}; "
                    "raise `max_samples`"
                )
    return draft


def _loss_constants(held: Samples) -> LossConstants:
    totals = held.totals
    if not math.isfinite(totals.prediction_gradient + totals.label_gradient):
        raise UnmeasurableError("the output holds NaN or inf")
    diameter = LOSSES[held.loss].label_diameter(held[LABELS][held[LABELLED]])
    return LossConstants(totals.prediction_gradient, totals.label_gradient, diameter)


def _summarize_losses(draft: Draft, evidence: Evidence, delta: float) -> None:
    held, train = evidence.held, evidence.train
    totals, n, clip = held.totals, held.totals.labelled, held.loss_clip
    with draft.attempt("held_out_loss"):
        draft.set("held_out_loss", held.labelled_mean_loss())
    with draft.attempt("certified_loss"):
        if clip is None:
            raise UnmeasurableError("squared error has no natural ceiling; pass `loss_clip`")
        if math.isnan(totals.clipped):
            raise UnmeasurableError("the loss is NaN")
        mean = totals.clipped / n
        variance = max(totals.clipped_squares - n * mean**2, 0) / max(n - 1, 1)
        draft.set("certified_loss", empirical_bernstein(mean, variance, n, clip, delta))
        draft.set("loss_clip", clip)
    if train is not None:
        with draft.attempt("gap"):
            if evidence.gap is None:
                raise UnmeasurableError(train.label_problem or "the training subset has no labels")
            draft.set("train_loss", train.labelled_mean_loss())
            draft.set("gap", evidence.gap)


def assemble(
    evidence: Evidence,
    occasion: Occasion,
    model: Draft,
    rows: list[Draft],
    notes: list[str],
    output_module: str,
) -> ReportData:
    held, options = evidence.held, evidence.options
    values: dict[str, Any] = dict(model.values)
    for row in rows:
        if row.score is not None and math.isfinite(row.score) and evidence.scorer:
            values.update(gap_score=row.score, gap_score_formula=evidence.scorer.formula)
    layers = tuple(
        LayerResult(
            row.name,
            **row.values,
            aliases_output=row.name != OUTPUT and evidence.tails[row.name].aliases_output,
            notes=tuple(row.notes),
        )
        for row in rows
    )
    report = ReportData(
        stage=occasion.stage,
        dataloader_idx=occasion.dataloader_idx,
        epoch=occasion.epoch,
        step=occasion.step,
        n=held.n,
        n_kept=len(held),
        transport_size=evidence.transport_size,
        layers=layers,
        output_module=output_module,
        delta=options.delta,
        rate_epsilon=options.rate_epsilon,
        bayes_lipschitz_ratio=options.bayes_lipschitz_ratio,
        notes=tuple(dict.fromkeys([*notes, *model.notes])),
        **values,
    )
    report = with_bounds(report)
    explained = []
    for layer, draft in zip(report.layers, rows, strict=True):
        if layer.bound is None and not draft.fault.startswith("not measured"):
            layer = replace(layer, notes=(*layer.notes, "no bound: one of its terms is missing"))
        explained.append(layer)
    return replace(report, layers=tuple(explained))
