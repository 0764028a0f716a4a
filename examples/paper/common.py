"""What the scripts share: arguments, training, statistics and saving."""

import argparse
import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm.auto import tqdm

from data import MissingDataError

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPLITS = 8

Results = dict[str, Any]


class UnavailableModelError(RuntimeError):
    """A pretrained model cannot be loaded here."""


class Script:
    """The command line of one experiment, where an option has a default and a paper's value."""

    def __init__(self, name: str, description: str | None) -> None:
        self._name, self._values = name, {}
        self._parser = argparse.ArgumentParser(description=description)
        add = self._parser.add_argument
        add("--data", type=Path, default=Path("data"), help="where data are, or are downloaded to")
        add("--out", type=Path, default=Path("results/paper"), help="default: %(default)s")
        add("--seed", type=at_least(0), default=0)
        add("--full", action="store_true", help="use the paper's settings")

    def option(self, flag: str, text: str, default: Any, full: Any, **details: Any) -> None:
        details.setdefault("type", at_least(1))
        if isinstance(default, list):
            details.setdefault("nargs", "+")
        text += f" (default: {default}" + (")" if full == default else f"; --full: {full})")
        action = self._parser.add_argument(flag, help=text, **details)
        self._values[action.dest] = (default, full)

    def run(
        self,
        measure: Callable[[argparse.Namespace], Results],
        draw: Callable[[Results], Figure],
        argv: Sequence[str] | None,
    ) -> Results:
        """Measure, write NAME.json and NAME.png, and print the summary."""
        args = self._parser.parse_args(argv)
        for name, values in self._values.items():
            if getattr(args, name) is None:
                setattr(args, name, values[args.full])
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._parser.error(f"--out: {error}")
        start = time.monotonic()
        try:
            results = measure(args)
        except (MissingDataError, UnavailableModelError) as error:
            sys.exit(f"error: {error}")
        settings = {key: value for key, value in vars(args).items() if key not in ("data", "out")}
        seconds = round(time.monotonic() - start)
        results = {"settings": settings, "device": DEVICE.type, "seconds": seconds, **results}
        stem = args.out / self._name
        Path(f"{stem}.json").write_text(json.dumps(_rounded(results)) + "\n")
        draw(results).savefig(f"{stem}.png", dpi=100)
        print(json.dumps(_rounded(results["summary"]), indent=1))
        print(f"Wrote {stem}.json and {stem}.png")
        return results


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"expected an integer >= {least}, received {text}")
        return int(text)

    return integer


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value


def panels(rows: int, columns: int, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(3.4 * columns, 3 * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **sharing)
    for axis in axes.flat:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def pearson(x: Iterable[float | None], y: Iterable[float | None]) -> float:
    """Pearson's r over the pairs that were measured; NaN if there is none to speak of."""
    pairs = np.array([list(x), list(y)], dtype=float)
    pairs = pairs[:, np.isfinite(pairs).all(axis=0)]
    if pairs.shape[1] < 3 or not np.ptp(pairs, axis=1).all():
        return math.nan
    return float(np.corrcoef(pairs)[0, 1])


def column(rows: Iterable[dict[str, Any]], key: str) -> np.ndarray:
    return np.array([row[key] for row in rows], dtype=float)


def batches(x: Tensor, y: Tensor, size: int = 128) -> list[tuple[Tensor, Tensor]]:
    return list(zip(x.split(size), y.split(size), strict=True))


def fit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    epochs: int,
    title: str,
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.cross_entropy,
    batch_size: int = 128,
    learning_rate: float = 1e-3,
    weight_decay: float = 0.0,
    cosine: bool = False,
    flip: bool = False,
) -> None:
    """Train with Adam. The order of the samples follows torch's global seed."""
    model.to(DEVICE).train()
    x, y = x.to(DEVICE), y.to(DEVICE)
    optimizer = torch.optim.Adam(
        model.parameters(), learning_rate, weight_decay=weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in tqdm(range(epochs), desc=title, unit="epoch", leave=False):
        for indices in torch.randperm(len(x)).split(batch_size):
            inputs = x[indices]
            if flip:
                mirrored = torch.rand(len(inputs), 1, 1, 1, device=DEVICE) < 0.5
                inputs = torch.where(mirrored, inputs.flip(-1), inputs)
            optimizer.zero_grad()
            loss(model(inputs), y[indices]).backward()
            optimizer.step()
        if cosine:
            schedule.step()
    model.eval()


@torch.no_grad()
def predict(model: nn.Module, x: Tensor, title: str | None = None) -> Tensor:
    model.to(DEVICE).eval()
    parts = tqdm(x.split(128), desc=title, disable=title is None, leave=False)
    return torch.cat([model(part.to(DEVICE)).cpu() for part in parts])


def losses(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Each sample's cross-entropy."""
    return nn.functional.cross_entropy(predict(model, x), y, reduction="none")
