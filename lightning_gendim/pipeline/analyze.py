"""The same measurements without a Trainer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from lightning_gendim._support.diagnostics import Warner
from lightning_gendim._support.isolation import evaluation_mode, private_randomness
from lightning_gendim._support.structures import Path, map_tensors
from lightning_gendim.measure.inputs import ReportHeader
from lightning_gendim.options import ForwardFunction, LayerPattern, Options
from lightning_gendim.pipeline.host import Host, LoaderFacts, announced_batch_size
from lightning_gendim.pipeline.loader_pass import LoaderPass
from lightning_gendim.pipeline.ranks import Ranks
from lightning_gendim.pipeline.reporting import make_report
from lightning_gendim.pipeline.run import MonitoredRun
from lightning_gendim.planning.replay import default_forward
from lightning_gendim.report import Report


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

    >>> model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    >>> batches = [(torch.randn(100, 8), torch.randint(3, (100,)))]
    >>> [row.name for row in analyze(model, batches, progress=False).layers]
    ['1', 'output']
    """
    if unknown := options.keys() - Options.__dataclass_fields__.keys():
        raise TypeError(
            f"unknown options {sorted(unknown)}; valid are {list(Options.__dataclass_fields__)}"
        )
    checked = Options(layers, **options)
    if isinstance(checked.train_data, str):
        raise ValueError("train_data='trainer' needs a Trainer; pass the training loader")
    if isinstance(dataloader, Dataset) and not isinstance(dataloader, IterableDataset):
        raise ValueError("expected `dataloader` to give batches, received a Dataset")
    host = _host_of(model)
    forward = checked.forward_fn or default_forward
    run = MonitoredRun(model, checked, Warner())
    measurement = LoaderPass(run, host, LoaderFacts(batch_size=announced_batch_size(dataloader)))
    with evaluation_mode(model), private_randomness(checked.seed, host.device), torch.no_grad():
        try:
            for raw in tqdm(dataloader, desc="Analyzing", disable=not progress, leave=False):
                batch = host.prepare_batch(raw)
                measurement.before_batch(batch)
                measurement.after_batch(_run(forward, model, batch))
                if measurement.failure:
                    break
        finally:
            measurement.abandon()
        return make_report(run, Ranks(), ReportHeader("analyze"), measurement.result())


def _run(forward: ForwardFunction, model: nn.Module, batch: Any) -> Any:
    try:
        return forward(model, batch)
    except (TypeError, NotImplementedError) as error:
        if forward is not default_forward:
            raise
        hint = "If the model is not called as `analyze` assumes, pass `forward_fn(model, batch)`."
        raise TypeError(f"{error}. {hint}") from error


def _host_of(model: nn.Module) -> Host:
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}

    def move(_: Path, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and len(dtypes) == 1:
            return tensor.to(device, next(iter(dtypes)))
        return tensor.to(device)

    return Host(device, lambda batch: map_tensors(batch, move))
