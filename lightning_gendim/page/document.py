"""The page's script and style, and the page as one file."""

import json
from collections.abc import Sequence
from importlib import resources

from lightning_gendim.page.content import run_content
from lightning_gendim.storage.loading import StoredRun, run_names

_SHARED_SCRIPTS = ("elements.js", "curves.js", "profile.js", "sections.js", "app.js")
_DOCUMENT = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Generalization report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<script type="application/json" id="runs">{runs}</script>
<script type="module">{script}</script>
</body>
</html>
"""


def static(name: str) -> str:
    return (resources.files(__package__) / "static" / name).read_text(encoding="utf-8")


def script(entry: str) -> str:
    """One module, since a saved page can import none."""
    return "\n".join(map(static, (*_SHARED_SCRIPTS, entry)))


def as_document(runs: Sequence[StoredRun]) -> str:
    named = zip(run_names([run.source for run in runs]), runs, strict=True)
    contents = [
        {"id": str(i), "name": name, **run_content(run)} for i, (name, run) in enumerate(named)
    ]
    text = json.dumps(contents, separators=(",", ":")).replace("<", "\\u003c")  # no "</script>"
    return _DOCUMENT.format(style=static("page.css"), runs=text, script=script("saved.js"))
