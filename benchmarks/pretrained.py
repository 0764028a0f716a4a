"""`GeneralizationMonitor()` on pretrained models, checked against their own predictions.

python -m benchmarks.pretrained --data DIR    (timm's models are skipped without timm)
"""

import argparse
import importlib.util
import io
import zipfile
from csv import DictReader
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForImageClassification

from benchmarks import command, models
from benchmarks.backbones import CENTRED, IMAGENET
from lightning_gendim import GeneralizationMonitor, Report


def imagenet(data: Path, count: int, statistics: tuple[Tensor, Tensor]) -> DataLoader:
    """The first images of imagenet_small.zip, which are cropped to 224 px already."""
    with zipfile.ZipFile(data / "imagenet_small.zip") as archive:
        rows = list(DictReader(io.StringIO(archive.read("labels.csv").decode())))[:count]
        pixels = np.stack([np.asarray(Image.open(archive.open(row["path"]))) for row in rows])
    x = (torch.from_numpy(pixels) / 255 - statistics[0]) / statistics[1]
    labels = torch.tensor([int(row["label"]) for row in rows])
    return models.batches(x.permute(0, 3, 1, 2).contiguous(), labels, size=16)


def validate(name: str, net: nn.Module, data: DataLoader) -> Report:
    monitor = GeneralizationMonitor()
    (logged,) = models.quiet_trainer(monitor).validate(models.Classifier(net), data, verbose=False)
    print(
        f"\n== {name}; the step's own loss is {logged['val_loss']:.4f}\n{monitor.report}",
        flush=True,
    )
    return monitor.report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--images", type=int, default=256)
    arguments = parser.parse_args()
    data, count = arguments.data, arguments.images
    if importlib.util.find_spec("timm"):
        import timm
        import torchvision

        net = timm.create_model("resnet18.a1_in1k", pretrained=True)
        validate("timm resnet18.a1_in1k", net, imagenet(data, count, IMAGENET))
        twin = torchvision.models.resnet18()
        twin.load_state_dict(net.state_dict())
        validate("torchvision resnet18, same weights", twin, imagenet(data, count, IMAGENET))
        convnext = timm.create_model("convnext_atto")
        validate("timm convnext_atto, random weights", convnext, imagenet(data, count, IMAGENET))
    for name, statistics in (
        ("microsoft/resnet-50", IMAGENET),
        ("google/vit-base-patch16-224", CENTRED),
    ):
        net = AutoModelForImageClassification.from_pretrained(name)
        validate(name, net, imagenet(data, count, statistics))
    tight = validate(models.DISTILBERT, *models.distilbert_on_sst2(data))
    padded = validate(
        "padded to 64", *models.distilbert_on_sst2(data, padding="max_length", max_length=64)
    )
    changes = [abs(a.bound / b.bound - 1) for a, b in zip(tight.layers, padded.layers, strict=True)]
    print(f"Padding changes a bound by at most {max(changes):.0e}")


if __name__ == "__main__":
    main()
