"""One call of `fit`, `validate` or `test`, as the monitor lives through it.

Only construction may raise. Every later fault becomes a warning.
"""

import dataclasses
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_gendim._support.diagnostics import Warner, explain
from lightning_gendim.display.board import Board
from lightning_gendim.display.scalars import scalars
from lightning_gendim.findings.diagnosis import urgent_findings
from lightning_gendim.findings.verdict import series_of
from lightning_gendim.measure.inputs import ReportHeader
from lightning_gendim.options import Options
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.pipeline.run import MonitoredRun
from lightning_gendim.pipeline.training_inputs import TrainingInputs
from lightning_gendim.report import Report
from lightning_gendim.storage import formats
from lightning_gendim.tracing.hooks import close_all_watches
from lightning_gendim.trainer import artifacts, facts, loggers, watched
from lightning_gendim.trainer.conclusion import conclusion
from lightning_gendim.trainer.history import History
from lightning_gendim.trainer.history_file import FitStart, HistoryFile
from lightning_gendim.trainer.roll_call import Attendance
from lightning_gendim.trainer.validation import Validation

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_NOT_AVERAGED = (
    "this is not about the weights that the fit returns, which StochasticWeightAveraging puts in "
    "at its end; call `trainer.validate` afterwards to measure those"
)


