"""Which samples of several processes are kept overall, and which process measures each row."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.precision import widest_float
from lightning_gendim.capture.example_log import ExampleLog
from lightning_gendim.capture.samples import (
    BATCH_CLASSES,
    LABELLED,
    LABELS,
    SAMPLE_LOSSES,
    LayerInfo,
    Samples,
    coarse,
)
from lightning_gendim.capture.sampling import Indices, Numbering
from lightning_gendim.capture.totals import Totals
from lightning_gendim.results.records import OUTPUT

Parcel = dict[object, Tensor]
_FOR_EVERY_ROW = (OUTPUT, LABELS, LABELLED, SAMPLE_LOSSES, BATCH_CLASSES)
_SPLIT = "tensor parallelism splits it among the ranks; use `analyze` on a checkpoint"

Checksum = tuple[float, ...]


@dataclass(frozen=True)
class Share:
    """A rank's samples without their vectors, and what tells whether another has the same."""

    samples: Samples
    numbering: Numbering | None = None
    layer_checksums: dict[str, Checksum] = field(default_factory=dict)

    @classmethod
    def of(cls, samples: Samples, numbering: Numbering | None, rows_may_be_split: bool) -> "Share":
        checksums = {}
        for name in samples.captured_layers:
            if rows_may_be_split and name in samples.columns:
                values = widest_float(samples.columns[name][: len(samples)])
                sums = [values.sum(), values.abs().sum(), values.square().sum()]
                checksums[name] = tuple(torch.stack(sums).tolist())
        return cls(replace(samples, columns={}), numbering, checksums)

    def has_the_place_of(self, other: "Share") -> bool:
        return self.numbering is not None and self.numbering == other.numbering

    def repeats(self, other: "Share") -> bool:
        if self.has_the_place_of(other):
            return True
        ours, theirs = self.samples, other.samples
        if ours.checksum is None or theirs.checksum is None or ours.n != theirs.n:
            return False
        return _match(ours.checksum, theirs.checksum)

    def rows_split_with(self, other: "Share") -> list[str]:
        """On the same samples, the ranks agree about a row unless each has only a part of it."""
        if not self.has_the_place_of(other):
            return []
        return [
            name
            for name, checksum in self.layer_checksums.items()
            if not _match(checksum, other.layer_checksums.get(name, checksum))
        ]


class SampleMerge:
    """Is computed from the ranks' shares, and so the same on every rank."""

    def __init__(self, by_rank: dict[int, Share], capacity: int) -> None:
        self._workers = list(by_rank)
        self.lead = self._workers[0]
        distinct: dict[int, Samples] = {}
        split: list[str] = []
        for rank, share in by_rank.items():
            first = next((by_rank[r] for r in distinct if share.repeats(by_rank[r])), None)
            if first is None:
                distinct[rank] = share.samples
            else:
                split += share.rows_split_with(first)
        self.has_repeats = len(distinct) < len(by_rank)
        keys = np.concatenate([samples.keys for samples in distinct.values()])
        largest_kept = np.sort(keys)[:capacity].max(initial=0)
        self._slots = {r: np.flatnonzero(s.keys <= largest_kept) for r, s in distinct.items()}
        self.samples = _merged(list(distinct.values()), keys[keys <= largest_kept], split)
        self.receivers = self._workers[: len(self.samples.layers)]

    def rows_of(self, rank: int) -> list[str]:
        if rank not in self._workers:
            return []
        return list(self.samples.layers)[self._workers.index(rank) :: len(self._workers)]

    def parcel(self, local: Samples, sender: int, receiver: int) -> Parcel:
        rows = self.rows_of(receiver)
        if sender not in self._slots:
            return {}
        slots = torch.from_numpy(self._slots[sender])
        needed: list[object] = [*rows, *map(coarse, rows), *_FOR_EVERY_ROW]
        if receiver == self.lead:  # which compares the inputs with the training data's
            needed.append(self.samples.input_column)
        wanted = [column for column in needed if column in local.columns]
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


def _match(first: Checksum, second: Checksum) -> bool:
    _, magnitude, squares = first
    pairs = zip(first, second, (magnitude, magnitude, squares), strict=True)
    return all(abs(a - b) <= 1e-6 * margin for a, b, margin in pairs)


def _merged(parts: list[Samples], keys: Indices, split: list[str]) -> Samples:
    lead = parts[0]
    rows = dict(lead.layers)
    for name in rows:
        if name in split:
            rows[name] = LayerInfo(problem=_SPLIT)
        for part in reversed(parts):
            info = part.layers.get(name, LayerInfo(problem="it was not captured on every rank"))
            if info.problem:
                rows[name] = info
    problem = next((part.label_problem for part in parts if part.label_problem), "")
    if len({(part.loss, part.lined_up, part.by_position) for part in parts}) > 1:
        problem = "the ranks' steps score different things; pass `scored`"
    return replace(
        lead,
        n=sum(part.n for part in parts),
        keys=keys,
        layers=rows,
        totals=functools.reduce(Totals.merged, (part.totals for part in parts)),
        label_problem=problem,
        has_positions=any(part.has_positions for part in parts),
        skipped_batches=sum(part.skipped_batches for part in parts),
        fingerprints=ExampleLog.joined([part.fingerprints for part in parts]),
        decisions=ExampleLog.joined([part.decisions for part in parts]),
        has_inputs=all(part.has_inputs for part in parts),
    )
