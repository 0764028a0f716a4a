"""What the pipeline needs from whoever runs the model: a Trainer, or `analyze`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_gendim.capture.sampling import Numbering


@dataclass(frozen=True)
class Host:
    """The device, the precision and the training data of a run."""

    device: torch.device
    prepare_batch: Callable[[Any], Any]
    """Moves a loader's batch to the model's device and precision."""
    precision: Callable[[], AbstractContextManager[Any]] = nullcontext
    train_loader: Any = None
    trained_samples: int | None = None
    """How many of an unshuffled training loader's samples a limit on batches lets through."""
    has_a_step: bool = False
    """Whether the user's own code scores the output."""
    in_step: Callable[[], bool] = lambda: True
    """False while other callbacks run the model, which must not count as calls of the step."""


@dataclass(frozen=True)
class LoaderFacts:
    """One held-out loader, as this rank reads it."""

    index: int = 0
    numbering: Numbering = field(default_factory=Numbering)
    batch_size: int | None = None
    order: Sequence[int] | None = None
    """The data set's indices as the loader reads them, where its sampler tells."""


def announced_batch_size(loader: Any) -> int | None:
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        if isinstance(size := getattr(owner, "batch_size", None), int):
            return size
    return None
