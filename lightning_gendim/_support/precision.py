"""Where and how full-precision arithmetic runs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

DEVICES_WITHOUT_FLOAT64 = frozenset({"mps", "xla", "hpu"})


def has_float64(device: torch.device) -> bool:
    return device.type not in DEVICES_WITHOUT_FLOAT64


def float64_device(tensor: Tensor) -> torch.device:
    """The tensor's device, or the CPU if that device has no float64."""
    if not has_float64(tensor.device):
        return torch.device("cpu")
    return tensor.device


def to_float64(tensor: Tensor) -> Tensor:
    """A detached float64 tensor. Autocast and TF32 ignore float64, so no setting has to change."""
    return tensor.detach().to(float64_device(tensor)).double()


def converted(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move and cast in two steps: in one, MPS would do the cast, and it has no float64."""
    if has_float64(device):
        return tensor.to(device).to(dtype)
    return tensor.to(torch.float32 if dtype == torch.float64 else dtype).to(device)


def multiplies_in_float32(device: torch.device) -> bool:
    """False if the run has chosen TF32 or a lower matmul precision. We never change that choice."""
    if not has_float64(device):  # these hand all such work to the CPU
        return False
    backend = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    setting = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if setting is None:  # before torch 2.9
        return torch.get_float32_matmul_precision() == "highest"
    return setting in ("none", "ieee")


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def widest_float(tensor: Tensor) -> Tensor:
    """Float64 if the tensor's device has it, else float32. It stays on that device."""
    if not has_float64(tensor.device):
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
