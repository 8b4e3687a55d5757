"""Writes workspaces on the current backend, with what each must give when it is opened again.

Run it once for each new format version, with tests/support on the path. Files that are there stay: every later release
must open them.
"""

import json
from pathlib import Path

import keras
import models_with_parts
import numpy as np
import subclassed_models
from keras import layers

from regraft import Editor
from regraft.files.workspace.workspace_members import VERSION

X = np.sin(np.arange(48 * 16, dtype="float32")).reshape(48, 4, 4, 1)
Y = np.arange(48) % 3
PIXELS = np.abs(X).reshape(12, 64)


def trained():
    keras.utils.set_random_seed(0)
    block = keras.Sequential([layers.Conv2D(3, 2, name="conv"), layers.BatchNormalization(name="norm")], name="block")
    image = keras.Input((4, 4, 1), name="image")
    flat = layers.Dropout(0.5, name="drop")(layers.Flatten(name="flat")(keras.ops.tanh(block(image))))
    model = keras.Model(image, layers.Dense(3, "softmax", name="out")(layers.Dense(5, name="hidden")(flat)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(), metrics=["accuracy"])
    editor = Editor(model, data=(X, Y), batch_size=16, seed=0)
    editor.fit(epochs=2, verbose=0)
    editor.checkpoint("narrow")
    at_checkpoint = editor.predict(X[:2]).tolist()
    editor.update("hidden", units=7)
    editor.freeze("block/conv")
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.01, 3, 0.5)
    editor.fit(verbose=0)
    return editor, at_checkpoint


def trained_on(editor):
    """Without dropout, which differs between backends."""
    editor.update("drop", rate=0.0)
    editor.fit(verbose=0)
    return editor.predict(X[:2]).tolist()


def data_for(kind):
    return subclassed_models.data_for("OwnLoss") if kind == "subclassed" else (PIXELS,)


def outputs(editor):
    """Of the subclassed model, or of the GAN's two parts."""
    if isinstance(model := editor.model, models_with_parts.GAN):
        return keras.ops.convert_to_numpy(model.discriminator(model.generator(PIXELS[:2, : model.latent_dim]))).tolist()
    return editor.predict(subclassed_models.ROWS[:2]).tolist()


def saved(editor, name):
    """Returns a function that writes what is expected of the file."""
    path = Path(__file__).with_name(f"version{VERSION}_{name}.regraft")
    if path.exists():
        raise SystemExit(f"{path.name} is there already.")
    editor.save(path)
    told = {"history": editor.history, "script": editor.script()}
    return lambda **more: path.with_suffix(".json").write_text(json.dumps(told | more) + "\n", encoding="utf-8")


def write_plain():
    editor, at_checkpoint = trained()
    expect = saved(editor, keras.backend.backend())
    expect(at_checkpoint=at_checkpoint, predictions=editor.predict(X[:2]).tolist(), trained_on=trained_on(editor))


def write_of_a_class(kind, model, layer):
    editor = Editor(model, data_for(kind), batch_size=8, seed=0)
    editor.fit(verbose=0)
    editor.update(layer, units=10)
    editor.fit(verbose=0)
    expect, predictions = saved(editor, f"{kind}_{keras.backend.backend()}"), outputs(editor)
    editor.fit(verbose=0)
    expect(predictions=predictions, trained_on=outputs(editor))


if __name__ == "__main__":
    write_plain()
    write_of_a_class("subclassed", subclassed_models.subclassed("OwnLoss")[0], "hidden")
    if keras.backend.backend() == "tensorflow":  # Its step uses a GradientTape.
        write_of_a_class("gan", models_with_parts.gan(), "generator/hidden")
