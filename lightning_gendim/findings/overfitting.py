"""A model that has begun to learn its training data by heart, and layers that do better."""

import math

from lightning_gendim.findings.finding import (
    Finding,
    Series,
    moment,
    onset,
    probe_stderr,
    recent_layers,
    share_stderr,
)
from lightning_gendim.findings.verdict import best_report, leak_caveat
from lightning_gendim.results.records import ReportData, bounded_error, with_layers

_RISE, _DEVIATIONS = 0.1, 2.0
_LARGE_SHARE, _LARGE_NATS = 0.5, 0.3
_CLEAR_PROBE_GAP = _CLEAR_LEAD = 0.05
_REMEDY = "more data, augmentation or weight decay."


def overfitting(series: Series, *, sets_differ: bool) -> Finding | None:
    """Where the held-out data has other inputs or wrong labels, that explains a gap."""
    scored = [report for report in series if report.held_out_loss is not None]
    if not scored:
        return None
    found = _risen_loss(scored)
    if found is None and not sets_differ:
        found = _growing_gap(with_layers(scored))
    if found is None:
        return None
    began, message = found
    latest = with_layers(scored)[-1]
    layer = None
    if recent_layers(scored) is not None:
        layer = _first_memorising_layer(latest)
    if layer is not None:
        message += (
            f" Memorisation begins in {layer}, whose probe gap is {latest[layer].probe_gap:+.0%} "
            f"where {_level(latest):+.0%} would mean none."
        )
    best, advice = best_report(scored), f"Train for less long, or with {_REMEDY}"
    if best is not None and latest.stage == "fit":
        advice = f"Keep {moment(best, series)}. To do better than that, use {_REMEDY}"
    if latest.train_loss is None:
        advice += (
            " Without `train_data` the layer is unknown, and an unstable optimizer looks alike."
        )
    return Finding("overfitting", layer, began.epoch, message, advice)


def _loss(report: ReportData) -> float:
    return report.held_out_loss or 0.0


def _stderr(report: ReportData) -> float:
    if report.held_out_loss_stderr is None:  # an older report: a usual spread of losses
        return 2 * _loss(report) / math.sqrt(max(report.n_labeled, 1))
    return report.held_out_loss_stderr


def _risen_loss(series: Series) -> tuple[ReportData, str] | None:
    """Two validations must show it, since one may be a spike."""
    place = min(range(len(series)), key=lambda index: _loss(series[index]))
    least, later, latest = series[place], series[place + 1 :], series[-1]
    limit = _loss(least) + max(_RISE * _loss(least), _DEVIATIONS * _stderr(least))
    if len(later) < 2 or min(map(_loss, later[-2:])) <= limit:
        return None
    message = (
        f"The held-out loss has risen from {_loss(least):.3g} in {moment(least, series)} "
        f"to {_loss(latest):.3g}"
    )
    before, after = (with_layers(part)[-1].train_loss for part in (series[: place + 1], later))
    if before is None or after is None:
        return later[0], f"{message}."
    if after > before:  # the optimizer's trouble, not the data's
        return None
    fall = f"from {before:.3g} to {after:.3g}"
    return later[0], f"{message}, while the training loss fell {fall}."


def _growing_gap(series: Series) -> tuple[ReportData, str] | None:
    latest, smallest = series[-1], _LARGE_NATS
    if latest.error is None:  # a squared error has no natural unit
        smallest = 0.1 * max(map(_loss, series))

    def is_large(report: ReportData) -> bool:
        limit = max(smallest, _LARGE_SHARE * _loss(report), 3 * _stderr(report))
        return report.gap is not None and report.gap > limit

    earlier = series[(len(series) - 1) // 2]
    if not is_large(latest) or latest.gap is None or latest.gap < (earlier.gap or 0):
        return None
    if (latest.train_loss or 0) > (earlier.train_loss or math.inf):  # the optimizer's trouble
        return None
    message = (
        f"The held-out loss is {_loss(latest):.3g} and the training loss {latest.train_loss:.3g}"
    )
    if earlier is not latest and earlier.gap is not None:
        message += f"; that gap was {earlier.gap:.3g} in {moment(earlier, series)}"
    return series[onset(series, is_large)], f"{message}."


def _level(report: ReportData) -> float:
    """Wrong training labels put every layer's probe gap under 0, the first one's too."""
    return min(report.layers[0].probe_gap or 0, 0)


def _first_memorising_layer(report: ReportData) -> str | None:
    for row in report.layers[report.includes_input :]:
        limit = max(_CLEAR_PROBE_GAP, 3.5 * probe_stderr(report, row))
        if row.probe_gap is not None and row.probe_gap - _level(report) > limit:
            return row.name
    return None


def better_layer(series: Series) -> Finding | None:
    latest = series[-1]
    name = _layer_that_beats_the_model(latest)
    if name is None:
        return None
    message = (
        f"A linear head on {name} errs at most {latest[name].certified_probe_error:.1%}, and the "
        f"model itself {bounded_error(latest):.1%}.{leak_caveat(latest)}"
    )
    advice = (
        "The later layers lose what this one knows, as when they memorise wrong labels. "
        f"fit_probe(model, held_out_loader, {name!r}) gives that head."
    )
    epoch = series[onset(series, _layer_that_beats_the_model)].epoch
    return Finding("better_layer", name, epoch, message, advice)


def _layer_that_beats_the_model(report: ReportData) -> str | None:
    error = bounded_error(report)
    inner = [row for row in report.layers[:-1] if not (row.aliases_output or row.collapsed)]
    certified = [(row.certified_probe_error or 1.0, row.name) for row in inner]
    if error is None or not certified:
        return None
    (least, name), last = min(certified), report.layers[-1]
    # If a head on the output does as well, the model only needs more training.
    if least > (last.certified_probe_error or 1.0) - 2 * probe_stderr(report, last):
        return None
    if least < error - max(_CLEAR_LEAD, 2 * share_stderr(error, report.n)):
        return name
    return None
