import pytest

from tests.browser import new_page, running_browser


@pytest.fixture(scope="module")
def browser():
    with running_browser() as running:
        yield running


@pytest.fixture
def page(browser):
    """A test fails on any error of the page's own script."""
    opened = new_page(browser, permissions=["clipboard-read"])
    yield opened
    opened.context.close()
    is_ours = ("gendim", ".html")  # TensorBoard has errors of its own
    errors = [error for error in opened.errors if "Failed to load resource" not in error]
    assert [e for e in errors if "{" not in e or any(word in e for word in is_ours)] == []
