"""Runs side by side, each at its best epoch."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from lightning_gendim.display.frames import no_formula
from lightning_gendim.display.summary import wrapped
from lightning_gendim.display.tables import aligned, number
from lightning_gendim.findings.diagnosis import diagnose
from lightning_gendim.findings.finding import Finding, recent_layers
from lightning_gendim.findings.verdict import best_report, series_of, useful_probe_layer
from lightning_gendim.results.records import bounded_error
from lightning_gendim.storage.loading import Run, run_names

_SHARE_DELTA = (
    "Each certificate holds for its own run. For the one that you pick among {0}, train with "
    "delta / {0}, or test it on fresh data."
)


@dataclass(frozen=True)
class RankedRun:
    """One line of the comparison. All but the findings are of the best epoch."""

    run: str
    hyperparameters: dict[str, str]
    epoch: int
    step: int
    error: float | None
    certified_error: float | None
    held_out_loss: float | None
    gap: float | None
    leaked: float | None
    best_layer: str | None
    best_probe_layer: str | None
    findings: list[str]

    @classmethod
    def of(cls, name: str, run: Run, findings: Sequence[Finding]) -> "RankedRun":
        series = series_of(run.reports)[0]
        best = best_report(series) or series[-1]
        measured = recent_layers([r for r in series if r.step <= best.step]) or best
        return cls(
            name,
            run.hyperparameters,
            best.epoch,
            best.step,
            bounded_error(best),
            best.certified_error,
            best.held_out_loss,
            best.gap,
            series[-1].leaked,
            measured.best_layer,
            useful_probe_layer(measured),
            list(dict.fromkeys(finding.kind for finding in findings)),
        )

    @property
    def order(self) -> tuple[float, ...]:
        """A run with a leak only looks good."""
        values = (self.certified_error, self.held_out_loss)
        return float(bool(self.leaked)), *(math.inf if v is None else v for v in values)

    def cells(self) -> dict[str, str]:
        certified = _share(self.certified_error)
        if self.leaked and self.certified_error is not None:
            certified += " (leak)"
        return {
            "epoch": str(self.epoch),
            "error": _share(self.error),
            "at most": certified,
            "loss": number(self.held_out_loss),
            "gap": number(self.gap),
            "least bound": self.best_layer or "-",
            "features": self.best_probe_layer or "-",
            "findings": ", ".join(self.findings),
        }


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def ranked_runs(runs: Sequence[Run]) -> list[RankedRun]:
    """Best first."""
    named = zip(run_names([run.source for run in runs]), runs, strict=True)
    found = [RankedRun.of(name, run, diagnose(run.reports)) for name, run in named]
    return sorted(found, key=lambda standing: standing.order)


def differing(ranked: Sequence[RankedRun]) -> list[str]:
    keys = dict.fromkeys(key for standing in ranked for key in standing.hyperparameters)
    return [key for key in keys if len({s.hyperparameters.get(key) for s in ranked}) > 1]


def comparison_text(ranked: Sequence[RankedRun]) -> str:
    keys, rows = differing(ranked), []
    for standing in ranked:
        settings = (standing.hyperparameters.get(key, "-") for key in keys)
        rows.append([standing.run, *settings, *standing.cells().values()])
    columns = zip(["run", *keys, *ranked[0].cells()], *rows, strict=True)
    filled = [column for column in columns if set(column[1:]) != {"-"}]
    lines = aligned(list(zip(*filled, strict=True)))
    if sum(standing.certified_error is not None for standing in ranked) > 1:
        lines += ["", wrapped(_SHARE_DELTA.format(len(ranked)), later="")]
    return "\n".join(lines)


def comparison_records(ranked: Sequence[RankedRun]) -> list[dict[str, Any]]:
    keys = differing(ranked)
    return [
        {"rank": rank, **vars(s), "hyperparameters": {k: s.hyperparameters.get(k) for k in keys}}
        for rank, s in enumerate(ranked, start=1)
    ]


def comparison_csv(ranked: Sequence[RankedRun]) -> str:
    """The hyperparameters come last, so that the other columns keep their places."""
    names = ["rank", *(f.name for f in fields(RankedRun) if f.name != "hyperparameters")]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow([*names, *(f"hyperparameters.{key}" for key in differing(ranked))])
    for record in comparison_records(ranked):
        record["findings"] = " ".join(record["findings"])
        values = [*map(record.__getitem__, names), *record["hyperparameters"].values()]
        writer.writerow(v if re.fullmatch(r"-[\d.e-]+", str(v)) else no_formula(v) for v in values)
    return text.getvalue()
