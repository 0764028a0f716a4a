"""A run's hyperparameters as flat text, to tell the runs of a sweep apart."""

import re
from collections.abc import Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import Any

_DEEPEST, _LONGEST, _MOST = 4, 80, 200


def flattened(values: Any) -> dict[str, str]:
    """Only plain values: the text of an object may be huge, or differ in every run.

    >>> flattened({"optimizer": {"lr": 0.1}, "widths": [8, 4], "model": object()})
    {'optimizer.lr': '0.1', 'widths': '8,4'}
    """
    if not isinstance(values, Mapping):
        return {}
    return dict(item for item, _ in zip(_items(values, ()), range(_MOST), strict=False))


def _items(values: Mapping[Any, Any], path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        parts = list(value[:_LONGEST]) if isinstance(value, list | tuple) else [value]
        if isinstance(value, Mapping) and len(path) < _DEEPEST:
            yield from _items(value, (*path, str(key)))
        elif all(isinstance(part, Number | str | None) for part in parts):
            yield ".".join([*path, str(key)]), ",".join(map(str, parts))[:_LONGEST]


def beside(history: Path) -> dict[str, str]:
    """From the `hparams.yaml` of Lightning's loggers, for a history that holds none itself."""
    import yaml

    try:
        # This loader makes no object, whatever the tags say.
        texts = yaml.load(history.with_name("hparams.yaml").read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError):
        return {}
    return {key: _as_in_python(text) for key, text in flattened(texts).items()}


def _as_in_python(text: str) -> str:
    if re.fullmatch(r"-?\d+\.0e[-+]\d+", text):
        return str(float(text))
    return {"true": "True", "false": "False", "null": "None"}.get(text, text)
