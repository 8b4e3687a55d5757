"""The models that people really have: each opens exactly, survives edits, and trains."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import array, same, values
from zoo import (
    IMAGE,
    SEQUENCE,
    chain,
    conv,
    dense,
    difference,
    encoder_decoder,
    inputs_for,
    operations,
    outputs,
    resnet,
    scrambled,
    shared_with_nested,
    siamese,
    transformer,
)

from regraft import Editor


@keras.saving.register_keras_serializable("tests")
class Registered(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones")

    def call(self, x):
        return x * self.gain


class Halves(keras.Layer):
    def call(self, x):
        return {"low": x[:, :2], "high": x[:, 2:]}


def bent(x):
    return ops.sin(x) + x


def normalised(name):
    arguments = {"GroupNormalization": [2], "SpectralNormalization": [conv(6, "wrapped")]}.get(name, [])
    return chain(IMAGE, conv(6, "first"), getattr(layers, name)(*arguments))


def explicit_mask():
    x, mask = keras.Input(SEQUENCE), keras.Input((6,), dtype="int32")
    y = layers.GRU(4)(layers.Dense(5)(x), mask=ops.greater(mask, 2))
    return scrambled(keras.Model([x, mask], dense(4, "out", None)(y)))


def attention_scores(x):
    y, scores = layers.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True, return_attention_scores=True)
    return layers.Concatenate()([layers.Flatten()(y), layers.Flatten()(scores)])


def halves(x):
    parts = Halves()(x)
    return layers.Concatenate()([parts["high"], ops.tanh(parts["low"])])


def adapted(layer):
    if isinstance(layer, layers.Discretization):
        pytest.importorskip("tensorflow")
    layer.adapt(np.random.default_rng(0).normal(1, 2, (50, 5)))
    return layer


def with_policy(policy):
    keras.config.set_dtype_policy(policy)
    try:
        return chain(IMAGE, conv(6, "first"), layers.BatchNormalization(), layers.GlobalAveragePooling2D())
    finally:
        keras.config.set_dtype_policy("float32")


def words(*parts):
    return chain((6,), layers.Embedding(9, 4, mask_zero=True), *parts, dtype="int32")


def twice(x):
    layer = layers.Dense(5, "tanh")
    return layer(layer(x))


NORMS = ("Batch", "Layer", "Group", "Unit", "RMS", "Spectral")
KINDS = {
    **{make.__name__: make for make in (resnet, transformer, siamese, shared_with_nested, explicit_mask)},
    **{f"{name}Normalization": lambda name=name: normalised(f"{name}Normalization") for name in NORMS},
    "called twice": lambda: chain((5,), twice),
    "operations": lambda: chain(SEQUENCE, layers.Dense(4), operations),
    "initial_state": lambda: chain(SEQUENCE, encoder_decoder),
    "training=False": lambda: chain((5,), lambda x: layers.BatchNormalization()(x, training=False)),
    "attention scores": lambda: chain(SEQUENCE, attention_scores),
    "a dict from a layer": lambda: chain((5,), layers.Dense(5), halves),
    "mask_zero, LSTM": lambda: words(layers.Dense(3), layers.Bidirectional(layers.LSTM(3))),
    "mask_zero, attention": lambda: words(
        lambda x: layers.MultiHeadAttention(2, 2)(x, x), layers.GlobalAveragePooling1D()
    ),
    "TimeDistributed": lambda: chain(SEQUENCE, layers.TimeDistributed(layers.Dense(3)), layers.GRU(3)),
    "adapted Normalization": lambda: chain((5,), adapted(layers.Normalization())),
    "adapted Discretization": lambda: chain((5,), adapted(layers.Discretization(num_bins=4)), layers.Embedding(4, 2)),
    "mixed_float16": lambda: with_policy("mixed_float16"),
    "mixed_bfloat16": lambda: with_policy("mixed_bfloat16"),
    "custom": lambda: chain((5,), layers.Dense(4, bent), Registered(), layers.Lambda(lambda x: x * 2)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_opens_bit_for_bit_and_is_edited_and_trained(kind):
    model = KINDS[kind]()
    x, start = inputs_for(model, 96), values(model)
    wanted = outputs(model, x).astype("float32")
    editor = Editor(model, (x, wanted + 1), seed=0)
    assert [layer.name for layer in editor.model.layers] == [layer.name for layer in model.layers]
    assert same([outputs(editor.model, x)], [wanted])
    editor.compile("sgd", lambda y, predicted: ops.mean(ops.abs(y - predicted), axis=-1))

    width = editor.model.get_layer("out").input.shape[-1]
    editor.insert(layers.Dense(width + 2, name="extra", dtype=model.layers[-1].dtype_policy), before="out")
    assert difference(outputs(editor.model, x).astype("float32"), wanted) < (2e-2 if "mixed" in kind else 1e-5)
    assert "on 96 rows" in " ".join(editor.update("extra", units=2).notes)
    editor.undo()
    editor.undo()
    assert same(values(editor.model), start)
    editor.redo()
    editor.redo()
    history = editor.fit(epochs=2, verbose=0)
    assert history["loss"][1] < history["loss"][0]
    assert same(values(model), start)


def test_a_new_layer_in_a_mixed_precision_model_gets_float32_weights_and_the_others_keep_their_policy():
    editor = Editor(with_policy("mixed_float16"))
    editor.update("first", filters=9)
    assert {layer.dtype_policy.name for layer in editor.model.layers[1:]} == {"mixed_float16"}
    assert {weight.dtype for weight in editor.model.weights} == {"float32"}


def test_constraints_and_regularizers_hold_on_resized_and_refitted_weights():
    rules = {"kernel_constraint": keras.constraints.NonNeg(), "kernel_regularizer": keras.regularizers.L1(0.5)}
    model = chain((5,), dense(8, "a"), layers.Dense(6, "relu", name="b", **rules))
    x = inputs_for(model, 64)
    editor = Editor(model, (x, x[:, :4]))
    editor.update("b", units=9)
    editor.fit(verbose=0)
    assert array(editor.model.get_layer("b").kernel).min() == 0
    assert "b/kernel" in editor.update("a", units=3).refitted
    kernel = array(editor.model.get_layer("b").kernel)
    assert kernel.min() >= 0
    assert float(array(sum(editor.model.losses))) == pytest.approx(0.5 * kernel.sum(), rel=1e-4)


def test_text_passes_through_an_adapted_vocabulary_in_a_refit():
    pytest.importorskip("tensorflow")
    if keras.backend.backend() != "tensorflow":
        pytest.skip("Only TensorFlow takes text into a model.")
    random = np.random.default_rng(0)
    texts = np.array([" ".join(random.choice(["red", "green", "blue", "gray"], 3)) for _ in range(64)], object)
    vectorizer = layers.TextVectorization(output_sequence_length=4, name="words")
    vectorizer.adapt(texts)
    parts = vectorizer, layers.Embedding(6, 8, name="embed"), layers.GlobalAveragePooling1D()
    model = chain((), *parts, dtype="string")
    editor = Editor(model, (texts, np.zeros((64, 4))))
    assert "out/kernel" in editor.update("embed", output_dim=3).refitted
    assert editor.model.get_layer("words").get_vocabulary() == vectorizer.get_vocabulary()
    assert difference(editor.predict(texts), array(model(ops.convert_to_tensor(texts)))) < 1e-2


def test_a_nested_model_gets_the_last_axis_that_keras_adds_for_it():
    step, steps = keras.Input((1,)), keras.Input(())
    embedding = keras.Model(step, layers.Dense(3, name="dense")(step * np.float32([[1, 2]])), name="embedding")
    model, x = keras.Model(steps, layers.Dense(1)(embedding(steps))), np.float32([0.5, 2])
    editor = Editor(model)
    editor.update("embedding/dense", units=5)
    np.testing.assert_allclose(editor.predict(x), model(x), atol=1e-6)
