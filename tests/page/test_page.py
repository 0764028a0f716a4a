import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect
from werkzeug.test import Client

from lightning_gendim import GeneralizationMonitor, dashboard
from lightning_gendim.cli import main
from lightning_gendim.page.plugin import GendimPlugin
from tests import made_up
from tests.browser import browser_page, running_tensorboard
from tests.helpers import ROOT, blobs, fit, loader

RELEASED = ROOT / "tests/fixtures/history-v1.json"


def fitted(name, *callbacks, epochs=3, **settings):
    monitor = GeneralizationMonitor(train_data="trainer", unlabeled_data=[3 * blobs(seed=4)[0]])
    fit(
        monitor,
        *callbacks,
        logger=TensorBoardLogger("logs", name, ""),
        max_epochs=epochs,
        **settings,
    )
    return monitor


def stored(name, text):
    Path("logs", name).mkdir(parents=True)
    Path("logs", name, "gendim_history.json").write_text(text)


@pytest.fixture(scope="module")
def with_the_wheel(tmp_path_factory):
    """An environment in which the package is the built wheel, and not this checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "lightning_gendim", folder / "lightning_gendim")
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=folder, check=True, capture_output=True)
    zipfile.ZipFile(next(folder.glob("dist/*.whl"))).extractall(folder / "site")
    return os.environ | {"PYTHONPATH": str(folder / "site")}


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.parametrize(
    "flags", [["--load_fast=false"], ["--load_fast=auto", "--path_prefix=/tb"]]
)
def test_the_tab_in_a_real_tensorboard(flags, with_the_wheel):
    stored("released", RELEASED.read_text())
    stored("damaged", RELEASED.read_text()[:900])
    stored("newer", RELEASED.read_text().replace('"version": 1', '"version": 2', 1))
    monitor = fitted("first", val=[loader(), loader(*blobs(90, seed=7))])
    history = monitor.history[::2]
    with (
        running_tensorboard("logs", *flags, environment=with_the_wheel) as url,
        browser_page() as page,
    ):
        page.goto(f"{url}#gendim")
        tab = page.frame_locator("iframe").first
        best = min(history, key=lambda report: (report.error, report.held_out_loss))
        expect(tab.locator(".verdict")).to_contain_text(f"at most {best.certified_error:.1%}")
        expect(tab.locator(".finding.shift")).to_contain_text("has other inputs")
        expect(tab.locator(".problem", has_text="damaged: the JSON is cut off")).to_be_visible()
        expect(tab.locator(".problem", has_text="newer than this release")).to_be_visible()
        curves = tab.locator("#layers .card").first.locator(".curve")
        assert len({curve.get_attribute("stroke") for curve in curves.all()}) == 3

        tab.get_by_label("Validation").fill("0")
        expect(tab.locator("#profile output")).to_contain_text("epoch 0")
        certified = f"≤ {history[0]['net.1'].certified_probe_error:.1%}"
        expect(tab.locator("#profile .value").first).to_contain_text(certified)
        tab.get_by_label("Data", exact=True).select_option("fit, loader 1")
        expect(tab.locator("#profile output")).to_contain_text("90 held-out samples")
        tab.get_by_label("Run", exact=True).select_option("released")
        expect(tab.locator("#profile")).to_contain_text("The bound and its terms")
        expect(tab.locator("h3", has_text="probe error")).to_have_count(0)
        tab.get_by_label("Overlay first").check()
        expect(tab.locator("#model .legend").first).to_have_text("firstreleased")
        tab.get_by_label("Overlay first").uncheck()

        def watch(trainer, _):
            if trainer.current_epoch == 0:
                tab.get_by_label("Run", exact=True).select_option("live")
            expect(tab.locator("#profile output")).to_contain_text(f"epoch {trainer.current_epoch}")

        fitted("live", LambdaCallback(on_train_epoch_end=watch), epochs=2)
        page.evaluate("document.body.classList.add('dark-mode')")
        expect(tab.locator("html")).to_have_class("dark")
        assert [error for error in page.errors if "gendim" in error or "{" not in error] == []


@pytest.mark.browser
def test_a_saved_page_needs_no_network_keeps_names_as_text_and_fits_a_phone():
    awkward = "<img src=x onerror=alert(1)></script><b>"
    rows = [made_up.layer(name, classes=made_up.CLASSES) for name in (awkward, "output")]
    report = made_up.report(*rows, notes=(awkward,))
    report.save("report.json")
    # A real fit's history, which has every chart.
    stored("first", (ROOT / "tests/fixtures/13d1c26/history.json").read_text())
    assert main(["report", "report.json", "logs", "-o", "out/page.html"]) == 0
    with browser_page(380) as page:
        requests, cards = [], 0
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path("out/page.html").absolute().as_uri())
        for run in page.get_by_label("Run", exact=True).locator("option").all_inner_texts():
            page.get_by_label("Run", exact=True).select_option(label=run)
            assert page.evaluate("document.documentElement.scrollWidth") <= 380
            hints = page.locator(".card p.hint").all_inner_texts()
            assert len(hints) == page.locator(".card").count()
            assert all(hint.endswith(".") for hint in hints)
            cards += len(hints)
        assert cards > 10
        expect(page.locator("#notes li", has_text=awkward)).to_have_count(1)
        expect(page.locator("#profile .name").first).to_have_text(awkward)
        expect(page.locator("#examples")).to_contain_text("The hardest 3 of 3")
        assert (page.locator("img").count(), len(requests), page.errors) == (0, 1, [])

        page.set_content(dashboard(report)._repr_html_())  # as a notebook does
        expect(page.frame_locator("iframe").locator(".verdict")).to_contain_text("Held out: error")


def served(route, logdir="logs", specification=""):
    plugin = GendimPlugin(
        SimpleNamespace(logdir=logdir, flags=SimpleNamespace(logdir_spec=specification))
    )
    return json.loads(Client(plugin.get_plugin_apps()[route.partition("?")[0]]).get(route).text)


def test_only_histories_under_the_log_folder_are_read():
    stored("ours", RELEASED.read_text())
    Path("logs/keras_history.json").write_text('{"loss": [1]}')
    Path("logs/linked").mkdir()
    Path("logs/linked/gendim_history.json").symlink_to(RELEASED)
    assert {run["id"] for run in served("/runs")["runs"]} == {"ours", "linked"}
    assert served("/run?id=ours")["series"][0]["epochs"] == [0, 1]
    assert "leads out" in served("/run?id=linked")["problem"]
    for name in ("../logs/ours", RELEASED, ""):
        assert served(f"/run?id={name}") == {"problem": "there is no such run"}
    assert [run["id"] for run in served("/runs", "", "a:logs/ours")["runs"]] == ["a"]
    assert "only local folders" in served("/runs", "s3://bucket/logs")["problems"][0]


def test_the_plugin_imports_little_at_the_start_and_never_torch():
    stored("ours", RELEASED.read_text())
    code = """
import sys, types
from tensorboard.plugins import base_plugin
before = set(sys.modules)
from lightning_gendim.page.plugin import GendimPlugin
plugin = GendimPlugin(types.SimpleNamespace(logdir="logs", flags=None))
routes = plugin.get_plugin_apps()
assert len([name for name in set(sys.modules) - before if "gendim" in name]) == 3
assert plugin.is_active()
from werkzeug.test import Client
assert "Keep epoch" in Client(routes["/run"]).get("/run?id=ours").text
assert not {"torch", "lightning", "matplotlib", "scipy"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert not GendimPlugin(SimpleNamespace(logdir="nowhere", flags=None)).is_active()
