"""The examples' data sets, with tables in memory in place of the Hub's. Nothing is fetched."""

import runpy
import sys

import datasets
import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, DatasetDict
from PIL import Image

from examples.paper import data


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """What `load_dataset` serves, by its id and configuration. Each entry is served once."""
    served = {}

    def load_dataset(path, name=None, split=None):
        if (path, name) not in served:
            raise ConnectionError(f"Couldn't reach {path!r} on the Hub")
        splits = served.pop((path, name))
        return splits if split is None else splits[split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return served


def image_splits(pixels, image_column, **labels):
    """The last two images are the test split."""
    columns = {image_column: [Image.fromarray(image) for image in pixels], **labels}
    features = {
        image_column: datasets.Image(),
        **dict.fromkeys(labels, ClassLabel(num_classes=100)),
    }
    table, n = Dataset.from_dict(columns, datasets.Features(features)), len(pixels)
    return DatasetDict(train=table.select(range(n - 2)), test=table.select(range(n - 2, n)))


def text_split(label_names, **columns):
    table = Dataset.from_dict({**columns, "idx": range(len(columns["label"]))})
    return table.cast_column("label", ClassLabel(names=label_names))


def random_pixels(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def assert_images(loaded, pixels):
    assert loaded.dtype == torch.float32
    assert torch.equal(loaded, torch.from_numpy(pixels).float() / 255)


def test_mnist_is_downloaded_once(hub, tmp_path):
    pixels = random_pixels(7, 28, 28)
    hub["ylecun/mnist", None] = image_splits(pixels, "image", label=[5, 0, 4, 1, 9, 7, 2])
    data.load_images("mnist", tmp_path / "new")
    x_train, y_train, x_test, y_test = data.load_images("mnist", tmp_path / "new")
    assert_images(x_train, pixels[:5, None])
    assert_images(x_test, pixels[5:, None])
    assert (y_train.tolist(), y_test.tolist()) == ([5, 0, 4, 1, 9], [7, 2])
    assert y_train.dtype == torch.int64
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["mnist.npz"]


def test_cifar10_has_its_channels_first(hub, tmp_path):
    pixels = random_pixels(6, 32, 32, 3)
    hub["uoft-cs/cifar10", None] = image_splits(pixels, "img", label=[0, 1, 2, 3, 4, 5])
    x_train, y_train, x_test, y_test = data.load_images("cifar10", tmp_path)
    assert_images(torch.cat([x_train, x_test]), pixels.transpose(0, 3, 1, 2))
    assert (y_train.tolist(), y_test.tolist()) == ([0, 1, 2, 3], [4, 5])


def test_cifar100_takes_the_fine_label(hub, tmp_path):
    pixels, labels = random_pixels(3, 32, 32, 3), {"fine_label": [99, 42, 7]}
    hub["uoft-cs/cifar100", None] = image_splits(pixels, "img", coarse_label=[11, 3, 0], **labels)
    x_train, y_train, x_test, y_test = data.load_images("cifar100", tmp_path)
    assert_images(torch.cat([x_train, x_test]), pixels.transpose(0, 3, 1, 2))
    assert (y_train.tolist(), y_test.tolist()) == ([99], [42, 7])


def test_sst2(hub, tmp_path):
    sentences = ["a fine café . ", "dull "]
    split = text_split(["negative", "positive"], sentence=sentences, label=[1, 0])
    hub["nyu-mll/glue", "sst2"] = DatasetDict(validation=split)
    assert data.load_sst2(tmp_path) == data.load_sst2(tmp_path) == (sentences, [1, 0])


def test_mnli_is_the_matched_set_and_keeps_its_text(hub, tmp_path):
    pairs = [('"Go away', "Stay."), ("It rains.\n", "It is wet.")]
    premises, hypotheses = zip(*pairs, strict=True)
    names = ["entailment", "neutral", "contradiction"]
    split = text_split(names, premise=premises, hypothesis=hypotheses, label=[2, 0])
    hub["nyu-mll/glue", "mnli"] = DatasetDict(
        validation_matched=split, validation_mismatched=split.select([0])
    )
    assert data.load_mnli(tmp_path) == (pairs, [2, 0])
    assert list(data.MNLI_LABELS) == names


def test_a_failed_download_says_so_and_leaves_nothing(tmp_path):
    with pytest.raises(ConnectionError, match="uoft-cs/cifar10"):
        data.load_images("cifar10", tmp_path / "new")
    assert not list((tmp_path / "new").iterdir())


def test_local_files_need_no_datasets_package(tmp_path, monkeypatch):
    pixels = random_pixels(2, 4, 4)
    np.savez("mnist.npz", x_train=pixels, y_train=[3, 1], x_test=pixels, y_test=[3, 1])
    (tmp_path / "sst2_validation.jsonl").write_text('{"sentence": "dull", "label": 0}\n')
    monkeypatch.setitem(sys.modules, "datasets", None)
    fresh = runpy.run_path(data.__file__)
    assert_images(fresh["load_images"]("mnist", tmp_path)[0], pixels[:, None])
    assert fresh["load_sst2"](tmp_path) == (["dull"], [0])


def test_an_unknown_name_lists_the_known(tmp_path):
    with pytest.raises(ValueError, match="cifar100"):
        data.load_images("svhn", tmp_path)


def test_imagenet_is_never_downloaded(tmp_path):
    with pytest.raises(data.MissingDataError, match="cannot be downloaded automatically"):
        data.load_imagenet(tmp_path)


def test_imagenet_folders_are_labelled_by_rank(tmp_path):
    tree = tmp_path / "imagenet" / "val"
    for label in range(1000):
        (tree / f"n{label:08}").mkdir(parents=True)
    for label in (3, 999):
        (tree / f"n{label:08}" / "a.JPEG").write_bytes(str(label).encode())
    files, labels, cropped = data.load_imagenet(tmp_path)
    assert dict(zip(labels, files, strict=True)) == {3: b"3", 999: b"999"}
    assert not cropped
    (tree / "n00000000").rmdir()
    with pytest.raises(data.MissingDataError, match="found 999"):
        data.load_imagenet(tmp_path)
