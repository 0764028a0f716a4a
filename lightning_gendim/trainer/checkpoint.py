"""A ModelCheckpoint that follows the monitor's choice."""

from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import Tensor

from lightning_gendim.report import Report

_DECIDED_BY_THE_MONITOR = (
    "monitor",
    "mode",
    "every_n_train_steps",
    "every_n_epochs",
    "train_time_interval",
    "save_on_train_epoch_end",
    "save_last",  # Lightning would write it only when the best changes
)


class _Monitor(Protocol):
    @property
    def best_report(self) -> Report | None: ...

    @property
    def state_key(self) -> str: ...


class BestCheckpoint(ModelCheckpoint):
    """Saves after a validation exactly if that has become the monitor's `best_report`.

    No logged key could do this: Lightning rounds to float32 and knows no rule for ties. So it
    monitors the step, which is always there, and `best_model_score` is that of the checkpoint.
    """

    def __init__(self, chooser: _Monitor, **kwargs: Any) -> None:
        refused = [name for name in _DECIDED_BY_THE_MONITOR if name in kwargs]
        if refused or kwargs.get("save_top_k", 1) != 1:
            raise ValueError(
                f"`{(refused or ['save_top_k'])[0]}` cannot be set here: this checkpoint keeps the "
                "one validation that the monitor picks. Use the monitor's `select_by`, or add a "
                "ModelCheckpoint of your own."
            )
        super().__init__(monitor="step", mode="max", save_on_train_epoch_end=False, **kwargs)
        self._chooser = chooser

    @property
    def state_key(self) -> str:
        return f"BestCheckpoint of {self._chooser.state_key}"

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit" and not any(each is self._chooser for each in trainer.callbacks):
            raise ValueError(
                "`monitor.checkpoint()` needs its monitor in the same Trainer: pass "
                "callbacks=[monitor, monitor.checkpoint()]"
            )
        super().setup(trainer, pl_module, stage)

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        best = self._chooser.best_report
        is_now = best is not None and best.stage == "fit" and best.step == trainer.global_step
        return bool(trainer.strategy.broadcast(is_now))
