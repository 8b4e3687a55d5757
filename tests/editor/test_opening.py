import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, cnn, keras_config, mlp, nested, residual, same, steps, two_heads, values

from regraft import EditError, Editor


class Scale(keras.Layer):
    """Unregistered, with weights in a list, a sublayer, a variable made from a value and one assigned in `build`."""

    def __init__(self, from_value=False, **kwargs):
        super().__init__(**kwargs)
        self.from_value = from_value
        self.inner = layers.Dense(64)

    def build(self, shape):
        self.inner.build(shape)
        self.parts = [self.add_weight(shape=shape[-1:], initializer="uniform") for _ in range(2)]
        self.gain = keras.Variable(1.0) if self.from_value else self.add_weight(shape=(), initializer="zeros")
        self.gain.assign(2.0)

    def call(self, x):
        return self.inner(x) * self.gain * self.parts[0] + self.parts[1]

    def get_config(self):
        return {**super().get_config(), "from_value": self.from_value}


def chain(*parts):
    return keras.Sequential([keras.Input((64,), name="pixels"), *parts, layers.Dense(10, "softmax", name="out")])


def with_operations():
    pixels = keras.Input((64,), name="pixels")
    shared = layers.Dense(32, name="shared")
    x = keras.ops.tanh(shared(pixels[:, :32]) + shared(pixels[:, 32:]) * 2)
    return keras.Model({"pixels": pixels}, {"out": layers.Dropout(0.5)(layers.Dense(10)(x), training=False)})


def with_attention():
    pixels = keras.Input((64,), name="pixels")
    x = layers.Bidirectional(layers.LSTM(4, return_sequences=True, dropout=0.1))(layers.Reshape((8, 8))(pixels))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 4, name="attention")(x, x))
    return keras.Model(pixels, layers.Dense(10, "softmax")(layers.GRU(4)(x)))


def adapted():
    normalization = layers.Normalization()
    normalization.adapt(np.random.default_rng(0).normal(3, 2, (50, 64)))
    return chain(normalization)


def with_functions():
    def scaled(factor):
        def activation(x):
            return x * factor

        return activation

    offset = 3.0
    return chain(layers.Lambda(lambda x: x + offset), layers.Dense(8, scaled(2)), layers.Dense(8, scaled(5)))


MODELS = {
    **{make.__name__: make for make in (mlp, cnn, residual, two_heads, nested)},
    **{make.__name__: make for make in (with_operations, with_attention, adapted, with_functions)},
    "custom": lambda: chain(Scale(), Scale(from_value=True)),
}


def test_importing_regraft_does_not_load_keras():
    code = (
        "import sys, regraft; print(regraft.__all__, {'keras', 'tensorflow', 'numpy', 'ipywidgets'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, encoding="utf-8", errors="replace", check=True
    ).stdout
    assert (
        output.strip()
        == "['EditError', 'Editor', 'FormatError', 'Report', 'load', 'read_model', 'sync', 'transfer'] set()"
    )


@pytest.mark.parametrize("kind", MODELS)
def test_the_opened_model_is_the_same_model(kind, few):
    original = MODELS[kind]()
    x = {"pixels": few[0]} if kind == "with_operations" else few[0]
    editor = Editor(original)
    got, wanted = editor.model(x), original(x)
    keras.tree.assert_same_structure(got, wanted)
    assert same([array(each) for each in keras.tree.flatten(got)], [array(each) for each in keras.tree.flatten(wanted)])
    assert type(editor.model) is type(original)
    assert [layer.name for layer in editor.model.layers] == [layer.name for layer in original.layers]
    assert not {id(weight) for weight in editor.model.weights} & {id(weight) for weight in original.weights}
    assert editor.config == keras_config(editor.model)

    editor.config = editor.config
    assert editor.last_report is None


@pytest.mark.parametrize("kind", ["with_attention", "custom", "cnn", "nested"])
def test_every_weight_trains_after_an_edit_and_none_when_frozen(kind, few):
    editor = Editor(MODELS[kind](), few)
    editor.freeze()
    editor.reset()
    assert editor.model.trainable_variables == []
    editor.unfreeze()
    start = [array(weight) for weight in editor.model.trainable_weights]
    assert len(start) == len(MODELS[kind]().trainable_weights)
    editor.fit(verbose=0)
    assert not any(np.array_equal(a, array(b)) for a, b in zip(start, editor.model.trainable_weights, strict=True))


