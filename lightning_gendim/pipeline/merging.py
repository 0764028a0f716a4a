"""Which samples of several processes are kept overall, and which process measures each row."""

import functools
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_gendim.capture.samples import (
    LABELLED,
    LABELS,
    SAMPLE_LOSSES,
    RowInfo,
    Samples,
)
from lightning_gendim.capture.sampling import Indices
from lightning_gendim.capture.totals import Totals
from lightning_gendim.results.records import OUTPUT

Parcel = dict[object, Tensor]
_FOR_EVERY_ROW = (OUTPUT, LABELS, LABELLED, SAMPLE_LOSSES)


class SampleMerge:
    """Is computed from the ranks' samples without their vectors, and so the same on every rank."""

    def __init__(self, by_rank: dict[int, Samples], capacity: int) -> None:
        self._workers = list(by_rank)
        self.lead = self._workers[0]
        distinct = {
            rank: samples
            for rank, samples in by_rank.items()
            if not any(_are_the_same(samples, other) for r, other in by_rank.items() if r < rank)
        }
        self.has_repeats = len(distinct) < len(by_rank)
        keys = np.concatenate([samples.keys for samples in distinct.values()])
        largest_kept = np.sort(keys)[:capacity].max(initial=0)
        self._slots = {r: np.flatnonzero(s.keys <= largest_kept) for r, s in distinct.items()}
        self.samples = _merged(list(distinct.values()), keys[keys <= largest_kept])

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


def _are_the_same(first: Samples, second: Samples) -> bool:
    if first.checksum is None or second.checksum is None or first.n != second.n:
        return False
    _, magnitude, squares = first.checksum
    pairs = zip(first.checksum, second.checksum, (magnitude, magnitude, squares), strict=True)
    return all(abs(a - b) <= 1e-6 * margin for a, b, margin in pairs)


def _merged(parts: list[Samples], keys: Indices) -> Samples:
    lead = parts[0]
    rows = dict(lead.rows)
    for name in rows:
        for part in reversed(parts):
            info = part.rows.get(name, RowInfo(problem="it was not captured on every rank"))
            if info.problem:
                rows[name] = info
    problem = next((part.label_problem for part in parts if part.label_problem), "")
    if len({(part.loss, part.lined_up, part.by_position) for part in parts}) > 1:
        problem = "the ranks' steps score different things; pass `scored`"
    return replace(
        lead,
        n=sum(part.n for part in parts),
        keys=keys,
        rows=rows,
        totals=functools.reduce(Totals.merged, (part.totals for part in parts)),
        label_problem=problem,
        has_positions=any(part.has_positions for part in parts),
        skipped_batches=sum(part.skipped_batches for part in parts),
    )
