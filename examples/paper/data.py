"""The data sets of the examples and benchmarks.

A missing file is made once from the Hugging Face Hub and kept in the data folder, as `NAME.npz`
or `NAME_validation.jsonl`. ImageNet is the exception: see `load_imagenet`.
"""

import csv
import io
import json
import random
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Each set's id on the Hub, and its columns of images and of labels.
IMAGE_SETS = {
    "mnist": ("ylecun/mnist", "image", "label"),
    "cifar10": ("uoft-cs/cifar10", "img", "label"),
    "cifar100": ("uoft-cs/cifar100", "img", "fine_label"),
}
GLUE_SPLITS = {"sst2": "validation", "mnli": "validation_matched"}
MNLI_LABELS = ("entailment", "neutral", "contradiction")

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")


class MissingDataError(FileNotFoundError):
    """The data are not in the folder, and cannot be downloaded."""


def load_images(name: str, folder: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x_train, y_train, x_test, y_test; images are (N, C, H, W) floats in [0, 1]."""
    if name not in IMAGE_SETS:
        raise ValueError(f"expected `name` to be one of {tuple(IMAGE_SETS)}, received {name!r}")
    with np.load(_stored(name, Path(folder) / f"{name}.npz", _download_images)) as arrays:
        x_train, y_train, x_test, y_test = (torch.from_numpy(arrays[key]) for key in _ARRAYS)
    return _channels_first(x_train), y_train.long(), _channels_first(x_test), y_test.long()


def load_sst2(folder: Path) -> tuple[list[str], list[int]]:
    """The sentences and labels (0 negative, 1 positive) of the SST-2 validation set."""
    rows = _text_rows("sst2", folder)
    return [row["sentence"] for row in rows], [row["label"] for row in rows]


def load_mnli(folder: Path) -> tuple[list[tuple[str, str]], list[int]]:
    """The matched validation set: (premise, hypothesis) pairs and indices into MNLI_LABELS."""
    rows = _text_rows("mnli", folder)
    return [(row["premise"], row["hypothesis"]) for row in rows], [row["label"] for row in rows]


def load_imagenet(
    folder: Path, count: int | None = None, seed: int = 0
) -> tuple[list[bytes], list[int], bool]:
    """A random `count` of validation images: encoded files, labels, and whether they are cropped.

    ImageNet needs a login, so it is never downloaded. `folder` must hold one of
    - `imagenet/val/WNID/*.JPEG`, with a folder for each of the 1000 classes;
    - `imagenet_small.zip`: cropped images and a `labels.csv` with the columns `path` and `label`.
      If there is a column `subset`, only its `val` rows are read.
    """

    def draw(items: list[Any]) -> list[Any]:
        return random.Random(seed).sample(items, min(count or len(items), len(items)))

    tree, packed = Path(folder) / "imagenet" / "val", Path(folder) / "imagenet_small.zip"
    if tree.is_dir():
        # A label is the folder's rank, so a missing folder would shift those after it.
        classes = sorted(path for path in tree.iterdir() if path.is_dir())
        if len(classes) != 1000:
            raise MissingDataError(f"expected 1000 class folders in {tree}, found {len(classes)}")
        files = [
            (path, label)
            for label, parent in enumerate(classes)
            for path in sorted(parent.iterdir())
            if path.suffix.lower() in (".jpeg", ".jpg", ".png")
        ]
        files = draw(files)
        return [path.read_bytes() for path, _ in files], [label for _, label in files], False
    if packed.is_file():
        with zipfile.ZipFile(packed) as archive:
            table = csv.DictReader(archive.read("labels.csv").decode().splitlines())
            rows = draw([row for row in table if row.get("subset", "val") == "val"])
            return [archive.read(r["path"]) for r in rows], [int(r["label"]) for r in rows], True
    raise MissingDataError(
        "ImageNet cannot be downloaded automatically. Get the validation set from image-net.org "
        f"and put it in {tree}, one folder for each class, or provide {packed}."
    )


def _channels_first(images: Tensor) -> Tensor:
    images = images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2)
    return images.contiguous().float() / 255


def _text_rows(name: str, folder: Path) -> list[dict[str, Any]]:
    path = _stored(name, Path(folder) / f"{name}_validation.jsonl", _download_glue)
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _stored(name: str, path: Path, download: Callable[[str], bytes]) -> Path:
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted run must not leave a file that looks complete.
    partial = path.with_name(f"{path.name}.part")
    partial.write_bytes(download(name))
    return partial.replace(path)


def _download_images(name: str) -> bytes:
    from datasets import load_dataset

    hub_id, image_column, label_column = IMAGE_SETS[name]
    splits, arrays = load_dataset(hub_id), {}
    for part in ("train", "test"):
        arrays[f"x_{part}"] = np.stack([np.asarray(image) for image in splits[part][image_column]])
        arrays[f"y_{part}"] = np.array(list(splits[part][label_column]))
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def _download_glue(name: str) -> bytes:
    from datasets import load_dataset

    rows = load_dataset("nyu-mll/glue", name, split=GLUE_SPLITS[name])
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
