"""All that the page shows of one run, as plain values. The page itself only draws."""

import math
from typing import Any

from lightning_gendim.display import tables
from lightning_gendim.display.comparison import RankedRun
from lightning_gendim.display.names import common_prefix, short_names
from lightning_gendim.findings.diagnosis import all_clear, diagnose, findings_of, series_name
from lightning_gendim.findings.finding import Series
from lightning_gendim.findings.selection import best_by_rule, of_one_model, series_of
from lightning_gendim.findings.verdict import is_worth_keeping, verdict
from lightning_gendim.page import charts
from lightning_gendim.results.records import (
    ReportData,
    bounded_error,
    class_name,
    suspect_count,
    with_layers,
)
from lightning_gendim.storage.loading import StoredRun

_MOST_CLASSES = 100
_SUSPECTS = {
    "leak": (
        "Held-out inputs found in the training data",
        "A score of 1 is a copy, and less a near-copy. Remove them from one of the two sets.",
    ),
    "mislabeled": (
        "Labels worth a look",
        "Mistakes that the model is sure of, worst first: either the label or the model is wrong.",
    ),
}


def run_content(run: StoredRun) -> dict[str, Any]:
    findings = diagnose(run.reports)
    ranked = RankedRun.of(run.source, run, findings)
    return {
        "hyperparameters": run.hyperparameters,
        "cells": ranked.cells(),
        "rule": str(ranked.rule),
        "order": _finite(ranked.order),
        "plainOrder": _finite(ranked.plain_order),
        "series": list(map(_series_content, series_of(run.reports))),
    }


def _finite(values: tuple[float, ...]) -> list[float]:
    return [value if math.isfinite(value) else 1e300 for value in values]


def _series_content(series: Series) -> dict[str, Any]:
    series = of_one_model(series)
    measured, best = with_layers(series), best_by_rule(series) if is_worth_keeping(series) else None
    latest = measured[-1]
    names, texts = list(latest), dict[str, int]()
    return {
        "name": series_name(series),
        "isFit": latest.stage == "fit",
        "findings": list(map(vars, findings_of(series))),
        "allClear": all_clear(series).removesuffix("."),
        "verdict": verdict(series),
        "keep": next((index for index, report in enumerate(series) if report is best), None),
        "epochs": [report.epoch for report in series],
        "steps": [report.step for report in series],
        "measured": [i for i, report in enumerate(series) if report.has_layers]
        or [len(series) - 1],
        "layers": [{"name": name, "short": short} for name, short in short_names(latest).items()],
        "prefix": common_prefix(latest)[:-1],
        "modelCharts": charts.model_charts(series),
        "layerCharts": charts.layer_charts(measured, names),
        "unlabeledCharts": charts.unlabeled_charts(measured, names),
        "unlabeled": list(map(tables.set_line, latest.unlabeled)),
        "validations": [_validation(report, names, texts) for report in measured],
        "texts": list(texts),
        "tables": [*_suspect_tables(latest), *_class_tables(latest)],
    }


def _validation(report: ReportData, names: list[str], texts: dict[str, int]) -> dict[str, Any]:
    """Notes repeat, so each is a number in `texts`."""
    terms = [report.terms(name) if name in report else None for name in names]
    marks = tables.marks(report)
    for row in report.layers:
        if row.collapsed:
            marks[row.name].append("collapsed")
    notes, methods = tables.notes_of(report)
    return {
        "title": tables.title(report),
        "error": bounded_error(report),
        "terms": [parts and charts.rounded(parts.values()) for parts in terms],
        "marks": [marks[name] for name in names],
        "notes": [texts.setdefault(note, len(texts)) for note in notes],
        "methods": [texts.setdefault(note, len(texts)) for note in methods],
    }


def _suspect_tables(report: ReportData) -> list[dict[str, Any]]:
    found = []
    for kind, (title, sentence) in _SUSPECTS.items():
        rows = [
            [
                str(s.index),
                class_name(report, s.label),
                class_name(report, s.predicted),
                f"{s.score:.3f}",
            ]
            for s in report.suspects
            if s.kind == kind
        ]
        headings = ["index", "label", "predicted", "score"]
        if " of " in (count := suspect_count(report, kind)):
            flag = "--leaked" if kind == "leak" else "--suspects"
            sentence += (
                f" These are {count}; `gendim examples RUN --latest {flag} --csv` gives all."
            )
        if rows:
            found.append({"title": title, "sentence": sentence, "headings": headings, "rows": rows})
    return found


def _class_tables(report: ReportData) -> list[dict[str, Any]]:
    found = {
        "Recall is the share of a class that the model finds.": tables.recall_table(
            report, _MOST_CLASSES
        ),
        "By their mean held-out loss. Lower is better.": tables.class_table(report, _MOST_CLASSES),
    }
    return [
        {
            "title": table.title,
            "sentence": sentence,
            "headings": [heading.text for heading in table.headings[:-1]],
            "rows": [row[:-1] for row in table.rows],
        }
        for sentence, table in found.items()
        if table is not None
    ]
