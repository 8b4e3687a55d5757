"""Subclassed models open as the graph of their `call`, or else as one block."""

import keras
import pytest
from numpy.testing import assert_allclose
from subclassed_models import NEED_TENSORFLOW, UNWIRED, WIRED, subclassed

from regraft import Editor


def assert_same(ours, theirs, atol=1e-6):
    pairs = zip(*(keras.tree.flatten(each) for each in (ours, theirs)), strict=True)
    for one, other in pairs:
        assert_allclose(*map(keras.ops.convert_to_numpy, (one, other)), atol=atol)


def eager(name):
    """Steps that are not compiled are quicker for a few rows."""
    if name in NEED_TENSORFLOW and keras.backend.backend() != "tensorflow":
        pytest.skip("It uses TensorFlow.")
    model, data = subclassed(name)
    model.compile("sgd", model.loss, run_eagerly=True)
    return model, data


@pytest.mark.parametrize("name", [*WIRED, *UNWIRED])
def test_it_opens_with_its_class_and_trains_as_in_keras(name):
    model, (x, y) = eager(name)
    editor = Editor(model, (x, y))
    assert isinstance(editor.model, type(model))
    assert ("out" if name in WIRED else f"{model.name}/out") in editor.layers
    assert_same(editor.model(x), model(x))
    editor.fit(epochs=1, batch_size=16, shuffle=False, verbose=0)
    logs = model.fit(x, y, batch_size=16, shuffle=False, verbose=0).history
    assert_same(editor.model(x), model(x), atol=1e-5)
    assert editor.evaluate((x, y)).keys() == logs.keys()
