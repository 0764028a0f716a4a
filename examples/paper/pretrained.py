"""Pretrained models by name: `timm/NAME` through timm, any other name or folder by transformers."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import TypeVar

from torch import nn
from tqdm.auto import tqdm

from common import UnavailableModelError

T = TypeVar("T")
TIMM = "timm/"


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnavailableModelError(f"it needs {package}: pip install {package}") from error


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Hubs refuse a model with many kinds of error; this makes them one."""
    try:
        yield
    except UnavailableModelError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UnavailableModelError(f"{type(error).__name__}: {reason}") from error


def load_timm(name: str, **options: int) -> nn.Module:
    return require("timm").create_model(name.removeprefix(TIMM), pretrained=True, **options)


def for_each_model(
    names: Iterable[str], work: Callable[[str], T], skipped: dict[str, str]
) -> dict[str, T]:
    """The result for each model that can be had. The others go to `skipped`, with the reason."""
    results = {}
    for name in names:
        try:
            results[name] = work(name)
        except UnavailableModelError as error:
            skipped[name] = str(error)
            tqdm.write(f"Skipping {name}: {error}")
    return results


def short_name(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2]
