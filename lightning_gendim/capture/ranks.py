"""Pooling the kept samples of several processes.

Every rank makes the same collective calls whatever has failed on it, so that none can hang.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_gendim.capture.naming import OUTPUT
from lightning_gendim.capture.samples import LABELLED, LABELS, LOSSES, RowInfo, Samples, Totals
from lightning_gendim.capture.sampling import Indices

T = TypeVar("T")
_FOR_EVERY_ROW = (OUTPUT, LABELS, LABELLED, LOSSES)


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1

    def all_gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def gather(self, value: T, receiver: int) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.gather_object(value, values if self.rank == receiver else None, dst=receiver)
        return values


@dataclass(frozen=True)
class Share:
    """One rank's pass, without its vectors."""

    samples: Samples
    keys: Indices
    """Of the kept samples, in slot order."""
    fingerprint: bytes
    """Of the kept outputs: equal ones mean that the loader was not split among the ranks."""


def share_of(samples: Samples, keys: Indices, alone: bool) -> Share:
    outputs = samples.columns.get(OUTPUT)
    first = (
        b"" if alone or outputs is None else outputs[: len(keys)].sum(dim=0).cpu().numpy().tobytes()
    )
    return Share(replace(samples, columns={}), keys, first)


class Pool:
    """Which samples are kept overall, and which rank measures which row. The same on every rank."""

    def __init__(self, shares: dict[int, Share], capacity: int) -> None:
        self.notes: list[str] = []
        self._workers = list(shares)
        lead = shares[self._workers[0]]
        if len(shares) > 1 and lead.fingerprint and self._all_read_the_same(shares, lead):
            self.notes.append("every rank read the same samples, so they are counted once")
            shares = {self._workers[0]: lead}
        keys = np.concatenate([share.keys for share in shares.values()])
        largest_kept = np.sort(keys)[:capacity][-1]
        self._slots = {r: np.flatnonzero(s.keys <= largest_kept) for r, s in shares.items()}
        order = torch.from_numpy(np.argsort(keys[keys <= largest_kept]))
        self.samples = _merged([share.samples for share in shares.values()], order)

    @staticmethod
    def _all_read_the_same(shares: dict[int, Share], lead: Share) -> bool:
        return all(
            (share.fingerprint, share.samples.totals) == (lead.fingerprint, lead.samples.totals)
            for share in shares.values()
        )

    def rows_of(self, rank: int) -> list[str]:
        if rank not in self._workers:
            return []
        return list(self.samples.rows)[self._workers.index(rank) :: len(self._workers)]

    def _parcel(self, local: Samples | None, sender: int, receiver: int) -> dict[object, Tensor]:
        rows = self.rows_of(receiver)
        if local is None or sender not in self._slots or not rows:
            return {}
        slots = torch.from_numpy(self._slots[sender])
        wanted = [column for column in (*rows, *_FOR_EVERY_ROW) if column in local.columns]
        return {c: local.columns[c][slots.to(local.columns[c].device)].cpu() for c in wanted}

    def exchange(self, ranks: Ranks, local: Samples | None) -> list[dict[object, Tensor] | None]:
        """Send each rank the kept samples of its rows. A parcel that failed is None."""
        received: list[dict[object, Tensor] | None] = []
        for receiver in range(ranks.size):
            try:
                parcel = self._parcel(local, ranks.rank, receiver)
            except Exception:
                parcel = None
            parcels = ranks.gather(parcel, receiver)
            received = parcels if receiver == ranks.rank else received
        return received

    def assemble(self, parcels: list[dict[object, Tensor] | None], local: Samples) -> Samples:
        """A column that some rank lacks, or has in another shape, is left out."""
        columns = {}
        for column, own in local.columns.items():
            parts = [(parcels[sender] or {}).get(column) for sender in self._slots]
            found = [part for part in parts if part is not None and part.shape[1:] == own.shape[1:]]
            if len(found) == len(parts):
                columns[column] = torch.cat(found).to(own.device)
        return replace(self.samples, columns=columns)


def _merged(parts: list[Samples], order: Tensor) -> Samples:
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
