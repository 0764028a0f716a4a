"""Figure 10: the correlations over classes of dimension, W1 and the gap, layer by layer.

It shares the classifiers of fig3_classes.py, and their features in OUT/cache.
"""

from argparse import Namespace
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from torch import nn

from common import Results, Script, at_least, column, panels, pearson
from pretrained import short_name
from resnets import (
    CLASS_SIZE,
    DEFAULT_MODELS,
    PAPER_MODELS,
    TITLES,
    Backbone,
    Classifier,
    add_options,
    classifiers,
    first_of_each_class,
    measure_classes,
    split,
)

PAIRS = {
    "dimension_wasserstein": "dimension with W1",
    "dimension_gap": "dimension with gap",
    "wasserstein_gap": "W1 with gap",
}


def measure_model(name: str, classifier: Classifier, dataset: str, args: Namespace) -> Results:
    backbone = Backbone(name, args.pixels)
    if classifier.backbone_state is not None:
        backbone.load_state_dict(classifier.backbone_state)
    blocks = backbone.blocks()
    if not blocks:
        raise SystemExit(f"error: {name} has no ResNet blocks")
    # Counted from the end, so that the last block is always among them.
    numbers = np.unique(np.linspace(len(blocks), 1, args.blocks).round().astype(int))
    labels = {f"backbone.{blocks[number - 1]}": str(number) for number in numbers}
    labels |= {"head.sigmoid": "sigmoid", "output": "logits"}

    model = nn.Sequential(OrderedDict(backbone=backbone, head=classifier.head))
    _, _, x, y = split(dataset, args)
    kept = first_of_each_class(y, CLASS_SIZE[dataset])
    options = {"neighbors": args.neighbors, "reduce": args.reduce, "seed": args.seed}
    rows = measure_classes(model, x[kept], y[kept], list(labels)[:-1], **options)
    result = {}
    for row, classes in rows.items():
        dimension, distance = [c.dimension for c in classes], [c.wasserstein for c in classes]
        result[labels[row]] = {
            "dimension_wasserstein": pearson(dimension, distance),
            "dimension_gap": pearson(dimension, classifier.gaps),
            "wasserstein_gap": pearson(distance, classifier.gaps),
        }
    return result


def measure(args: Namespace) -> Results:
    summary, skipped = {}, {}
    for dataset in args.datasets:
        for name, classifier in classifiers(dataset, args, skipped).items():
            title = f"{TITLES[dataset]}, {short_name(name)}"
            summary[title] = measure_model(name, classifier, dataset, args)
    return {"summary": summary, "skipped": skipped}


def draw(results: Results) -> Figure:
    figure, [axes] = panels(1, len(results["summary"]), sharey=True)
    figure.set_size_inches(4.6 * len(axes), 3.4)
    for axis, (title, layers) in zip(axes, results["summary"].items(), strict=True):
        axis.axhline(0, color="silver", linewidth=1)
        for (key, label), marker in zip(PAIRS.items(), "os^", strict=True):
            axis.plot(list(layers), column(layers.values(), key), marker=marker, label=label)
        axis.set(xlabel="residual block, then the head", title=title, ylim=(-1, 1))
        for tick in axis.get_xticklabels()[-2:]:
            tick.set_rotation(45)
    axes[0].set_ylabel("r over classes")
    axes[-1].legend(frameon=False, fontsize=9, loc="lower left")
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig10_layers", __doc__)
    add_options(script, DEFAULT_MODELS[-1:], PAPER_MODELS[-1:])
    script.option("--blocks", "residual blocks to measure, evenly spread", 8, 12)
    script.option("--neighbors", "K of the dimension estimate", 20, 20, type=at_least(2))
    script.option(
        "--reduce",
        "feature map to vector",
        "flatten",
        "flatten",
        type=str,
        choices=("flatten", "mean"),
    )
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
