"""MONAI's U-Net. The loss to match is the cross-entropy of the module's own logits."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from monai.data import DataLoader, Dataset
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss, DiceLoss
from monai.networks.nets import UNet
from torch import Tensor, nn

from benchmarks.other_modules.fitting import Case, Own, fit
from lightning_gendim import GeneralizationMonitor

CLASSES, IMAGES = 3, 42


class Segmenter(LightningModule):
    def __init__(self, axes: int, loss: nn.Module, window: int | None) -> None:
        super().__init__()
        self.net = UNet(axes, 1, CLASSES, channels=(4, 8, 8), strides=(2, 2), num_res_units=1)
        self.loss, self.window = loss, window

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def infer(self, images: Tensor) -> Tensor:
        if self.window is None:
            return self(images)
        return sliding_window_inference(images, self.window, 8, self.forward)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        return self.loss(self(batch["image"]), batch["label"])

    def validation_step(self, batch: dict[str, Tensor]) -> None:
        loss = self.loss(self.infer(batch["image"]), batch["label"])
        self.log("loss", loss, batch_size=len(batch["image"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def scans(shape: tuple[int, ...]) -> DataLoader:
    labels = F.interpolate(torch.rand(IMAGES, 1, *[4] * len(shape)), shape).mul(CLASSES).floor()
    items = [{"image": label + torch.randn_like(label) / 2, "label": label} for label in labels]
    return DataLoader(Dataset(items), batch_size=8)


def segment(
    monitor: GeneralizationMonitor,
    shape: tuple[int, ...],
    loss: Callable[..., nn.Module] = DiceCELoss,
    window: int | None = None,
) -> Own:
    model = Segmenter(len(shape), loss(to_onehot_y=True, softmax=True), window)
    held_out = scans(shape)
    fit(monitor, model, scans(shape), held_out)
    with torch.no_grad():
        logits = torch.cat([model.infer(batch["image"]) for batch in held_out])
    labels = torch.cat([batch["label"][:, 0].long() for batch in held_out])
    error = float((logits.argmax(dim=1) != labels).float().mean())
    return Own(IMAGES, error, float(F.cross_entropy(logits, labels)))


CASES: dict[str, Case] = {
    "2d": partial(segment, shape=(16, 16)),
    "3d": partial(segment, shape=(8, 8, 8)),
    "dice-alone": partial(segment, shape=(16, 16), loss=DiceLoss),
    "sliding-window": partial(segment, shape=(16, 16), window=12),
}
