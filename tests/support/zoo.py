"""Small models of many kinds, with weights that are nothing like their initial ones, and inputs for them."""

import keras
import numpy as np
from keras import layers, ops
from models import array

IMAGE, SEQUENCE = (8, 8, 3), (6, 5)


def then(*parts):
    def call(x):
        for part in parts:
            x = part(x)
        return x

    return call


def chain(shape, *parts, dtype=None):
    """The parts, then Flatten and a head. A part may be a function of the tensor."""
    x = inputs = keras.Input(shape, name="x", dtype=dtype)
    for part in parts:
        x = part(x)
    x = layers.Flatten(name="flat")(x) if len(x.shape) > 2 else x
    return scrambled(keras.Model(inputs, layers.Dense(4, name="out")(x)))


def scrambled(model):
    """As after training: a bias of zero or a variance of one would hide a weight that has gone to the wrong place."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if "float" in weight.dtype:
            noise = random.uniform(-0.3, 0.3, weight.shape)
            weight.assign((array(weight) + (noise if len(weight.shape) < 2 else noise / 4)).astype(weight.dtype))
    for layer in model.layers:
        if isinstance(layer, layers.Normalization):
            layer.finalize_state()
    return model


def inputs_for(model, rows=8, seed=0):
    random = np.random.default_rng(seed)

    def one(tensor):
        shape = [rows, *(size or 7 for size in tensor.shape[1:])]
        return (random.integers(0, 9, shape) if "int" in tensor.dtype else random.normal(size=shape)).astype(
            tensor.dtype
        )

    return keras.tree.map_structure(one, model.input if not isinstance(model, keras.Sequential) else model.inputs[0])


def outputs(model, x):
    return np.concatenate([array(each).reshape(len(each), -1) for each in keras.tree.flatten(model(x))], axis=1)


def difference(one, other):
    return np.abs(one - other).max() / np.abs(other).max()


def says_changed(report):
    return any("function changed" in note for note in report.notes)


def conv(filters, name, kernel=3, **settings):
    return layers.Conv2D(filters, kernel, **{"padding": "same", "activation": "relu", **settings}, name=name)


def dense(units, name, activation="relu"):
    return layers.Dense(units, activation, name=name)


def block(name, filters=6):
    def call(x):
        y = layers.BatchNormalization(name=f"{name}_norm")(conv(5, f"{name}_a")(x))
        y = conv(filters, f"{name}_b", activation=None)(y)
        return layers.ReLU(name=f"{name}_relu")(layers.Add(name=f"{name}_add")([x, y]))

    return call


def resnet():
    return chain(IMAGE, conv(6, "stem"), block("one"), block("two"), layers.GlobalAveragePooling2D(name="pool"))


def transformer():
    def encoder(x):
        x = layers.LayerNormalization(name="norm_1")(x + layers.MultiHeadAttention(2, 4, name="attention")(x, x))
        y = dense(8, "project", None)(dense(12, "expand")(x))
        return layers.LayerNormalization(name="norm_2")(layers.Add(name="skip")([x, y]))

    parts = layers.Embedding(9, 8, name="embed"), encoder, layers.GlobalAveragePooling1D(name="pool")
    return chain((6,), *parts, dtype="int32")


def squeeze_excite(x):
    gate = layers.Reshape((1, 1, x.shape[-1]), name="squeezed")(layers.GlobalAveragePooling2D()(x))
    return layers.Multiply()([x, conv(x.shape[-1], "excite", 1, activation="sigmoid")(conv(2, "squeeze", 1)(gate))])


def siamese():
    tower = keras.Sequential([keras.Input((5,)), dense(6, "a"), dense(3, "b")], name="tower")
    left, right = keras.Input((5,), name="left"), keras.Input((5,), name="right")
    both = layers.Concatenate(name="both")([tower(left), tower(right)])
    return scrambled(keras.Model([left, right], dense(4, "out", None)(both)))


def shared_with_nested():
    shared = dense(6, "a")
    inner = keras.Sequential([keras.Input((5,)), shared, dense(3, "b")], name="inner")
    return chain((5,), lambda x: layers.Concatenate()([inner(x), shared(x)]))


def encoder_decoder(x):
    _, *state = layers.LSTM(4, return_state=True, name="a")(x)
    return layers.LSTM(4, return_sequences=True, name="decoder")(x, initial_state=state)


def operations(x):
    y = ops.transpose(ops.tanh(x) * 2 + x, (0, 2, 1))
    return ops.concatenate([ops.mean(y, axis=2), x[:, -1], ops.reshape(x, (-1, 6 * x.shape[-1]))], axis=-1)
