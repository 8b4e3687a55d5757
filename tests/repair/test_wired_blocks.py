"""Removing residual blocks that are wired from Keras' own layers."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from regraft import Editor


def feed_forward(x, name):
    h = layers.Dense(48, activation="gelu", name=f"{name}_up")(layers.LayerNormalization(name=f"{name}_norm")(x))
    return layers.Add(name=f"{name}_add")([x, layers.Dense(6, name=f"{name}_down")(h)])


def normalised_last(x, name):
    h = layers.Dense(6, name=f"{name}_down")(layers.Dense(48, activation="gelu", name=f"{name}_up")(x))
    return layers.LayerNormalization(name=f"{name}_norm")(layers.Add(name=f"{name}_add")([x, h]))


def attention(x, name):
    return x + layers.MultiHeadAttention(4, 8, name=f"{name}_attention")(x, x)


def convolutions(x, name):
    h = layers.Conv1D(32, 1, name=f"{name}_up")(x)
    h = layers.ReLU(name=f"{name}_relu")(layers.BatchNormalization(name=f"{name}_norm")(h))
    h = layers.BatchNormalization(name=f"{name}_norm_2")(layers.Conv1D(6, 3, padding="same", name=f"{name}_down")(h))
    return layers.ReLU(name=f"{name}_out")(layers.Add(name=f"{name}_add")([x, h]))


def rows(count=256):
    return np.random.default_rng(0).standard_normal((count, 5, 6)).astype("float32")


def outputs(model, x):
    return ops.convert_to_numpy(model(x))


def named(editor, block, but=()):
    return [name for name in editor.layers if name.startswith(f"{block}_") and not name.endswith(but)]


@pytest.mark.parametrize(
    ("first", "second", "staying", "refitted"),
    [
        pytest.param(feed_forward, feed_forward, (), "a_down/kernel", marks=pytest.mark.core),
        (feed_forward, feed_forward, "add", "a_down/kernel"),
        (feed_forward, feed_forward, ("norm", "up", "down"), "b_down/kernel"),
        (normalised_last, normalised_last, (), "a_norm/gamma"),
        (attention, feed_forward, (), "a_attention/attention_output/kernel"),
        (convolutions, convolutions, (), "a_down/kernel"),
        (convolutions, convolutions, "out", "a_down/kernel"),
    ],
    ids=["whole", "branch", "sum", "normalised last", "after attention", "convolutions", "all but the last ReLU"],
)
def test_the_block_before_makes_up_for_a_removed_one(first, second, staying, refitted):
    inputs, x = keras.Input((5, 6)), rows()
    model = keras.Model(inputs, second(first(inputs, "a"), "b"))
    editor, plain, expected = Editor(model, (x[:192], x[:192])), Editor(model), outputs(model, x[192:])
    report, _ = (each.remove(*named(each, "b", staying)) for each in (editor, plain))
    errors = [np.mean(np.square(outputs(each.model, x[192:]) - expected)) for each in (editor, plain)]
    assert refitted in report.refitted and errors[0] < 0.85 * errors[1]
    editor.undo()
    assert_array_equal(outputs(editor.model, x[192:]), expected)


def test_with_no_block_before_the_one_after_makes_up():
    inputs, x = keras.Input((5, 6)), rows()
    model = keras.Model(inputs, feed_forward(feed_forward(inputs, "a"), "b"))
    editor, plain, expected = Editor(model, (x[:192], x[:192])), Editor(model), outputs(model, x[192:])
    report, _ = (each.remove(*named(each, "a")) for each in (editor, plain))
    errors = [np.mean(np.square(outputs(each.model, x[192:]) - expected)) for each in (editor, plain)]
    assert "b_down/kernel" in report.refitted and errors[0] < 0.6 * errors[1], errors


def test_a_tensor_that_another_output_needs_stays_as_it_is():
    inputs, x = keras.Input((5, 6)), rows(64)
    middle = feed_forward(inputs, "a")
    model = keras.Model(inputs, [layers.Softmax()(middle), feed_forward(middle, "b")])
    editor = Editor(model, (x, [x, x]))
    assert not editor.remove(*named(editor, "b", "add")).refitted
    assert_array_equal(ops.convert_to_numpy(editor.model(x)[0]), ops.convert_to_numpy(model(x)[0]))


def test_the_block_before_is_left_alone_where_the_layer_after_does_better_without():
    """The removed block shifts the values below zero, where the ReLU before it could only give zero."""
    inputs, x = keras.Input((5, 6)), np.abs(rows())
    stream = layers.Dense(6, "relu", kernel_initializer="identity", name="first")(inputs)
    branch = layers.Dense(
        6, kernel_initializer="zeros", bias_initializer=keras.initializers.Constant(-1), name="b_shift"
    )
    model = keras.Model(inputs, layers.Dense(2, name="head")(layers.Add(name="b_add")([stream, branch(stream)])))
    editor = Editor(model, (x, x[..., :2]))
    report = editor.remove(*named(editor, "b"))
    assert set(report.refitted) == {"head/kernel", "head/bias"} and "no better than none" in report.notes[0]
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=1e-3)
