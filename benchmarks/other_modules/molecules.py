"""chemprop's `MPNN`. Its validation loss is in the units of the standardized targets."""

from functools import partial
from itertools import product
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from chemprop import data, models, nn

from benchmarks.other_modules.fitting import Case, Own, fit
from lightning_gendim import GeneralizationMonitor

SMILES = ["C" + "".join(parts) for parts in product(["C", "CO", "CN", "C(=O)"], repeat=4)]
WIDTH, TRAINED = 16, 106


def properties(tasks: int) -> npt.NDArray[np.float64]:
    counts = np.array([[smiles.count(atom) for atom in "ONC"[:tasks]] for smiles in SMILES])
    return counts + np.random.default_rng(0).normal(scale=0.5, size=counts.shape)


def data_sets(targets: npt.NDArray[np.float64]) -> tuple[Any, Any]:
    order = np.random.default_rng(0).permutation(len(SMILES))
    points = [data.MoleculeDatapoint.from_smi(SMILES[i], targets[i]) for i in order]
    return data.MoleculeDataset(points[:TRAINED]), data.MoleculeDataset(points[TRAINED:])


def fitted(
    monitor: GeneralizationMonitor, head: Any, train: Any, held_out: Any
) -> tuple[Any, float]:
    model = models.MPNN(nn.BondMessagePassing(d_h=WIDTH), nn.MeanAggregation(), head, True)
    loaders = [data.build_dataloader(d, 32, shuffle=d is train, seed=0) for d in (train, held_out)]
    return model, fit(monitor, model, *loaders)["val_loss"]


def regression(monitor: GeneralizationMonitor, tasks: int, missing: float) -> Own:
    targets = properties(tasks)
    targets[np.random.default_rng(1).random(targets.shape) < missing] = np.nan
    train, held_out = data_sets(targets)
    scaler = train.normalize_targets()
    held_out.normalize_targets(scaler)
    unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    head = nn.RegressionFFN(tasks, WIDTH, WIDTH, output_transform=unscale)
    _, loss = fitted(monitor, head, train, held_out)
    with_a_value = np.isfinite(held_out.Y).any(axis=1)  # the loss leaves the others out
    return Own(int(with_a_value.sum()), None, loss)


def binary(monitor: GeneralizationMonitor) -> Own:
    train, held_out = data_sets((properties(1) > 2).astype(float))
    model, loss = fitted(monitor, nn.BinaryClassificationFFN(1, WIDTH, WIDTH), train, held_out)
    (batch,) = data.build_dataloader(held_out, len(held_out), shuffle=False)
    with torch.no_grad():
        wrong = (model(batch.bmg) > 0.5) != batch.Y.bool()
    return Own(len(held_out), float(wrong.float().mean()), loss)


CASES: dict[str, Case] = {
    "regression": partial(regression, tasks=1, missing=0.0),
    "missing-values": partial(regression, tasks=3, missing=0.25),
    "binary": binary,
}
