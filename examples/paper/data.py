"""The data sets of the examples and benchmarks.

A missing file is downloaded once and kept in the data folder, as `NAME.npz` or
`NAME_validation.jsonl`. ImageNet is the exception: see `load_imagenet`.
"""

import csv
import gzip
import io
import json
import random
import tarfile
import urllib.request
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

URLS = {
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist",
    "cifar10": "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "cifar100": "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
    "mnli": "https://dl.fbaipublicfiles.com/glue/data/MNLI.zip",
    "sst2": "https://dl.fbaipublicfiles.com/glue/data/SST-2.zip",
}
IMAGE_SETS = ("mnist", "cifar10", "cifar100")
MNLI_LABELS = ("entailment", "neutral", "contradiction")

_ARRAYS = ("x_train", "y_train", "x_test", "y_test")
_MNIST_FILES = ("train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1")
_BAD_DOWNLOAD = (
    OSError,
    EOFError,
    HTTPException,
    KeyError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


class MissingDataError(FileNotFoundError):
    """The data are not in the folder, and could not be downloaded."""


def load_images(name: str, folder: Path) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return x_train, y_train, x_test, y_test; images are (N, C, H, W) floats in [0, 1]."""
    if name not in IMAGE_SETS:
        raise ValueError(f"expected `name` to be one of {IMAGE_SETS}, received {name!r}")
    with np.load(_stored(name, Path(folder) / f"{name}.npz")) as arrays:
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
    path = _stored(name, Path(folder) / f"{name}_validation.jsonl")
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def _stored(name: str, path: Path) -> Path:
    if path.exists():
        return path
    convert = {"mnist": _mnist, "cifar10": _cifar10, "cifar100": _cifar100}
    convert |= {"mnli": _mnli, "sst2": _sst2}
    # An interrupted run must not leave a file that looks complete.
    partial = path.with_name(f"{path.name}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(convert[name](URLS[name]))
    except _BAD_DOWNLOAD as error:
        raise MissingDataError(
            f"{path} is missing, and making it from {URLS[name]} failed: {error!r}"
        ) from error
    return partial.replace(path)


def _download(url: str) -> bytes:
    content = io.BytesIO()
    with urllib.request.urlopen(url, timeout=60) as response:
        size = int(response.headers.get("Content-Length", 0)) or None
        with tqdm(desc=url.rsplit("/", 1)[-1], total=size, unit="B", unit_scale=True) as bar:
            while block := response.read(2**20):
                bar.update(content.write(block))
    return content.getvalue()


def _npz(*arrays: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.savez(content, **dict(zip(_ARRAYS, arrays, strict=True)))
    return content.getvalue()


def _mnist(url: str) -> bytes:
    return _npz(*(_idx(gzip.decompress(_download(f"{url}/{n}-ubyte.gz"))) for n in _MNIST_FILES))


def _idx(content: bytes) -> np.ndarray:
    axes = content[3]
    shape = np.frombuffer(content, ">u4", count=axes, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * axes).reshape(shape)


def _cifar10(url: str) -> bytes:
    train = [f"data_batch_{index}.bin" for index in range(1, 6)]
    return _cifar(url, "cifar-10-batches-bin", train, ["test_batch.bin"], label_bytes=1)


def _cifar100(url: str) -> bytes:
    return _cifar(url, "cifar-100-binary", ["train.bin"], ["test.bin"], label_bytes=2)


def _cifar(url: str, root: str, train: list[str], test: list[str], label_bytes: int) -> bytes:
    arrays = []
    # Decompressed whole, because only then is gzip's checksum compared.
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress(_download(url)))) as archive:
        for names in (train, test):
            content = b"".join(archive.extractfile(f"{root}/{name}").read() for name in names)
            records = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
            images = records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
            arrays += [images, records[:, label_bytes - 1]]  # The fine label is the last.
    return _npz(*arrays)


def _mnli(url: str) -> bytes:
    return _jsonl(
        [
            {
                "premise": row["sentence1"],
                "hypothesis": row["sentence2"],
                "label": MNLI_LABELS.index(row["gold_label"]),
            }
            for row in _glue_table(url, "MNLI/dev_matched.tsv")
        ]
    )


def _sst2(url: str) -> bytes:
    rows = _glue_table(url, "SST-2/dev.tsv")
    return _jsonl([{"sentence": row["sentence"], "label": int(row["label"])} for row in rows])


def _glue_table(url: str, member: str) -> list[dict[str, str]]:
    with zipfile.ZipFile(io.BytesIO(_download(url))) as archive:
        text = io.StringIO(archive.read(member).decode())
    # Sentences hold unpaired quotation marks.
    return list(csv.DictReader(text, delimiter="\t", quoting=csv.QUOTE_NONE))


def _jsonl(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
