"""Tells a classifier's own labels from another task's, where no loss has said which they are."""

from torch import Tensor

from lightning_gendim.capture.samples import BATCH_CLASSES, Samples
from lightning_gendim.results.records import OUTPUT

_BY_CHANCE = 1e-3
_CLEARLY_BETTER = 0.25  # of the way from guessing to no error


def why_not_its_own(samples: Samples) -> str:
    """Empty if the output may well be logits for the labels."""
    if samples.loss != "cross_entropy" or BATCH_CLASSES not in samples.columns:
        return ""
    labels, totals = samples[BATCH_CLASSES], samples.totals
    labels, width = labels[labels >= 0], samples.layers[OUTPUT].width
    if not len(labels) or not width:
        return ""
    return why_not_logits(labels, width, totals.mistakes / max(totals.pairs, 1))


def why_not_logits(labels: Tensor, width: int, error: float) -> str:
    """`error` is that of the output's largest value, taken as the class."""
    classes = int(labels.max()) + 1
    if classes > width:
        return f"the labels go up to {classes - 1}, and the output has {width} values"
    guessed = int(labels.bincount().max()) / len(labels)
    is_right = error <= (1 - _CLEARLY_BETTER) * (1 - guessed)
    if is_right or guessed == 1 or (classes / width) ** len(labels) > _BY_CHANCE:
        return ""
    return (
        f"the output's {width} values do not predict labels that go up to {classes - 1}; "
        "if they are logits for them, pass loss='cross_entropy'"
    )
