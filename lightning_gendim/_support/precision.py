"""Where and how full-precision arithmetic runs."""

import torch
from torch import Tensor

DEVICES_WITHOUT_FLOAT64 = frozenset({"mps", "xla", "hpu"})


def float64_device(tensor: Tensor) -> torch.device:
    """The tensor's device, or the CPU if that device has no float64."""
    if tensor.device.type in DEVICES_WITHOUT_FLOAT64:
        return torch.device("cpu")
    return tensor.device


def to_float64(tensor: Tensor) -> Tensor:
    """Autocast and TF32 leave float64 alone, so no global setting has to be touched."""
    return tensor.detach().to(float64_device(tensor)).double()


def widest_float(tensor: Tensor) -> Tensor:
    """Float64 if the tensor's device has it, else float32. It stays on that device."""
    if tensor.device.type in DEVICES_WITHOUT_FLOAT64:
        return tensor.float()
    return tensor.double()


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    if dtype == torch.float64:
        return dtype
    return torch.float32


def rounding_of(dtype: torch.dtype) -> float:
    """The largest relative error of storing a value in `dtype`."""
    if not dtype.is_floating_point:
        return 0.0
    return torch.finfo(dtype).eps / 2
