"""What is printed when a fit ends."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_gendim.display.summary import summary
from lightning_gendim.report import Report
from lightning_gendim.trainer import facts

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def conclusion(trainer: "Trainer", reports: Sequence[Report], prefix: str) -> str:
    text = f"\n== {prefix}\n{summary(reports)}\n{_how_to_look(trainer)}"
    return text.encode("ascii", "backslashreplace").decode()  # for any terminal


def _how_to_look(trainer: "Trainer") -> str:
    for logger in trainer.loggers:
        if facts.is_a(logger, "TensorBoardLogger") and logger.log_dir:
            command = f"{_command('tensorboard')} --logdir {_short(logger.log_dir)}"
            return f"Dashboard, in the GENDIM tab of: {command}"
    if folders := facts.log_folders(trainer):
        return f"Dashboard: {_command('gendim')} report {_short(folders[0])} -o page.html"
    return 'Dashboard: lightning_gendim.dashboard(monitor.history).save("page.html")'


def _command(name: str) -> str:
    """This environment's own, which need not be on the PATH: another would lack the tab."""
    own = shutil.which(name, path=os.path.dirname(sys.executable))
    if own is None or own == shutil.which(name):
        return name
    return _short(own)


def _short(folder: str) -> str:
    return shlex.quote(str(folder).removeprefix(os.getcwd() + os.sep))
