"""The models of `edits.py`, and one edit made in each of the ways that Keras offers.

The peers start from a model that is not compiled, so they spend nothing on the optimizer state that they lose.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from regraft import Editor

BATCH = 32


class Edit(NamedTuple):
    """Gives a layer so many `units`, or with none removes it. `reaches` is the layer whose input changes width."""

    layer: str
    units: int | None = None
    reaches: str | None = None


def mlp(width: int = 128, depth: int = 3, inputs: int = 64) -> keras.Model:
    hidden = [layers.Dense(width, "relu", name=f"hidden_{number}") for number in range(depth)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, layers.Dense(10, "softmax", name="out")])


def cnn() -> keras.Model:
    x = images = keras.Input((28, 28, 1))
    for filters in (16, 32, 64):
        x = layers.Conv2D(filters, 3, padding="same")(x)
        x = layers.MaxPooling2D()(layers.ReLU()(layers.BatchNormalization()(x)))
    x = layers.Dense(64, "relu", name="hidden")(layers.Flatten()(x))
    return keras.Model(images, layers.Dense(10, "softmax", name="out")(x))


def transformer() -> keras.Model:
    tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 64)(tokens)
    for block in range(4):
        x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(4, 16)(x, x)]))
        y = layers.Dense(64, name=f"project_{block}")(layers.Dense(256, "gelu", name=f"expand_{block}")(x))
        x = layers.LayerNormalization()(layers.Add()([x, y]))
    return keras.Model(tokens, layers.Dense(10, "softmax")(layers.GlobalAveragePooling1D()(x)))


def application(name: str) -> keras.Model:
    return getattr(keras.applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)


# Each model, and its edit for each turn. No two turns have the same.
CASES: dict[str, tuple[Callable[[], keras.Model], Callable[[int], Edit]]] = {
    "small MLP": (mlp, lambda turn: Edit("hidden_1", 130 + turn, "hidden_2")),
    "small CNN": (cnn, lambda turn: Edit("hidden", 70 + turn, "out")),
    "100M MLP": (lambda: mlp(4096, 6, 4096), lambda turn: Edit(f"hidden_{turn}")),
    "transformer": (transformer, lambda turn: Edit("expand_1", 260 + turn, "project_1")),
    "ResNet50": (lambda: application("ResNet50"), lambda turn: Edit("predictions", 11 + turn)),
    "DenseNet201": (lambda: application("DenseNet201"), lambda turn: Edit("predictions", 11 + turn)),
}


def data_for(model: keras.Model, rows: int) -> tuple[Any, Any]:
    random, (given,) = np.random.default_rng(0), model.inputs
    shape = (rows, *given.shape[1:])
    x = random.integers(1000, size=shape) if given.dtype == "int32" else random.random(shape)
    return x.astype(given.dtype), random.integers(10, size=rows)


def compiled(model: Any) -> Any:
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def editor_of(model: keras.Model, *data: Any, **settings: Any) -> Editor:
    editor = Editor(model, *data, **settings)
    compiled(editor)
    return editor


def by_regraft(editor: Editor, edit: Edit) -> None:
    if edit.units is None:
        editor.remove(edit.layer)
    else:
        editor.update(edit.layer, units=edit.units)


def stock_rebuild(model: keras.Model, edit: Edit) -> keras.Model:
    rebuilt = _from_edited_config(model, edit)
    for layer in rebuilt.layers:
        if layer.name not in (edit.layer, edit.reaches):
            layer.set_weights(model.get_layer(layer.name).get_weights())
    return compiled(rebuilt)


def save_and_reload(model: keras.Model, edit: Edit) -> keras.Model:
    """With no edit, since a file has no place for one. So this is the least that such a way takes."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.keras")
        return compiled(keras.saving.load_model(path))


def clone_model(model: keras.Model, edit: Edit) -> keras.Model:
    def layer_for(layer: keras.Layer) -> keras.Layer:
        if layer.name == edit.layer and edit.units is None:
            return layers.Identity()
        if layer.name in (edit.layer, edit.reaches):
            return type(layer).from_config(
                layer.get_config() | ({"units": edit.units} if layer.name == edit.layer else {})
            )
        return layer

    return compiled(keras.models.clone_model(model, clone_function=layer_for))


PEERS = {"stock rebuild": stock_rebuild, "save and reload": save_and_reload, "clone_model": clone_model}


def _from_edited_config(model: keras.Model, edit: Edit) -> keras.Model:
    config = model.get_config()
    for entry in list(config["layers"]):
        if entry["config"]["name"] == edit.reaches:
            del entry["build_config"]
        elif entry["config"]["name"] == edit.layer and edit.units is None:
            config["layers"].remove(entry)
        elif entry["config"]["name"] == edit.layer:
            entry["config"]["units"] = edit.units
    rebuilt = type(model).from_config(config)
    if not rebuilt.built:  # A Sequential waits for this.
        rebuilt.build(model.input_shape)
    return rebuilt
