"""With data at hand, each new unit before a ReLU fires, and the function stays as it was."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, same, values
from zoo import chain, conv, dense, difference, outputs, says_changed

from regraft import Editor


class Pair(keras.Layer):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.width = width
        self.first, self.last = layers.Dense(width, use_bias=False), layers.Dense(3)

    def call(self, x):
        return self.last(keras.ops.relu(self.first(x)))

    def get_config(self):
        return {**super().get_config(), "width": self.width}


def normalised(layer, name):
    return layer, layers.BatchNormalization(), layers.Activation("relu", name=name)


def residual(x):
    y = conv(4, "c", activation=None, use_bias=False)(conv(4, "b")(x))
    return layers.ReLU(name="sum")(layers.Add()([conv(4, "skip", 1, activation=None)(x), y]))


def bright(model):
    """Far from zero, so that about half of all drawn units never fire."""
    return np.random.default_rng(0).uniform(2, 3, (64, *model.input_shape[1:])).astype("float32")


def widened(model, widths, data=True):
    x = bright(model)
    editor = Editor(model, (x, np.zeros((len(x), 4))) if data else None, seed=0)
    with editor.batch() as result:
        for name, settings in widths.items():
            editor.update(name, **settings)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5
    assert not says_changed(result.report) and not result.report.refitted
    return editor


def dead(model, name, x):
    """Of the units after the first four."""
    found = array(keras.Model(model.input, model.get_layer(name).output)(x))
    return int((found.reshape(-1, found.shape[-1]).max(axis=0)[4:] <= 0).sum())


UNITS, FILTERS = {"units": 40}, {"filters": 40}
CASES = {
    "Dense": lambda: (chain((5,), dense(4, "a"), dense(4, "b"), dense(4, "c")), dict.fromkeys("abc", UNITS), "abc"),
    "normalised": lambda: (
        chain(
            (6, 6, 3),
            *normalised(layers.Conv2D(4, 3, use_bias=False, name="a"), "one"),
            *normalised(layers.DepthwiseConv2D(2, use_bias=False), "two"),
            *normalised(layers.Conv2DTranspose(4, 1, name="b"), "three"),
        ),
        dict.fromkeys("ab", FILTERS),
        ["one", "two", "three"],
    ),
    "residual": lambda: (chain((4, 4, 3), conv(4, "a", 1), residual), dict.fromkeys("abc", FILTERS), ["a", "b", "sum"]),
    "a negative bias": lambda: (
        chain((5,), layers.Dense(4, "relu", bias_initializer=keras.initializers.Constant(-9), name="a")),
        {"a": UNITS},
        "a",
    ),
}


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.core] * (case == "Dense")) for case in CASES])
def test_every_new_unit_fires(case):
    model, widths, watched = CASES[case]()
    editors = widened(model, widths), widened(model, widths, data=False)
    with_data, without = (sum(dead(each.model, name, bright(model)) for name in watched) for each in editors)
    assert with_data == 0 < without


def test_so_does_each_within_a_block():
    model = chain((5,), Pair(4, name="pair"))
    first = widened(model, {"pair": {"width": 40}}).model.get_layer("pair").first
    assert (bright(model) @ array(first.kernel))[:, 4:].max(axis=0).min() > 0


def test_so_do_the_further_units_of_an_inserted_layer():
    model = chain((4,), layers.ReLU(name="given"))
    editor = Editor(model, (x := bright(model), np.zeros((64, 4))), seed=0)
    editor.insert(dense(40, "a"), after="given")
    assert dead(editor.model, "a", x) == 0
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


def test_a_seed_gives_the_same_units():
    model, widths, _ = CASES["Dense"]()
    assert same(*(values(widened(model, widths).model) for _ in range(2)))
