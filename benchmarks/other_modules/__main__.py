"""`GeneralizationMonitor()` in other libraries' modules, checked against their own numbers.

python -m benchmarks.other_modules [--only NAME]    (a library that is not installed is skipped)

The data is made up. Each cell shows the report's number, then the module's own. The exit status
is 1 if any differ, or if nothing ran.
"""

import argparse
import importlib
import importlib.util
import math
import sys
import warnings
from collections.abc import Iterator

from benchmarks import command
from benchmarks.other_modules.fitting import Case, Own
from lightning_gendim import GeneralizationMonitor, GeneralizationWarning, Report

LIBRARIES = {
    "torch_geometric": "graphs",
    "pytorch_tabular": "tables",
    "pytorch_forecasting": "forecasts",
    "chemprop": "molecules",
    "monai": "segmentation",
}
COLUMNS = ("Module", "n", "Error", "Loss", "Unit", "Labelled bounds", "Agrees", "Warnings")


def cases(only: str) -> Iterator[tuple[str, Case]]:
    wanted_library, _, wanted_case = only.partition("/")
    for library, module in LIBRARIES.items():
        if wanted_library not in ("", library):
            continue
        if importlib.util.find_spec(library) is None:
            print(f"skipping {library}, which is not installed", file=sys.stderr)
            continue
        for name, case in importlib.import_module(f"{__package__}.{module}").CASES.items():
            if wanted_case in ("", name):
                yield f"{library}/{name}", case


def agrees(report: Report, own: Own) -> bool:
    def same(ours: float | None, theirs: float | None) -> bool:
        if ours is None or theirs is None:
            return theirs is None is ours or (ours is None and not own.is_supported)
        return math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-6)

    return (
        report.n == own.n and same(report.error, own.error) and same(report.held_out_loss, own.loss)
    )


def beside(*values: float | None) -> str:
    return " / ".join("none" if value is None else f"{value:.5g}" for value in values)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def check(name: str, case: Case, monitor: GeneralizationMonitor) -> bool:
    """Fits one module and prints its row."""
    command.quieten_and_seed()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GeneralizationWarning)
        own = case(monitor)
    said = "; ".join(str(w.message) for w in caught if w.category is GeneralizationWarning)
    report = monitor.report
    if report is None:
        print_row(name, beside(None, own.n), "", "", "", "no report", "NO", said)
        return False
    is_labelled = report.loss != "none" and not any("label-free" in note for note in report.notes)
    bounds = sum(is_labelled and layer.bound is not None for layer in report.layers)
    is_right = agrees(report, own)
    print_row(
        name,
        beside(report.n, own.n),
        beside(report.error, own.error),
        beside(report.held_out_loss, own.loss),
        report.unit,
        f"{bounds} of {len(report.layers)}",
        "yes" if is_right else "NO",
        said,
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only", default="", metavar="NAME", help=f"a row's name, or one of {', '.join(LIBRARIES)}"
    )
    chosen = list(cases(parser.parse_args().only))
    if not chosen:
        sys.exit(f"nothing to run: name a row, or one of {', '.join(LIBRARIES)} that is installed")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    results = [check(name, case, GeneralizationMonitor()) for name, case in chosen]
    sys.exit(int(not all(results)))


if __name__ == "__main__":
    main()
