"""Where reports go: the loggers' keys, the history file, TensorBoard, artifacts and the summary."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from lightning_gendim._support.faults import Warner
from lightning_gendim.display.board import Board
from lightning_gendim.display.scalars import scalars
from lightning_gendim.options import Options
from lightning_gendim.report import Report
from lightning_gendim.storage import formats
from lightning_gendim.trainer import artifacts, facts, loggers
from lightning_gendim.trainer.conclusion import conclusion
from lightning_gendim.trainer.history import History
from lightning_gendim.trainer.history_file import FitStart, HistoryFile
from lightning_gendim.trainer.keys import log_keys

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

Guard = Callable[..., AbstractContextManager[None]]
_STORING_SECONDS = 30
"""Reports without layers wait so long for the history file, which is written whole."""


class Publisher:
    """Every rank logs; only the first writes anything else. No method raises."""

    def __init__(
        self, trainer: "Trainer", options: Options, history: History, warner: Warner, guard: Guard
    ) -> None:
        self._trainer, self._options, self._history = trainer, options, history
        self._warner, self._guard = warner, guard
        self._board: Board | None = None
        self._withheld: dict[str, float] = {}
        self._fit: FitStart | None = None
        self._files: dict[str, HistoryFile] = {}
        self._unstored: list[Report] = []
        self._stored_at = 0.0

    def start_fit(self) -> None:
        self._fit = self._history.start_fit(self._trainer.global_step, self._log_folders())

    def log(self, module: "LightningModule", report: Report) -> None:
        with self._guard("log the report"):
            values = scalars(report, self._options.prefix)
            refused = loggers.refused_keys(self._trainer, values)
            self._withheld |= {key: value for key, value in values.items() if key in refused}
            log_keys(module, values, refused)

    def write(self, reports: Sequence[Report]) -> None:
        """After Lightning has written the same validation's keys."""
        withheld, self._withheld = self._withheld, {}
        if not self._trainer.is_global_zero:
            return
        self._unstored += reports
        if reports[0].has_layers or time.perf_counter() > self._stored_at + _STORING_SECONDS:
            self.store()
        if withheld:
            for logger in self._trainer.loggers:
                with self._guard(f"write to {type(logger).__name__}"):
                    loggers.write(self._trainer, logger, withheld)
        with self._guard("write to TensorBoard"):
            if self._board is None:
                writers = loggers.tensorboard_writers(self._trainer)
                self._board = Board(writers, self._options.prefix)
            for report in reports:
                self._board.show(report, facts.logged_step(self._trainer))

    def _log_folders(self) -> list[str]:
        if self._trainer.is_global_zero:
            with self._guard("find the log folder"):
                return facts.log_folders(self._trainer)
        return []

    def store(self) -> None:
        if not self._unstored:
            return
        reports, self._unstored, self._stored_at = self._unstored, [], time.perf_counter()
        folders = self._log_folders()
        self._history.logged_to(folders)
        for folder in folders:
            with self._guard("write the history file", "Check that the log folder is writable."):
                if folder not in self._files:
                    path = os.path.join(folder, self._options.prefix + formats.HISTORY_SUFFIX)
                    settings = facts.hyperparameters(self._trainer)
                    self._files[folder] = HistoryFile(path, self._fit, self._warner, settings)
                self._files[folder].add(reports)

    def can_afford_figures(self, monitor_seconds: float) -> bool:
        return self._board is not None and self._board.can_afford_figures(monitor_seconds)

    def draw(self) -> None:
        if self._board is not None:
            with self._guard("draw the figures"):
                self._board.draw(self._history.of_this_run)

    def conclude(self, stage: str) -> None:
        trainer, prefix = self._trainer, self._options.prefix
        if self._board is not None:
            with self._guard("write to TensorBoard"):
                self._board.publish_layout()  # in case the user has written one since
        for logger in trainer.loggers:
            with self._guard(f"give {type(logger).__name__} its artifacts"):
                artifacts.upload(trainer, logger, self._history.of_this_run, prefix)
        if stage == "fit" and self._options.verbose and not trainer.barebones:
            with self._guard("print the summary"):
                print(conclusion(trainer, self._history.of_this_run, prefix))
