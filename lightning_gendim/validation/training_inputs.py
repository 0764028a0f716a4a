"""The fingerprints of one training epoch on this rank, in bounded memory."""

from typing import Any

import torch
from torch import Tensor

from lightning_gendim._support.limits import MAX_FINGERPRINTS
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.capture.fingerprints import Fingerprinter, combined
from lightning_gendim.measure.leaks import KnownInputs

_JOINED_AT_ONCE = 1024


class TrainingInputs:
    """They stay on the device until a validation asks for them."""

    def __init__(self) -> None:
        self._fingerprinter = Fingerprinter()
        self._latest: list[dict[KeyPath, Tensor]] = []
        self._joined: dict[KeyPath, Tensor] = {}
        self._count = 0
        self._known: dict[tuple[KeyPath, ...], KnownInputs] = {}

    def add(self, batch: Any) -> None:
        if self._count >= MAX_FINGERPRINTS or not (found := self._fingerprinter(batch)):
            return
        self._latest.append(found)
        self._count += sum(column.shape[0] for column in found.values())
        if len(self._latest) == _JOINED_AT_ONCE:  # a tensor takes far more room than one number
            self._join()

    def _join(self) -> None:
        parts, self._latest, self._known = [self._joined, *self._latest], [], {}
        self._joined = {
            path: torch.cat([part[path] for part in parts if part]) for path in parts[-1]
        }

    def known(self, paths: tuple[KeyPath, ...]) -> KnownInputs | None:
        """None if the training batches lack one of these tensors."""
        if self._latest:
            self._join()
        if not paths or not set(paths) <= self._joined.keys():
            return None
        if paths not in self._known:
            columns = {path: self._joined[path].cpu().numpy() for path in paths}
            self._known[paths] = KnownInputs.of(combined(columns, paths))
        return self._known[paths]
