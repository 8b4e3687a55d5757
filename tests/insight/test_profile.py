"""Importances are compared with losses that Keras gives for models that are wired by hand."""

import _thread
import random

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, cnn, mlp, nested, residual, state, two_heads
from models_with_parts import gan

from regraft import EditError, Editor


def loss_of(y, outputs, weights=None):
    return float(array(keras.losses.SparseCategoricalCrossentropy()(y, outputs, weights)))


@pytest.fixture
def rows(few):
    return few[0][:40], few[1][:40]


@pytest.mark.core
def test_importance_is_the_rise_in_loss_without_the_layer(rows):
    (x, y), model = rows, residual()
    stem, a, b, out = map(model.get_layer, ("stem", "a", "b", "out"))
    found, plain, h = Editor(model, rows).profile().rows, loss_of(y, model(x)), stem(x)
    mean = array(h).mean(0) + np.zeros((len(x), 1), "float32")
    expected = {"a": out(h + b(h)), "b": out(h + a(h)), "add": out(b(a(h))), "stem": out(mean + array(b(a(mean))))}
    for name, outputs in expected.items():
        assert found[name]["importance"] == pytest.approx(loss_of(y, outputs) - plain, abs=1e-4), name
    assert "mean" in found["stem"]["note"] and not found["a"]["note"]


def test_costs_and_ties(rows):
    found = Editor(residual(), rows).profile().rows
    assert list(found) == ["stem", "a", "b", "add", "out"]
    assert (found["a"]["type"], found["a"]["params"], found["a"]["flops"]) == ("Dense", 17 * 16, 2 * 16 * 16 + 32)
    assert {name: row["tied"] for name, row in found.items() if row["tied"]} == {"stem": ("b",), "b": ("stem",)}


def test_a_nested_model_is_bypassed_whole_and_sums_its_layers(rows):
    (x, y), model = rows, nested()
    stem, block, head = map(model.get_layer, ("stem", "block", "head"))
    found, plain, two = Editor(model, rows).profile().rows, loss_of(y, model(x)), block.get_layer("two")
    assert found["block"]["importance"] == pytest.approx(loss_of(y, head(stem(x))) - plain, abs=1e-4)
    assert found["block/one"]["importance"] == pytest.approx(loss_of(y, head(two(two(stem(x))))) - plain, abs=1e-4)
    for key in ("params", "flops", "milliseconds"):
        assert found["block"][key] == pytest.approx(found["block/one"][key] + found["block/two"][key])
        assert found["block"][key] > 0


def test_the_loss_is_that_of_the_validation_data_with_its_weights_and_all_outputs(rows):
    (x, y), model = rows, two_heads()
    ink, weights = x.mean(1, keepdims=True), np.linspace(0, 2, len(x), dtype="float32")
    model.compile("adam", [LOSS, "mse"], loss_weights=[2.0, 3.0])
    found = Editor(model, (x * 0, [y, ink]), (x, [y, ink], weights)).profile().rows
    digit, predicted = map(array, model(x))
    errors = [np.mean(weights * (each - ink)[:, 0] ** 2) for each in (predicted.mean(), predicted)]
    assert found["ink"]["importance"] == pytest.approx(3 * (errors[0] - errors[1]), abs=1e-4)
    losses = [loss_of(y, each, weights) for each in (digit.mean(0) + 0 * digit, digit)]
    assert found["digit"]["importance"] == pytest.approx(2 * (losses[0] - losses[1]), abs=1e-4)


def test_padding_stays_masked_and_lengths_may_be_open():
    x, y = np.array([[1, 2, 0, 0], [3, 1, 2, 0], [2, 0, 0, 0]]), np.array([0, 1, 1])
    embed, first = layers.Embedding(4, 3, mask_zero=True), layers.GRU(3, return_sequences=True, name="first")
    rest = [layers.GRU(2), layers.Dense(2, "softmax")]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embed, first, *rest])
    row = Editor(model, (x, y)).profile().rows["first"]
    without = rest[1](rest[0](embed(x), mask=keras.ops.convert_to_tensor(x > 0)))
    assert row["importance"] == pytest.approx(loss_of(y, without) - loss_of(y, model(x)), abs=1e-5)
    assert row["flops"] == 4 * (2 * 6 * 9 + 18)


def test_what_cannot_be_measured_has_a_reason(rows):
    found = Editor(cnn(), rows).profile().rows
    assert found["flatten"]["importance"] is None and "cannot be bypassed" in found["flatten"]["note"]
    assert found["drop"]["importance"] == pytest.approx(0, abs=1e-6)
    for editor, reason in ((Editor(cnn()), "no data"), (Editor(gan()), "own code")):
        for row in editor.profile().rows.values():
            assert row["importance"] is None and reason in row["note"] and row["milliseconds"] > 0
    with pytest.raises(EditError, match="no layers"):
        Editor().profile()


def test_a_model_with_a_fixed_batch_size(rows):
    model = keras.Sequential(
        [keras.Input((64,), batch_size=8), layers.Dense(64, name="a"), layers.Dense(10, "softmax")]
    )
    (x, y), out = rows, model.layers[1]
    row = Editor(model, rows, batch_size=8).profile().rows["a"]
    assert row["importance"] == pytest.approx(loss_of(y, out(x)) - loss_of(y, out(model.layers[0](x))), abs=1e-4)


def test_it_reads_as_text_and_html(rows):
    model = residual()
    model.layers[2].name = "a<b>"
    profile = Editor(model, rows).profile()
    lines = [line.split() for line in repr(profile).splitlines()]
    assert lines[0][:3] == ["Profile:", "1,754", "parameters,"]
    assert lines[2][:4] == ["stem", "Dense", "1,040", "2,064"] and lines[2][-1] == lines[4][-1] == "A"
    assert "on 40 rows" in repr(profile)
    assert "a&lt;b&gt;" in profile._repr_html_() and "<b>" not in profile._repr_html_()


@pytest.mark.core
def test_it_changes_nothing(rows):
    editor = Editor(cnn(), rows, seed=0)
    editor.update("drop", training=True)
    editor.update("norm", training=True)
    twin, before = (
        editor.fork(),
        (state(editor), editor.script(), random.getstate(), np.random.get_state()[1].tobytes()),
    )
    editor.profile()
    assert (state(editor), editor.script(), random.getstate(), np.random.get_state()[1].tobytes()) == before
    for each in (editor, twin):
        each.reset("conv")
    assert state(editor)["variables"] == state(twin)["variables"]


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_ends_it_at_the_next_layer(rows):
    editor, calls = Editor(mlp(), rows), []

    def loss(labels, outputs):
        if len(calls.append(None) or calls) == 2:
            _thread.interrupt_main()
        return keras.losses.sparse_categorical_crossentropy(labels, outputs)

    editor.compile(loss=loss)
    calls.clear()
    with pytest.raises(KeyboardInterrupt):
        editor.profile()
    assert len(calls) == 2
    assert editor.profile().rows["hidden_2"]["importance"] is not None
