import os

import pytest
from editors import prepared_notebook, show
from lab import NO_CHROMIUM, find_chromium, jupyterlab, launch
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        if (path := find_chromium(playwright)) is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Browser tests not run: {NO_CHROMIUM}")
        with launch(playwright, path) as browser:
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
