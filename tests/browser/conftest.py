import pytest
from editors import prepared_notebook, show
from lab import NO_CHROMIUM, NO_FIREFOX, find_chromium, find_firefox, jupyterlab, launch, not_run
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def playwright():
    with sync_playwright() as playwright:
        yield playwright


@pytest.fixture(scope="module")
def browser(playwright):
    with launch(playwright, find_chromium(playwright) or not_run(NO_CHROMIUM)) as browser:
        yield browser


@pytest.fixture
def firefox(playwright, tmp_path):
    """The one that users have, over WebDriver BiDi, and not Playwright's own build. It downloads to `tmp_path`."""
    path = find_firefox() or not_run(NO_FIREFOX)
    with playwright.firefox.launch(channel="moz-firefox", executable_path=path, downloads_path=tmp_path) as browser:
        yield browser


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(scope="module")
def shared_notebook(lab, browser):
    with prepared_notebook(lab, browser) as notebook:
        yield notebook


@pytest.fixture
def notebook(shared_notebook):
    shared_notebook.problems.clear()
    yield shared_notebook
    assert shared_notebook.problems == []


@pytest.fixture
def view(notebook):
    return show(notebook)
