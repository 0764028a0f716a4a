"""How the monitor's time and peak memory grow. Each case runs in a fresh process.

python -m benchmarks.scaling [--device cuda]
"""

import multiprocessing
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import lightning as L
import psutil
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from benchmarks import command, models
from benchmarks.heavy_steps import JOBS
from benchmarks.stopwatch import stopwatch
from lightning_gendim import GeneralizationMonitor, analyze


@dataclass(frozen=True)
class Case:
    max_samples: int = 2048
    width: int = 256
    rows: int = 4
    validation_size: int = 8192
    resnet50: bool = False
    job: tuple[str, int] | None = None
    """One of the heavy steps and its size, in place of the rest."""


BASE = Case()
CASES = {
    "base: 2048 samples, width 256, 4 layers, 8192 seen": BASE,
    **{f"max_samples {n}": replace(BASE, max_samples=n) for n in (512, 1024, 4096, 8192)},
    **{f"width {n}": replace(BASE, width=n) for n in (4096, 65_536)},
    **{f"{n} layers": replace(BASE, rows=n) for n in (8, 16)},
    "ten times the validation set": replace(BASE, validation_size=81_920),
    "ResNet-50 at 224 px, 8 layers": Case(rows=8, validation_size=2048, resnet50=True),
    **{f"{n:,} {name}": Case(job=(name, n)) for name, (_, sizes) in JOBS.items() for n in sizes},
}


class RandomBatches(IterableDataset):
    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self.count, self.shape = count, shape

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        for _ in range(self.count // self.shape[0]):
            yield torch.randn(self.shape), torch.randint(10, self.shape[:1])


def _set_up(case: Case) -> tuple[L.LightningModule, Iterable[Any], list[str] | None]:
    if case.job is not None:
        name, size = case.job
        job = JOBS[name][0](size)
        return job.module, job, None
    if case.resnet50:
        net, layers, shape = models.resnet(50), None, (16, 3, 224, 224)
    else:
        net = models.mlp(32, *[case.width, 32] * (case.rows - 1), 10)
        layers, shape = [f"net.{4 * row + 1}" for row in range(case.rows - 1)], (128, 32)
    data = DataLoader(RandomBatches(case.validation_size, shape), batch_size=None)
    return models.Classifier(net), data, layers


def validate(case: Case, device: str, monitored: bool) -> tuple[float, int]:
    """Seconds inside the monitor, and the peak of memory above what the process held before."""
    command.quieten_and_seed()
    module, data, layers = _set_up(case)
    warm_up = [(torch.randn(9, 2), torch.zeros(9))]  # pays for imports and first kernels
    analyze(nn.Linear(2, 2), warm_up, progress=False, device=device)
    monitors = [GeneralizationMonitor(layers, max_samples=case.max_samples)] if monitored else []
    trainer = models.quiet_trainer(*monitors, accelerator=device)

    process, done = psutil.Process(), threading.Event()
    resident = [process.memory_info().rss]

    def watch_memory() -> None:
        while not done.wait(0.005):
            resident.append(process.memory_info().rss)

    threading.Thread(target=watch_memory, daemon=True).start()
    with stopwatch() as by_part:  # two whole runs can differ by more than the monitor takes
        trainer.validate(module, data, verbose=False)
    seconds = sum(by_part.values())
    done.set()
    for monitor in monitors:
        rows = monitor.report.layers
        assert all(row.bound is not None for row in rows) and (case.job or len(rows) == case.rows)
    on_gpu = device == "cuda"
    return seconds, torch.cuda.max_memory_allocated() if on_gpu else max(resident) - resident[0]


def in_fresh_process(case: Case, device: str, monitored: bool) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(validate, case, device, monitored).result()


def main() -> None:
    parser = command.parser(__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    arguments = parser.parse_args()
    if not any(arguments.only in name for name in CASES):
        parser.error(f"no case's name holds {arguments.only!r}; they are {list(CASES)}")
    memory = "GPU memory" if arguments.device == "cuda" else "memory"
    print(f"\n| Case | Time in the monitor | Added peak {memory} |\n|---|---|---|")
    plain: dict[Case, int] = {}
    for name, case in CASES.items():
        if arguments.only in name:
            unmonitored = replace(case, max_samples=0)
            if unmonitored not in plain:
                _, plain[unmonitored] = in_fresh_process(unmonitored, arguments.device, False)
            seconds, peak = in_fresh_process(case, arguments.device, True)
            size = peak - plain[unmonitored]
            cells = f"{seconds:.2f} s | {size / 1e6:,.0f} MB"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
