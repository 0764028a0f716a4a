"""Train a small U-Net to find discs and squares in noisy images. Each pixel is a sample."""

import argparse

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_gendim import GeneralizationMonitor

SIDE = 32
BACKGROUND, DISC, SQUARE = range(3)


def draw_shapes(count: int) -> TensorDataset:
    """Images and their masks. Both shapes are equally bright, so only the outline tells which."""
    pixels = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).view(SIDE, SIDE, 2)
    masks = torch.full((count, SIDE, SIDE), BACKGROUND)
    for shape, norm in ((SQUARE, torch.inf), (DISC, 2)):
        centres, radii = (
            4 + (SIDE - 8) * torch.rand(count, 1, 1, 2),
            3 + 3 * torch.rand(count, 1, 1),
        )
        masks[(pixels - centres).norm(norm, dim=-1) < radii] = shape
    images = (masks != BACKGROUND) + 0.2 * torch.randn(masks.shape)
    return TensorDataset(images.unsqueeze(1), masks)


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


def join(coarse: Tensor, skipped: Tensor) -> Tensor:
    return torch.cat([F.interpolate(coarse, scale_factor=2), skipped], dim=1)


class UNet(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.down1, self.down2, self.bottom = block(1, 8), block(8, 16), block(16, 32)
        self.up2, self.up1 = block(32 + 16, 16), block(16 + 8, 8)
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        full = self.down1(images)
        half = self.down2(F.max_pool2d(full, 2))
        quarter = self.bottom(F.max_pool2d(half, 2))
        half = self.up2(join(quarter, half))
        return self.head(self.up1(join(half, full)))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_error", (logits.argmax(1) != batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--images", type=int, default=512, help="to train on, and as many held out")
    arguments = parser.parse_args()
    L.seed_everything(0)
    train, validation = draw_shapes(arguments.images), draw_shapes(arguments.images)

    monitor = GeneralizationMonitor()
    trainer = L.Trainer(
        max_epochs=arguments.epochs, devices=1, log_every_n_steps=1, callbacks=[monitor]
    )
    trainer.fit(UNet(), DataLoader(train, 16, shuffle=True), DataLoader(validation, 64))
    print(f"\n{monitor.report}")


if __name__ == "__main__":
    main()
