"""Gives W&B and MLflow the page, the table and the history file."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_gendim.display.frames import as_csv
from lightning_gendim.display.summary import summary
from lightning_gendim.display.tables import as_text
from lightning_gendim.page.document import as_document
from lightning_gendim.report import Report
from lightning_gendim.storage import formats
from lightning_gendim.storage.loading import Run, latest
from lightning_gendim.trainer import facts

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def upload(trainer: "Trainer", logger: Any, reports: Sequence[Report], prefix: str) -> None:
    is_wandb = facts.is_a(logger, "WandbLogger")
    if not (is_wandb or facts.is_a(logger, "MLFlowLogger")):
        return
    run = Run(str(logger.version), list(reports), facts.hyperparameters(trainer))
    with tempfile.TemporaryDirectory() as folder:
        for name, text in _files(run).items():
            Path(folder, name).write_text(text, encoding="utf-8")
        if is_wandb:
            _to_wandb(logger.experiment, Path(folder), prefix)
        else:
            logger.experiment.log_artifacts(logger.run_id, folder, prefix)


def _files(run: Run) -> dict[str, str]:
    newest = latest(run.reports)
    kept = [r if any(r is new for new in newest) else formats.brief(r) for r in run.reports]
    history = formats.history_json(list(map(formats.report_json, kept)), run.hyperparameters)
    return {
        "page.html": as_document([run]),
        "report.txt": "\n\n".join([summary(run.reports), *map(as_text, newest)]) + "\n",
        "table.csv": as_csv([(run.source, newest)]),
        "history.json": history,  # under its usual name, a file store would hold the run twice
    }


def _to_wandb(run: Any, folder: Path, prefix: str) -> None:
    import wandb

    name = re.sub(r"[^a-zA-Z0-9_.-]", "_", f"{prefix}-{run.id}")
    artifact = wandb.Artifact(name, type="gendim")
    artifact.add_dir(str(folder))
    run.log_artifact(artifact)
