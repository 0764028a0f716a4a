"""Figure 4: the dimension and W1 of pretrained models' logits, against their accuracy.

Vision models are measured on ImageNet, which you must provide, and language models on MNLI.
Give --vision or --language with no names to leave that half out.
"""

import io
import random
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from tqdm.auto import tqdm

from common import (
    DEVICE,
    SPLITS,
    Results,
    Script,
    UnavailableModelError,
    at_least,
    column,
    panels,
    pearson,
)
from data import MNLI_LABELS, MissingDataError, load_imagenet, load_mnli
from lightning_gendim import analyze
from pretrained import TIMM, for_each_model, load_timm, loading, require, short_name

DEFAULT_VISION = ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "google/vit-base-patch16-224"]
DEFAULT_LANGUAGE = ["facebook/bart-large-mnli"]
# The paper's Tables 2 and 3 name architectures, not checkpoints. These are public checkpoints
# that fit the names; its SciBERT has no evident one.
PAPER_VISION = [
    "timm/convnext_nano.in12k_ft_in1k",
    "timm/convnext_tiny.in12k_ft_in1k",
    "timm/convnext_tiny.fb_in22k_ft_in1k_384",
    "timm/convnext_small.in12k_ft_in1k",
    "timm/convnext_small.fb_in22k_ft_in1k_384",
    "timm/convnext_base.clip_laion2b_augreg_ft_in1k",
    "timm/convnext_large_mlp.clip_laion2b_augreg_ft_in1k",
    "timm/convnext_large.fb_in22k_ft_in1k_384",
    "timm/convnext_xlarge.fb_in22k_ft_in1k",
    "timm/convnext_xxlarge.clip_laion2b_soup_ft_in1k",
]
PAPER_LANGUAGE = [
    "prajjwal1/bert-tiny-mnli",
    "typeform/distilbert-base-uncased-mnli",
    "yoshitomo-matsubara/bert-base-uncased-mnli",
    "prajjwal1/albert-base-v2-mnli",
    "yoshitomo-matsubara/bert-large-uncased-mnli",
    *(f"valhalla/distilbart-mnli-12-{layers}" for layers in (1, 3, 6, 9)),
    "microsoft/deberta-large-mnli",
    "microsoft/deberta-xlarge-mnli",
]
BATCH_SIZE = 16
MAX_SAMPLES = 4096
FEWEST_MODELS = 8  # for a correlation

Batch = tuple[Any, Tensor]


def load_vision(name: str, cropped: bool) -> tuple[nn.Module, Callable[[Image.Image], Tensor]]:
    """The model, and its own preprocessing of one image."""
    if name.startswith(TIMM):
        model, timm = load_timm(name), require("timm")
        config = timm.data.resolve_model_data_config(model)
        return model, timm.data.create_transform(**config | ({"crop_pct": 1.0} if cropped else {}))
    transformers = require("transformers")
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    if cropped and hasattr(processor, "crop_pct"):
        processor.crop_pct = 1.0
    return model, lambda image: processor(image, return_tensors="pt")["pixel_values"][0]


def in_batches(items: Sequence[Any], labels: Sequence[int], title: str) -> Iterator[Batch]:
    for start in tqdm(range(0, len(items), BATCH_SIZE), desc=title, unit="batch"):
        yield items[start : start + BATCH_SIZE], torch.tensor(labels[start : start + BATCH_SIZE])


def measure_logits(model: nn.Module, batches: Iterable[Batch], seed: int) -> Results:
    report = analyze(
        model.to(DEVICE),
        batches,
        layers=[],
        forward_fn=lambda model, batch: model(**batch[0]),
        targets=1,
        loss="cross_entropy",
        splits=SPLITS,
        max_samples=MAX_SAMPLES,
        seed=seed,
        progress=False,
    )
    row = report["output"]
    measured = {"dimension": row.dimension, "wasserstein": row.wasserstein}
    return {"n": report.n, "accuracy": 1 - report.error, **measured}


