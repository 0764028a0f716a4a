"""Where the monitor's time goes in a validation.

python -m benchmarks.parts --data DIR [--device cuda]
"""

import tempfile

from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import command, models
from benchmarks.stopwatch import PARTS, stopwatch
from benchmarks.timing import another_batch
from lightning_gendim import GeneralizationMonitor

# Figures are rationed, so their mean depends on a run's length. `speed` times one drawing.
_SHOWN = [part for part in PARTS if part != "Figures"]


def seconds_by_part(net: nn.Module, held: DataLoader, device: str, rounds: int) -> dict[str, float]:
    """The mean of each part over the validations of one fit."""
    with tempfile.TemporaryDirectory() as folder, stopwatch() as seconds:
        models.quiet_trainer(
            GeneralizationMonitor(verbose=False),
            accelerator=device,
            max_epochs=rounds,
            limit_train_batches=1,
            logger=TensorBoardLogger(folder),
        ).fit(models.Classifier(net, 1e-6), another_batch(held), held)
    return {part: seconds[part] / rounds for part in _SHOWN}


def main() -> None:
    parser = command.parser(__doc__)
    command.add_data(parser)
    arguments = parser.parse_args()
    data, device = arguments.data, arguments.device
    command.quieten_and_seed()
    mlp = models.trained_paper_mlp(data, accelerator=device, limit_val_batches=0)
    cases = {
        "MLP": (mlp, models.batches(*models.flat_mnist(data)[2:]), 20),
        "ResNet-18": (models.resnet(18, cifar=True), models.short_cifar(data)[1], 5),
        "DistilBERT": (*models.distilbert_on_sst2(data), 5),
    }
    columns = [seconds_by_part(net, held, device, rounds) for net, held, rounds in cases.values()]
    print(f"| Part | {' | '.join(cases)} |\n|{'---|' * (1 + len(cases))}")
    for part in _SHOWN:
        print(f"| {part} |", *(f"{column[part]:.3f} s |" for column in columns))
    print("| Sum |", *(f"{sum(column.values()):.3f} s |" for column in columns))


if __name__ == "__main__":
    main()
