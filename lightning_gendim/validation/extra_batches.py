"""Fits extra data to a plan that was made on held-out batches with labels, or without any."""

import copy
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from lightning_gendim._support.faults import Failure
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.capture.batch import CapturedBatch, read_classes
from lightning_gendim.capture.label_store import counting_positions
from lightning_gendim.options import Options, Targets
from lightning_gendim.planning.plan import BatchParts, Plan
from lightning_gendim.planning.predictor_finding import LABEL_KEYS
from lightning_gendim.scoring.given import fetch_labels
from lightning_gendim.validation.pair_reading import real_positions

_MOSTLY_LABELLED = 0.6


def shaped_like(batch: Any, held_out: Any, *, hides_labels: bool) -> Any:
    """A model that is given labels would compute its loss on them."""
    if isinstance(batch, Tensor) and isinstance(held_out, list | tuple):
        return [batch]
    if isinstance(held_out, Tensor) and isinstance(batch, list | tuple):
        return batch[0]
    if hides_labels and isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        for key in LABEL_KEYS:
            batch.pop(key, None)
    return batch


def classes_in(batch: Any, plan: Plan, options: Options) -> Tensor | None:
    """A training batch's class labels, where the held-out batches had none to plan with."""
    if plan.task.loss != "none" or plan.parts.classes is not None or not plan.parts.is_in_order:
        return None
    places: list[KeyPath | Targets] = [(key,) for key in (*LABEL_KEYS, 1)]
    if options.targets is not None:
        places = [options.targets]
    for place in places:
        with suppress(Exception):
            labels = fetch_labels(batch, place)
            if not isinstance(batch, Tensor) and labels.numel() == len(labels):
                return read_classes(BatchParts(classes=place), batch, len(labels))
    return None


def labelled_share(plan: Plan, captured: CapturedBatch) -> float:
    """Of a held-out batch's tokens or pixels, without padding."""
    pairs = captured.pairs
    if not plan.task.by_position or pairs is None:
        return 1.0
    count, real = len(pairs), real_positions(pairs, captured.opened.masks, plan)
    if real is not None:
        count = int(real.sum())
    return int(counting_positions(pairs, plan.task).sum()) / max(count, 1)


def check_positions_compare(share: float) -> None:
    if share < _MOSTLY_LABELLED:
        raise Failure(
            f"the held-out samples are the {share:.0%} of positions that have a label, and its own "
            "would be all positions; pass unit='example' to compare whole examples"
        )