def test_a_value_assigned_in_build_is_the_new_weights_value():
    editor = Editor(chain(Scale(name="one"), Scale(from_value=True, name="two")))
    editor.reset()
    assert [float(array(editor.model.get_layer(name).gain)) for name in ("one", "two")] == [2, 2]


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="text in a model needs TensorFlow")
@pytest.mark.parametrize("mode", ["multi_hot", "tf_idf"])
def test_an_adapted_vocabulary_survives(mode):
    texts = keras.ops.convert_to_tensor([["a cat sat"], ["a dog"], ["unseen cat"]])
    words = layers.TextVectorization(output_mode=mode)
    words.adapt(texts[:2])
    original = keras.Sequential([keras.Input((1,), dtype="string"), words, layers.Dense(2)])
    assert np.array_equal(Editor(original).model(texts), original(texts))


def test_a_compiled_model_brings_its_optimizer_state(few):
    original = mlp()
    original.fit(*few, verbose=0)
    editor = Editor(original, few)
    state = [array(variable) for variable in original.optimizer.variables]
    assert same([array(variable) for variable in editor.optimizer.variables], state)
    editor.fit(verbose=0)
    assert steps(editor) == 8
    assert same([array(variable) for variable in original.optimizer.variables], state)


def test_without_a_copy_training_and_freezing_reach_the_users_model(few):
    original = mlp()
    start = values(original)
    editor = Editor(original, few, copy=False)
    editor.freeze("hidden_1")
    assert len(original.trainable_variables) == 6
    editor.fit(verbose=0)
    assert same(values(original), values(editor.model))
    assert [np.array_equal(a, b) for a, b in zip(start, values(original), strict=True)] == [True] * 2 + [False] * 6


def test_a_layer_that_came_frozen_can_be_unfrozen(few):
    original = mlp()
    original.trainable = False
    editor = Editor(original, few)
    editor.unfreeze("out")
    editor.fit(verbose=0)
    assert [np.array_equal(a, b) for a, b in zip(values(editor.model), values(original), strict=True)] == [True] * 6 + [
        False
    ] * 2


@pytest.mark.parametrize(
    "form", [json.loads, str, lambda text: "\ufeff" + json.dumps(json.loads(text), indent=1).replace("\n", "\r\n")]
)
def test_a_config_opens_with_new_weights(form):
    assert Editor(form(residual().to_json())).model.count_params() == residual().count_params()


def test_a_sequential_with_no_input_takes_its_shape_from_the_data(few):
    unbuilt = keras.Sequential([layers.Dense(8), layers.Dense(10)])
    assert Editor(unbuilt, few).model.input_shape == (None, 64)
    assert not unbuilt.built
    with pytest.raises(EditError, match=r"keras\.Input\(shape\)"):
        Editor(unbuilt)


def test_a_subclassed_model_opens_as_its_graph(few):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(10)

        def call(self, x):
            return self.dense(x)

    model = Net()
    wanted = array(model(few[0]))
    editor = Editor(model)
    assert list(editor.layers) == ["input", model.dense.name]
    np.testing.assert_allclose(editor.predict(few[0]), wanted, atol=1e-6)


def test_a_functional_subclass_keeps_its_class(few):
    class Penalised(keras.Model):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + 100

    plain = residual()
    original = Penalised(plain.input, plain.output)
    original.compile("adam", LOSS)
    editor = Editor(original)
    editor.remove("a")
    assert editor.evaluate(few)["loss"] > 100


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": 3}, "a Keras 3 model, its config or a file is needed, but this is"),
        ({"source": layers.Dense(3)}, "this is a Dense"),
        ({"source": "{oops"}, "not JSON"),
        ({"cache_bytes": -1}, "cache_bytes"),
        ({"batch_size": 0}, "batch_size"),
        ({"seed": "x"}, "seed"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(EditError, match=message):
        Editor(**{"source": mlp(), **arguments})
