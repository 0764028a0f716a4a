"""The `gendim` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from lightning_gendim.display.frames import as_csv
from lightning_gendim.display.tables import as_text
from lightning_gendim.report import as_report
from lightning_gendim.storage.formats import FormatError, encode_report
from lightning_gendim.storage.loading import Run, history_files, latest, read_runs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "gendim", description="Read what GeneralizationMonitor stored."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    show = commands.add_parser("show", help="print the table and the best layers of runs")
    show.add_argument(
        "runs", nargs="+", metavar="RUN", help="a log folder, JSON file or checkpoint"
    )
    show.add_argument("--all", action="store_true", help="every report, not only the latest")
    form = show.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a JSON list of reports")
    form.add_argument("--csv", action="store_true", help="print one CSV line for each layer")
    show.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="save the latest report's figure, numbered if there are several runs",
    )
    return parser


def _complain(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename:
        error = ValueError(f"{error.filename}: {error.strerror}")
    print(f"gendim: {error}", file=sys.stderr)


def _render(runs: list[Run], arguments: argparse.Namespace) -> str:
    if arguments.all:
        shown = [(run.source, run.reports) for run in runs]
    else:
        shown = [(run.source, latest(run.reports)) for run in runs]
    if arguments.csv:
        return as_csv(shown).rstrip("\n")
    reports = [(source, report) for source, chosen in shown for report in chosen]
    if arguments.json:
        return json.dumps([{"run": source, **encode_report(r)} for source, r in reports], indent=2)
    return "\n\n".join(f"== {source}\n{as_text(report)}" for source, report in reports)


def _printable(text: str) -> str:
    """Escapes what the terminal's encoding lacks, as Python does on stderr."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _plot(runs: list[Run], path: Path) -> None:
    for number, run in enumerate(runs, start=1):
        target = path
        if len(runs) > 1:
            target = path.with_stem(f"{path.stem}-{number}")
        as_report(latest(run.reports)[0]).plot().savefig(target)


def main(argv: Sequence[str] | None = None) -> int:
    """Shows every run that can be read, and returns 1 if any could not."""
    arguments = _parser().parse_args(argv)
    runs: list[Run] = []
    errors: list[Exception] = []
    for name in arguments.runs:
        try:
            files = history_files(name)
        except FormatError as error:
            files = []
            errors.append(error)
        for file in files:
            try:
                runs += read_runs(file)
            except (OSError, FormatError) as error:
                errors.append(error)
    try:
        if runs:
            print(_printable(_render(runs, arguments)), flush=True)
        if arguments.plot:
            _plot(runs, arguments.plot)
    except BrokenPipeError:  # `| head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, ArithmeticError) as error:
        errors.append(error)
    for problem in errors:
        _complain(problem)
    if errors:
        return 1
    return 0
