import contextlib
import csv
import os
import re
import shutil
import subprocess
import sys

import pytest


@contextlib.contextmanager
def running_tensorboard(folder, *flags, environment=None):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(folder), *flags]
    command += ["--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            addresses = (re.search(r"http://127\.0\.0\.1:\d+\S*", line) for line in server.stderr)
            yield next(filter(None, addresses))[0]
        finally:
            server.terminate()


@contextlib.contextmanager
def running_browser():
    chromium = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if chromium is None:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


def new_page(browser, width=1400, **settings):
    """Every request to another host is refused. `page.errors` has the console's errors."""
    page = browser.new_page(viewport={"width": width, "height": 1000}, **settings)
    page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
    page.errors = []
    page.on("pageerror", lambda error: page.errors.append(str(error)))
    page.on("console", lambda m: m.type == "error" and page.errors.append(f"{m.text} {m.location}"))
    return page


@contextlib.contextmanager
def browser_page(width=1400, **settings):
    with running_browser() as browser:
        yield new_page(browser, width, **settings)


def saved_csv(page, card):
    """The lines of the file that a table's button gives, as dicts."""
    with page.expect_download() as download:
        card.get_by_role("button", name="as CSV").click()
    with open(download.value.path(), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
