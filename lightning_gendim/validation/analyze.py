"""The same measurements without a Trainer."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from lightning_gendim.measure.inputs import ReportHeader
from lightning_gendim.options import LayerPattern
from lightning_gendim.report import Report
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.reporting import make_report
from lightning_gendim.validation.standalone import Standalone, checked_options


def analyze(
    model: nn.Module,
    dataloader: Iterable[Any],
    layers: Sequence[LayerPattern] | None = None,
    *,
    progress: bool = True,
    **options: Any,
) -> Report:
    """Measure any module on held-out data, without a Trainer.

    The model runs in eval mode on its own device, through `forward_fn(model, batch)`; by default
    `model(batch[0])`, `model(**batch)` or `model(batch)`. Each module's mode and the random
    state are restored.

    Args:
        model: The network.
        dataloader: Batches of held-out data.
        layers: Module names, globs or classes. By default they are chosen from the model.
        progress: Whether to show a progress bar.
        **options: Any other option of `GeneralizationMonitor`.

    Returns:
        The report, with the stage `"analyze"`.

    Raises:
        TypeError: If an option is unknown, or the model cannot be called in the default way.
        ValueError: If an option has a wrong value, or no report can be made from the data.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    >>> batches = [(torch.randn(100, 8), torch.randint(3, (100,)))]
    >>> [row.name for row in analyze(model, batches, progress=False).layers]
    ['1', 'output']
    """
    runner = Standalone(model, dataloader, checked_options(layers, options))
    with runner.batches("Analyzing", progress) as batches:
        return make_report(runner.run, Ranks(), ReportHeader("analyze"), runner.collect(batches))
