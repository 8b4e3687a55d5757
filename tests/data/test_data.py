import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from data_forms import Batches, dataset, loader
from keras import layers
from models import mlp, steps, values

from regraft import EditError, Editor

FORMS = {
    "float64 and a column": lambda x, y: (x.astype("float64"), y[:, None]),
    "lists": lambda x, y: (x.tolist(), y.tolist()),
    "pandas": lambda x, y: (pd.DataFrame(x), pd.Series(y)),
    "dicts": lambda x, y: ({"pixels": x}, {"out": y}),
    "lists of arrays": lambda x, y: ([x], [y]),
    "tensors and weights": lambda x, y: (keras.ops.convert_to_tensor(x), y, np.ones(128)),
    "PyDataset": Batches,
    "generator": lambda x, y: (Batches(x, y)[index] for index in range(4)),
    "tf.data": dataset,
    "DataLoader": loader,
}


@pytest.fixture(scope="module")
def trained_by_keras(few):
    model = mlp()
    model.fit(*few, shuffle=False, verbose=0)
    return values(model)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_data_trains_as_arrays_do_in_keras(form, few, trained_by_keras):
    editor = Editor(mlp(), FORMS[form](*few))
    editor.fit(shuffle=False, verbose=0)
    for got, wanted in zip(values(editor.model), trained_by_keras, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_endless_data_needs_steps_per_epoch(few):
    editor = Editor(mlp(), dataset(*few).repeat())
    with pytest.raises(EditError, match="steps_per_epoch"):
        editor.fit()
    editor.fit(epochs=2, steps_per_epoch=3, verbose=0)
    assert steps(editor) == 6


def test_a_generator_that_runs_out_says_so(few):
    editor = Editor(mlp(), itertools.repeat(few, 3))
    with pytest.warns(UserWarning, match="run out"):
        assert len(editor.fit(epochs=5, steps_per_epoch=2, verbose=0)["loss"]) == 2
    assert steps(editor) == 3


def test_batch_size_sets_the_steps(editor):
    editor.batch_size = 500
    editor.fit(verbose=0)
    assert steps(editor) == 1


MISFITS = {
    r'"pixels" takes shape \(None, 64\), but the data has \(128, 63\)': lambda x, y: (x[:, 1:], y),
    r"\(None, 64\), but the data has \(128, 8, 8\)": lambda x, y: (x.reshape(-1, 8, 8), y),
    r"gives shape \(None, 10\).*shape \(None, 10\).*use categorical_crossentropy": lambda x, y: (x, np.eye(10)[y]),
    r"gives shape \(None, 10\).*need \(None, 11\)": lambda x, y: (x, y + 1),
    "from 0 up.*-1": lambda x, y: (x, y - 1),
    "must be numbers": lambda x, y: (x, y.astype(str)),
    r"\(128, 64\), \(5,\)": lambda x, y: (x, y[:5]),
    "takes numbers, but the data is text": lambda x, y: (x.astype(str), y),
    "no rows": lambda x, y: (x[:0], y[:0]),
    "needs labels": lambda x, y: x,
    'needs inputs "pixels", but the data has "image"': lambda x, y: ({"image": x}, y),
    "a str is not data": lambda x, y: "digits.csv",
    r"\(None, 64\), but the data has \(32, 3\)": lambda x, y: Batches(x[:, :3], y),
}


@pytest.mark.parametrize("message", MISFITS)
def test_data_that_does_not_fit_is_refused_wherever_it_comes_in(message, editor, few):
    bad = MISFITS[message](*few)
    for act in (
        lambda: Editor(mlp(), bad),
        lambda: setattr(editor, "data", bad),
        lambda: setattr(editor, "validation_data", bad),
        lambda: editor.fit(validation_data=bad),
        lambda: editor.evaluate(bad),
    ):
        with pytest.raises(EditError, match=message):
            act()
    assert editor.data is few and editor.validation_data is few


def test_predict_and_a_broadcasting_loss_refuse_wrong_shapes(editor, few):
    with pytest.raises(EditError, match=r"\(None, 64\).*\(64,\)"):
        editor.predict(few[0][0])
    editor.compile(loss="mse")
    with pytest.raises(EditError, match=r"\(None, 10\).*\(None,\)"):
        editor.fit()


@pytest.mark.parametrize(
    ("units", "activation", "labels", "loss"),
    [
        (10, "softmax", lambda y: y, keras.losses.SparseCategoricalCrossentropy()),
        (10, None, lambda y: y, keras.losses.SparseCategoricalCrossentropy(from_logits=True)),
        (10, "softmax", lambda y: np.eye(10)[y], keras.losses.CategoricalCrossentropy()),
        (1, "sigmoid", lambda y: y % 2, keras.losses.BinaryCrossentropy()),
        (1, None, lambda y: y * 0.3, keras.losses.MeanSquaredError()),
    ],
)
def test_the_loss_is_inferred_and_shown(units, activation, labels, loss, few, capsys):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(units, activation)])
    x, y = few[0], labels(few[1])
    editor = Editor(model, (x, y))
    wanted = float(loss(y.reshape(128, -1), model.predict(x, verbose=0)))
    assert editor.evaluate((x, y))["loss"] == pytest.approx(wanted, rel=1e-4)
    editor.fit()
    assert f"Adam, {loss.name} (inferred)" in capsys.readouterr().out


def test_an_edit_that_upsets_the_inferred_loss_says_so(few):
    editor = Editor(mlp(optimizer=None), few)
    assert "no longer fits" in str(editor.update("out", units=1))
    editor.undo()
    assert "The inferred loss is now mean_squared_error." in editor.update("out", units=1, activation="linear").notes


def test_a_stream_of_dicts_predicts_after_its_input_is_renamed(editor, few):
    wanted = editor.predict(few[0])
    editor.rename("pixels", "image")
    batches = (({"pixels": few[0][start : start + 32]},) for start in range(0, 128, 32))
    np.testing.assert_allclose(editor.predict(batches), wanted, atol=1e-6)
