"""Ways to split a data set, with and without a leak."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.troubles.families import WORDS, examples

TRAIN, HELD = 1500, 500


@dataclass(frozen=True)
class Split:
    """Rows of a pool of examples. Rows that occur twice are made to differ if `varies` is set."""

    train: Tensor
    held: Tensor
    varies: bool = False
    balances: bool = False
    """Whether training draws each class equally often, with replacement."""
    names_groups: bool = False
    earlier: Tensor | None = None
    """What the same module is fitted on first."""
    resets: bool = False


def _fresh(y: Tensor) -> Split:
    return Split(torch.arange(TRAIN), torch.arange(TRAIN, TRAIN + HELD))


def _at_random(rows: Tensor) -> Split:
    train, held = rows[torch.randperm(len(rows))].split([len(rows) - HELD, HELD])
    return Split(train, held)


def _copies(y: Tensor, share: float) -> Split:
    split, count = _fresh(y), int(share * HELD)
    return replace(split, held=torch.cat([split.train[:count], split.held[count:]]))


def _oversampled(rows: Tensor, y: Tensor) -> Tensor:
    return torch.cat([rows[y[rows] != 1], rows[y[rows] == 1][::5].repeat(5)])


def _clips(frames: int, by_clip: bool) -> Split:
    rows = torch.arange((TRAIN + HELD) // frames).repeat_interleave(frames)
    cut = TRAIN // frames * frames
    return replace(Split(rows[:cut], rows[cut:]) if by_clip else _at_random(rows), varies=True)


def _second_fold(y: Tensor, resets: bool) -> Split:
    return replace(_at_random(torch.arange(TRAIN + HELD)), earlier=_fresh(y).train, resets=resets)


Maker = Callable[[Tensor], Split]
LEAKY: dict[str, Maker] = {
    "3% copies": lambda y: _copies(y, 0.03),
    "30% copies": lambda y: _copies(y, 0.3),
    "10% copies, balancing sampler": lambda y: replace(_copies(y, 0.1), balances=True),
    "oversampled, then split": lambda y: _at_random(_oversampled(torch.arange(TRAIN + HELD), y)),
    "3 frames, split by frame": lambda y: _clips(3, by_clip=False),
    "10 frames, split by frame": lambda y: _clips(10, by_clip=False),
    "50 frames, split by frame, groups": lambda y: replace(_clips(50, False), names_groups=True),
    "second fold, same weights": lambda y: _second_fold(y, resets=False),
}
CLEAN: dict[str, Maker] = {
    "plain": _fresh,
    "balancing sampler": lambda y: replace(_fresh(y), balances=True),
    "split, then oversampled": lambda y: replace(_fresh(y), train=_oversampled(_fresh(y).train, y)),
    "10 frames, split by clip": lambda y: _clips(10, by_clip=True),
    "10 frames, split by clip, groups": lambda y: replace(_clips(10, True), names_groups=True),
    "second fold, weights reset": lambda y: _second_fold(y, resets=True),
}
RECURRING = ("plain", "balancing sampler", "30% copies")
"""The splits of tables of categories. In the others, equal rows cannot be told from repeats."""


def varied(x: Tensor) -> Tensor:
    """Another frame of the same clip: a little noise, or one word changed."""
    if x.is_floating_point():
        return x + 0.05 * x.std() * torch.randn_like(x)
    return x.scatter(1, torch.randint(x.shape[1], (len(x), 1)), torch.randint_like(x, WORDS))


def _categories(columns: int, levels: int, numbers: int = 0) -> tuple[Tensor, Tensor]:
    """One-hot columns of skewed categories, and some real ones between 0 and 1."""
    shares = 1 / torch.arange(1.0, levels + 1) ** 2
    drawn = torch.multinomial(shares.expand(6000, -1), columns, replacement=True)
    x = torch.cat([F.one_hot(drawn, levels).flatten(1), torch.rand(6000, numbers) ** 3], dim=1)
    scores = x @ torch.randn(x.shape[1]) + torch.randn(6000)
    return x, (scores > scores.quantile(0.8)).long()


def _heavy_tails(columns: int) -> tuple[Tensor, Tensor]:
    x = (1.5 * torch.randn(6000, columns)).exp()
    return x / x.std(dim=0), (x[:, 0] * torch.randn(6000).exp() > x[:, 1]).long()


MADE_UP: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
    "4 categories": lambda: _categories(4, 6),
    "8 categories": lambda: _categories(8, 10),
    "20 categories": lambda: _categories(20, 4),
    "categories and numbers": lambda: _categories(5, 8, numbers=4),
    "heavy tails": lambda: _heavy_tails(8),
}
DATA = ("mnist_mlp", "cifar_cnn", "reviews", "grammar", "blobs", "skewed", *MADE_UP)


def pool(name: str, folder: Path, seed: int) -> tuple[Tensor, Tensor]:
    """The examples in a random order. Those beyond the splits give the true error."""
    found = None if name in MADE_UP else examples(name, folder)
    torch.manual_seed(seed)
    x, y = found or MADE_UP[name]()
    order = torch.randperm(len(y))[:6000]
    return x[order], y[order]
