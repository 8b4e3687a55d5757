import gc
import signal
import time
from importlib.util import find_spec

import keras
import pytest
from looking import View
from models import mlp
from page import Page, shown
from sklearn.datasets import load_digits

from regraft import Editor

collect_ignore = [] if find_spec("keras_hub") else ["hub"]


def pytest_collection_finish():
    """What the imports made stays for good, so no collection needs to walk through it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def digits():
    x, y = load_digits(return_X_y=True)
    x = (x / 16).astype("float32")
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


@pytest.fixture(scope="session")
def few(digits):
    """Four batches of 32."""
    return digits[0][0][:128], digits[0][1][:128]


@pytest.fixture
def editor(few):
    editor = Editor(mlp(), data=few, validation_data=few, seed=0)
    yield editor
    editor.stop()


@pytest.fixture
def page_of():
    return Page


@pytest.fixture
def page(editor, page_of):
    return page_of(editor)


@pytest.fixture
def view_of(page_of):
    """Takes an editor, or the arguments for one."""

    def view_of(source, *data, **options):
        return View(page_of(source if isinstance(source, Editor) else Editor(source, *data, **options)))

    return view_of


@pytest.fixture
def step(page_of):
    """Presses Step that many times without waiting, and gives the progress that the page then comes to show."""

    def step(editor, times=1, epochs=2):
        page = page_of(editor)
        for _ in range(times):
            page.ask("step", epochs=epochs)
        while (progress := shown(editor, "_progress"))["state"] == "training":
            time.sleep(0.002)
        return progress

    return step


@pytest.fixture
def interruptible():
    """A process that was started in the background ignores interrupts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler
