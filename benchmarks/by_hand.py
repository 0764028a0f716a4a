"""The same job as a researcher would write it with the libraries alone."""

import math
from collections.abc import Callable

import lightning as L
import skdim
import torch
from geomloss import SamplesLoss
from torch import Tensor, nn


def geomloss_w1(x: Tensor, y: Tensor) -> float:
    with torch.no_grad():
        return float(SamplesLoss("sinkhorn", p=1, blur=0.01, debias=False)(x, y))


def paper_w1(x: Tensor, y: Tensor, epsilon: float = 0.01) -> float:
    """200 log-domain Sinkhorn steps, then the cost of the plan."""
    cost = torch.cdist(x, y)
    f, g = cost.new_zeros(len(x), 1), cost.new_zeros(1, len(y))
    for _ in range(200):
        f = -epsilon * (torch.logsumexp((g - cost) / epsilon, 1, True) - math.log(len(y)))
        g = -epsilon * (torch.logsumexp((f - cost) / epsilon, 0, True) - math.log(len(x)))
    return float((((f + g - cost) / epsilon).exp() * cost).mean())


class ByHand(L.Callback):
    def __init__(self, w1: Callable[[Tensor, Tensor], float], samples: int = 2048) -> None:
        self.w1, self.samples = w1, samples

    def on_validation_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        net = module.net
        self.kept = {i: [] for i, m in enumerate(net) if isinstance(m, nn.ReLU) or m is net[-1]}
        self.hooks = [
            net[i].register_forward_hook(lambda _, __, out, kept=kept: kept.append(out.clone()))
            for i, kept in self.kept.items()
        ]

    def on_validation_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        for hook in self.hooks:
            hook.remove()
        norms = {
            i: float(torch.linalg.svdvals(layer.weight.double())[0])
            for i, layer in enumerate(module.net)
            if i and isinstance(layer, nn.Linear)
        }
        for i, kept in self.kept.items():
            z = self.last_row = torch.cat(kept)[: self.samples]
            self.last_w1 = self.w1(*z.chunk(2))
            terms = {
                "dimension": float(skdim.id.MLE().fit(z.cpu().numpy()).dimension_),
                "wasserstein": self.last_w1,
                "diameter": float(torch.cdist(z, z).max()),
                "lipschitz": float(math.prod(norm for j, norm in norms.items() if j > i)),
            }
            module.log_dict({f"{name}/{i}": value for name, value in terms.items()})
