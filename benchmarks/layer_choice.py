"""Is `best_probe_layer` the layer to take features from, and does its certificate hold?

python -m benchmarks.layer_choice --data DIR [--only cnn]

Each rule chooses a layer on held-out data. A tuned logistic probe is fitted there, and judged on
fresh data. The features for it come from plain hooks.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from benchmarks import command, models, small_nets
from benchmarks.backbones import Backbone
from benchmarks.zoo import with_random_labels
from examples.paper.data import load_images, load_sst2
from lightning_gendim import Report, analyze, fit_probe

HELD_OUT, FRESH = 2048, 2000
Batch = tuple[dict[str, Tensor] | Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    net: nn.Module
    held: list[Batch]
    fresh: list[Batch]


def call(net: nn.Module, batch: Batch) -> Any:
    if isinstance(batch[0], dict):
        return net(**batch[0])
    return net(batch[0])


def on_images(net: nn.Module, x: Tensor, y: Tensor) -> Case:
    def batches(part: slice) -> list[Batch]:
        return list(zip(x[part].split(128), y[part].split(128), strict=True))

    return Case(net, batches(slice(HELD_OUT)), batches(slice(HELD_OUT, HELD_OUT + FRESH)))


def mnist_mlp(data: Path, noise: float = 0.0, classes: int = 10) -> Case:
    x, y, x_test, y_test = models.flat_mnist(data)
    x, y = x[y < classes][:5000], y[y < classes][:5000]
    net = models.mlp(784, *[256] * 4, classes)
    return on_images(small_nets.trained(net, x, with_random_labels(y, noise), 40), x_test, y_test)


def cnn(data: Path) -> Case:
    x, y, x_test, y_test = load_images("cifar10", data)
    net = small_nets.trained(small_nets.cnn(3, 10), x[:5000], y[:5000], 20)
    return on_images(net, x_test, y_test)


def self_supervised(data: Path) -> Case:
    x, y, x_test, y_test = load_images("mnist", data)
    net = nn.Sequential(nn.Flatten(), *models.mlp(784, 256, 256, 128, 32))
    small_nets.trained(net, x[:10_000], y, 15, small_nets.contrastive_loss)
    return on_images(net, x_test, y_test)


def pretrained_on_cifar(name: str, data: Path) -> Case:
    return on_images(Backbone(name, 64), *load_images("cifar10", data)[2:])


def pretrained_on_sst2(name: str, data: Path) -> Case:
    from transformers import AutoModel, AutoTokenizer

    tokenizer, (sentences, labels) = AutoTokenizer.from_pretrained(name), load_sst2(data)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches: list[Batch] = []
    for start in range(0, len(labels), 32):
        text = tokenizer(sentences[start : start + 32], padding=True, return_tensors="pt")
        inputs = {key: text[key] for key in ("input_ids", "attention_mask")}
        batches.append((inputs, torch.tensor(labels[start : start + 32])))
    return Case(AutoModel.from_pretrained(name).eval(), batches[:16], batches[16:])


CASES: dict[str, Callable[[Path], Case]] = {
    "mlp": mnist_mlp,
    "mlp-noisy": lambda data: mnist_mlp(data, noise=0.4),
    "mlp-4-classes": lambda data: mnist_mlp(data, classes=4),
    "cnn": cnn,
    "self-supervised": self_supervised,
    "resnet-50": lambda data: pretrained_on_cifar("microsoft/resnet-50", data),
    "vit": lambda data: pretrained_on_cifar("google/vit-base-patch16-224", data),
    "gpt2": lambda data: pretrained_on_sst2("openai-community/gpt2", data),
    "distilbert": lambda data: pretrained_on_sst2("distilbert/distilbert-base-uncased", data),
}


def pooled(result: Any, batch: Batch) -> Tensor:
    tensor = result if isinstance(result, Tensor) else result[0]
    if tensor.ndim == 4:
        side = int((2048 / tensor.shape[1]) ** 0.5)
        return F.adaptive_avg_pool2d(tensor, max(1, min(side, tensor.shape[2]))).flatten(1)
    if tensor.ndim == 3 and isinstance(batch[0], dict):
        mask = batch[0]["attention_mask"][:, :, None]
        return (tensor * mask).sum(dim=1) / mask.sum(dim=1)
    if tensor.ndim == 3:
        return tensor.mean(dim=1)
    return tensor.clone()


@torch.no_grad()
def hooked_features(net: nn.Module, names: list[str], batches: list[Batch]) -> list[np.ndarray]:
    columns: list[list[Tensor]] = [[] for _ in names]
    modules = [net if name == "output" else net.get_submodule(name) for name in names]
    hooks = [
        module.register_forward_hook(lambda *io, to=column: to.append(pooled(io[2], batch)))
        for module, column in zip(modules, columns, strict=True)
    ]
    for batch in batches:
        call(net, batch)
    for hook in hooks:
        hook.remove()
    return [torch.cat(column).numpy() for column in columns]


def logistic_error(x: np.ndarray, y: np.ndarray, x_fresh: np.ndarray, y_fresh: np.ndarray) -> float:
    """The penalty is chosen on a quarter of the held-out data."""
    scaler, cut = StandardScaler().fit(x), len(x) * 3 // 4
    x, x_fresh = scaler.transform(x), scaler.transform(x_fresh)

    def fitted(strength: float, count: int) -> LogisticRegression:
        return LogisticRegression(C=strength, max_iter=200).fit(x[:count], y[:count])

    best = max((1e-3, 1e-2, 0.1, 1.0), key=lambda c: fitted(c, cut).score(x[cut:], y[cut:]))
    return 1 - fitted(best, len(x)).score(x_fresh, y_fresh)


def choices(report: Report) -> dict[str, str]:
    without_probes = tuple(replace(row, certified_probe_error=None) for row in report.layers)
    return {
        "ours": report.best_probe_layer,
        "last": "output",
        "Eq. (1)": report.best_layer,
        "rank": max(report.layers, key=lambda row: row.effective_rank).name,
        "neighbours": replace(report, layers=without_probes).best_probe_layer,
    }


def nearest_neighbour_layer(names: list[str], features: list[np.ndarray], y: np.ndarray) -> str:
    """For a model with no loss of its own, whose report has no `label_noise`."""
    errors = []
    for x in map(torch.from_numpy, features):
        partners = torch.cdist(x, x).fill_diagonal_(torch.inf).argmin(dim=1)
        errors.append(float(np.mean(y[partners] != y)))
    least = min(errors)
    limit = least + (least * (1 - least) / len(y)) ** 0.5
    return [name for name, error in zip(names, errors, strict=True) if error <= limit][-1]


def measure(name: str, case: Case) -> dict[str, float]:
    """The points that each rule loses to the best layer."""
    options = {"forward_fn": call, "progress": False}
    report = analyze(case.net, case.held, **options)
    names = list(report)
    y, y_fresh = (torch.cat([b[1] for b in part]).numpy() for part in (case.held, case.fresh))
    held, fresh = (hooked_features(case.net, names, part) for part in (case.held, case.fresh))
    errors = {
        layer: logistic_error(x, y, x_fresh, y_fresh)
        for layer, x, x_fresh in zip(names, held, fresh, strict=True)
    }
    chosen = choices(report)
    chosen["neighbours"] = chosen["neighbours"] or nearest_neighbour_layer(names, held, y)
    probe = fit_probe(case.net, case.held, **options)
    assert probe.layer == chosen["ours"]
    predictions = torch.cat([call(probe, batch).argmax(dim=1) for batch in case.fresh]).numpy()
    cells = [f"{errors[layer]:.1%}" for layer in chosen.values()]
    certificate = f"{np.mean(predictions != y_fresh):.1%} ≤ {probe.certified_error:.1%}"
    best = min(errors.values())
    print(f"| {name} | {probe.layer} | {best:.1%} | {' | '.join(cells)} | {certificate} |")
    return {rule: 100 * (errors[layer] - best) for rule, layer in chosen.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="sklearn")
    print("| Case | Our layer | Best | Ours | Last | Eq. (1) | Rank | Neighbours | Our `Probe` |")
    print("|---" * 9 + "|")
    lost = []
    for name in arguments.only:
        torch.manual_seed(0)
        lost.append(measure(name, CASES[name](arguments.data)))
    means = [f"{fmean(case[rule] for case in lost):.1f}" for rule in lost[0]]
    print(f"| Points lost to the best | | | {' | '.join(means)} | |")


if __name__ == "__main__":
    main()
