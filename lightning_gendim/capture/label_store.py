"""The label terms of a pass: totals over every pair, and columns for the kept ones."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.limits import SKETCH_WIDTH
from lightning_gendim._support.precision import at_least_float32, widest_float
from lightning_gendim.capture.example_log import LogWriter, decision_table
from lightning_gendim.capture.labels import Labels, read_labels, to_logits
from lightning_gendim.capture.samples import LABELLED, LABELS, SAMPLE_LOSSES
from lightning_gendim.capture.sampling import HostIndices, Indices, Reservoir
from lightning_gendim.capture.sketch import Sketcher
from lightning_gendim.capture.totals import TERMS, Tally
from lightning_gendim.losses import LOSSES
from lightning_gendim.planning.task import Task
from lightning_gendim.scoring.pairs import Pairs, joined

# Small batches wait and are worked off together: on those, calling each operation is the cost.
_MOST_WAITING_VALUES = 2**16
# Large ones are worked off in blocks: on a CPU what fits the cache, on a GPU few.
_CPU_BLOCK_VALUES, _GPU_BLOCK_VALUES = 2**18, 2**23


@dataclass(frozen=True)
class _Waiting:
    """One batch's pairs, and the slots of those that are kept."""

    pairs: Pairs
    positions: Indices
    """Of each example in the pass, or -1 for padding."""
    kept: Indices
    slots: Indices


def blocks(indices: Tensor, width: int) -> Iterator[Tensor]:
    values = _GPU_BLOCK_VALUES
    if indices.is_cpu:
        values = _CPU_BLOCK_VALUES
    if len(indices):
        yield from indices.split(max(1, values // width))


def labels_of(pairs: Pairs, task: Task, indices: Tensor | None, dtype: torch.dtype) -> Labels:
    raw, counted = pairs.labels, pairs.counted
    assert raw is not None
    if indices is not None:
        raw = raw.index_select(0, indices)
    if indices is not None and counted is not None:
        counted = counted.index_select(0, indices)
    return read_labels(raw, counted, task, pairs.width, dtype)


def counting_positions(pairs: Pairs, task: Task) -> Tensor:
    """Those with a label, or in data without labels, those that are no padding."""
    if pairs.labels is not None:
        return labels_of(pairs, task, None, torch.float32).labelled
    if pairs.counted is not None:
        return pairs.counted[:, 0]
    return pairs.scores.new_ones(len(pairs), dtype=torch.bool)


class LabelStore:
    """Adds up the label terms, and writes those of the kept samples to the reservoir."""

    def __init__(
        self,
        task: Task,
        width: int,
        clip: float | None,
        reservoir: Reservoir,
        sketcher: Sketcher,
        decisions: LogWriter,
    ) -> None:
        loss = LOSSES[task.loss]
        self.tally = Tally(loss, clip or loss.default_clip(width))
        self._task, self._reservoir, self._sketch = task, reservoir, sketcher
        self._waiting: list[_Waiting] = []
        self._waiting_values = 0
        self.decisions = decisions
        is_multi_label = task.loss == "binary_cross_entropy" and width > 1
        self._logs_decisions = task.is_one_class_each and not is_multi_label

    def add(self, pairs: Pairs, positions: Indices, kept: Indices, slots: Indices) -> None:
        is_plain = (
            pairs.owners is None and not pairs.grid and pairs.scores.numel() < _MOST_WAITING_VALUES
        )
        if not is_plain or (self._waiting and self._waiting[0].pairs.width != pairs.width):
            self.flush()
        self._waiting.append(_Waiting(pairs, positions, kept, slots))
        self._waiting_values += pairs.scores.numel()
        if not is_plain or self._waiting_values >= _MOST_WAITING_VALUES:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._waiting_values = self._waiting, [], 0
        if not waiting:
            return
        batch = _joined(waiting)
        if len(batch.pairs) == 0:
            return
        losses = self._count(batch.pairs, batch.positions)
        if len(batch.kept) == 0:
            return
        kept, slots = HostIndices(batch.kept).on(losses.device), HostIndices(batch.slots)
        parts = [
            self._kept_labels(batch.pairs, block, losses)
            for block in self._label_blocks(batch.pairs, kept)
        ]
        self._reservoir.write(LABELS, slots, torch.cat([values for values, _ in parts]))
        self._reservoir.write(LABELLED, slots, torch.cat([labelled for _, labelled in parts]))
        self._reservoir.write(SAMPLE_LOSSES, slots, losses[kept])

    @staticmethod
    def _label_blocks(pairs: Pairs, kept: Tensor) -> Iterator[Tensor]:
        assert pairs.labels is not None
        return blocks(kept, pairs.labels.shape[1])

    def _kept_labels(self, pairs: Pairs, indices: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """Wide vectors are sketched, with a last column that says whether they were all 0 or 1."""
        labels = labels_of(pairs, self._task, indices, _dtype_for(pairs, like))
        values, labelled = labels.values, labels.labelled
        if labels.present is not None:
            labelled = labelled & labels.present.all(dim=1)
        if values.ndim == 2 and values.shape[1] > SKETCH_WIDTH:
            is_binary = (values * (1 - values)).abs_().amax(dim=1, keepdim=True) == 0
            values = torch.cat([self._sketch(values), is_binary], dim=1)
        return values, labelled

    def _count(self, pairs: Pairs, positions: Indices) -> Tensor:
        """Add the pairs to the tally, and return each one's loss."""
        examples = len(positions)
        task, owners = self._task, pairs.owner_of_each().clamp(0, examples - 1)
        sums = widest_float(pairs.scores.new_zeros(len(TERMS), examples))
        losses, dtype = sums.new_zeros(len(pairs)), _dtype_for(pairs, sums)
        indices = torch.arange(len(pairs), device=sums.device)
        is_a_vocabulary = (
            pairs.width > SKETCH_WIDTH and pairs.labels is not None and pairs.labels.shape[1] == 1
        )
        if is_a_vocabulary and indices.is_cpu:  # a GPU would be waited for
            indices = indices[labels_of(pairs, task, None, torch.float32).labelled]
        decided = None
        if self._logs_decisions and len(pairs) == examples:
            decided = sums.new_full((examples, 4), -1)
            self.decisions.add(positions, decided)
        for block in blocks(indices, pairs.width):
            logits = to_logits(pairs.take(block), task.link).to(dtype)
            labels = labels_of(pairs, task, block, dtype)
            values, table = self.tally.terms(logits, labels)
            if decided is not None:
                decided[block] = decision_table(logits, labels).to(decided.dtype)
            losses[block] = values.to(losses.dtype)
            sums.index_add_(1, owners[block], table.to(sums.dtype))
        self.tally.add(sums)
        return losses


def _dtype_for(pairs: Pairs, widest: Tensor) -> torch.dtype:
    """Wide outputs stay in the float32 that the step's own loss uses."""
    if pairs.width > SKETCH_WIDTH:
        return at_least_float32(pairs.scores.dtype)
    return widest.dtype


def _joined(waiting: list[_Waiting]) -> _Waiting:
    """A slot goes to the last sample that took it."""
    if len(waiting) == 1:
        return waiting[0]
    starts = np.cumsum([0, *(len(batch.pairs) for batch in waiting)])
    kept = np.concatenate([b.kept + at for b, at in zip(waiting, starts, strict=False)])
    slots, latest = np.unique(np.concatenate([b.slots for b in waiting])[::-1], return_index=True)
    positions = np.concatenate([batch.positions for batch in waiting])
    return _Waiting(joined([b.pairs for b in waiting]), positions, kept[::-1][latest], slots)
