"""What the pipeline needs from whoever runs the model: a Trainer, or `analyze`."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_gendim.capture.ranks import Ranks


@dataclass(frozen=True)
class Host:
    device: torch.device
    prepare_batch: Callable[[Any], Any]
    """Moves a loader's batch to the model's device and precision."""
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    train_loader: Any = None
    ranks: Ranks = field(default_factory=Ranks)
