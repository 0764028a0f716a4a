"""Applies every rule to a history."""

from collections.abc import Iterable
from dataclasses import replace

from lightning_gendim.findings import data
from lightning_gendim.findings.collapse import collapse
from lightning_gendim.findings.finding import Finding, Series, recent_layers
from lightning_gendim.findings.overfitting import better_layer, overfitting
from lightning_gendim.findings.verdict import series_of
from lightning_gendim.results.records import ReportData, with_layers

_ABOUT_THE_MODEL = ("collapse", "overfitting", "better_layer")


def diagnose(reports: Iterable[ReportData] | ReportData) -> list[Finding]:
    """Say what is wrong with a run, where, since when, and what to do.

    A rule fires only beyond the sampling error of what it reads. Reports of an older release get
    the findings that their fields allow.

    Args:
        reports: One report, or a history, oldest first, such as `monitor.history`.

    Returns:
        The findings, gravest first; those of the fit's first loader before those of any other.
    """
    if isinstance(reports, ReportData):
        reports = [reports]
    findings: list[Finding] = []
    for number, series in enumerate(series_of(list(reports))):
        told = {finding.kind for finding in findings if finding.kind in _ABOUT_THE_MODEL}
        for finding in findings_of(series):
            if number > 0:
                finding = replace(finding, message=f"{series_name(series)}: {finding.message}")
            if finding.kind not in told:
                findings.append(finding)
    return findings


def findings_of(series: Series) -> list[Finding]:
    if series[-1].stage != "fit":  # these need not be of one model
        series = series[-1:]
    measured, collapsed = with_layers(series), collapse(series)
    differences = [data.mislabeled(series), data.training_shift(measured)]
    found = [data.leak(series), collapsed]
    if collapsed is None:  # which explains a rising loss, and any lead of an earlier layer
        found.append(overfitting(series, sets_differ=any(differences)))
    found += [*differences, *data.unlabeled_shifts(measured)]
    if collapsed is None and recent_layers(series) is not None:
        found.append(better_layer(measured))
    return list(filter(None, found))


def urgent_findings(series: Series) -> list[Finding]:
    """Those for which a fit is worth stopping."""
    return list(filter(None, [data.leak(series), collapse(series)]))


def series_name(series: Series) -> str:
    if series[-1].dataloader_idx:
        return f"{series[-1].stage}, loader {series[-1].dataloader_idx}"
    return series[-1].stage
