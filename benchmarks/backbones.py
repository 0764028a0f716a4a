"""Pretrained image models that take small images in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IMAGENET = (torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225]))
CENTRED = (torch.full((3,), 0.5), torch.full((3,), 0.5))


class Backbone(nn.Module):
    """Resizes and normalizes its input, and returns the model's pooled features."""

    def __init__(self, name: str, side: int) -> None:
        from transformers import AutoModel

        super().__init__()
        self.side, self.is_vit = side, "vit" in name
        self.model = AutoModel.from_pretrained(name)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = CENTRED if self.is_vit else IMAGENET
        images = F.interpolate(images, self.side, mode="bilinear")
        images = (images - mean[:, None, None]) / deviation[:, None, None]
        if self.is_vit:
            return self.model(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
        return self.model(images).pooler_output.flatten(1)
