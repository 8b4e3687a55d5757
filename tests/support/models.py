"""Models for the tests, and ways to look into them."""

import json

import keras
import numpy as np
from keras import layers

LOSS = "sparse_categorical_crossentropy"


def mlp(width=16, optimizer="adam"):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, activation="relu", name=f"hidden_{number}") for number in (1, 2, 3)]
    model = keras.Sequential([keras.Input((64,), name="pixels"), *hidden, layers.Dense(10, "softmax", name="out")])
    if optimizer:
        model.compile(optimizer, LOSS, metrics=["accuracy"])
    return model


def cnn():
    parts = [layers.Reshape((8, 8, 1), name="image"), layers.Conv2D(4, 3, name="conv")]
    parts += [
        layers.BatchNormalization(name="norm"),
        layers.Flatten(name="flatten"),
        layers.Dropout(0.2, seed=1, name="drop"),
    ]
    model = keras.Sequential([keras.Input((64,), name="pixels"), *parts, layers.Dense(10, "softmax", name="out")])
    model.compile("adam", LOSS)
    return model


def residual():
    pixels = keras.Input((64,), name="pixels")
    stem = layers.Dense(16, name="stem")(pixels)
    branch = layers.Dense(16, name="b")(layers.Dense(16, "relu", name="a")(stem))
    return keras.Model(pixels, layers.Dense(10, "softmax", name="out")(layers.Add(name="add")([stem, branch])))


def two_heads():
    pixels = keras.Input((64,), name="pixels")
    body = layers.Dense(16, "relu", name="body")(pixels)
    model = keras.Model(pixels, [layers.Dense(10, "softmax", name="digit")(body), layers.Dense(1, name="ink")(body)])
    model.compile("adam", {"digit": LOSS, "ink": "mse"}, metrics={"digit": ["accuracy"]})
    return model


def nested():
    inner = keras.Input((16,), name="in")
    block = keras.Model(inner, layers.Dense(16, name="two")(layers.Dense(16, name="one")(inner)), name="block")
    head = keras.Sequential([keras.Input((16,), name="in"), layers.Dense(10, "softmax", name="out")], name="head")
    pixels = keras.Input((64,), name="pixels")
    return keras.Model(pixels, head(block(block(layers.Dense(16, name="stem")(pixels)))))


def array(value):
    return np.array(keras.ops.convert_to_numpy(value))


def values(model):
    return [array(weight) for weight in model.weights]


def same(one, other):
    return len(one) == len(other) and all(np.array_equal(a, b) for a, b in zip(one, other, strict=True))


def moments(editor, layer):
    optimizer = editor.optimizer
    indices = [optimizer._get_variable_index(weight) for weight in editor.model.get_layer(layer).weights]
    return [array(slots[index]) for index in indices for slots in (optimizer._momentums, optimizer._velocities)]


def steps(editor):
    return int(array(editor.optimizer.iterations))


def keras_config(model):
    config = json.loads(model.to_json())
    config.pop("compile_config", None)
    return config


def after_batch(number, act):
    """A callback that acts once, when that many batches have been trained."""
    seen = iter(range(1, 10**9))
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: next(seen) == number and act())


def state(editor):
    """All that training goes on from, read through Keras' own objects."""
    return {
        "config": {**editor.config["config"], "name": None},
        "history": json.dumps(editor.history),
        "variables": [array(each).tobytes() for each in editor.model.variables],
        "optimizer": [array(each).tobytes() for each in editor.optimizer.variables],
        "settings": {key: value for key, value in editor.optimizer.get_config().items() if key != "name"},
    }
