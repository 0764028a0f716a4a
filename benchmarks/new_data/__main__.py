"""How well is the error on unlabelled data estimated? Mean absolute errors, in points.

python -m benchmarks.new_data --data DIR
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas
import torch

from benchmarks import command
from benchmarks.new_data.cases import (
    HELD_OUT,
    MODELS,
    NEW,
    Case,
    Labelled,
    load_case,
    with_other_shares,
)
from benchmarks.new_data.corruptions import CHOSEN_ON, JUDGED_ON
from benchmarks.new_data.rivals import rival_estimates
from lightning_gendim import analyze

METHODS = ["ours", "ATC", "COT", "COTT"]
CORRUPTED = "Corruptions that it was not chosen on"
DRAWS = 10


def trials(case: Case) -> Iterator[tuple[str, Labelled, list[Labelled]]]:
    """Each kind of change, with a held-out set and some new sets."""

    def corrupted(kinds: dict) -> list[Labelled]:
        return [data for name, data in case.changed.items() if name.split("-")[0] in kinds]

    yield CORRUPTED, case.held, corrupted(JUDGED_ON)
    yield "Corruptions that it was chosen on", case.held, corrupted(CHOSEN_ON)
    x, y = (torch.cat(parts) for parts in zip(case.held, case.pool, strict=True))
    for _ in range(DRAWS):  # with another held-out set each time, since that is half of the noise
        held, pool = torch.randperm(len(y)).tensor_split([HELD_OUT])
        same = [(x[rows], y[rows]) for rows in pool.split(NEW)[:2]]
        yield "Unchanged data", (x[held], y[held]), same
        skewed = [with_other_shares((x[pool], y[pool]), NEW) for _ in range(2)]
        yield "Other class shares", (x[held], y[held]), skewed
    both = [with_other_shares(data, NEW // 3) for data in corrupted(JUDGED_ON)[1::3]]
    yield "Corruptions and other class shares", case.held, both
    if "digits" in case.changed:
        yield "MNIST to scikit-learn's digits", case.held, [case.changed["digits"]]


@torch.no_grad()
def measure(case: Case, held: Labelled, sets: list[Labelled]) -> Iterator[dict[str, object]]:
    unlabeled = {str(number): [x] for number, (x, _) in enumerate(sets)}
    report = analyze(case.head, [held], ["0"], unlabeled_data=unlabeled, progress=False)
    for result, (x, y) in zip(report.unlabeled, sets, strict=True):
        truth = float((case.head(x).argmax(dim=1) != y).double().mean())
        estimates = rival_estimates(case.head(held[0]), held[1], case.head(x))
        estimates["ours"] = result.estimated_error
        misses = {name: 100 * abs(value - truth) for name, value in estimates.items()}
        yield misses | {"inputs": result.change == "inputs"}


def show(frame: pandas.DataFrame, by: str) -> None:
    print(f'\n| {by} | Sets | {" | ".join(METHODS)} | `change` is `"inputs"` |')
    print("|---" * (len(METHODS) + 3) + "|")
    for name, group in frame.groupby(by, sort=False):
        means = " | ".join(f"{group[method].mean():.1f}" for method in METHODS)
        print(f"| {name} | {len(group)} | {means} | {group['inputs'].mean():.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--out", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    records = []
    for dataset, model in MODELS:
        case = load_case(dataset, model, arguments.data, arguments.out / "new_data")
        torch.manual_seed(2)
        for change, held, sets in trials(case):
            names = {"Change": change, "Data": dataset, "Model": f"{dataset}, {model}"}
            records += [names | record for record in measure(case, held, sets)]
    frame = pandas.DataFrame(records)
    frame.to_csv(arguments.out / "new_data.csv")
    show(frame, "Change")
    for by in ("Data", "Model"):
        show(frame[frame["Change"] == CORRUPTED], by)


if __name__ == "__main__":
    main()
