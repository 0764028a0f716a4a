"""Figures 6 to 9: how K and the estimator change the correlation of dimension with the gap.

It uses the classifiers of fig3_classes.py, and trains them if they are not in OUT/cache.
"""

from argparse import Namespace
from collections.abc import Sequence

from matplotlib.figure import Figure
from tqdm.auto import tqdm

from common import DEVICE, Results, Script, panels, pearson
from lightning_gendim.functional import dimension_sweep
from resnets import (
    CLASS_SIZE,
    DEFAULT_MODELS,
    LARGE_K,
    PAPER_MODELS,
    TITLES,
    add_options,
    classifiers,
)

# The paper's values, and on CIFAR-10 also the monitor's default of 20.
NEIGHBORS = {"cifar10": [20, 100, 200, 300, 400, 500], "cifar100": [20, 40, 60, 80, 100]}
METHODS = ("mle", "tle", "mom")


def measure(args: Namespace) -> Results:
    summary, skipped = {}, {}
    for dataset in args.datasets:
        sweeps, gaps = [], []
        for name, classifier in classifiers(dataset, args, skipped).items():
            for label, gap in enumerate(tqdm(classifier.gaps, desc=name, unit="class")):
                logits = classifier.embeddings["output"][classifier.labels == label]
                points = logits[: CLASS_SIZE[dataset]].to(DEVICE)
                sweeps.append(dimension_sweep(points, NEIGHBORS[dataset], METHODS))
                gaps.append(gap)
        estimates = {
            method: {k: [sweep[method][k] for sweep in sweeps] for k in NEIGHBORS[dataset]}
            for method in METHODS
        }
        at_large_k = {method: by_k[LARGE_K[dataset]] for method, by_k in estimates.items()}
        summary[dataset] = {
            "r_with_gap": {
                method: {k: pearson(values, gaps) for k, values in by_k.items()}
                for method, by_k in estimates.items()
            },
            "r_with_mle": {m: pearson(at_large_k[m], at_large_k["mle"]) for m in METHODS[1:]},
            "mean_dimension": {m: sum(values) / len(values) for m, values in at_large_k.items()},
        }
    return {"summary": summary, "skipped": skipped}


def draw(results: Results) -> Figure:
    figure, [axes] = panels(1, len(results["summary"]), sharey=True)
    for axis, (dataset, summary) in zip(axes, results["summary"].items(), strict=True):
        for (method, by_k), marker in zip(summary["r_with_gap"].items(), "os^", strict=True):
            axis.plot(list(by_k), list(by_k.values()), marker=marker, label=method.upper())
        axis.set(xlabel="neighbours K", title=TITLES[dataset])
    axes[0].set_ylabel("r of dimension with test − train loss")
    axes[0].legend(frameon=False, fontsize=9)
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig6_9_estimators", __doc__)
    add_options(script, DEFAULT_MODELS, PAPER_MODELS)
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
