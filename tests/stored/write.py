"""Writes a workspace on the current backend, with what it must give when it is opened again.

Run it once for each new format version. Files that are there stay: every later release must open them.
"""

import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

from regraft import Editor
from regraft.files.workspace.workspace_members import VERSION

X = np.sin(np.arange(48 * 16, dtype="float32")).reshape(48, 4, 4, 1)
Y = np.arange(48) % 3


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


if __name__ == "__main__":
    editor, at_checkpoint = trained()
    path = Path(__file__).with_name(f"version{VERSION}_{keras.backend.backend()}.regraft")
    if path.exists():
        raise SystemExit(f"{path.name} is there already.")
    editor.save(path)
    expected = {"history": editor.history, "script": editor.script(), "at_checkpoint": at_checkpoint}
    expected |= {"predictions": editor.predict(X[:2]).tolist(), "trained_on": trained_on(editor)}
    path.with_suffix(".json").write_text(json.dumps(expected) + "\n", encoding="utf-8")
