"""The data sets of the examples and benchmarks."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor


def load_images(name: str, folder: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x_train, y_train, x_test, y_test; images are (N, C, H, W) floats in [0, 1]."""
    with np.load(folder / f"{name}.npz") as arrays:
        x_train, y_train, x_test, y_test = (
            torch.from_numpy(arrays[key]) for key in ("x_train", "y_train", "x_test", "y_test")
        )
    return _channels_first(x_train), y_train.long(), _channels_first(x_test), y_test.long()


def _channels_first(images: Tensor) -> Tensor:
    images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
    return images.contiguous().float() / 255
