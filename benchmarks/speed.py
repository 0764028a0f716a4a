"""What the monitor costs, side by side with the alternatives.

python -m benchmarks.speed --data DIR [--device cuda] [--only mlp]
"""

import argparse
import functools
import logging
import subprocess
import sys
import warnings
from pathlib import Path
from statistics import median

import skdim
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import models
from benchmarks.by_hand import ByHand, geomloss_w1, paper_w1
from benchmarks.timing import added_seconds, mean_and_error, timed
from examples.paper.data import load_images
from lightning_gendim import GeneralizationMonitor, analyze
from lightning_gendim.display import plots
from lightning_gendim.functional import intrinsic_dimension, wasserstein


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _w1_over_plain_solver(net: nn.Module, x: torch.Tensor, device: str) -> float:
    with torch.no_grad():
        first, second = net(x).double().chunk(2)
    cost = torch.cdist(first, second).numpy()
    exact = cost[linear_sum_assignment(cost)].mean()
    return wasserstein(first.to(device), second.to(device)).value / exact


def mlp(data: Path, device: str) -> None:
    net = models.trained_paper_mlp(data, accelerator=device, limit_val_batches=0)
    held_out = models.batches(*models.flat_mnist(data)[2:])

    accuracy = _w1_over_plain_solver(net, held_out.dataset.tensors[0][:2048], device)
    for name, w1, rounds, target in (("by hand", geomloss_w1, 21, 4), ("paper", paper_w1, 4, 50)):
        rival = ByHand(w1)
        _, added = added_seconds(net, held_out, device, rounds, GeneralizationMonitor(), rival)
        ours, theirs = (median(seconds[1:]) for seconds in added)
        exact = wasserstein(*rival.last_row.chunk(2), "exact").value
        show(
            f"MLP validation, 6 rows, against {name}",
            f"+{ours:.2f} s against +{theirs:.2f} s",
            f"{theirs / ours:.1f}x faster (target {target}x)",
            f"W1 of the logits over exact: {accuracy:.4f} against {rival.last_w1 / exact:.2f}",
        )


def figures(data: Path, device: str) -> None:
    batch = torch.randn(256, 8), torch.randint(10, (256,))
    report = analyze(models.mlp(8, *[32] * 7, 10), [batch], progress=False)

    def drawing() -> None:
        plots.pixels(report.plot())
        plots.pixels(plots.history_figure([report] * 9))

    show("Both figures: rationed, and once at the end", f"{timed(drawing, 3)[0]:.2f} s", "", "")


def _epoch(name: str, net: nn.Module, train: DataLoader, held: DataLoader, device: str) -> None:
    """Training steps run no monitor code, so only the validations are compared: less noise."""
    warm_up = models.quiet_trainer(accelerator=device, max_steps=2, limit_val_batches=0)
    warm_up.fit(models.Classifier(net), train)
    trainer = models.quiet_trainer(accelerator=device, max_epochs=1)
    epoch, _ = timed(lambda: trainer.fit(models.Classifier(net), train, held))
    monitor = GeneralizationMonitor()
    _, (added,) = added_seconds(net, held, device, 7, monitor)
    show(
        f"{name} epoch, {len(monitor.report.layers)} rows",
        *_overhead(added, epoch, "5%" if device == "cpu" else "1%"),
        f"{monitor.report.layers[0].lipschitz_method} constants",
    )


def _overhead(added: list[float], whole: float, target: str) -> tuple[str, str]:
    first, (mean, error) = added[0], mean_and_error(added[1:])
    return (
        f"{mean:+.2f} ± {error:.2f} s (first: {first:+.2f} s) on {whole:.1f} s",
        f"{mean / whole:.1%} longer (first: {first / whole:.1%}; target {target})",
    )


def resnet(data: Path, device: str) -> None:
    x, y, x_test, y_test = load_images("cifar10", data)
    train, held = models.batches(x[:5000], y[:5000]), models.batches(x_test[:2048], y_test[:2048])
    _epoch("CIFAR ResNet-18", models.resnet(18, cifar=True), train, held, device)


