"""Memory for the kept samples, apart from the heap that a model on a CPU uses.

`malloc` would hand out the free blocks that activations reuse from batch to batch. Those would
then need fresh pages every time, which slows a ResNet's forward pass by up to a third.
"""

import mmap

import torch
from torch import Tensor

_LARGE_BYTES = 2**22


def new_column(like: Tensor, capacity: int) -> Tensor:
    shape = torch.Size([capacity, *like.shape[1:]])
    size = shape.numel() * like.element_size()
    if not like.is_cpu or size < _LARGE_BYTES:
        return torch.empty(shape, dtype=like.dtype, device=like.device)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)
