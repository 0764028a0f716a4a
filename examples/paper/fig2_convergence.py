"""Figure 2: W1 between samples of MNIST autoencoder codes, against dimension and sample size."""

from argparse import Namespace
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter
from torch import Tensor, nn
from tqdm.auto import tqdm

from common import DEVICE, SPLITS, Results, Script, at_least, column, fit, panels, pearson, predict
from data import load_images
from lightning_gendim.functional import intrinsic_dimension, wasserstein

DIMENSION_SAMPLES = 2048


def train_encoder(x: Tensor, bottleneck: int, args: Namespace) -> nn.Module:
    torch.manual_seed(args.seed)
    encoder = nn.Sequential(nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, bottleneck))
    decoder = nn.Sequential(nn.Linear(bottleneck, 256), nn.ReLU(), nn.Linear(256, x.shape[1]))
    model = nn.Sequential(encoder, decoder)
    fit(model, x, x, epochs=args.epochs, title="Training", loss=nn.functional.mse_loss)
    return encoder


def draw_rows(codes: Tensor, n: int) -> Tensor:
    return codes[torch.randperm(len(codes))[:n]].to(DEVICE)


def mean_wasserstein(train: Tensor, test: Tensor, n: int) -> float:
    return fmean(wasserstein(draw_rows(train, n), draw_rows(test, n)).value for _ in range(SPLITS))


def measure(args: Namespace) -> Results:
    x_train, _, x_test, _ = load_images("mnist", args.data)
    x_train, x_test = x_train.flatten(1), x_test.flatten(1)
    if max(args.sizes) > len(x_test) or len(set(args.sizes)) < 2:
        raise SystemExit(f"error: expected two or more --sizes, of at most {len(x_test)}")
    models = []
    for bottleneck in tqdm(args.bottlenecks, desc="Autoencoders"):
        encoder = train_encoder(x_train, bottleneck, args)
        train, test = predict(encoder, x_train), predict(encoder, x_test)
        torch.manual_seed(args.seed)  # Every model is measured on the same images.
        dimension = intrinsic_dimension(draw_rows(test, DIMENSION_SAMPLES))
        distances = [mean_wasserstein(train, test, n) for n in sorted(args.sizes)]
        models.append(
            {
                "bottleneck": bottleneck,
                "dimension": dimension,
                "radius": float(test.var(dim=0).sum().sqrt()),
                "wasserstein": distances[-1],
                "wasserstein_by_size": distances,
                "slope": float(np.polyfit(np.log(sorted(args.sizes)), np.log(distances), 1)[0]),
            }
        )
    dimension, distance = column(models, "dimension"), column(models, "wasserstein")
    radius = column(models, "radius")
    summary = {
        "r_log_wasserstein_dimension": pearson(dimension, np.log(distance)),
        # W1 has the units of the code, which differ from one model to the next.
        "r_log_wasserstein_over_radius_dimension": pearson(dimension, np.log(distance / radius)),
        "slopes": {
            model["bottleneck"]: {"measured": model["slope"], "predicted": -1 / model["dimension"]}
            for model in models
        },
    }
    return {"summary": summary, "models": models}


def draw(results: Results) -> Figure:
    figure, [[left, middle, right]] = panels(1, 3)
    models, sizes = results["models"], np.array(sorted(results["settings"]["sizes"]))
    left.scatter(column(models, "dimension"), np.log(column(models, "wasserstein")))
    for model in models:
        point = model["dimension"], np.log(model["wasserstein"])
        left.annotate(model["bottleneck"], point, (5, -3), textcoords="offset points", size=8)
    r = results["summary"]["r_log_wasserstein_dimension"]
    left.set(xlabel="dimension", ylabel=f"log W1 at n = {sizes[-1]}")
    left.set_title(f"By bottleneck: r = {r:.2f}")
    left.margins(0.12)

    shown = min(models, key=lambda model: abs(model["bottleneck"] - 64))
    distances, rate = np.array(shown["wasserstein_by_size"]), -1 / shown["dimension"]
    middle.loglog(sizes, distances, "o", label=f"measured: slope {shown['slope']:.3f}")
    law = sizes**rate * np.exp(np.mean(np.log(distances / sizes**rate)))
    middle.loglog(sizes, law, "--", color="gray", label=f"−1/dimension = {rate:.3f}")
    middle.set(xlabel="n", ylabel="W1", title=f"Bottleneck {shown['bottleneck']}")
    middle.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    middle.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=ScalarFormatter())
    middle.legend(frameon=False, fontsize=9)

    names = [str(model["bottleneck"]) for model in models]
    right.plot(names, column(models, "slope"), "o", label="measured")
    right.plot(names, -1 / column(models, "dimension"), "--", color="gray", label="−1/dimension")
    right.set(xlabel="bottleneck", ylabel="slope of log W1 on log n", title="Every bottleneck")
    right.legend(frameon=False, fontsize=9)
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig2_convergence", __doc__)
    bottlenecks = [16, 32, 64, 128, 256, 512]
    script.option("--bottlenecks", "widths of the code", bottlenecks, bottlenecks)
    script.option("--epochs", "epochs of training", 10, 30)
    sizes = [100, 200, 400, 700, 1000], list(range(100, 1501, 100))
    script.option("--sizes", "samples a side in W1", *sizes, type=at_least(2))
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
