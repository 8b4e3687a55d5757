"""A refusal says which layer it is about, by its whole path."""

import keras
import pytest
from keras import layers

from regraft import EditError, Editor


def nested_twice():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="dense")], name="inner")
    middle = keras.Sequential([keras.Input((4,)), inner], name="middle")
    return keras.Sequential([keras.Input((4,)), middle, layers.Dense(2, name="out")])


@pytest.mark.parametrize(
    ("path", "edit", "problem"),
    [
        ("out", lambda editor, path: editor.update(path, activation="none such"), "(Dense) cannot have these settings"),
        ("middle/inner/dense", lambda editor, path: editor.update(path, unit=3), '(Dense) has no setting "unit"'),
        (
            "middle/inner/pool",
            lambda editor, path: editor.insert(layers.MaxPooling2D(name="pool"), after="middle/inner/dense"),
            "(MaxPooling2D) cannot take input of shape (None, 4)",
        ),
    ],
)
def test_a_refusal_has_the_path_of_its_layer(path, edit, problem):
    with pytest.raises(EditError) as refused:
        edit(Editor(nested_twice()), path)
    assert refused.value.layer == path
    assert refused.value.cause.startswith(f'"{path}" {problem}')
