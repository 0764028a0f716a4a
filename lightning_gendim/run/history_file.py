"""The history file of one log folder, which outlives the monitors that write to it."""

import itertools
import os
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from lightning_gendim._support.faults import Failure, Warner, attempt
from lightning_gendim.report import Report, as_report
from lightning_gendim.results.records import ReportData
from lightning_gendim.storage import formats, loading

_WAITING_SECONDS = 30
_UNWRITABLE = "write the history file", "Check that the log folder is writable."
_SHARED = (
    "another fit is writing to {0}, so this one's history is now {1}. The loggers' own files and "
    "the checkpoints may still be mixed up: give each job its own `version`."
)


@dataclass(frozen=True)
class FitStart:
    """Where a fit starts from, which says whether it continues a stored history."""

    step: int
    inherited: Sequence[Report] | None
    """The checkpoint's reports, if the fit was resumed from one that has the monitor's state."""
    identity: str = field(default_factory=lambda: uuid.uuid4().hex[:8])
    """Of this call of `fit`: two jobs may share a seed, or resume from one checkpoint."""

    def past(self, stored: Sequence[Report]) -> list[Report]:
        """The reports that came before this fit's first."""
        if self.inherited is not None:
            return list(map(formats.brief, self.inherited))
        if self.step == 0:
            return []
        return [report for report in stored if report.step <= self.step]


class HistoryFile:
    """Adds one Trainer call's reports to the file. It holds one fit.

    An earlier fit is moved aside. A fit that is still writing keeps the file, and this one goes on
    in a file of its own.
    """

    def __init__(
        self, path: str, fit: FitStart | None, warner: Warner, hyperparameters: dict[str, str]
    ) -> None:
        self._hyperparameters = hyperparameters
        self._path, self._fit, self._warner = path, fit, warner
        self._encoded: list[str] = []
        self._unwritten: list[Report] = []
        self._identity = fit.identity if fit else ""
        self._has_written = False
        self._seen = formats.read_if_present(path)
        """The file as it was at the start, and later as it was last written."""

    def add(self, reports: Sequence[Report]) -> None:
        """Only these latest reports keep their classes and suspects."""
        self._unwritten += reports  # after a failed write, the next one makes up for it
        content = formats.read_if_present(self._path)
        if self._fit is not None and self._is_another_fits(content):
            self._step_aside(self._fit)
        elif not self._has_written or content not in (self._seen, None):
            self._encoded = list(map(formats.report_json, self._kept(content)))
        brief = [formats.report_json(formats.brief(r)) for r in self._unwritten]
        older = brief[: len(brief) - len(reports)]
        encoded = [*self._encoded, *older, *map(formats.report_json, reports)]
        text = formats.history_json(encoded, self._hyperparameters, self._identity)
        formats.write_atomically(self._path, text)
        self._encoded += brief
        self._unwritten, self._seen, self._has_written = [], text.encode(), True

    def _is_another_fits(self, content: bytes | None) -> bool:
        """Whether a fit has written since this one last looked. A test is no such change."""
        if content == self._seen:
            return False
        identity, reports = _fit_in(content)
        return bool(reports) and (identity, reports) != _fit_in(self._seen)

    def _step_aside(self, fit: FitStart) -> None:
        if not self._has_written:
            self._encoded = list(map(formats.report_json, fit.past(_fit_in(self._seen)[1])))
        shared, self._has_written = self._path, True
        stem = shared.removesuffix(formats.HISTORY_SUFFIX)
        self._path = f"{stem}{formats.APART}{fit.identity}{formats.HISTORY_SUFFIX}"
        self._warner.warn(("shared", shared), _SHARED.format(shared, self._path))

    def _kept(self, content: bytes | None) -> list[Report]:
        stored = self._decoded(content)
        if self._fit is None or self._has_written:
            return stored
        past = self._fit.past(stored)
        if {report for report in stored if report.stage == "fit"} <= set(past):
            known = set(stored)
            return stored + [report for report in past if report not in known]
        self._move_aside()
        return past

    def _decoded(self, content: bytes | None) -> list[Report]:
        if content is None:
            return []
        try:
            stored = loading.run_from_json(self._path, content)
        except formats.FormatError as error:
            message = f"cannot add to {self._path}: {error}. It is now {self._move_aside()}."
            self._warner.warn(self._path, message)
            return []
        if self._fit is None:  # they are the fit's
            self._hyperparameters = stored.hyperparameters or self._hyperparameters
            self._identity = stored.fit
        return [as_report(formats.brief(report)) for report in stored.reports]

    def _move_aside(self) -> str:
        """To a name that a search of the folder passes over, so the folder stays one run."""
        stem = self._path.removesuffix(".json")
        names = (f"{stem}.{number}.json" for number in itertools.count(1))
        return formats.move_to_first_free(self._path, names)


def _of_a_fit(reports: Iterable[ReportData]) -> list[Report]:
    return [as_report(formats.brief(report)) for report in reports if report.stage == "fit"]


def _fit_in(content: bytes | None) -> tuple[str, list[Report]]:
    """The identity and the reports of the fit in a file. One that cannot be read has none."""
    stored = attempt(loading.run_from_json, "", content or b"")
    if isinstance(stored, Failure):
        return "", []
    return stored.fit, _of_a_fit(stored.reports)


def _file_to_continue(usual: str, known: Sequence[Report]) -> str:
    """Of the fits that have shared a folder, the one that a resume or a test belongs to."""
    own = set(_of_a_fit(known))
    others = formats.files_kept_apart(usual) if own else []
    if not others:
        return usual

    def reports_in_common(path: str) -> int:
        return len(own.intersection(_fit_in(formats.read_if_present(path))[1]))

    return max([usual, *others], key=reports_in_common)


class HistoryFiles:
    """The history file of each log folder. No method raises."""

    def __init__(self, prefix: str, warner: Warner) -> None:
        self.fit: FitStart | None = None
        self._name, self._warner = prefix + formats.HISTORY_SUFFIX, warner
        self._files: dict[str, HistoryFile] = {}
        self._waiting: dict[str, list[Report]] = {}
        self._stored_at = 0.0
        self.unstored: list[Report] = []

    @property
    def is_due(self) -> bool:
        """Reports without layers wait for a while, since each file is written whole."""
        is_late = time.perf_counter() > self._stored_at + _WAITING_SECONDS
        return is_late or any(report.has_layers for report in self.unstored)

    def lacks(self, folders: Sequence[str]) -> bool:
        return any(folder not in self._files for folder in folders)

    def open(
        self, folders: Sequence[str], hyperparameters: dict[str, str], known: Sequence[Report]
    ) -> None:
        """`known` are the run's reports so far. A fit opens its files when it starts."""
        for folder in set(folders) - set(self._files):
            with self._warner.guard(*_UNWRITABLE):
                path = _file_to_continue(os.path.join(folder, self._name), known)
                self._files[folder] = HistoryFile(path, self.fit, self._warner, hyperparameters)

    def store(self, folders: Sequence[str]) -> None:
        reports, self.unstored, self._stored_at = self.unstored, [], time.perf_counter()
        for folder in folders:
            self._waiting.setdefault(folder, []).extend(reports)  # until the file can be opened
            if folder in self._files:
                with self._warner.guard(*_UNWRITABLE):
                    self._files[folder].add(self._waiting.pop(folder))
