"""The label terms of a pass: totals over every sample, and columns for the kept ones."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.precision import widest_float
from lightning_gendim.capture.labels import read_labels
from lightning_gendim.capture.samples import LABELLED, LABELS, SAMPLE_LOSSES, Tally
from lightning_gendim.capture.sampling import Admission, Reservoir
from lightning_gendim.losses import LOSSES
from lightning_gendim.planning.task import Task, check_labels_fit

# Batches wait and are worked off together: on small ones, calling each operation is the cost.
_MOST_WAITING_VALUES = 2**16


@dataclass(frozen=True)
class _Waiting:
    """One batch's predictions and labels."""

    predictions: Tensor
    labels: Tensor
    admission: Admission


class LabelStore:
    """Adds up the label terms, and writes those of the kept samples to the reservoir."""

    def __init__(self, task: Task, width: int, clip: float | None, reservoir: Reservoir) -> None:
        loss = LOSSES[task.loss]
        self.tally = Tally(loss, clip or loss.default_clip(width))
        self._task, self._reservoir = task, reservoir
        self._waiting: list[_Waiting] = []
        self._waiting_values = 0

    def add(self, predictions: Tensor, labels: Tensor, admission: Admission, count: int) -> None:
        """Only the first `count` samples are real; the rest is a sampler's padding."""
        check_labels_fit(labels, self._task.loss, *predictions.shape)
        labels = labels.reshape(len(predictions), -1)[:count].clone()
        self._waiting.append(_Waiting(predictions[:count], labels, admission))
        self._waiting_values += predictions.numel()
        if self._waiting_values >= _MOST_WAITING_VALUES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        if not waiting:
            return
        predictions = widest_float(torch.cat([batch.predictions for batch in waiting]))
        raw = torch.cat([batch.labels for batch in waiting])
        labels, labelled, invalid = read_labels(raw, self._task, predictions)
        losses = self.tally.add(predictions, labels, labelled, invalid)
        admission = _joined(waiting)
        for column, values in ((LABELS, labels), (LABELLED, labelled), (SAMPLE_LOSSES, losses)):
            self._reservoir.write(column, admission, admission.pick(values))


def _joined(waiting: list[_Waiting]) -> Admission:
    """One admission for the concatenated batches. A slot goes to the last sample that took it."""
    starts = np.cumsum([0, *(len(batch.labels) for batch in waiting)])
    rows = np.concatenate([b.admission.rows + at for b, at in zip(waiting, starts, strict=False)])
    slots = np.concatenate([batch.admission.slots for batch in waiting])
    slots, latest = np.unique(slots[::-1], return_index=True)
    return Admission(rows[::-1][latest], slots, int(starts[-1]))
