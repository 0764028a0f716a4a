"""Figure 5: narrowing the third layer of a six-layer MNIST MLP."""

import itertools
from argparse import Namespace
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm.auto import tqdm

from common import SPLITS, Results, Script, batches, column, fit, losses, panels, pearson
from data import load_images
from lightning_gendim import analyze

THIRD_RELU = "5"
QUANTITIES = {
    "dimension": "dimension of layer 3",
    "lipschitz": "spectral product after layer 3",
    "gap": "test − train loss",
}


def make_mlp(inputs: int, third_width: int) -> nn.Sequential:
    widths = [inputs, 100, 100, third_width, 100, 100]
    hidden = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(widths[-1], 10))


def measure(args: Namespace) -> Results:
    x, y, x_test, y_test = load_images("mnist", args.data)
    x, x_test, cut = x.flatten(1), x_test.flatten(1), len(x) * 5 // 6
    x_train, y_train, validation = x[:cut], y[:cut], batches(x[cut:], y[cut:])
    runs = []
    seeds = range(args.seed, args.seed + args.repeats)
    for width, seed in tqdm(list(itertools.product(args.widths, seeds)), desc="MLPs"):
        torch.manual_seed(seed)
        model = make_mlp(x.shape[1], width)
        fit(model, x_train, y_train, epochs=args.epochs, title="Training")
        options = {"splits": SPLITS, "lipschitz": "spectral", "seed": args.seed}
        row = analyze(model, validation, [THIRD_RELU], progress=False, **options)[THIRD_RELU]
        # Over both whole sets: the differences between widths are smaller than a subset's noise.
        gap = losses(model, x_test, y_test).mean() - losses(model, x_train, y_train).mean()
        measured = {key: getattr(row, key) for key in ("dimension", "lipschitz", "bound")}
        runs.append({"width": width, "seed": seed, **measured, "gap": float(gap)})

    by_width = {}
    for width in args.widths:
        same = [run for run in runs if run["width"] == width]
        by_width[width] = {key: float(column(same, key).mean()) for key in (*QUANTITIES, "bound")}
    r_with_gap = {
        key: pearson(column(runs, key), column(runs, "gap"))
        for key in ("width", "dimension", "lipschitz", "bound")
    }
    return {"summary": {"mean_by_width": by_width, "r_with_gap": r_with_gap}, "runs": runs}


def draw(results: Results) -> Figure:
    figure, [axes] = panels(1, len(QUANTITIES))
    runs, means = results["runs"], dict(sorted(results["summary"]["mean_by_width"].items()))
    for axis, (key, title) in zip(axes, QUANTITIES.items(), strict=True):
        axis.plot(column(runs, "width"), column(runs, key), ".", color="silver", label="one seed")
        axis.plot(list(means), column(means.values(), key), "o-", label="mean")
        axis.set(xlabel="width of layer 3", ylabel=title)
        axis.invert_xaxis()
    axes[0].legend(frameon=False, fontsize=9, loc="lower left")
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig5_width", __doc__)
    widths = [100, 80, 60, 40, 20, 10], list(range(100, 0, -10))
    script.option("--widths", "widths of the third layer", *widths)
    script.option("--epochs", "epochs of training", 10, 10)
    script.option("--repeats", "seeds for each width", 5, 5)
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
