"""Several runs at once, from Python: as a page, or as a data frame."""

import html
from collections.abc import Sequence
from os import PathLike, fspath
from typing import TYPE_CHECKING

from lightning_gendim._support.faults import Warner
from lightning_gendim.display.frames import tidy_dataframe
from lightning_gendim.page.document import as_document
from lightning_gendim.results.records import ReportData
from lightning_gendim.storage import formats, loading

if TYPE_CHECKING:
    import pandas

RunSource = str | PathLike[str] | Sequence[ReportData] | ReportData


class Dashboard:
    """The page of one or more runs, which needs no server or network. A notebook shows it inline.

    Attributes:
        html: The whole page.
    """

    def __init__(self, html: str) -> None:
        self.html = html

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page as one file.

        Args:
            path: The file, or a URL that fsspec knows. Missing folders are made.

        Raises:
            OSError: If the file cannot be written.
        """
        formats.write_atomically(fspath(path), self.html)

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width: 100%; height: 850px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def dashboard(*runs: RunSource) -> Dashboard:
    """Make the page that TensorBoard's GENDIM tab shows.

    Args:
        *runs: Each a log folder with any number of runs below it, a JSON file, a checkpoint, a
            history such as `monitor.history`, or one report.

    Returns:
        The page, to `save` or to show in a notebook.

    Raises:
        OSError: If a path does not exist or cannot be read.
        ValueError: If there is no report, or a file is damaged or has a newer format.
    """
    return Dashboard(as_document(_read(runs)))


def runs_dataframe(*runs: RunSource) -> "pandas.DataFrame":
    """Make a tidy data frame, with one row for each run, validation and layer.

    Args:
        *runs: As for `dashboard`.

    Returns:
        The columns `run`, `stage`, `dataloader_idx`, `epoch`, `step`, `n`, `depth` and `layer`,
        then each layer's fields, the whole model's numbers, and `hyperparameters.<name>`.

    Raises:
        ImportError: If pandas is not installed.
        OSError: If a path does not exist or cannot be read.
        ValueError: If there is no report, or a file is damaged or has a newer format.
    """
    return tidy_dataframe(_read(runs))


def _read(sources: Sequence[RunSource]) -> list[loading.StoredRun]:
    runs, errors = loading.read_all(s for s in sources if isinstance(s, str | PathLike))
    if errors:
        raise errors[0]
    for warning in loading.warnings_of(runs):
        Warner().warn(warning, warning)
    for number, source in enumerate(sources, start=1):
        if isinstance(source, str | PathLike):
            continue
        reports = [source] if isinstance(source, ReportData) else list(source or ())
        if not reports or not all(isinstance(report, ReportData) for report in reports):
            raise ValueError(
                f"expected run {number} to be a path or reports, received {source!r:.80}"
            )
        runs.append(loading.StoredRun(f"run {number}", reports))
    if not runs:
        raise ValueError("expected at least one run")
    return runs
