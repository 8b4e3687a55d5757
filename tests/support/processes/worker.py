"""One of two workers: `worker.py folder index port port`. Each draws its own random numbers."""

import json
import os
import sys
from pathlib import Path

import internals
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from models import mlp

from regraft import EditError, Editor

folder, (index, *ports) = Path(sys.argv[1]), map(int, sys.argv[2:])
cluster = {"worker": [f"localhost:{port}" for port in ports]}
os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
strategy = tf.distribute.MultiWorkerMirroredStrategy()
x, y = np.load(folder / "data.npz").values()
found = {}


def keep(name, editor):
    variables = [*editor.model.variables, *editor.optimizer.variables]
    assert all(each.value.distribute_strategy is strategy for each in variables)
    found.update({f"{name} {at}": each.numpy() for at, each in enumerate(variables)})
    found.update({f"{name} {metric}": values for metric, values in editor.history.items()})


with strategy.scope():
    model = mlp(optimizer="sgd")
keras.utils.set_random_seed(100 + index)
editor = Editor(model, (x, y), (x, y), seed=0)
exec((folder / "script.py").read_text("utf-8"), {"editor": editor})
keep("replayed", editor)

# With no seed, with statistics, with a short last batch, and with clocks that disagree.
internals.set_seconds_between_rollback_points(30 * index)
with strategy.scope():
    parts = [layers.Dense(16, "relu", name="a"), layers.BatchNormalization(), layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((64,)), *parts, layers.Dense(16, "relu", name="b"), layers.Dense(10)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
editor = Editor(model, (x[:71], y[:71]))
editor.insert(layers.Dense(12, name="new"), after="a")
editor.model.get_layer("a").bias.assign(np.full(16, index / 100))  # As if they had rounded a repair apart.
with pytest.raises(EditError, match="several workers"):
    editor.fit(background=True)
editor.fit(verbose=0)
if index == 0:  # None of this may wait for the other worker.
    editor.save(folder / "chief.regraft")
    editor.export(folder / "chief.keras")
    assert internals.inspector_of(editor).outcome()["reason"] is None
    assert editor.widget is not None
    assert editor.memory().live_bytes
    assert editor.script()
    found["chief predictions"] = editor.predict(x[:5])
    found["chief outputs"] = editor.model(x[:5]).numpy()
found["unseeded loss"] = editor.evaluate((x, y))["loss"]
editor.data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(128).take(96).batch(32)
assert editor.remove("b").refitted
keep("unseeded", editor)
np.savez(folder / f"worker_{index}.npz", **found)
