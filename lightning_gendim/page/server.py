"""Answers the tab's requests. A request names a run that was found, and never a path."""

import functools
import json
from dataclasses import replace
from typing import Any

from werkzeug import Request, Response

from lightning_gendim._support.faults import explain
from lightning_gendim.page import document
from lightning_gendim.page.content import run_content
from lightning_gendim.page.folders import Found, LogFolders
from lightning_gendim.storage import loading
from lightning_gendim.storage.formats import FormatError

_REMOTE = "only local folders are read; copy the history files, or use `gendim report` on them"


class Server:
    """Keeps each run's content until its file changes."""

    def __init__(self, folders: LogFolders) -> None:
        self._folders = folders
        self._found: dict[str, Found] = {}
        self._contents: dict[str, tuple[str, str]] = {}

    def respond(self, route: str, environment: Any) -> Response:
        if route == "/page.js":
            text, kind = document.script("tab.js"), "text/javascript"
        elif route == "/page.css":
            text, kind = document.static("page.css"), "text/css"
        elif route == "/runs":
            text, kind = json.dumps(self._listing()), "application/json"
        else:
            text, kind = self._run(Request(environment).args.get("id", "")), "application/json"
        headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
        return Response(text, headers=headers, mimetype=kind)

    def _listing(self) -> dict[str, Any]:
        runs, found = [], {}
        for history in self._folders.histories():
            changed, stamp = _stamp(history)
            if _is_listed(history, stamp):
                found[history.name] = history
                runs.append({"id": history.name, "changed": changed, "stamp": stamp})
        self._found = found
        self._contents = {key: kept for key, kept in self._contents.copy().items() if key in found}
        problems = [f"{folder}: {_REMOTE}" for folder in self._folders.remote]
        return {"runs": runs, "problems": problems}

    def _run(self, name: str) -> str:
        if name not in self._found:
            self._listing()
        history = self._found.get(name)
        if history is None:
            return json.dumps({"problem": "there is no such run"})
        _, stamp = _stamp(history)
        kept = self._contents.get(name)
        if kept is None or kept[0] != stamp:
            kept = self._contents[name] = stamp, _content(history)
        return kept[1]


@functools.lru_cache(maxsize=4096)
def _is_listed(history: Found, stamp: str) -> bool:
    """The stamp is part of the cache's key."""
    return history.path.is_file() and (_leads_out(history) or loading.may_be_ours(history.path))


def _leads_out(history: Found) -> bool:
    return not history.path.resolve().is_relative_to(history.root.resolve())


def _stamp(history: Found) -> tuple[float, str]:
    try:
        status = history.path.stat()
    except OSError:
        return 0.0, ""
    return status.st_mtime, f"{status.st_mtime_ns}-{status.st_size}"


def _content(history: Found) -> str:
    try:
        if _leads_out(history):
            raise FormatError("it is a link that leads out of the log folder")
        run = loading.run_from_json(history.name, history.path.read_bytes())
        if not run.reports:
            raise FormatError("it holds no report yet")
        settings = history.path.with_name(loading.HPARAMS)
        if not _leads_out(replace(history, path=settings)):
            run = loading.with_hparams_file(run, settings)
        content = {**run_content(run), "warning": run.warning}
        return json.dumps(content, separators=(",", ":"), allow_nan=False)
    except FormatError as error:
        return json.dumps({"problem": str(error)})
    except Exception as error:
        return json.dumps({"problem": f"it cannot be shown ({explain(error)})"})
