"""Looking leaves no trace, moves nothing large to the host, and keeps nothing alive."""

import gc
import math
import random
import weakref

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, mlp, same
from test_layer_views import stack

from regraft import Editor


def look(editor, view):
    """At everything. Each part must be there, since a look that fails disturbs nothing either."""
    paths = editor.layers
    assert view.thumbnails(paths)
    assert [each for path in paths for each in view.inside(path)["weights"]]
    assert list(view.activations(paths)) == paths
    assert view.health(paths)[paths[-1]]["gradient_norm"] > 0
    assert view.outcome()["confusion"]


class Noisy(keras.Layer):
    """Draws from every global generator when it is made and when it is called."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        random.random(), np.random.random()

    def call(self, x):
        random.random(), np.random.random()
        return x

    def compute_output_shape(self, shape):
        return shape


class Jittered(keras.utils.PyDataset):
    def __init__(self, x, y):
        super().__init__()
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x) // 32

    def __getitem__(self, index):
        rows = slice(32 * index, 32 * index + 32)
        return (self.x[rows] + np.random.normal(0, 0.1, (32, 64))).astype("float32"), self.y[rows]


def with_state():
    parts = [layers.Reshape((2, 32)), layers.SimpleRNN(8, stateful=True, dropout=0.2), layers.BatchNormalization()]
    parts += [layers.Dropout(0.3), layers.Dense(10, "softmax", activity_regularizer="l2")]
    return keras.Sequential([keras.Input(batch_shape=(32, 64)), *parts])


def with_user_code():
    return stack((64,), Noisy(), layers.Dropout(0.3), layers.Dense(10, "softmax"))


@pytest.mark.parametrize(("make", "wrap"), [(with_state, lambda x, y: (x, y)), (with_user_code, Jittered)])
def test_seeded_training_is_the_same_with_and_without_looking(few, make, wrap, view_of):
    def train(looking):
        keras.utils.set_random_seed(0)
        model = make()
        model.compile("adam", LOSS, metrics=["accuracy"])
        editor = Editor(model, wrap(*few))
        view = view_of(editor)
        glance = (lambda *_, **__: look(editor, view)) if looking else (lambda *_, **__: None)
        glance()
        editor.fit(epochs=2, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=glance)])
        state = [array(variable) for variable in (*editor.model.variables, *editor.optimizer.variables)]
        return state, (editor.history, random.random(), np.random.random(), array(keras.random.normal(())))

    (looked_at, its_rest), (left_alone, rest) = train(True), train(False)
    assert same(looked_at, left_alone)
    assert its_rest == rest


def test_nothing_large_reaches_the_host(monkeypatch, view_of):
    parts = [layers.Conv2D(64, 3, activation="relu"), layers.Conv2D(64, 3, strides=8), layers.Flatten()]
    model = stack((32, 32, 3), *parts, layers.Dense(64), layers.Dense(20_000, "softmax"))
    editor = Editor(model, (np.random.random((4, 32, 32, 3)), np.arange(4)))
    sizes, kind = [], type(keras.ops.zeros(1))

    def spy(original):
        return lambda tensor, *args, **kwargs: (
            sizes.append(math.prod(tensor.shape)) or original(tensor, *args, **kwargs)
        )

    monkeypatch.setattr(keras.ops, "convert_to_numpy", spy(keras.ops.convert_to_numpy))
    if keras.backend.backend() != "jax":
        for name in ("numpy", "__array__"):
            monkeypatch.setattr(kind, name, spy(getattr(kind, name)))
    look(editor, view_of(editor))
    assert 0 < max(sizes) <= 2**14


def test_replaced_data_and_forgotten_weights_are_freed(few, view_of):
    x = few[0].copy()
    editor = Editor(mlp(), (x, few[1]), cache_bytes=0)
    view = view_of(editor)
    for _ in range(5):
        look(editor, view)
    data, kernel = weakref.ref(x), weakref.ref(editor.model.get_layer("hidden_2").kernel)
    editor.data, x = few, None
    gc.collect()
    assert data() is None
    editor.remove("hidden_2")
    gc.collect()
    assert kernel() is None
