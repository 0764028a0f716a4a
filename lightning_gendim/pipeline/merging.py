"""Which samples of several processes are kept overall, and which process measures each row."""

import functools
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.capture.samples import (
    LABELLED,
    LABELS,
    SAMPLE_LOSSES,
    RowInfo,
    Samples,
    Totals,
)
from lightning_gendim.capture.sampling import Indices
from lightning_gendim.results.records import OUTPUT

Parcel = dict[object, Tensor]
_FOR_EVERY_ROW = (OUTPUT, LABELS, LABELLED, SAMPLE_LOSSES)


@dataclass(frozen=True)
class Share:
    """One rank's pass, without its vectors."""

    samples: Samples
    keys: Indices
    """Of the kept samples, in slot order."""
    checksum: tuple[float, ...] | None
    """Of all outputs, unless a sampler is known to have split the data among the ranks."""

    def repeats(self, other: "Share") -> bool:
        if self.checksum is None or other.checksum is None or self.samples.n != other.samples.n:
            return False
        (total, size, squares), theirs = self.checksum, other.checksum
        margins = (size, size, squares)
        pairs = zip((total, size, squares), theirs, margins, strict=True)
        return all(abs(a - b) <= 1e-6 * margin for a, b, margin in pairs)


class Pool:
    """Computed from the shares alone, and so the same on every rank."""

    def __init__(self, shares: dict[int, Share], capacity: int) -> None:
        self.notes: list[str] = []
        self._workers = list(shares)
        self.lead = self._workers[0]
        shares = {
            rank: share
            for rank, share in shares.items()
            if not any(share.repeats(other) for r, other in shares.items() if r < rank)
        }
        if len(shares) < len(self._workers):
            self.notes.append("several ranks read the same samples, so those are counted once")
        keys = np.concatenate([share.keys for share in shares.values()])
        largest_kept = np.sort(keys)[:capacity][-1]
        self._slots = {r: np.flatnonzero(s.keys <= largest_kept) for r, s in shares.items()}
        order = torch.from_numpy(np.argsort(keys[keys <= largest_kept]))
        self.samples = _pooled([share.samples for share in shares.values()], order)

    def rows_of(self, rank: int) -> list[str]:
        if rank not in self._workers:
            return []
        return list(self.samples.rows)[self._workers.index(rank) :: len(self._workers)]

    def parcel(self, local: Samples, sender: int, receiver: int) -> Parcel:
        rows = self.rows_of(receiver)
        if sender not in self._slots or not rows:
            return {}
        slots = torch.from_numpy(self._slots[sender])
        wanted = [column for column in (*rows, *_FOR_EVERY_ROW) if column in local.columns]
        return {c: local.columns[c][slots.to(local.columns[c].device)].cpu() for c in wanted}

    def assemble(self, parcels: list[Parcel], local: Samples) -> Samples:
        """A column that some rank lacks, or has in another shape, is left out."""
        columns = {}
        for column, own in local.columns.items():
            parts = [parcels[sender].get(column) for sender in self._slots]
            found = [part for part in parts if part is not None and part.shape[1:] == own.shape[1:]]
            if len(found) == len(parts):
                columns[column] = torch.cat(found).to(own.device)
        return replace(self.samples, columns=columns)


def _pooled(parts: list[Samples], order: Tensor) -> Samples:
    lead = parts[0]
    absent = RowInfo(problem="it was not captured on every rank")
    rows = {
        name: max((part.rows.get(name, absent) for part in parts), key=lambda i: bool(i.problem))
        for name in lead.rows
    }
    problem = next((part.label_problem for part in parts if part.label_problem), "")
    if len({part.loss for part in parts}) > 1:
        problem = "the ranks' first batches suggest different losses; pass `loss`"
    totals = functools.reduce(Totals.merged, (part.totals for part in parts))
    n = sum(part.n for part in parts)
    return Samples(n, order, {}, rows, lead.loss, totals, lead.loss_clip, problem)