class Session:
    """Decides which validations are measured, and logs, stores and draws their reports."""

    def __init__(
        self,
        trainer: "Trainer",
        module: "LightningModule",
        options: Options,
        history: History,
        stage: str,
        attendance: Attendance,
        training_inputs: TrainingInputs,
    ) -> None:
        self._trainer, self._module, self._stage = trainer, module, stage
        self._options, self._history, self._attendance = options, history, attendance
        self._warner = Warner(silent=not trainer.is_global_zero)
        self._run = MonitoredRun(module, options, self._warner, training_inputs)
        self._board: Board | None = None
        self._validation: Validation | None = None
        self._fresh: list[Report] = []
        self._withheld: dict[str, float] = {}
        self._fit: FitStart | None = None
        self._files: dict[str, HistoryFile] = {}
        self._validations = 0
        self._seconds = 0.0
        self._first_epoch: int | None = None
        self._has_reports = False

    @contextmanager
    def _guard(self, activity: str, remedy: str = "") -> Iterator[None]:
        started = time.perf_counter()
        with self._warner.guard(activity, remedy):
            yield
        self._seconds += time.perf_counter() - started

    def start_training(self) -> None:
        self._fit = self._history.start_fit(self._trainer.global_step, self._log_folders())
        if not self._trainer.enable_validation:
            self._warner.warn(
                "no validation",
                "this fit has no validation loop, so nothing will be measured. "
                "Pass a validation loader and define `validation_step`.",
            )

    def see_training_batch(self, batch: Any) -> None:
        epoch = self._trainer.current_epoch
        if self._first_epoch is None:
            self._first_epoch = epoch
        if epoch == self._first_epoch:
            try:  # a guard would take as long as the work
                self._run.training_inputs.add(batch)
            except Exception as error:
                self._first_epoch = -1
                self._warner.warn("leaks", f"could not look for leaks: {explain(error)}")

    def start_evaluation(self) -> None:
        self._validation, self._fresh, self._withheld = None, [], {}
        if self._trainer.sanity_checking:
            return
        self._validations += 1
        if self._stage == "fit":
            self._history.count_validation()
        # A resumed fit also measures at once: a monitored key must exist from the start.
        due = (self._history.validations - 1) % self._options.every_n_validations == 0
        if due or self._validations == 1:
            ranks = Ranks()  # if asking fails, the others give this rank up
            with self._guard("find the other ranks"):
                ranks = self._attendance.present(self._trainer, self._module, self._validations)
            with self._guard("prepare the measurement"):
                self._validation = Validation(self._trainer, self._module, self._run, ranks)

    def start_batch(self, batch: Any, index: int | None) -> None:
        if self._validation is not None:
            with self._guard("start capturing"):
                self._validation.start_batch(batch, index)

    def end_batch(self, returned: Any, index: int | None) -> None:
        with self._guard("finish capturing"):
            close_all_watches()
        if self._validation is not None:
            with self._guard("finish capturing"):
                self._validation.end_batch(returned, index)

    def end_epoch(self) -> None:
        """Measure and log; `log` is not allowed any later."""
        validation, self._validation = self._validation, None
        if validation is None:
            return
        for index in validation.loaders:
            with self._guard(f"measure loader {index}"):
                self._fresh.append(self._noted(validation.report(self._header(index))))
        self._history.add(self._fresh)
        if self._fresh:
            self._has_reports = True
            self._run.norms.forget_unused()
        if not self._trainer.barebones:
            for report in self._fresh:
                self._log(report)
        if self._stage == "fit":
            with self._guard("check the monitored keys"):
                for key, message in watched.missing(self._trainer, self._fresh, self._options):
                    self._warner.warn(key, message)
            with self._guard("look for leaks and collapses"):
                self._warn_of_urgent_findings()

    def _warn_of_urgent_findings(self) -> None:
        if not (self._fresh and self._trainer.is_global_zero):
            return
        for series in series_of(self._history.of_this_run):
            if series[-1].stage != "fit":
                continue
            for finding in urgent_findings(series):
                if loader := series[-1].dataloader_idx:
                    self._warner.warn(finding.kind, f"in loader {loader}, {finding}")
                else:
                    self._warner.warn(finding.kind, str(finding))

    def _noted(self, report: Report) -> Report:
        if self._stage == "fit" and facts.will_average_weights(self._trainer):
            return dataclasses.replace(report, notes=(*report.notes, _NOT_AVERAGED))
        return report

    def _header(self, loader: int) -> ReportHeader:
        trainer, validation = self._trainer, None
        if self._stage == "fit":
            validation = self._history.validations
        return ReportHeader(
            self._stage, loader, trainer.current_epoch, trainer.global_step, validation
        )

    def _log(self, report: Report) -> None:
        with self._guard("log the report"):
            values = scalars(report, self._options.prefix)
            refused = loggers.refused_keys(self._trainer, values)
            for key, value in values.items():
                to_loggers = None  # Lightning's default; True warns where there is no logger
                if key in refused:
                    self._withheld[key], to_loggers = value, False
                # Every rank logs the same values. The last two flags together skip Lightning's
                # reduction over ranks, and its warning about skipping it.
                self._module.log(
                    key,
                    value,
                    logger=to_loggers,
                    add_dataloader_idx=False,
                    sync_dist=True,
                    rank_zero_only=True,
                )

    def _log_folders(self) -> list[str]:
        if self._trainer.is_global_zero:
            with self._guard("find the log folder"):
                return facts.log_folders(self._trainer)
        return []

    def _store(self) -> None:
        folders = self._log_folders()
        self._history.logged_to(folders)
        for folder in folders:
            with self._guard("write the history file", "Check that the log folder is writable."):
                if folder not in self._files:
                    path = os.path.join(folder, self._options.prefix + formats.HISTORY_SUFFIX)
                    settings = facts.hyperparameters(self._trainer)
                    self._files[folder] = HistoryFile(path, self._fit, self._warner, settings)
                self._files[folder].add(self._fresh)

    def end_evaluation(self) -> None:
        if not (self._fresh and self._trainer.is_global_zero):
            return
        self._store()
        if self._withheld:
            for logger in self._trainer.loggers:
                with self._guard(f"write to {type(logger).__name__}"):
                    loggers.write(self._trainer, logger, self._withheld)
        with self._guard("write to TensorBoard"):
            if self._board is None:
                writers = loggers.tensorboard_writers(self._trainer)
                self._board = Board(writers, self._options.prefix)
            for report in self._fresh:
                self._board.show(report, facts.logged_step(self._trainer))
        if self._board and self._board.can_afford_figures(self._seconds):
            self._draw(self._board)

    def _draw(self, board: Board) -> None:
        with self._guard("draw the figures"):
            board.draw(self._history.of_this_run)

    def finish(self) -> None:
        self.abandon()
        if self._stage == "fit" and self._validations == 0 and self._trainer.is_global_zero:
            self._warner.warn("no validation", "this fit never validated, so nothing was measured.")
        if self._board:
            self._draw(self._board)
            with self._guard("write to TensorBoard"):
                self._board.publish_layout()  # in case the user has written one since
        if self._has_reports and self._trainer.is_global_zero:
            self._conclude()
        if self._trainer.local_rank == 0:
            with self._guard("return the history to the main process"):
                self._history.send_to_parent()

    def _conclude(self) -> None:
        for logger in self._trainer.loggers:
            with self._guard(f"give {type(logger).__name__} its artifacts"):
                artifacts.upload(
                    self._trainer, logger, self._history.of_this_run, self._options.prefix
                )
        if self._stage == "fit" and self._options.verbose and not self._trainer.barebones:
            with self._guard("print the summary"):
                print(conclusion(self._trainer, self._history.of_this_run, self._options.prefix))

    def abandon(self) -> None:
        with self._guard("remove the hooks"):
            close_all_watches()
        self._validation = None
