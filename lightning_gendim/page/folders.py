"""Finds the history files under TensorBoard's log folders."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SUFFIX = "_history.json"  # as in `storage.formats`, which is too slow to import for this


@dataclass(frozen=True)
class Found:
    """A file, and the name of its run: as TensorBoard's, with the prefix if that is unusual."""

    name: str
    path: Path
    root: Path


@dataclass(frozen=True)
class LogFolders:
    """Each with the name that `--logdir_spec` gives it."""

    roots: list[tuple[str, str]]

    @classmethod
    def of(cls, logdir: str | None, specification: str | None) -> "LogFolders":
        if not specification:
            return cls([("", logdir or "")])
        roots = []
        for part in specification.split(","):
            named = re.fullmatch(r"([^:/\\]{2,}|[^:/\\](?!:\\)):(?!//)(.+)", part)
            roots.append((named[1], named[2]) if named else (part, part))
        return cls(roots)

    @property
    def remote(self) -> list[str]:
        return [folder for _, folder in self.roots if "://" in folder]

    def has_a_history(self) -> bool:
        return next(self.histories(), None) is not None

    def histories(self) -> Iterator[Found]:
        """Links to folders are not followed: they may lead anywhere, or in a circle."""
        for label, folder in self.roots:
            root = Path(os.path.expanduser(folder))
            if not folder or folder in self.remote:
                continue
            for parent, _, files in os.walk(root):
                for file in (name for name in files if name.endswith(_SUFFIX)):
                    parts = [*filter(None, [label]), *Path(parent).relative_to(root).parts]
                    name = "/".join(parts) or root.absolute().name
                    if file != f"gendim{_SUFFIX}":
                        name += f" [{file.removesuffix(_SUFFIX)}]"
                    yield Found(name, Path(parent, file), root)
