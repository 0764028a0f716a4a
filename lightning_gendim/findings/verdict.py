"""Which checkpoint to keep, and which layer to use."""

from collections.abc import Sequence

from lightning_gendim.findings.finding import Series, moment, probe_stderr
from lightning_gendim.results.records import AnyReport, ReportData, with_layers


def series_of(reports: Sequence[AnyReport]) -> list[list[AnyReport]]:
    """By stage and loader; first the fit's first loader. Of several fits, only the last counts."""
    found: dict[tuple[str, int], list[AnyReport]] = {}
    for report in reports:
        series = found.setdefault((report.stage, report.dataloader_idx), [])
        if series and report.stage == "fit" and report.step < series[-1].step:
            series.clear()
        series.append(report)
    return [found[key] for key in sorted(found, key=lambda key: (key[0] != "fit", key[1]))]


def best_report(series: Sequence[AnyReport]) -> AnyReport | None:
    """That with the least certified error, or else the least held-out loss. The earlier of two."""
    if series[-1].stage != "fit":
        series = series[-1:]
    fields = ("certified_error", "held_out_loss")
    if all(_is_no_better_than_guessing(report) for report in with_layers(series)):
        fields = fields[::-1]  # as with a rare class, where only the loss shows progress
    for field in fields:
        values = [(getattr(report, field), index) for index, report in enumerate(series)]
        if known := [pair for pair in values if pair[0] is not None]:
            return series[min(known)[1]]
    return None


def _is_no_better_than_guessing(report: ReportData) -> bool:
    if report.decisions is None or report.error is None:
        return False
    return (
        report.decisions.top_class_share == 1
        and report.error >= report.decisions.guessing_error - 1e-9
    )


def useful_probe_layer(report: ReportData) -> str | None:
    """`best_probe_layer`, unless even its head does no better than guessing."""
    name = report.best_probe_layer
    if name is None or report.decisions is None or report.decisions.shows_skill():
        return name
    row, guessing = report[name], report.decisions.guessing_error
    if row.probe_error is not None and row.probe_error > guessing - 2 * probe_stderr(report, row):
        return None
    return name


def leak_caveat(report: ReportData) -> str:
    """To follow a certificate, wherever one is shown."""
    if not report.leaked:
        return ""
    return (
        f" NOT VALID: {report.leaked:.1%} of the held-out inputs were found in the training data."
    )


def verdict(series: Series) -> list[str]:
    """A sentence on the checkpoint, if there is a way to choose one, and one on the layers."""
    best, lines = best_report(series), []
    if best is not None:
        lines.append(_checkpoint_line(best, series))
    latest = with_layers(series)[-1]
    if best is None or best is latest:
        return [*lines, layer_line(latest)]
    if latest is series[-1]:
        return [*lines, layer_line(latest, " at the end")]
    return [*lines, layer_line(latest, f" in {moment(latest, series)}")]


def _checkpoint_line(best: ReportData, series: Series) -> str:
    start = "Held out:"
    if best.stage == "fit":
        start = f"Keep {moment(best, series)}:"
    if best.error is None or best.certified_error is None:
        return f"{start} loss {best.held_out_loss:.3g}.{leak_caveat(best)}"
    error = f"error {best.error:.1%}"
    if best.example_error is not None:
        error = f"mean error of an example {best.example_error:.1%}"
    return f"{start} {error}, certified at most {best.certified_error:.1%}.{leak_caveat(best)}"


def layer_line(report: ReportData, when: str = "") -> str:
    text = f"Best layer{when}: {report.best_layer} (least bound)"
    if report.best_layer is None:
        text = "No layer has a bound"
    name = useful_probe_layer(report)
    if name is None and report.best_probe_layer is not None:
        return f"{text}. No layer's features predict the labels."
    if name is None:
        return f"{text}."
    certified = report[name].certified_probe_error
    if certified is None and name == report.layers[-1].name:  # a prediction is no feature
        return f"{text}."
    if certified is None:
        return f"{text}. Take features from {name}."
    unless = ", were it not for the leak" if report.leaked else ""
    return f"{text}. Take features from {name}: a head on it errs at most {certified:.1%}{unless}."
