"""One call of `fit`, `validate` or `test`, as the monitor lives through it.

Only construction may raise. Every later fault becomes a warning.
"""

import dataclasses
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_gendim._support.faults import Warner, explain
from lightning_gendim.findings.diagnosis import urgent_findings
from lightning_gendim.findings.verdict import series_of
from lightning_gendim.measure.inputs import ReportHeader
from lightning_gendim.options import Options
from lightning_gendim.report import Report
from lightning_gendim.tracing.hooks import close_all_watches
from lightning_gendim.trainer import facts, watched
from lightning_gendim.trainer.history import History
from lightning_gendim.trainer.publishing import Publisher
from lightning_gendim.trainer.roll_call import Attendance
from lightning_gendim.trainer.time_budget import TimeBudget
from lightning_gendim.trainer.validation import Validation
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.run import MonitoredRun
from lightning_gendim.validation.training_inputs import TrainingInputs

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_NOT_AVERAGED = (
    "this is not about the weights that the fit returns, which StochasticWeightAveraging puts in "
    "at its end; call `trainer.validate` afterwards to measure those"
)
_TOO_SMALL = (
    "the error and the loss alone take more than `time_budget`, so the layers are not measured "
    "again; raise it, or validate less often"
)


class Session:
    """Decides which validations are measured, and hands their reports on."""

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
        self._publisher = Publisher(trainer, options, history, self._warner, self._guard)
        self._validation: Validation | None = None
        self._fresh: list[Report] = []
        self._validations = 0
        self._seconds = 0.0
        self._first_epoch: int | None = None
        self._looks_for_leaks, self._has_reports = True, False
        self._budget: TimeBudget | None = None
        self._run_without_layers = self._run
        if stage == "fit" and options.time_budget is not None:
            has_figures = any(facts.is_a(each, "TensorBoardLogger") for each in trainer.loggers)
            self._budget = TimeBudget(options.time_budget, has_figures)
            self._run_without_layers = MonitoredRun(
                module,
                options.without_layers(),
                self._warner,
                training_inputs,
                measures_layers=False,
            )

    @contextmanager
    def _guard(self, activity: str, remedy: str = "") -> Iterator[None]:
        started = time.perf_counter()
        with self._warner.guard(activity, remedy):
            yield
        self._seconds += time.perf_counter() - started

    def start_training(self) -> None:
        self._publisher.start_fit()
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
        if epoch == self._first_epoch and self._looks_for_leaks:
            started = time.perf_counter()
            try:  # a guard would add a tenth to this
                self._run.training_inputs.add(batch)
            except Exception as error:
                self._looks_for_leaks = False
                self._warner.warn("leaks", f"could not look for leaks: {explain(error)}")
            self._seconds += time.perf_counter() - started

    def start_evaluation(self) -> None:
        self._validation, self._fresh = None, []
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
                run = self._affordable_run(ranks)
                self._validation = Validation(self._trainer, self._module, run, ranks)

    def _affordable_run(self, ranks: Ranks) -> MonitoredRun:
        if self._budget is None:
            return self._run
        wanted = self._budget.allows_layers(self._seconds) or facts.is_last_validation(
            self._trainer
        )
        if waiting := watched.needing_layers(self._trainer, self._options.prefix):
            wanted = True
            self._warner.warn("time_budget", f"`time_budget` is ignored: {waiting}.")
        measures_layers = all(ranks.all_gather(wanted))
        self._budget.start_validation(measures_layers, self._seconds)
        if self._budget.is_too_small:
            self._warner.warn("time_budget", _TOO_SMALL)
        if measures_layers:
            return self._run
        return self._run_without_layers

    def start_batch(self, batch: Any, index: int | None) -> None:
        if self._validation is not None:
            with self._guard("start capturing"):
                self._validation.start_batch(batch, index)
            if self._budget is not None:
                self._budget.start_step()

    def end_batch(self, returned: Any, index: int | None) -> None:
        if self._validation is not None and self._budget is not None:
            self._budget.end_step()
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
        self._has_reports |= bool(self._fresh)
        if self._fresh and validation.measures_layers:
            self._run.norms.forget_unused()
        if not self._trainer.barebones:
            for report in self._fresh:
                self._publisher.log(self._module, report)
        if self._stage == "fit" and validation.measures_layers:
            with self._guard("check the monitored keys"):
                for key, message in watched.missing(self._trainer, self._fresh, self._options):
                    self._warner.warn(key, message)
        if self._stage == "fit":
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
        if not report.has_layers and not report.leaked:  # near-copies void its certificate too
            earlier = (r for r in reversed(self._history.of_this_run) if r.has_layers)
            known = next((r for r in earlier if r.dataloader_idx == report.dataloader_idx), report)
            if known.leaked:
                report = dataclasses.replace(report, overlap=known.overlap)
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

    def end_evaluation(self) -> None:
        if not self._fresh:
            return
        self._publisher.write(self._fresh)
        if self._budget is not None:
            self._budget.end_validation(self._seconds)
        elif self._publisher.can_afford_figures(self._seconds):
            self._publisher.draw()

    def finish(self) -> None:
        self.abandon()
        if self._stage == "fit" and self._validations == 0 and self._trainer.is_global_zero:
            self._warner.warn("no validation", "this fit never validated, so nothing was measured.")
        if self._budget is None or self._budget.allows_figures(self._seconds):
            self._publisher.draw()
        if self._has_reports and self._trainer.is_global_zero:
            self._publisher.conclude(self._stage)
        if self._trainer.local_rank == 0:
            with self._guard("return the history to the main process"):
                self._history.send_to_parent()

    def abandon(self) -> None:
        with self._guard("remove the hooks"):
            close_all_watches()
        self._validation = None
        self._publisher.store()
