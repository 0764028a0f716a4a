"""The fingerprints of one training epoch on this rank, in bounded memory."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.limits import MAX_FINGERPRINTS
from lightning_gendim.capture.fingerprints import Fingerprinter
from lightning_gendim.measure.leaks import KnownInputs

_JOINED_AT_ONCE = 1024


class TrainingInputs:
    """They stay on the device until a validation asks for them."""

    def __init__(self) -> None:
        self._fingerprinter = Fingerprinter()
        self._joined: list[Tensor] = []
        self._latest: list[Tensor] = []
        self._count = 0
        self._known = KnownInputs.of(np.empty(0, dtype=np.int64))

    def add(self, batch: Any) -> None:
        if self._count >= MAX_FINGERPRINTS or (found := self._fingerprinter(batch)) is None:
            return
        self._latest.append(found)
        self._count += len(found)
        if len(self._latest) == _JOINED_AT_ONCE:  # a tensor takes far more room than one number
            self._joined.append(torch.cat(self._latest))
            self._latest = []

    def known(self) -> KnownInputs:
        if self._joined or self._latest:
            new = torch.cat([*self._joined, *self._latest]).cpu().numpy()
            self._known = KnownInputs.of(np.concatenate([self._known.fingerprints, new]))
            self._joined, self._latest = [], []
        return self._known
