"""Layers whose own get_config() fails, or does not match their constructor."""

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_array_equal

import regraft
from regraft import Editor

X = np.random.default_rng(0).normal(size=(4, 6)).astype("float32")


class Gate(layers.Layer):
    def __init__(self, width, gain=1.0, activation="relu", **kwargs):
        super().__init__(**kwargs)
        self.width, self.gain, self.activation = width, gain, keras.activations.get(activation)
        self.dense = layers.Dense(width, name="dense")

    def build(self, input_shape):
        self.dense.build(input_shape)

    def call(self, x):
        return self.gain * self.activation(self.dense(x))


class Fails(Gate):
    def get_config(self):
        return super().get_config() | {"width": self.misspelt}


class Adds(Gate):
    def get_config(self):
        return super().get_config() | {"width": self.width, "gain": self.gain, "half": self.width // 2}


class Lacks(Gate):
    def get_config(self):
        return super().get_config() | {"width": self.width}


def outputs(model):
    return keras.ops.convert_to_numpy(model(X))


def around(layer):
    return keras.Sequential([keras.Input((6,)), layer])


@pytest.mark.core
@pytest.mark.parametrize("activation", ["tanh", keras.activations.tanh])
@pytest.mark.parametrize("cls", [Gate, Fails, Adds, Lacks])
def test_the_layer_is_made_anew_and_saved_with_its_arguments(cls, activation, tmp_path):
    editor = Editor(around(cls(4, gain=3.0, activation=activation, name="gate")))
    editor.update("gate", width=5)
    kernel, bias = editor.model.get_weights()
    np.testing.assert_allclose(outputs(editor.model), 3 * np.tanh(X @ kernel + bias), atol=1e-5)

    editor.model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", custom_objects={cls.__name__: cls})
    assert_array_equal(outputs(loaded), outputs(editor.model))


class Suffixed(layers.Layer):
    def __init__(self, name, **kwargs):
        super().__init__(name=f"{name}_0", **kwargs)
        self.dense = layers.Dense(2, name=f"{self.name}_dense")

    def call(self, x):
        return self.dense(x)


def test_a_constructor_may_add_to_the_name_that_it_is_given(tmp_path):
    model = around(Suffixed("block"))
    Editor(model).save(tmp_path / "model.regraft")
    loaded = regraft.load(tmp_path / "model.regraft", custom_objects={"Suffixed": Suffixed})
    assert "block_0/block_0_dense" in loaded.layers
    assert_array_equal(outputs(loaded.model), outputs(model))


def test_the_users_own_layer_is_left_as_it_is():
    model = around(Lacks(4, gain=3.0, name="gate"))
    assert Editor(model, copy=False).model.get_layer("gate").get_config()["gain"] == 3
    assert "gain" not in model.get_layer("gate").get_config()


def test_no_config_is_made_up_where_an_argument_is_not_known():
    editor = Editor(around(Gate(4, activation=lambda x: 2 * x, name="gate")))
    with pytest.raises(NotImplementedError, match="get_config"):
        editor.model.get_layer("gate").get_config()
