"""`find_label_errors` beside cleanlab on five retrained folds, on labels that are flipped here.

python -m benchmarks.label_errors --data DIR    (needs cleanlab)
python -m benchmarks.label_errors --scaling     (time and memory, at 50,000 and 500,000 examples)

The rule was set on seed 0. Times are the process's CPU time.
"""

import argparse
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import lightning_gendim
from benchmarks import command, models, small_nets
from benchmarks.backbones import Backbone
from benchmarks.troubles import families
from examples.paper.data import load_images, load_sst2

Examples = tuple[Tensor, Tensor]
NOISES = {"none": 0.0, "random": 0.2, "pairs": 0.2, "likeliest": 0.1}


def mnist(folder: Path) -> Examples:
    return load_images("mnist", folder)[2:]


def rare_digits(folder: Path) -> Examples:
    """The digits from 7 on are a fifteenth as common as the others."""
    x, y = mnist(folder)
    kept = (y < 7) | (torch.arange(len(y)) % 15 == 0)
    return x[kept], y[kept]


def cifar(folder: Path) -> Examples:
    x, y = load_images("cifar10", folder)[2:]
    return 4 * x - 2, y


def cifar_by_resnet(folder: Path) -> Examples:
    x, y = (part[:6000] for part in load_images("cifar10", folder)[2:])
    backbone = Backbone("microsoft/resnet-50", 64)
    with torch.no_grad():
        return torch.cat([backbone(part) for part in x.split(100)]), y


def reviews_by_minilm(folder: Path) -> Examples:
    from transformers import AutoModel, AutoTokenizer

    name, (sentences, y) = "sentence-transformers/all-MiniLM-L6-v2", load_sst2(folder)
    tokenizer, encoder = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    with torch.no_grad():
        tokens = (encoder(**tokenizer(text, return_tensors="pt"))[0] for text in sentences)
        return torch.cat([part.mean(dim=1) for part in tokens]), torch.tensor(y)


def mlp(*widths: int) -> Callable[[], nn.Module]:
    return lambda: nn.Sequential(nn.Flatten(), *models.mlp(*widths))


def bag_of_words() -> nn.Module:
    return nn.Sequential(*families.bag_of_words(torch.empty(0)), nn.Linear(families.WIDTH, 3))


@dataclass(frozen=True)
class Case:
    load: Callable[[Path], Examples]
    net: Callable[[], nn.Module]
    epochs: int
    size: int = 5000


# A pretrained model is frozen, and both methods start from its features.
CASES = {
    "mnist": Case(mnist, mlp(784, 256, 128, 10), 30),
    "mnist_rare": Case(rare_digits, mlp(784, 256, 128, 10), 30),
    "cifar_cnn": Case(cifar, lambda: small_nets.cnn(3, 10, 8), 10),
    "cifar_resnet": Case(cifar_by_resnet, mlp(2048, 128, 10), 10),
    "text_words": Case(families.grammar, bag_of_words, 20),
    "text_minilm": Case(reviews_by_minilm, mlp(384, 128, 2), 20, 600),
}


@cache
def examples(name: str, folder: Path) -> Examples:
    return CASES[name].load(folder)


def flipped(case: Case, x: Tensor, y: Tensor, noise: str) -> Tensor:
    classes = int(y.max()) + 1
    others = (y + 1) % classes
    if noise == "random":
        others = (y + torch.randint(1, classes, y.shape)) % classes
    elif noise == "likeliest":  # by a network that has briefly seen the right labels
        logits = small_nets.trained(case.net(), x, y, 3)(x).detach()
        others = logits.scatter(1, y[:, None], -torch.inf).argmax(dim=1)
    return torch.where(torch.rand(len(y)) < NOISES[noise], others, y)


@dataclass(frozen=True)
class Fit:
    """A network at its last epoch, with its noisy training set and 1,000 clean examples."""

    net: nn.Module
    x: Tensor
    labels: Tensor
    truth: Tensor
    held_out: Examples


def fit(name: str, noise: str, seed: int, folder: Path) -> Fit:
    case, (x, y) = CASES[name], examples(name, folder)
    torch.manual_seed(seed)
    order = torch.randperm(len(y))
    train, held = order[: case.size], order[case.size :][:1000]
    labels = flipped(case, x[train], y[train], noise)
    net = small_nets.trained(case.net(), x[train], labels, case.epochs)
    return Fit(net, x[train], labels, y[train], (x[held], y[held]))


