"""Runs a model on a loader without a Trainer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from tqdm.auto import tqdm

from lightning_gendim._support.faults import Failure, Warner
from lightning_gendim._support.isolation import evaluation_mode, private_randomness
from lightning_gendim._support.structures import KeyPath, map_tensors
from lightning_gendim.options import LayerPattern, Options
from lightning_gendim.planning.replay import default_forward
from lightning_gendim.validation.host import Host, LoaderFacts, announced_batch_size
from lightning_gendim.validation.loader_pass import LoaderPass, RankResult
from lightning_gendim.validation.run import MonitoredRun
from lightning_gendim.validation.subsets import reading_order


def checked_options(layers: Sequence[LayerPattern] | None, options: Mapping[str, Any]) -> Options:
    if unknown := options.keys() - Options.__dataclass_fields__.keys():
        raise TypeError(
            f"unknown options {sorted(unknown)}; valid are {list(Options.__dataclass_fields__)}"
        )
    checked = Options(layers, **options)
    if isinstance(checked.train_data, str):
        raise ValueError("train_data='trainer' needs a Trainer; pass the training loader")
    return checked


class Standalone:
    """What a Trainer would do for the monitor: set the mode, move the batches, call the model."""

    def __init__(self, model: nn.Module, dataloader: Iterable[Any], options: Options) -> None:
        if isinstance(dataloader, Dataset) and not isinstance(dataloader, IterableDataset):
            raise ValueError("expected `dataloader` to give batches, received a Dataset")
        self.run, self.host = MonitoredRun(model, options, Warner()), _host_of(model)
        self.loader = LoaderFacts(
            batch_size=announced_batch_size(dataloader), order=reading_order(dataloader)
        )
        self._dataloader, self._called = dataloader, _callable_part(model)

    @contextmanager
    def batches(self, activity: str, progress: bool) -> Iterator[Iterator[Any]]:
        """In eval mode. Each module's mode and the random state are restored afterwards."""
        with (
            evaluation_mode(self.run.model),
            private_randomness(self.run.options.seed, self.host.device),
            torch.no_grad(),
            tqdm(self._dataloader, desc=activity, disable=not progress, leave=False) as shown,
        ):
            yield map(self.host.prepare_batch, shown)

    def forward(self, batch: Any) -> Any:
        if self.run.options.forward_fn is not None:
            return self.run.options.forward_fn(self.run.model, batch)
        try:
            return default_forward(self._called, batch)
        except (TypeError, NotImplementedError) as error:
            hint = "If the model is not called in the default way, pass `forward_fn(model, batch)`."
            raise TypeError(f"{error}. {hint}") from error

    def collect(self, batches: Iterable[Any]) -> RankResult | Failure | None:
        measurement = LoaderPass(self.run, self.host, self.loader)
        try:
            for batch in batches:
                measurement.before_batch(batch)
                measurement.after_batch(self.forward(batch))
                if measurement.failure:
                    break
        finally:
            measurement.abandon()
        return measurement.result()


def _callable_part(model: nn.Module) -> nn.Module:
    """A LightningModule may have no `forward`, and only one network."""
    home = type(model).forward.__module__
    is_missing = home.endswith((".core.module", "torch.nn.modules.module"))
    is_missing = is_missing and "forward" not in vars(model)
    networks = [child for child in model.children() if any(True for _ in child.parameters())]
    if is_missing and len(networks) == 1:
        return networks[0]
    return model


def _host_of(model: nn.Module) -> Host:
    tensors = [t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point()]
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}

    def move(_: KeyPath, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and len(dtypes) == 1:
            return tensor.to(device, next(iter(dtypes)))
        return tensor.to(device)

    return Host(device, lambda batch: map_tensors(batch, move))