def distilbert(data: Path, device: str) -> None:
    net, held_out = models.distilbert_on_sst2(data)
    monitor = GeneralizationMonitor()
    plain, (added,) = added_seconds(net, held_out, device, 5, monitor)
    show(
        f"DistilBERT validation on SST-2, {len(monitor.report.layers)} rows",
        *_overhead(added, plain, "10%"),
        f"error {monitor.report.error:.1%}",
    )


def dimension(data: Path, device: str) -> None:
    x = torch.randn(2048, 16).matmul(torch.randn(16, 512)).tanh()
    array, on_device = x.numpy(), x.to(device)
    for name in ("MLE", "MOM", "TLE", "TwoNN"):
        settings = {} if name == "TwoNN" else {"n_neighbors": 20}
        fit = functools.partial(getattr(skdim.id, name)().fit, array, **settings)
        estimate = functools.partial(intrinsic_dimension, on_device, name.lower())
        rounds = [[timed(work, 3)[0] for work in (fit, estimate)] for _ in range(7)]
        theirs, ours = map(median, zip(*rounds, strict=True))
        show(
            f"{name}, 2048 x 512, against scikit-dimension",
            f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms",
            f"{theirs / ours:.1f}x faster (target {3 if name == 'TLE' else 1}x)",
            f"differs by {abs(estimate() / fit().dimension_ - 1):.0e}",
        )


def imports(data: Path, device: str) -> None:
    code = (
        "import time, lightning; start = time.perf_counter();"
        "from lightning_gendim import GeneralizationMonitor; print(time.perf_counter() - start)"
    )
    seconds = median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))
    show("Importing the monitor, after lightning", f"{seconds:.2f} s", "(target 0.2 s)", "")


def gpu(data: Path, device: str) -> None:
    for side in (1024, 4096, 16_384):
        x, y = torch.randn(2, side, 10, device=device)
        ours, result = timed(functools.partial(wasserstein, x, y, "sinkhorn"), 3)
        theirs, exact = timed(functools.partial(wasserstein, x, y, "exact"))
        bracket = f"{result.lower / exact.value:.3f} to {result.upper / exact.value:.3f} of exact"
        times = f"{ours:.2f} s against {theirs:.2f} s"
        show(f"Sinkhorn against exact, {side} a side", times, f"{theirs / ours:.1f}x", bracket)
    net = models.mlp(*[4096] * 8, 10).to(device)
    rows = [torch.randn(2048, 4096, device=device)]
    seconds, _ = timed(lambda: analyze(net, rows, lipschitz="empirical", progress=False), 3)
    show("8 rows of 2048 x 4096", f"{seconds:.2f} s", "(target 0.3 s)", "")
    # One random batch, repeated, at a tenth of ImageNet's sizes.
    batch = torch.randn(128, 3, 224, 224, device=device), torch.randint(1000, (128,), device=device)
    train = DataLoader([batch] * 1000, batch_size=None)
    held = DataLoader([(torch.randn_like(batch[0]), batch[1]) for _ in range(39)], batch_size=None)
    _epoch("ResNet-50", models.resnet(50), train, held, device)


def main() -> None:
    benchmarks = {
        b.__name__: b for b in (mlp, figures, dimension, imports, distilbert, resnet, gpu)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=benchmarks)
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device is available")
    if "gpu" in (arguments.only or ()) and arguments.device != "cuda":
        parser.error("--only gpu needs --device cuda")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning\\.")
    torch.manual_seed(0)
    print(f"{arguments.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    show("Work", "Time", "Ratio", "Accuracy")
    show(*["---"] * 4)
    for name in arguments.only or [
        n for n in benchmarks if n != "gpu" or arguments.device != "cpu"
    ]:
        benchmarks[name](arguments.data, arguments.device)


if __name__ == "__main__":
    main()
