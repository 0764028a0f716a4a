"""Figure 3: each class's final-layer dimension and W1 against its gap, for ResNets on CIFAR.

By default only a head is trained, on a frozen backbone. With --full the whole ResNet is.
"""

from argparse import Namespace
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.figure import Figure

from common import SPLITS, Results, Script, panels, pearson
from lightning_gendim.functional import intrinsic_dimension
from pretrained import short_name
from resnets import (
    DEFAULT_MODELS,
    FINAL_LAYERS,
    LARGE_K,
    PAPER_MODELS,
    TITLES,
    Classifier,
    add_options,
    class_means,
    classifiers,
    first_of_each_class,
    measure_classes,
)

QUANTITIES = ("wasserstein", "dimension", "dimension_large_k", "radius")


def validation_minus_test(classifier: Classifier, seed: int) -> list[float]:
    """The paper's gap, for one random halving of each held-out class."""
    order = torch.randperm(len(classifier.labels), generator=torch.Generator().manual_seed(seed))
    losses, labels = classifier.losses[order], classifier.labels[order]
    first = first_of_each_class(labels, int(labels.bincount().min()) // 2)
    validation, test = (class_means(losses[half], labels[half]) for half in (first, ~first))
    return (validation - test).tolist()


def measure_model(classifier: Classifier, dataset: str, seed: int) -> Results:
    features, labels = classifier.features, classifier.labels
    correct = classifier.embeddings["output"].argmax(dim=1) == labels
    result = {
        "accuracy": float(correct.float().mean()),
        "train_loss": float(classifier.train_loss.mean()),
        "gap": classifier.gaps,
        "paper_gap": validation_minus_test(classifier, seed),
    }
    rows = measure_classes(classifier.head, features, labels, ["sigmoid"], seed=seed)
    for layer, classes in rows.items():
        samples = [classifier.class_sample(layer, c.label, dataset) for c in classes]
        result[layer] = {
            "wasserstein": [c.wasserstein for c in classes],
            "dimension": [c.dimension for c in classes],
            "dimension_large_k": [
                intrinsic_dimension(x, neighbors=LARGE_K[dataset]) for x in samples
            ],
            "radius": [c.radius for c in classes],
        }
    return result


def partial_r(x: list[float], y: list[float], given: list[float]) -> float:
    """The correlation that is left once a line in `given` is taken from both."""
    return pearson(*(side - np.polyval(np.polyfit(given, side, 1), given) for side in (x, y)))


def correlations(models: list[Results], layer: str, paper_gaps: list[np.ndarray]) -> Results:
    """Pearson's r of each quantity with each gap, over the classes of all models."""
    gap = np.concatenate([model["gap"] for model in models])
    pooled = {key: np.concatenate([model[layer][key] for model in models]) for key in QUANTITIES}
    result = {}
    for key, values in pooled.items():
        signed = [pearson(values, paper_gap) for paper_gap in paper_gaps]
        absolute = [pearson(values, abs(paper_gap)) for paper_gap in paper_gaps]
        result[key] = {
            "test_minus_train": pearson(values, gap),
            "test_minus_train_by_model": [pearson(m[layer][key], m["gap"]) for m in models],
            "validation_minus_test": float(np.mean(signed)),
            "validation_minus_test_range": [min(signed), max(signed)],
            "absolute_validation_minus_test": float(np.mean(absolute)),
        }
        if key != "radius":
            result[key]["test_minus_train_given_radius_by_model"] = [
                partial_r(m[layer][key], m["gap"], m[layer]["radius"]) for m in models
            ]
    return result


def measure(args: Namespace) -> Results:
    summary, classes, skipped = {}, {}, {}
    for dataset in args.datasets:
        trained = classifiers(dataset, args, skipped)
        classes[dataset] = {
            name: measure_model(classifier, dataset, args.seed)
            for name, classifier in trained.items()
        }
        paper_gaps = [
            np.concatenate([validation_minus_test(c, args.seed + split) for c in trained.values()])
            for split in range(SPLITS)
        ]
        models = list(classes[dataset].values())
        summary[dataset] = {row: correlations(models, row, paper_gaps) for row in FINAL_LAYERS}
    return {"summary": summary, "skipped": skipped, "classes": classes}


def draw(results: Results) -> Figure:
    figure, rows = panels(len(results["classes"]), 4)
    for axes, (dataset, models) in zip(rows, results["classes"].items(), strict=True):
        views = [
            ("wasserstein", "W1 of the logits", "gap"),
            ("dimension_large_k", f"dimension, K = {LARGE_K[dataset]}", "gap"),
            ("radius", "class radius (baseline)", "gap"),
            ("wasserstein", "W1 of the logits", "paper_gap"),
        ]
        for axis, (key, label, gap) in zip(axes, views, strict=True):
            x, y = [], []
            for name, model in models.items():
                axis.plot(model["output"][key], model[gap], ".", label=short_name(name))
                x, y = x + model["output"][key], y + model[gap]
            ylabel = "test − train loss" if gap == "gap" else "validation − test loss"
            axis.set(xlabel=label, ylabel=ylabel)
            each = ", ".join(f"{pearson(m['output'][key], m[gap]):.2f}" for m in models.values())
            title = f"{TITLES[dataset]}: r = {pearson(x, y):.2f}\nby model: {each}"
            axis.set_title(title, size=10)
    rows[0, 0].legend(frameon=False, fontsize=9)
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig3_classes", __doc__)
    add_options(script, DEFAULT_MODELS, PAPER_MODELS)
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
