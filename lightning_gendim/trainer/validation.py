"""One measured validation: a pass over each of its loaders."""

import math
from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.measure.inputs import ReportHeader
from lightning_gendim.report import Report
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.trainer import distribution, facts
from lightning_gendim.validation.loader_pass import LoaderPass
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.reporting import make_report
from lightning_gendim.validation.run import MonitoredRun

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

_COMBINED = "the loaders are combined into one batch; use the 'sequential' mode"


class Validation:
    """Sends each batch to its loader's pass."""

    def __init__(
        self, trainer: "Trainer", module: "LightningModule", run: MonitoredRun, ranks: Ranks
    ) -> None:
        """Every rank must call this. It raises on all of them or on none."""
        self._trainer, self._run, self._ranks = trainer, run, ranks
        self.measures_layers = run.measures_layers
        ranks.together("start its passes", lambda: self._prepare(module))

    def _prepare(self, module: "LightningModule") -> None:
        self._expected = facts.expected_batches(self._trainer)
        self._batches: Counter[int] = Counter()
        self._numberings: dict[int, Numbering] = {}
        self.loaders = range(len(self._expected))
        self._passes = {index: self._start_pass(module, index) for index in self.loaders}

    def _start_pass(self, module: "LightningModule", index: int) -> LoaderPass | Failure:
        """A fault costs only this rank's share of this loader."""
        try:
            loader = distribution.loader_facts(self._trainer, index, self._ranks)
            self._numberings[index] = loader.numbering
            return LoaderPass(self._run, facts.host_of(self._trainer, module), loader)
        except Exception as error:
            return Failure(explain(error))

    def start_batch(self, batch: Any, index: int | None) -> None:
        if index is None and len(self._passes) > 1:
            self._passes = dict.fromkeys(self._passes, Failure(_COMBINED))
        self._batches[index or 0] += 1
        if isinstance(found := self._passes.get(index or 0), LoaderPass):
            found.before_batch(batch)

    def end_batch(self, returned: Any, index: int | None) -> None:
        if isinstance(found := self._passes.get(index or 0), LoaderPass):
            found.after_batch(returned)

    def report(self, header: ReportHeader) -> Report:
        """Every rank must call this, once for each loader."""
        index, header = header.dataloader_idx, replace(header, measures_layers=self.measures_layers)
        found = self._passes.pop(index)
        if isinstance(found, Failure):
            return make_report(self._run, self._ranks, header, found)
        own = found.result(self._notes(index))
        return make_report(self._run, self._ranks, header, own, self._numberings[index])

    def _notes(self, index: int) -> list[Note]:
        notes = []
        if self._ranks.size < self._trainer.world_size:
            cause = self._ranks.problem or "not every rank takes part"
            text = f"{cause}, so this is one rank's share of the samples"
            notes.append(Note(Code.SAMPLES, text, warns=True, subject="absent ranks"))
        seen, expected = self._batches[index], self._expected[index]
        if seen < expected < math.inf:
            text = f"this pass was cut short: {seen} of {expected} batches"
            notes.append(Note(Code.SAMPLES, text))
        return notes
