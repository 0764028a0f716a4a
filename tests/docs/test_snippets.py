"""Runs the manual's code straight from the Markdown, and compares the output that it shows."""

import contextlib
import io
import re
import sys
from functools import partialmethod
from types import ModuleType

import lightning
import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
# These go on from the tutorial's variables.
GUIDES = "checkpoint layers labels leaks comparing unlabeled scoring cost other-trainers"


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    pytest.importorskip("sklearn")
    on_the_cpu = partialmethod(lightning.Trainer.__init__, accelerator="cpu")
    monkeypatch.setattr(lightning.Trainer, "__init__", on_the_cpu)


@pytest.fixture
def variables(monkeypatch):
    """Those of a module, in which pickle can find the tutorial's class."""
    monkeypatch.setitem(sys.modules, "tutorial", ModuleType("tutorial"))
    return vars(sys.modules["tutorial"])


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def without_figures(text):
    """Figures vary between machines, and the line breaks with them. A name such as net.1 stays."""
    return " ".join(re.sub(r"(?<![\w.])[-+]?\d+([.,]\d+)*", "#", text).split())


def finding_kinds(text):
    return re.findall(r"^- (\w+): ", text, re.MULTILINE)


def run(page, variables):
    """A `text` block quotes what the code before it printed, with "…" for what is left out."""
    printed = ""
    for language, text in blocks(page):
        if language == "python":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(text, page, "exec"), variables)
            printed = output.getvalue()
        elif language == "text":
            for part in text.split("…"):
                assert without_figures(part) in without_figures(printed)
            if "Findings:" in text:
                assert finding_kinds(text) == finding_kinds(printed)


def test_the_tutorial_and_the_guides(variables, tmp_path):
    pytest.importorskip("pandas")
    run("docs/tutorial.md", variables)

    monitor, mended = variables["monitor"], variables["mended"]
    assert (tmp_path / "layers.png").is_file()
    assert monitor.best_report.epoch < 40
    assert variables["probe"].certified_error < monitor.report.error / 2
    assert (variables["y"] != variables["truth"]).float().mean() < 0.1
    assert "training_labels" not in [finding.kind for finding in mended.findings]
    assert mended.best_report.error < 0.7 * monitor.best_report.error

    for guide in GUIDES.split():
        run(f"docs/guides/{guide}.md", dict(variables))


def test_the_readme(variables):
    exec(blocks("docs/tutorial.md")[0][1], variables)  # the data and the model
    given = {name: variables[name] for name in ("__name__", "train_loader", "val_loader")}
    given["model"] = variables["Classifier"]()
    run("README.md", given)

    assert given["probe"].certified_error < given["monitor"].best_report.error
    assert len(given["vectors"]) == len(variables["x_val"])
