"""Where the monitor's time goes in a validation.

python -m benchmarks.parts --data DIR [--device cuda]
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import command, models, timing
from lightning_gendim import GeneralizationMonitor, analysis
from lightning_gendim.capture.hooks import Watch
from lightning_gendim.display.board import Board
from lightning_gendim.geometry.transport import TransportQueue
from lightning_gendim.measure import rows
from lightning_gendim.trainer.session import Session

PARTS: dict[str, list[tuple[object, str]]] = {
    "Distance matrices": [(rows, "self_distances")],
    "Neighbour searches": [(rows, "make_cloud")],
    "Transport": [(TransportQueue, "add"), (TransportQueue, "solve_waiting")],
    "Norms of weights": [(analysis, "find_tails")],
    "Hooks, sketching and labels": [
        (Session, "start_batch"),
        (Watch, "enter"),
        (Watch, "exit"),
        (Session, "end_batch"),
    ],
    "Lightning's `log_dict`": [(LightningModule, "log_dict")],
    "Figures, while the run lasts": [(Board, "draw")],
    "Other terms, the report and its files": [(Session, "end_epoch"), (Session, "end_evaluation")],
}


@contextmanager
def stopwatch(parts: dict[str, list[tuple[object, str]]]) -> Iterator[dict[str, float]]:
    """Seconds by part. A part that runs inside another is not charged to both."""
    seconds: dict[str, float] = defaultdict(float)
    running: list[str] = []

    def charged(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(part)
            started = timing.clock()
            try:
                return function(*args, **kwargs)
            finally:
                spent = timing.clock() - started
                seconds[running.pop()] += spent
                if running:
                    seconds[running[-1]] -= spent

        return call

    with ExitStack() as patches:
        for part, places in parts.items():
            for owner, name in places:
                patches.enter_context(patch.object(owner, name, charged(part, vars(owner)[name])))
        yield seconds


def seconds_by_part(net: nn.Module, held: DataLoader, device: str, rounds: int) -> dict[str, float]:
    """The mean of each part over the validations of one fit."""
    # The run's last drawing belongs to no validation; `speed` times it.
    with stopwatch(PARTS) as seconds, patch.object(Session, "finish", Session.abandon):
        timing.added_seconds(net, held, device, rounds, GeneralizationMonitor())
    return {part: seconds[part] / rounds for part in PARTS}


def main() -> None:
    parser = command.parser(__doc__)
    command.add_data(parser)
    arguments = parser.parse_args()
    data, device = arguments.data, arguments.device
    command.quieten_and_seed()
    mlp = models.trained_paper_mlp(data, accelerator=device, limit_val_batches=0)
    cases = {
        "MLP": (mlp, models.batches(*models.flat_mnist(data)[2:]), 20),
        "ResNet-18": (models.resnet(18, cifar=True), models.short_cifar(data)[1], 3),
        "DistilBERT": (*models.distilbert_on_sst2(data), 3),
    }
    columns = [seconds_by_part(net, held, device, rounds) for net, held, rounds in cases.values()]
    print(f"| Part | {' | '.join(cases)} |\n|{'---|' * (1 + len(cases))}")
    for part in PARTS:
        print(f"| {part} |", *(f"{column[part]:.3f} s |" for column in columns))
    print("| Sum |", *(f"{sum(column.values()):.3f} s |" for column in columns))


if __name__ == "__main__":
    main()
