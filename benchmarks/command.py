"""What the benchmark commands share."""

import argparse
import logging
import warnings
from pathlib import Path

import torch


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--device", type=_available, choices=["cpu", "cuda"], default="cpu")
    return made


def add_data(made: argparse.ArgumentParser) -> None:
    made.add_argument(
        "--data", type=Path, default=Path("data"), help="missing data sets are downloaded here"
    )


def _available(device: str) -> str:
    if device == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("no CUDA device is available")
    return device


def quieten_and_seed() -> None:
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning\\.")
    warnings.filterwarnings("ignore", "lightning_gendim: collapse")  # of random weights and data
    torch.manual_seed(0)
