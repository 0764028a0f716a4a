"""Runs in two gloo processes, started by test_distributed.py. Each rank saves its reports."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.data import DataLoader, IterableDataset

from lightning_gendim import GeneralizationMonitor
from lightning_gendim.capture import collector
from lightning_gendim.metrics import IntrinsicDimension
from lightning_gendim.pipeline import merging, reporting
from lightning_gendim.trainer import distribution, roll_call
from tests.helpers import Wrapped, analyzed, blobs, fit, loader, mlp, trainer

DDP = {"strategy": "ddp", "devices": 2}
OPTIONS = {"max_samples": 64, "per_class": True}


def odd_loader():
    return loader(*blobs(201), batch_size=20)


class OnFirstRank(IterableDataset):
    def __iter__(self):
        return zip(*blobs(), strict=True) if dist.get_rank() == 0 else iter(())


def validate(data, module=None, settings=None, **options):
    monitor = GeneralizationMonitor(**options)
    trainer(monitor, **DDP, **settings or {}).validate(module or Wrapped(), data, verbose=False)
    return monitor.report and monitor.report.to_dict()


def failing_on_second_rank(owner, name):
    original = getattr(owner, name)
    if dist.get_rank() == 1:
        setattr(owner, name, lambda *args: 1 / 0)
    try:
        return validate(odd_loader())
    finally:
        setattr(owner, name, original)


def whole_fit():
    measured, original = [], reporting.measure_rows
    reporting.measure_rows = lambda i, names: measured.append(names) or original(i, names)
    monitor, module = GeneralizationMonitor(train_data="trainer", **OPTIONS), Wrapped()
    fit(
        monitor,
        EarlyStopping("gendim/certified_error"),
        module=module,
        val=odd_loader(),
        max_epochs=2,
        **DDP,
    )
    reporting.measure_rows = original
    alone = analyzed(module, odd_loader(), train_data=loader(*blobs(seed=1)), **OPTIONS)
    return {"fit": monitor.report.to_dict(), "alone": alone.to_dict(), "measured": measured[-1]}


def empty_loader_on_second_rank():
    roll_call.PATIENCE = timedelta(seconds=1)
    module = Wrapped()
    module.allow_zero_length_dataloader_with_multiple_devices = True
    data = loader(*(t[: 200 * (dist.get_rank() == 0)] for t in blobs()))
    return validate(data, module, {"use_distributed_sampler": False})


def sharded():
    new = mlp()
    for part in (*new[::2], new):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    policy = ModuleWrapPolicy({torch.nn.Linear})
    old = FullyShardedDataParallel(
        mlp(), auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=True
    )
    return {"fsdp2": analyzed(new).to_dict(), "fsdp1": analyzed(old).to_dict()}


def metrics():
    x, rank = blobs()[0], dist.get_rank()
    shared, lonely = IntrinsicDimension(max_samples=50), IntrinsicDimension()
    shared.update(x[rank::2])
    if rank == 0:
        lonely.update(x)
    return [float(shared.compute()), float(lonely.compute())]


def main():
    results = whole_fit()
    results |= {
        "jacobian": validate(odd_loader(), lipschitz="jacobian"),
        "no batches": validate(DataLoader(OnFirstRank(), 20)),
        "unsplit": validate(loader(), settings={"use_distributed_sampler": False}, max_samples=64),
        "whole batches": validate(DataLoader(list(loader()), batch_size=None)),
        "preparing fails": failing_on_second_rank(distribution, "loader_facts"),
        "capture fails": failing_on_second_rank(collector.Collector, "add"),
        "sending fails": failing_on_second_rank(merging.SampleMerge, "parcel"),
        "measuring fails": failing_on_second_rank(reporting, "measure_rows"),
        "empty loader": empty_loader_on_second_rank(),
        "metrics": metrics(),
        **sharded(),
    }
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()


if __name__ == "__main__":
    main()
