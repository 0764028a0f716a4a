"""What the monitor adds to a language model's validation, in peak memory and in time.

python -m benchmarks.language_model --data DIR [--device cuda] [--only memory]
"""

import multiprocessing
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import command, models
from benchmarks.stopwatch import stopwatch
from benchmarks.timing import timed
from examples.paper.data import load_mnli
from lightning_gendim import GeneralizationMonitor, Report, analyze


@dataclass(frozen=True)
class Case:
    """A GPT-2 with random weights and distilgpt2's width, on random tokens."""

    vocabulary: int = 50_000
    tokens: int = 512
    blocks: int = 6
    batch_size: int = 8
    batches: int = 3


def show(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _check(report: Report, data: DataLoader) -> None:
    """A monitor that gave up would be cheap."""
    assert report.n_positions == sum(int((batch["labels"][:, 1:] >= 0).sum()) for batch in data)
    assert all(row.bound is not None for row in report.layers)


@contextmanager
def _resident_sizes() -> Iterator[list[int]]:
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()


def peak_memory(case: Case, device: str, monitored: bool) -> int:
    """The peak of a validation, above what the process held before."""
    command.quieten_and_seed()
    hf.logging.set_verbosity_error()
    config = hf.GPT2Config(vocab_size=case.vocabulary, n_positions=case.tokens, n_layer=case.blocks)
    module = models.Classifier(hf.GPT2LMHeadModel(config))
    tokens = torch.randint(case.vocabulary, (case.batches, case.batch_size, case.tokens))
    data = DataLoader([{"input_ids": ids, "labels": ids} for ids in tokens], batch_size=None)
    warm_up = [(torch.randn(9, 2), torch.zeros(9))]  # pays for imports and first kernels
    analyze(nn.Linear(2, 2), warm_up, progress=False, device=device)
    monitors = [GeneralizationMonitor()] if monitored else []
    trainer = models.quiet_trainer(*monitors, accelerator=device)
    with _resident_sizes() as resident:
        trainer.validate(module, data, verbose=False)
    for monitor in monitors:
        _check(monitor.report, data)
    return torch.cuda.max_memory_allocated() if device == "cuda" else max(resident) - resident[0]


def in_fresh_process(case: Case, device: str, monitored: bool) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(peak_memory, case, device, monitored).result()


def added_memory(case: Case, device: str) -> None:
    plain, monitored = (in_fresh_process(case, device, on) / 1e6 for on in (False, True))
    show(
        f"Peak {'GPU ' if device == 'cuda' else ''}memory: GPT-2, {case.blocks} blocks, "
        f"{case.vocabulary:,} words, {case.batch_size} x {case.tokens} tokens a batch",
        f"{plain:,.0f} MB",
        f"{monitored - plain:+,.0f} MB",
        "under 500 MB",
    )


def added_time(name: str, data: Path, count: int, device: str) -> None:
    """Of a first validation, so with the monitor's planning and imports.

    Torch's own cost of calling the recorder at each operation counts as the model's.
    """
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    pad = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    # The hypotheses, because each premise comes about three times.
    samples = [tokenizer(hypothesis.strip()) for (_, hypothesis) in load_mnli(data)[0][:count]]
    batches = DataLoader(list(DataLoader(samples, 32, collate_fn=pad)), batch_size=None)
    module = models.Classifier(hf.AutoModelForCausalLM.from_pretrained(name))
    monitor = GeneralizationMonitor()
    trainer = models.quiet_trainer(monitor, accelerator=device)
    with stopwatch() as by_part:  # two whole runs can differ by more than the monitor takes
        whole, _ = timed(lambda: trainer.validate(module, batches, verbose=False))
    _check(monitor.report, batches)
    added = sum(by_part.values())
    rest = whole - added
    show(
        f"Time: {name} on {len(samples):,} sentences, {len(monitor.report.layers)} layers",
        f"{rest:.1f} s",
        f"{added:+.2f} s ({added / rest:.1%})",
        "under 15%",
    )
    for part, seconds in sorted(by_part.items(), key=lambda item: -item[1]):
        show(f"- {part}", "", f"{seconds:+.2f} s ({seconds / rest:.1%})", "")


def main() -> None:
    parser = command.parser(__doc__)
    command.add_data(parser)
    parser.add_argument("--only", choices=["memory", "time"])
    memory, time = parser.add_argument_group("memory"), parser.add_argument_group("time")
    memory.add_argument("--vocabulary", type=int, default=Case.vocabulary)
    memory.add_argument("--tokens", type=int, default=Case.tokens, help="in each sequence")
    memory.add_argument("--blocks", type=int, default=Case.blocks)
    time.add_argument("--model", default="distilbert/distilgpt2")
    time.add_argument("--sentences", type=int, default=2000, help="taken from MNLI")
    arguments = parser.parse_args()
    command.quieten_and_seed()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print(f"{arguments.device}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    show("Validation", "Without the monitor", "Added", "Target")
    show(*["---"] * 4)
    if arguments.only != "time":
        case = Case(arguments.vocabulary, arguments.tokens, arguments.blocks)
        added_memory(case, arguments.device)
    if arguments.only != "memory":
        added_time(arguments.model, arguments.data, arguments.sentences, arguments.device)


if __name__ == "__main__":
    main()
