"""The user's process is theirs: its random numbers, and what Keras and Python are made of."""

import gc
import random

import keras
import numpy as np
import pytest
from keras import layers
from models import mlp, same, values

from regraft import Editor


class Noisy(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.mood = np.random.random() + random.random()

    def call(self, x):
        return x + 0 * np.random.random()


def drawn():
    return random.random(), np.random.random(), float(keras.ops.convert_to_numpy(keras.random.normal(())))


@pytest.mark.core
@pytest.mark.parametrize("seed", [None, 1])
def test_opening_and_editing_use_up_no_random_numbers(seed, few, tmp_path):
    model, new = mlp(), [layers.Dense(20, name="new"), Noisy(name="noisy"), layers.Dropout(0.1)]
    keras.utils.set_random_seed(5)
    expected = [drawn(), drawn()]
    keras.utils.set_random_seed(5)
    first, editor = drawn(), Editor(model, few, seed=seed)
    for layer in new:
        editor.insert(layer, after="hidden_1")
    editor.update("hidden_1", units=9)
    editor.preview.remove("hidden_2")
    editor.reset()
    editor.remove("noisy")
    editor.undo()
    editor.redo()
    editor.fork(reset=True).predict(few[0])
    editor.save(tmp_path / "a.regraft")
    editor.export(tmp_path / "a.keras")
    assert [first, drawn()] == expected


def test_with_no_seed_edits_follow_keras_seed_and_differ_from_each_other():
    editors, results = [Editor(mlp()) for _ in range(3)], []
    for editor, seed in zip(editors, (7, 7, None), strict=True):
        if seed:
            keras.utils.set_random_seed(seed)
        editor.reset()
        results.append(values(editor.model))
    assert same(results[0], results[1]) and not same(results[1], results[2])


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="it is about TensorFlow's own operations")
def test_many_edits_do_not_restart_tensorflow_s_random_numbers():
    import tensorflow as tf

    editor, numbers = Editor(mlp()), set()
    for _ in range(50):
        numbers.add(float(tf.random.uniform(())))
        editor.freeze("out")
    assert len(numbers) == 50


def test_the_widget_changes_nothing_in_keras_or_python(page, monkeypatch):
    monkeypatch.delattr(gc, "set_threshold")
    state = random.getstate()
    assert page.ask("fitting", sources=["hidden_1"])
    assert keras.src.random.seed_generator.python_random is random and random.getstate() == state
