import gc

import keras
import pytest
from models import mlp
from page import Page
from sklearn.datasets import load_digits

from regraft import Editor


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
    editor = Editor(mlp(), data=few, validation_data=few, repair=False, seed=0)
    yield editor
    editor.stop()


@pytest.fixture
def page_of(monkeypatch):
    return lambda editor: Page(editor, monkeypatch)


@pytest.fixture
def page(editor, page_of):
    return page_of(editor)
