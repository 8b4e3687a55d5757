"""Editing and training under `tf.distribute`, on logical devices and on two local workers."""

import socket

import apart
import keras
import numpy as np
import pytest
from models import mlp
from numpy.testing import assert_allclose, assert_array_equal

from regraft import Editor

pytestmark = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="strategies are TensorFlow's")


@apart.slow
def test_under_a_mirrored_strategy():
    apart.assert_cases_pass("mirrored.py")


def free_ports():
    with socket.create_server(("localhost", 0)) as one, socket.create_server(("localhost", 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


def test_a_script_replayed_on_two_workers_gives_both_the_recorded_weights(few, tmp_path):
    editor = Editor(mlp(optimizer="sgd"), few, few, seed=0)
    editor.remove("hidden_2")
    editor.update("hidden_1", units=20)
    editor.fit(verbose=0)
    editor.insert(keras.layers.Dense(12, name="new"), before="out")
    editor.learning_rate = 0.05
    editor.fit(epochs=2, verbose=0)
    (tmp_path / "script.py").write_text(editor.script(), "utf-8")
    np.savez(tmp_path / "data.npz", *few)

    ports = free_ports()
    workers = [apart.start("worker.py", tmp_path, index, *ports) for index in (0, 1)]
    apart.outputs_of(workers)

    chief, other = (dict(np.load(tmp_path / f"worker_{index}.npz")) for index in (0, 1))
    assert len([name for name in other if name.startswith("unseeded")]) > 20
    for name, value in other.items():
        assert_array_equal(value, chief[name], name)
    for at, weight in enumerate(editor.model.get_weights()):
        assert_allclose(chief[f"replayed {at}"], weight, atol=1e-4)
    for metric, values in editor.history.items():
        assert_allclose(chief[f"replayed {metric}"], values, rtol=1e-4)
    assert_allclose(chief["chief predictions"], chief["chief outputs"], atol=1e-6)
    assert_allclose(keras.saving.load_model(tmp_path / "chief.keras")(few[0][:5]), chief["chief outputs"], atol=1e-6)
