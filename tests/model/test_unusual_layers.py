"""Layers whose config does not tell the whole story."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, mlp, same, values

import regraft
from regraft import Editor


class Block(keras.Layer):
    """Names its sublayers after itself."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.one, self.two = layers.Dense(8, name=f"{self.name}_one"), layers.Dense(8, name=f"{self.name}_two")

    def call(self, x):
        return self.two(self.one(x))


class Terse(keras.Layer):
    """Its config has neither `name` nor `trainable`."""

    def __init__(self):
        super().__init__()

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="uniform", name="gain")

    def call(self, x):
        return x * self.gain

    def get_config(self):
        return {}


def chain(*parts):
    return keras.Sequential([keras.Input((64,), name="pixels"), *parts, layers.Dense(10, "softmax", name="out")])


def moved(editor):
    start = values(editor.model)
    editor.fit(verbose=0)
    return [not np.array_equal(a, b) for a, b in zip(start, values(editor.model), strict=True)]


def test_freezing_that_is_not_in_the_config_holds_until_unfreeze(few):
    model = chain(Block(name="block"))
    model.get_layer("block").one.trainable = False
    model.get_layer("out").bias.trainable = False
    editor = Editor(model, few)
    editor.insert(layers.Identity(), after="pixels")
    assert moved(editor) == [False, False, True, True, True, False]
    editor.unfreeze()
    assert moved(editor) == [True] * 6


def test_a_rename_keeps_sublayers_that_are_named_after_the_layer():
    editor = Editor(chain(Block(name="block")))
    weights = editor.model.weights
    assert editor.rename("block", "other").new == ()
    assert [id(each) for each in editor.model.weights] == [id(each) for each in weights]


def test_a_layer_with_a_terse_config_keeps_its_weights_and_can_be_frozen(few):
    model = chain(Terse(), Terse())
    editor = Editor(model, few)
    editor.freeze(model.layers[1].name)
    editor.config = editor.config
    assert same(values(editor.model), values(model))
    assert moved(editor) == [True, False, True, True]


def test_a_new_head_on_a_frozen_model_trains(few):
    model = mlp()
    model.trainable = False
    editor = Editor(model, few)
    editor.replace("out", layers.Dense(10, "softmax"))
    assert moved(editor) == [False] * 6 + [True] * 2


def test_a_layer_shared_with_a_nested_model_stays_one_layer(few):
    shared, pixels = layers.Dense(64, name="shared"), keras.Input((64,))
    inner = keras.Sequential([keras.Input((64,)), shared], name="inner")
    editor = Editor(keras.Model(pixels, layers.Dense(10)(inner(shared(pixels)))), few)
    editor.reset("inner")
    assert editor.model.get_layer("shared").kernel is editor.model.get_layer("inner").get_layer("shared").kernel
    editor.freeze("shared")
    assert moved(editor) == [False, False, True, True]


def test_a_layer_as_an_activation_keeps_its_weights(few):
    model = chain(layers.Dense(8, layers.PReLU("uniform")))
    wanted = array(model(few[0]))
    assert np.array_equal(array(Editor(model).model(few[0])), wanted)


def test_layers_that_return_by_config_have_their_own_functions_and_classes(few):
    def times(factor, name):
        return layers.Lambda(lambda x: x * factor, name=name)

    editor = Editor(chain(times(2.0, "twice"), Block(name="block"), times(10.0, "tenfold")))
    config, wanted = editor.config, editor.predict(few[0])
    editor.remove("twice", "block")
    editor.config = config
    assert np.array_equal(editor.predict(few[0]), wanted)


def test_values_outside_keras_weights_stay_and_are_saved(few, tmp_path):
    class Fourier(keras.Layer):
        def __init__(self, seed=None, **kwargs):
            super().__init__(**kwargs)
            self.phases = keras.ops.convert_to_tensor(np.random.default_rng(seed).random(64), "float32")

        def call(self, x):
            return x + self.phases

    editor = Editor(model := chain(Fourier(name="waves")))
    editor.rename("waves", "phases")
    assert np.array_equal(editor.predict(few[0]), model.predict(few[0], verbose=0))
    editor.save(tmp_path / "a.regraft")
    loaded = regraft.load(tmp_path / "a.regraft", custom_objects={"Fourier": Fourier})
    assert np.array_equal(loaded.predict(few[0]), model.predict(few[0], verbose=0))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="lookups need TensorFlow")
def test_an_adapted_vocabulary_in_a_sublayer_stays(tmp_path):
    lookup = layers.IntegerLookup()
    lookup.adapt([3, 3, 5])
    editor = Editor(keras.Sequential([keras.Input((1,), dtype="int64"), layers.Pipeline([lookup])]))
    editor.insert(layers.Identity())
    assert editor.predict(np.array([[5], [3], [4]])).tolist() == [[2], [1], [0]]
    editor.save(tmp_path / "a.regraft")
    assert regraft.load(tmp_path / "a.regraft").predict(np.array([[5], [3], [4]])).tolist() == [[2], [1], [0]]
