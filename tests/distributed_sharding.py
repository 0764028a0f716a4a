"""Runs of distributed_runs.py in which each rank holds a part of the weights."""

import torch
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_gendim import GeneralizationMonitor
from tests.helpers import Wrapped, analyzed, fit, loader, mlp, trainer

CPU = torch.device("cpu")
FSDP2_RUNS_ON_A_CPU = hasattr(torch.cpu.Stream, "record_event")


class WrappingFromOutside(DDPStrategy):
    """Wraps as Lightning's FSDPStrategy does, which refuses the CPU."""

    def __init__(self, use_orig_params):
        super().__init__()
        self.use_orig_params = use_orig_params

    def configure_ddp(self):
        self.model = FullyShardedDataParallel(
            self.model, device_id=CPU, use_orig_params=self.use_orig_params
        )


class Unchanging(Wrapped):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


class TensorParallel(Wrapped):
    """Each rank computes half of the first hidden layer, and all of the second."""

    def configure_model(self):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)


def wrapped_from_outside(use_orig_params):
    def reports(**options):
        monitor, strategy = GeneralizationMonitor(**options), WrappingFromOutside(use_orig_params)
        fit(monitor, module=Unchanging(), strategy=strategy, devices=2, max_epochs=2)
        return [report.to_dict() for report in monitor.history]

    refusal = ""
    try:
        reports(train_data="trainer")
    except ValueError as error:
        refusal = str(error)
    return {"refusal": refusal, "reports": reports()}


def sharded():
    new = mlp()
    for part in (*new[::2], new):
        fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    policy = ModuleWrapPolicy({torch.nn.Linear})
    old = FullyShardedDataParallel(
        mlp(), auto_wrap_policy=policy, device_id=CPU, use_orig_params=True
    )
    found = {}
    if FSDP2_RUNS_ON_A_CPU:
        found["fsdp2"] = analyzed(new).to_dict()
    return found | {
        "fsdp1": analyzed(old).to_dict(),
        "original parameters": wrapped_from_outside(True),
        "flat parameters": wrapped_from_outside(False),
    }


def tensor_parallel():
    def report(**settings):
        monitor = GeneralizationMonitor(["net.1", "net.3"], max_samples=64)
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        runner = trainer(monitor, strategy=strategy, devices=2, **settings)
        runner.validate(TensorParallel(), loader(), verbose=False)
        return monitor.report.to_dict()

    return {
        "tensor parallel": report(),
        "tensor parallel, no sampler": report(use_distributed_sampler=False),
    }
