import contextlib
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
def browser_page(width=1400, **settings):
    """Every request to another host is refused. `page.errors` has the console's errors."""
    chromium = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if chromium is None:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": width, "height": 1000}, **settings)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        page.errors = []
        page.on("pageerror", lambda error: page.errors.append(str(error)))
        page.on(
            "console", lambda m: m.type == "error" and page.errors.append(f"{m.text} {m.location}")
        )
        yield page
        browser.close()
