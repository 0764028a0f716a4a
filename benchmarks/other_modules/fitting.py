"""What the cases share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_gendim import GeneralizationMonitor

EPOCHS = 2
QUIET: dict[str, Any] = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


@dataclass(frozen=True)
class Own:
    """A module's numbers on its validation data, found without the monitor."""

    n: int
    error: float | None
    loss: float | None
    is_supported: bool = True
    """If not, the report may leave the error and the loss out, but must not get them wrong."""


Case = Callable[[GeneralizationMonitor], Own]


def fit(monitor: GeneralizationMonitor, module: Any, train: Any, held_out: Any) -> dict[str, float]:
    """Returns what the module logged last."""
    trainer = Trainer(max_epochs=EPOCHS, callbacks=[monitor], **QUIET)
    trainer.fit(module, train, held_out)
    module.eval()
    return {name: float(value) for name, value in trainer.callback_metrics.items()}
