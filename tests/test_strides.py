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
