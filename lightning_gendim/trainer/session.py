"""One call of `fit`, `validate` or `test`, as the monitor lives through it.

Only construction may raise. Every later fault becomes a warning.
"""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning_gendim._support.diagnostics import UnmeasurableError, Warner
from lightning_gendim.display.board import Board
from lightning_gendim.display.scalars import scalars
from lightning_gendim.measure.assembly import Occasion
from lightning_gendim.options import Options
from lightning_gendim.pipeline.analysis import Analysis, Pass
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.report import Report
from lightning_gendim.storage import formats
from lightning_gendim.tracing.hooks import close_all_watches
from lightning_gendim.trainer import facts, roll_call
from lightning_gendim.trainer.history import History

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer


class Session:
    def __init__(
        self,
        trainer: "Trainer",
        module: "LightningModule",
        options: Options,
        history: History,
        stage: str,
        call_number: int,
    ) -> None:
        self._trainer, self._module, self._stage = trainer, module, stage
        self._options, self._history, self._call_number = options, history, call_number
        self._warner = Warner()
        self._warner.silent = not trainer.is_global_zero
        self._analysis = Analysis(module, options, self._warner)
        self._ranks = facts.ranks_of(trainer)
        self._board: Board | None = None
        self._passes: dict[int, Pass] = {}
        self._batches: Counter[int] = Counter()
        self._expected: list[float] = []
        self._fresh: list[Report] = []
        self._validations = 0
        self._seconds = 0.0

    @contextmanager
    def _guard(self, activity: str, remedy: str = "") -> Iterator[None]:
        started = time.perf_counter()
        with self._warner.guard(activity, remedy):
            yield
        self._seconds += time.perf_counter() - started

    def start_training(self) -> None:
        if self._trainer.global_step == 0:
            self._history.start_fit()
        if not self._trainer.enable_validation:
            self._warner.warn(
                "no validation",
                "this fit has no validation loop, so nothing will be measured. "
                "Pass a validation loader and define `validation_step`.",
            )

    def start_evaluation(self) -> None:
        self._passes, self._batches, self._fresh = {}, Counter(), []
        if self._trainer.sanity_checking:
            return
        self._validations += 1
        self._history.validations += self._stage == "fit"
        # A resumed fit also measures at once: a monitored key must exist from the start.
        due = (self._history.validations - 1) % self._options.every_n_validations == 0
        if due or self._validations == 1:
            with self._guard("prepare the measurement"):
                self._take_the_roll()
            with self._guard("prepare the measurement"):
                self._expected = facts.expected_batches(self._trainer)
                self._passes = {i: self._make_pass(i) for i in range(len(self._expected))}

    def _take_the_roll(self) -> None:
        trainer, ranks = self._trainer, self._ranks
        if ranks.size > 1 and roll_call.may_have_absent_ranks(trainer, self._module):
            occasion = f"{self._options.prefix}/{self._call_number}/{self._validations}"
            if not roll_call.everyone_is_present(ranks, occasion):
                self._ranks = Ranks()

    def _make_pass(self, index: int) -> Pass:
        """Never raises: a rank without its pass would leave the others waiting."""
        trainer = self._trainer
        measurement = Pass(self._analysis, self._ranks, index)
        with measurement.capturing():
            loaders = facts.evaluation_loaders(trainer)
            loader = loaders[index] if index < len(loaders) else None
            numbering = facts.numbering_of(loader, self._ranks)
            measurement.start(facts.host_of(trainer, self._module), numbering, loader)
            if self._ranks.size < trainer.world_size:
                note = "not every rank takes part, so this is one rank's share of the samples"
                measurement.note(note, warn=True)
        return measurement

    def start_batch(self, batch: Any, index: int | None) -> None:
        with self._guard("start capturing"):
            if index is None and len(self._passes) > 1:
                for combined in self._passes.values():
                    combined.failure = UnmeasurableError(
                        "the loaders are combined into one batch; use the 'sequential' mode"
                    )
            if measurement := self._passes.get(index or 0):
                self._batches[index or 0] += 1
                measurement.before_batch(batch)

    def end_batch(self, index: int | None) -> None:
        with self._guard("finish capturing"):
            close_all_watches()
        with self._guard("finish capturing"):
            if measurement := self._passes.get(index or 0):
                measurement.after_batch()

    def end_epoch(self) -> None:
        """Measure and log; `log` is not allowed any later."""
        trainer, passes, self._passes = self._trainer, self._passes, {}
        validation = self._history.validations if self._stage == "fit" else None
        for index in list(passes):
            occasion = Occasion(
                self._stage, index, trainer.current_epoch, trainer.global_step, validation
            )
            with self._guard(f"measure loader {index}"):
                seen, expected = self._batches[index], self._expected[index]
                if seen < expected < math.inf:
                    passes[index].note(f"this pass was cut short: {seen} of {expected} batches")
                self._fresh.append(passes.pop(index).finish(occasion))
        self._history.reports.extend(self._fresh)
        if self._fresh:
            self._analysis.norms.forget_unused()
        for report in self._fresh if not trainer.barebones else ():
            with self._guard("log the report"):
                # Every rank logs the same values. These two flags together skip Lightning's
                # reduction over ranks, and its warning about skipping it.
                self._module.log_dict(
                    scalars(report, self._options.prefix),
                    add_dataloader_idx=False,
                    sync_dist=True,
                    rank_zero_only=True,
                )

    def end_evaluation(self) -> None:
        if not (self._fresh and self._trainer.is_global_zero):
            return
        with self._guard("write the history file", "Check that the log folder is writable."):
            for folder in facts.log_folders(self._trainer):
                path = os.path.join(folder, self._options.prefix + formats.HISTORY_SUFFIX)
                formats.write_atomically(path, self._history.as_json(len(self._fresh)))
        with self._guard("write to TensorBoard"):
            if self._board is None:
                self._board = Board(facts.tensorboard_writers(self._trainer), self._options.prefix)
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
        if self._trainer.local_rank == 0:
            with self._guard("return the history to the main process"):
                self._history.send_to_parent()

    def abandon(self) -> None:
        with self._guard("remove the hooks"):
            close_all_watches()
        self._passes = {}
