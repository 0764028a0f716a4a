"""Fit small models on leaky and on clean splits, and count the leaks that the monitor names.

python -m benchmarks.leaks --data data
"""

import argparse
import copy
import warnings
import zlib
from collections import Counter
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from benchmarks import command
from benchmarks.leaks.splits import CLEAN, DATA, HELD, LEAKY, RECURRING, TRAIN, Split, pool, varied
from benchmarks.troubles.families import FAMILIES, WIDTH, mlp
from lightning_gendim import GeneralizationMonitor, Report


class Classifier(L.LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    validation_step = training_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def fitted(module: Classifier, x: Tensor, y: Tensor, split: Split, epochs: int) -> Report:
    def data(rows: Tensor) -> TensorDataset:
        return TensorDataset(varied(x[rows]) if split.varies else x[rows], y[rows], rows)

    sampling: dict[str, object] = {"shuffle": True}
    if split.balances:
        labels = y[split.train]
        sampling = {"sampler": WeightedRandomSampler(1 / labels.bincount()[labels], len(labels))}
    groups = 2 if split.names_groups else None
    monitor = GeneralizationMonitor(train_data="trainer", groups=groups, verbose=False)
    trainer = L.Trainer(
        accelerator="cpu",
        callbacks=[monitor],
        max_epochs=epochs,
        check_val_every_n_epoch=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    train, held = DataLoader(data(split.train), 64, **sampling), DataLoader(data(split.held), 250)
    trainer.fit(module, train, held)
    return monitor.report


def one_run(name: str, way: str, folder: Path, draw: int) -> tuple[Report, float]:
    """The report, and the error on examples that are in neither part."""
    x, y = pool(name, folder, zlib.crc32(f"{name} {way} {draw}".encode()))
    split, backbone = (LEAKY | CLEAN)[way](y), FAMILIES[name].backbone if name in FAMILIES else mlp
    module = Classifier(nn.Sequential(backbone(x), nn.Linear(WIDTH, int(y.max()) + 1)))
    if split.earlier is not None:
        first = copy.deepcopy(module.state_dict())
        fitted(module, x, y, Split(split.earlier, torch.arange(TRAIN, TRAIN + HELD)), 8)
        if split.resets:
            module.load_state_dict(first)
    report = fitted(module, x, y, split, 8)
    x, y = x[TRAIN + HELD :], y[TRAIN + HELD :]
    predicted = module.eval().net(varied(x) if split.varies else x).argmax(dim=1)
    return report, float((predicted != y).float().mean())


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def main(arguments: argparse.Namespace) -> None:
    counts: Counter[str] = Counter()
    print("| Data | Split | Leaked | Certified | Clean error | Clean, certified | True error | |")
    for name in arguments.only or DATA:
        for way in RECURRING if name.endswith(" categories") else (*LEAKY, *CLEAN):
            report, true = one_run(name, way, arguments.data, arguments.draw)
            kind, clean = "leaky" if way in LEAKY else "clean", report.clean
            certified = clean and clean.certified_error if report.leaked else report.certified_error
            is_wrong, is_under = bool(report.leaked) != (way in LEAKY), (certified or 1) < true
            counts.update({kind: 1, f"{kind} named": bool(report.leaked), "under": is_under})
            counts["certified"] += certified is not None
            shares = report.leaked, report.certified_error, clean and clean.error
            cells = map(_share, (*shares, clean and clean.certified_error, true))
            remark = "wrong " * is_wrong + "under" * is_under
            print("|", " | ".join([name, way, *cells, remark]), "|", flush=True)
    print(
        f"\nLeaks named: {counts['leaky named']} of {counts['leaky']}. "
        f"False alarms: {counts['clean named']} of {counts['clean']}. "
        f"Certificates under the true error: {counts['under']} of {counts['certified']}."
    )


if __name__ == "__main__":
    parser = command.parser(__doc__)
    command.add_data(parser)
    parser.add_argument("--only", nargs="+", choices=DATA)
    parser.add_argument("--draw", type=int, default=0, help="another number gives other seeds")
    command.quieten_and_seed()
    warnings.filterwarnings("ignore", "lightning_gendim: (leak|.*near-copies of each other)")
    main(parser.parse_args())
