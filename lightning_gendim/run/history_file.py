"""The history file of one log folder, which outlives the monitors that write to it."""

import itertools
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_gendim._support.faults import Warner
from lightning_gendim.report import Report, as_report
from lightning_gendim.storage import formats, loading

_WAITING_SECONDS = 30


@dataclass(frozen=True)
class FitStart:
    """Where a fit starts from, which says whether it continues a stored history."""

    step: int
    inherited: Sequence[Report] | None
    """The checkpoint's reports, if the fit was resumed from one that has the monitor's state."""

    def past(self, stored: Sequence[Report]) -> list[Report]:
        """The reports that came before this fit's first."""
        if self.inherited is not None:
            return list(map(formats.brief, self.inherited))
        if self.step == 0:
            return []
        return [report for report in stored if report.step <= self.step]


class HistoryFile:
    """Adds one Trainer call's reports to the file. It holds one fit; any other is moved aside."""

    def __init__(
        self, path: str, fit: FitStart | None, warner: Warner, hyperparameters: dict[str, str]
    ) -> None:
        self._hyperparameters = hyperparameters
        self._path, self._fit, self._warner = path, fit, warner
        self._encoded: list[str] = []
        self._unwritten: list[Report] = []
        self._written: bytes | None = None

    def add(self, reports: Sequence[Report]) -> None:
        """Only these latest reports keep their classes and suspects."""
        self._unwritten += reports  # after a failed write, the next one makes up for it
        content = formats.read_if_present(self._path)
        if self._written is None or content not in (self._written, None):
            self._encoded = list(map(formats.report_json, self._kept(content)))
        brief = [formats.report_json(formats.brief(r)) for r in self._unwritten]
        older = brief[: len(brief) - len(reports)]
        encoded = [*self._encoded, *older, *map(formats.report_json, reports)]
        text = formats.history_json(encoded, self._hyperparameters)
        formats.write_atomically(self._path, text)
        self._encoded += brief
        self._unwritten, self._written = [], text.encode()

    def _kept(self, content: bytes | None) -> list[Report]:
        stored = self._decoded(content)
        if self._fit is None or self._written is not None:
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
        return [as_report(formats.brief(report)) for report in stored.reports]

    def _move_aside(self) -> str:
        """To a name that a search of the folder passes over, so the folder stays one run."""
        stem = self._path.removesuffix(".json")
        names = (f"{stem}.{number}.json" for number in itertools.count(1))
        return formats.move_to_first_free(self._path, names)


class HistoryFiles:
    """The history file of each log folder. No method raises."""

    def __init__(self, prefix: str, warner: Warner) -> None:
        self.fit: FitStart | None = None
        self._name, self._warner = prefix + formats.HISTORY_SUFFIX, warner
        self._files: dict[str, HistoryFile] = {}
        self._stored_at = 0.0
        self.unstored: list[Report] = []

    @property
    def is_due(self) -> bool:
        """Reports without layers wait for a while, since each file is written whole."""
        is_late = time.perf_counter() > self._stored_at + _WAITING_SECONDS
        return is_late or any(report.has_layers for report in self.unstored)

    def store(self, folders: Sequence[str], hyperparameters: dict[str, str]) -> None:
        reports, self.unstored, self._stored_at = self.unstored, [], time.perf_counter()
        for folder in folders:
            remedy = "Check that the log folder is writable."
            with self._warner.guard("write the history file", remedy):
                if folder not in self._files:
                    path = os.path.join(folder, self._name)
                    self._files[folder] = HistoryFile(path, self.fit, self._warner, hyperparameters)
                self._files[folder].add(reports)
