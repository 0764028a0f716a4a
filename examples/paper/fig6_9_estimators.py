"""Figures 6 to 9: how K and the estimator change the correlation of dimension with the gap.

It shares the classifiers of fig3_classes.py, and their features in OUT/cache.
"""

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from tqdm.auto import tqdm

from common import Results, Script, panels, pearson
from lightning_gendim.functional import dimension_sweep
from pretrained import short_name
from resnets import (
    DEFAULT_MODELS,
    FINAL_LAYERS,
    LARGE_K,
    PAPER_MODELS,
    TITLES,
    Classifier,
    add_options,
    classifiers,
)

# The paper's values, and on CIFAR-10 also the monitor's default of 20.
NEIGHBORS = {"cifar10": [20, 100, 200, 300, 400, 500], "cifar100": [20, 40, 60, 80, 100]}
METHODS = ("mle", "tle", "mom")


def sweep_classes(classifier: Classifier, dataset: str, layer: str) -> list[Results]:
    sweeps = []
    for label, gap in enumerate(tqdm(classifier.gaps, desc=TITLES[dataset], unit="class")):
        points = classifier.class_sample(layer, label, dataset)
        sweeps.append(dimension_sweep(points, NEIGHBORS[dataset], METHODS) | {"gap": gap})
    return sweeps


def r_with_gap(sweeps: list[Results]) -> Results:
    gaps = [sweep["gap"] for sweep in sweeps]
    return {
        method: {k: pearson((s[method][k] for s in sweeps), gaps) for k in sweeps[0][method]}
        for method in METHODS
    }


def measure(args: Namespace) -> Results:
    summary, skipped = {}, {}
    for dataset in args.datasets:
        by_model = {
            name: sweep_classes(classifier, dataset, args.layer)
            for name, classifier in classifiers(dataset, args, skipped).items()
        }
        pooled = [sweep for sweeps in by_model.values() for sweep in sweeps]
        at_large_k = {m: [sweep[m][LARGE_K[dataset]] for sweep in pooled] for m in METHODS}
        summary[dataset] = {
            "r_with_gap": r_with_gap(pooled),
            "r_with_gap_by_model": {name: r_with_gap(s) for name, s in by_model.items()},
            "r_with_mle": {m: pearson(at_large_k[m], at_large_k["mle"]) for m in METHODS[1:]},
            "mean_dimension": {m: float(np.mean(values)) for m, values in at_large_k.items()},
        }
    return {"summary": summary, "skipped": skipped}


def draw(results: Results) -> Figure:
    summaries = results["summary"]
    models = max(len(summary["r_with_gap_by_model"]) for summary in summaries.values())
    figure, rows = panels(len(summaries), 1 + models, sharey=True)
    for axes, (dataset, summary) in zip(rows, summaries.items(), strict=True):
        views = {"all models": summary["r_with_gap"], **summary["r_with_gap_by_model"]}
        for axis, (name, view) in zip(axes, views.items(), strict=False):
            axis.axhline(0, color="silver", linewidth=1)
            for (method, by_k), marker in zip(view.items(), "os^", strict=True):
                axis.plot(list(by_k), list(by_k.values()), marker=marker, label=method.upper())
            axis.set_xlabel("neighbours K")
            axis.set_title(f"{TITLES[dataset]}, {short_name(name)}", size=10)
        axes[0].set_ylabel("r of dimension with the gap")
    rows[0, 0].legend(frameon=False, fontsize=9)
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig6_9_estimators", __doc__)
    add_options(script, DEFAULT_MODELS, PAPER_MODELS)
    script.option("--layer", "the final layer", "output", "output", type=str, choices=FINAL_LAYERS)
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