def by_cleanlab(case: Case, run: Fit, seed: int) -> tuple[list[np.ndarray], np.ndarray, float]:
    """Its two scores, its list, and its time. Each fold is trained as the network was."""
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    torch.manual_seed(seed)
    started, labels = time.process_time(), run.labels.numpy()
    probabilities = np.zeros((len(labels), labels.max() + 1))
    for rest, fold in StratifiedKFold(5, shuffle=True, random_state=seed).split(labels, labels):
        net = small_nets.trained(case.net(), run.x[rest], run.labels[rest], case.epochs)
        probabilities[fold] = net(run.x[fold]).detach().double().softmax(dim=1).numpy()
    methods = ("self_confidence", "normalized_margin")
    scores = [-get_label_quality_scores(labels, probabilities, method=m) for m in methods]
    listed = np.flatnonzero(find_label_issues(labels, probabilities, n_jobs=1))
    return scores, listed, time.process_time() - started


def by_us(run: Fit, with_held_out: bool) -> tuple["lightning_gendim.LabelErrors", float]:
    train = DataLoader(TensorDataset(run.x, run.labels), 128, shuffle=True)
    held_out = DataLoader(TensorDataset(*run.held_out), 128) if with_held_out else None
    find, started = lightning_gendim.find_label_errors, time.process_time()
    return find(
        run.net, train, held_out, progress=False, device="cpu"
    ), time.process_time() - started


def judged(listed: np.ndarray, wrong: np.ndarray) -> str:
    if not wrong.any():
        return f"{len(listed) / len(wrong):.1%} listed"
    hits = wrong[listed].sum()
    return f"{hits / max(len(listed), 1):.2f}, {hits / wrong.sum():.2f}"


def beside_cleanlab(names: list[str], seed: int, folder: Path) -> None:
    print("Triples are ours / ours without held_out / cleanlab, by its better score in each row.\n")
    print("| Case | Noise | Error | Average precision | Precision, recall | Share | Seconds |")
    print("|---" * 7 + "|")
    precisions = []
    for name in names:
        for noise in NOISES:
            run = fit(name, noise, seed, folder)
            wrong, (x, y) = (run.labels != run.truth).numpy(), run.held_out
            error = (run.net(x).argmax(dim=1) != y).float().mean()
            (ours, seconds), (alone, _) = by_us(run, True), by_us(run, False)
            scores, listed, their_seconds = by_cleanlab(CASES[name], run, seed)
            ranking = ""
            if wrong.any():
                found = [average_precision_score(wrong, s) for s in (ours.scores, alone.scores)]
                found.append(max(average_precision_score(wrong, s) for s in scores))
                precisions.append(found)
                ranking = " / ".join(f"{value:.2f}" for value in found)
            lists = " / ".join(
                judged(each, wrong) for each in (ours.indices, alone.indices, listed)
            )
            shares = ["none" if r.share is None else f"{r.share:.1%}" for r in (ours, alone)]
            print(
                f"| {name} | {noise}, {wrong.mean():.1%} | {error:.0%} | {ranking} | {lists} "
                f"| {' / '.join(shares)} | {seconds:.2f} against {their_seconds:.1f} |",
                flush=True,
            )
    print("\nMean average precision:", " / ".join(f"{m:.3f}" for m in np.mean(precisions, axis=0)))


class Endless(Dataset):
    """Takes no memory for its length: the same 1,009 inputs, with a tenth of the labels flipped."""

    def __init__(self, size: int) -> None:
        self.size, self.y = size, torch.randint(10, (1009,))
        self.x = 2 * torch.randn(10, 8)[self.y] + torch.randn(1009, 8)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.x[index % 1009], (int(self.y[index % 1009]) + (index % 10 == 0)) % 10


def scaling() -> None:
    print("| Examples | Seconds | Peak memory of the process, MB |\n|---|---|---|")
    net, find = mlp(8, 64, 10)(), lightning_gendim.find_label_errors
    for size in (50_000, 500_000):
        started = time.process_time()
        find(net, DataLoader(Endless(size), 1024, shuffle=True), progress=False, device="cpu")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KB
        print(f"| {size:,} | {time.process_time() - started:.1f} | {peak:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scaling", action="store_true")
    arguments = parser.parse_args()
    command.quieten_and_seed()
    if arguments.scaling:
        scaling()
    else:
        beside_cleanlab(arguments.cases, arguments.seed, arguments.data)


if __name__ == "__main__":
    main()
