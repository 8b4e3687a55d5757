"""Narrow 1x1 convolutions with a stride, whose gradient oneDNN gets wrong."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array

from regraft import Editor


@pytest.mark.parametrize(
    ("kind", "sides", "channels", "strides", "padding"),
    [
        (layers.Conv1D, (61,), 3, (3,), "causal"),
        (layers.Conv2D, (60, 60), 4, (2, 2), "same"),
        (layers.Conv2D, (31, 32), 12, (2, 1), "valid"),
        (layers.Conv3D, (9, 16, 16), 7, (2, 2, 2), "same"),
    ],
)
def test_it_predicts_as_keras_does_and_learns_from_the_true_gradient(kind, sides, channels, strides, padding):
    x = np.random.default_rng(0).normal(size=(8, *sides, channels)).astype("float32")
    convolution = kind(16, 1, strides, padding, use_bias=False)
    model = keras.Sequential([keras.Input(x.shape[1:]), convolution])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    predicted, kernel = model.predict(x, verbose=0), array(convolution.kernel).reshape(channels, 16)
    editor = Editor(model, (x, np.zeros_like(predicted)))
    assert np.array_equal(editor.model.predict(x, verbose=0), predicted)

    editor.fit(verbose=0)
    pixels = x[(slice(None), *(slice(None, None, each) for each in strides))].reshape(-1, channels)
    gradient = 2 * pixels.T @ (pixels @ kernel) / predicted.size
    np.testing.assert_allclose(editor.model.get_weights()[0].reshape(channels, 16), kernel - gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "sides", "settings"),
    [
        (layers.Conv1DTranspose, (31,), {"strides": 3}),
        (layers.Conv2DTranspose, (30, 30), {"strides": 2, "padding": "same"}),
        (layers.Conv2DTranspose, (15, 16), {"strides": (3, 2), "output_padding": (1, 0)}),
        (layers.Conv3DTranspose, (5, 8, 8), {"strides": 2}),
    ],
)
def test_a_transposed_one_does_too_and_asks_for_no_strided_convolution(kind, sides, settings, monkeypatch):
    x = np.random.default_rng(0).normal(size=(8, *sides, 32)).astype("float32")
    convolution = kind(3, 1, bias_initializer="ones", **settings)
    model = keras.Sequential([keras.Input(x.shape[1:]), convolution])
    model.compile(keras.optimizers.SGD(1.0), "mse")
    predicted, kernel = model.predict(x, verbose=0), array(convolution.kernel).reshape(3, 32)
    editor = Editor(model, (x, np.zeros_like(predicted)))
    monkeypatch.delattr(keras.src.ops, "conv_transpose")
    np.testing.assert_allclose(editor.predict(x), predicted, atol=1e-5)

    editor.fit(verbose=0)
    pixels = x.reshape(-1, 32)
    gradient = 2 * (pixels @ kernel.T + 1).T @ pixels / predicted.size
    np.testing.assert_allclose(editor.model.get_weights()[0].reshape(3, 32), kernel - gradient, atol=1e-5)


def test_a_convolutional_lstm_predicts_as_keras_does(tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 2, 15, 16, 3)).astype("float32")
    model = keras.Sequential([keras.Input(x.shape[1:]), layers.ConvLSTM2D(4, 1, strides=2)])
    editor = Editor(model)
    np.testing.assert_allclose(editor.predict(x), model.predict(x, verbose=0), atol=1e-6)
    editor.export(tmp_path / "a.keras")