def measure_vision(args: Namespace, skipped: dict[str, str]) -> Results:
    files, labels, cropped = load_imagenet(args.data, args.images, args.seed)

    def measure_one(name: str) -> Results:
        with loading():
            model, prepare = load_vision(name, cropped)

        def inputs(part: list[bytes]) -> dict[str, Tensor]:
            images = [prepare(Image.open(io.BytesIO(file)).convert("RGB")) for file in part]
            return {"x" if name.startswith(TIMM) else "pixel_values": torch.stack(images)}

        batches = ((inputs(part), y) for part, y in in_batches(files, labels, name))
        return measure_logits(model, batches, args.seed)

    return for_each_model(args.vision, measure_one, skipped)


def label_order(name: str, id2label: dict[int, str]) -> list[int]:
    """The model's index for each of MNLI_LABELS, since models order them differently."""
    indices = {label.lower(): int(index) for index, label in id2label.items()}
    if len(indices) != len(MNLI_LABELS):
        raise UnavailableModelError(f"it has {len(indices)} labels, and MNLI has 3")
    if indices.keys() != set(MNLI_LABELS):
        tqdm.write(f"{name} does not name its labels; assuming the order {MNLI_LABELS}")
        return [0, 1, 2]
    return [indices[label] for label in MNLI_LABELS]


def measure_language(args: Namespace, skipped: dict[str, str]) -> Results:
    examples = list(zip(*load_mnli(args.data), strict=True))
    examples = random.Random(args.seed).sample(examples, min(args.pairs, len(examples)))
    examples.sort(key=lambda example: sum(map(len, example[0])))  # Less padding.
    pairs = [pair for pair, _ in examples]

    def measure_one(name: str) -> Results:
        with loading():
            transformers = require("transformers")
            model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        order = label_order(name, model.config.id2label)
        labels = [order[label] for _, label in examples]
        options = {"padding": True, "truncation": True, "max_length": 256, "return_tensors": "pt"}
        batches = (
            (dict(tokenizer(part, **options)), y) for part, y in in_batches(pairs, labels, name)
        )
        return measure_logits(model, batches, args.seed)

    return for_each_model(args.language, measure_one, skipped)


def measure(args: Namespace) -> Results:
    summary, skipped = {}, {}
    halves = [("ImageNet", args.vision, measure_vision), ("MNLI", args.language, measure_language)]
    for dataset, names, measure_half in halves:
        try:
            models = measure_half(args, skipped) if names else {}
        except MissingDataError as error:
            skipped[dataset], models = str(error), {}
            tqdm.write(f"Skipping {dataset}: {error}")
        if not models:
            continue
        accuracy, correlations = column(models.values(), "accuracy"), None
        if len(models) >= FEWEST_MODELS:
            keys = ("dimension", "wasserstein")
            correlations = {key: pearson(column(models.values(), key), accuracy) for key in keys}
        summary[dataset] = {"models": models, "r_with_accuracy": correlations}
    if not summary:
        raise UnavailableModelError("no model could be measured")
    return {"summary": summary, "skipped": skipped}


def draw(results: Results) -> Figure:
    figure, rows = panels(len(results["summary"]), 3)
    for axes, (dataset, summary) in zip(rows, results["summary"].items(), strict=True):
        views = {"dimension": "dimension of the logits", "wasserstein": "W1 of the logits"}
        for axis, (key, label) in zip(axes, views.items(), strict=False):
            for index, (name, model) in enumerate(summary["models"].items()):
                p, marker = model["accuracy"], "os"[index // 10 % 2]
                error = (p * (1 - p) / model["n"]) ** 0.5
                axis.errorbar(model[key], p, error, marker=marker, label=short_name(name))
            r = summary["r_with_accuracy"]
            axis.set(xlabel=label, ylabel="accuracy ± standard error")
            axis.set_title(f"{dataset}: r = {r[key]:.2f}" if r else dataset)
        axes[2].axis("off")
        axes[2].legend(*axes[0].get_legend_handles_labels(), loc="center left", frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> Results:
    script = Script("fig4_pretrained", __doc__)
    names = {"type": str, "nargs": "*"}
    script.option("--vision", "ImageNet classifiers", DEFAULT_VISION, PAPER_VISION, **names)
    script.option("--language", "MNLI classifiers", DEFAULT_LANGUAGE, PAPER_LANGUAGE, **names)
    script.option("--images", "most ImageNet images", 512, 50_000, type=at_least(8))
    script.option("--pairs", "most MNLI pairs", 256, 9815, type=at_least(8))
    return script.run(measure, draw, argv)


if __name__ == "__main__":
    main()
