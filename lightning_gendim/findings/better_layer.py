"""An inner layer on which a linear head beats the model itself."""

from lightning_gendim.findings.finding import (
    Finding,
    Series,
    leak_caveat,
    onset,
    probe_stderr,
    share_stderr,
    useful_probe_layer,
)
from lightning_gendim.findings.not_learning import unchanged_weights
from lightning_gendim.findings.selection import report_to_keep
from lightning_gendim.results.records import ReportData, bounded_error

_CLEAR_LEAD = 0.05


def better_layer(series: Series) -> Finding | None:
    """In the validation to keep: a later one that has got worse is not the user's model."""
    kept = report_to_keep(series)
    if kept is None or (name := layer_that_beats_the_model(kept)) is None:
        return None
    message = (
        f"A linear head on {name} errs at most {kept[name].certified_probe_error:.1%}, and the "
        f"model itself {bounded_error(kept):.1%}, so the later layers lose what this one knows."
        f"{leak_caveat(kept)}"
    )
    advice = f"fit_probe(model, held_out_loader, {name!r}) gives that head."
    until_then = [report for report in series if report.has_layers and report.step <= kept.step]
    epoch = until_then[onset(until_then, layer_that_beats_the_model)].epoch
    if (cause := unchanged_weights(series)) is None:
        return Finding("better_layer", name, epoch, message, advice)
    message, advice = f"{message} {cause.evidence}", f"{cause.advice} Otherwise {advice}"
    return Finding("better_layer", name, epoch, message, advice, cause.name)


def layer_that_beats_the_model(report: ReportData) -> str | None:
    error, name, last = bounded_error(report), useful_probe_layer(report), report.layers[-1]
    if error is None or name is None or name == last.name or report[name].aliases_output:
        return None
    certified = report[name].certified_probe_error or 1.0
    # If a head on the output does as well, the model only needs more training.
    if certified > (last.certified_probe_error or 1.0) - 2 * probe_stderr(report, last):
        return None
    if certified < error - max(_CLEAR_LEAD, 2 * share_stderr(error, report.n)):
        return name
    return None
