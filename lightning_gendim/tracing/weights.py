"""Keeps the weights of a recorded pass as they were when it used them."""

from collections import defaultdict, deque

from torch import Tensor

from lightning_gendim._support.structures import storage_address
from lightning_gendim.tracing.graph import Weight

_MOST_OWNED_BYTES = 2**29


class WeightKeeper:
    """Borrows weights, and copies one only before the step overwrites it."""

    def __init__(self, copy_all: bool) -> None:
        self.overwritten = False
        """Whether the step changed weights after using them, as one that swaps in an EMA does."""
        self._copy_all = copy_all
        self._borrowed: dict[int, list[Weight]] = defaultdict(list)
        self._owned: deque[tuple[Weight, int]] = deque()
        self._owned_bytes = 0

    def keep(self, tensor: Tensor, held_by_the_model: bool, is_pattern: bool) -> Weight:
        weight = Weight(
            tensor.detach(),
            tensor.shape,
            tensor.dtype,
            held_by_the_model,
            is_pattern,
            tensor.requires_grad,
        )
        if self._copy_all or not held_by_the_model:
            self._own(weight, copy=self._copy_all)
        if not self._copy_all and (address := storage_address(tensor)):
            self._borrowed[address].append(weight)
        return weight

    def before_write(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            for weight in self._borrowed.pop(storage_address(tensor), ()):
                self.overwritten |= not weight.is_pattern
                self._own(weight, copy=True)

    def _own(self, weight: Weight, copy: bool) -> None:
        """Copies and computed weights cost memory. Tails need the latest, so the oldest go."""
        if weight.tensor is None:
            return
        size = weight.tensor.numel() * weight.tensor.element_size()
        if copy:
            weight.tensor = weight.tensor.clone()
        self._owned.append((weight, size))
        self._owned_bytes += size
        while self._owned_bytes > _MOST_OWNED_BYTES:
            oldest, size = self._owned.popleft()
            oldest.tensor = None
            self._owned_bytes -= size
