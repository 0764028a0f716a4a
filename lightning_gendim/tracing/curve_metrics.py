"""Shows the recorder what an AUROC or another curve is given, as those compare nothing yet."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function
from torchmetrics.classification import (
    BinaryPrecisionRecallCurve,
    MulticlassPrecisionRecallCurve,
    MultilabelPrecisionRecallCurve,
)

from lightning_gendim._support.faults import attempt
from lightning_gendim.tracing.modes import muted
from lightning_gendim.tracing.stand_ins import StandIn

Curve = BinaryPrecisionRecallCurve | MulticlassPrecisionRecallCurve | MultilabelPrecisionRecallCurve


def curves_in(model: nn.Module) -> list[Curve]:
    return [module for module in model.modules() if isinstance(module, Curve)]


def watch_curves(curves: Sequence[Curve], cleanup: ExitStack) -> None:
    for curve in curves:
        cleanup.callback(StandIn(curve, "update", partial(_update, curve)).remove)


def _update(
    curve: Curve, update: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    by_class = isinstance(curve, MulticlassPrecisionRecallCurve)
    attempt(ranking, *args, **kwargs, by_class=by_class, ignore_index=curve.ignore_index)
    with muted():  # the thresholds of a binned curve are not the step's decisions
        return update(*args, **kwargs)


def ranking(preds: Tensor, target: Tensor, **options: Any) -> Tensor:
    """Does nothing, but is recorded as one operation, as torch's own functions are."""
    if has_torch_function((preds, target)):
        result: Tensor = handle_torch_function(ranking, (preds, target), preds, target, **options)
        return result
    return preds.new_zeros(())
