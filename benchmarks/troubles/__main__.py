"""How many planted troubles do the findings name, and how many healthy runs get an alarm?

python -m benchmarks.troubles --data DIR [--half 0]
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

from benchmarks import command
from benchmarks.troubles.runs import history, runs
from lightning_gendim import GeneralizationWarning, diagnose, load_history
from lightning_gendim.storage import formats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_data(parser)
    parser.add_argument("--out", type=Path, default=Path("results"), help="keeps the histories")
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="0 set the thresholds")
    arguments = parser.parse_args()
    command.quieten_and_seed()
    warnings.simplefilter("ignore", GeneralizationWarning)
    right = defaultdict(list)
    for run in runs(arguments.half):
        name = f"{run.family}-{run.trouble}-{run.seed}"
        path = arguments.out / "troubles" / name / f"gendim{formats.HISTORY_SUFFIX}"
        if not path.exists():
            reports = list(map(formats.report_json, history(run, arguments.data)))
            formats.write_atomically(str(path), formats.history_json(reports))
        kinds = [finding.kind for finding in diagnose(load_history(path))]
        right[run.trouble].append(run.trouble in (kinds or ["none"]))
        print(
            f"{name}: {', '.join(kinds)}{'' if right[run.trouble][-1] else '  WRONG'}", flush=True
        )
    print("\n| Planted | Runs | Named, or for none, no alarm |\n|---|---|---|")
    for trouble, outcomes in right.items():
        print(f"| {trouble} | {len(outcomes)} | {sum(outcomes)} |")


if __name__ == "__main__":
    main()
