"""The data and the models of `retention.py` and `budget.py`."""

import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


class Data(NamedTuple):
    """Images with one channel and ten classes."""

    train: tuple[Any, Any]
    held_out: tuple[Any, Any]


def digits(seed: int) -> Data:
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(x))
    x, y = (x[order] / 16).astype("float32").reshape(-1, 8, 8, 1), y[order]
    return Data((x[:1400], y[:1400]), (x[1400:], y[1400:]))


def whole_fashion() -> Data:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's dataset-fashion-mnist or else through Keras."""

    def read(name: str, header: int) -> Any:
        return np.frombuffer(gzip.decompress((_DEBIAN_FASHION / f"{name}-ubyte.gz").read_bytes()), "uint8")[header:]

    if _DEBIAN_FASHION.exists():
        parts = [(read(f"{part}-images-idx3", 16), read(f"{part}-labels-idx1", 8)) for part in ("train", "t10k")]
    else:
        parts = keras.datasets.fashion_mnist.load_data()
    return Data(*(((images.reshape(-1, 28, 28, 1) / 255).astype("float32"), labels) for images, labels in parts))


def fashion(seed: int) -> Data:
    images, labels = whole_fashion().train
    rows = np.random.default_rng(seed).permutation(len(labels))[:12_000]
    x, y = images[rows], labels[rows]
    return Data((x[:10_000], y[:10_000]), (x[10_000:], y[10_000:]))


def residual_stages(blocks: int = 1) -> keras.Model:
    """For 28 by 28 pixels: three stages of 32, 64 and 128 filters, each of so many residual blocks."""

    def convolved(x: Any, filters: int, size: int, stride: int, name: str) -> Any:
        x = layers.Conv2D(filters, size, stride, "same", use_bias=False, name=name)(x)
        return layers.BatchNormalization(momentum=0.9, name=f"{name}_norm")(x)

    image = keras.Input((28, 28, 1))
    x = layers.MaxPooling2D()(layers.ReLU()(convolved(image, 32, 3, 1, "stem")))
    for stage, filters in enumerate((32, 64, 128), start=1):
        for block in range(1, blocks + 1):
            name, stride = f"block_{stage}_{block}", 2 if stage > 1 and block == 1 else 1
            y = convolved(layers.ReLU()(convolved(x, filters, 3, stride, f"{name}_a")), filters, 3, 1, f"{name}_b")
            x = layers.ReLU()(layers.Add()([convolved(x, filters, 1, stride, f"{name}_skip") if stride > 1 else x, y]))
    return keras.Model(image, _head()(layers.GlobalAveragePooling2D()(x)))


def mlp(shape: Sequence[int], activation: str = "relu") -> keras.Model:
    hidden = [layers.Dense(units, activation, name=f"dense_{units}") for units in (128, 64, 32)]
    return keras.Sequential([keras.Input(shape), layers.Flatten(), *hidden, _head()])


def cnn(shape: Sequence[int], padding: str = "same") -> keras.Model:
    """Three convolutions. The first has a stride on large images."""
    sizes = ((16, 2 if shape[0] > 8 else 1), (32, 1), (32, 1))
    convolutions = [
        layers.Conv2D(filters, 3, stride, padding, activation="relu", name=f"conv_{number}")
        for number, (filters, stride) in enumerate(sizes, start=1)
    ]
    return keras.Sequential([keras.Input(shape), *convolutions, layers.MaxPooling2D(2), layers.Flatten(), _head()])


def normalised_cnn(shape: Sequence[int]) -> keras.Model:
    x = inputs = keras.Input(shape)
    for number, filters in enumerate((16, 32, 32), start=1):
        x = _normalised(x, filters, str(number))
        x = layers.ReLU(name=f"relu_{number}")(x)
    return keras.Model(inputs, _head()(layers.Flatten()(layers.MaxPooling2D(2)(x))))


def resnet(shape: Sequence[int]) -> keras.Model:
    inputs = keras.Input(shape)
    x = layers.ReLU(name="relu_stem")(_normalised(inputs, 16, "stem"))
    for block in ("1", "2"):
        y = _normalised(layers.ReLU(name=f"relu_{block}a")(_normalised(x, 16, f"{block}a")), 16, f"{block}b")
        x = layers.ReLU(name=f"relu_{block}")(layers.Add(name=f"add_{block}")([x, y]))
    return keras.Model(inputs, _head()(layers.Flatten()(layers.AveragePooling2D(2)(x))))


def lstm(shape: Sequence[int]) -> keras.Model:
    """Reads an image row by row."""
    recurrent = [layers.LSTM(32, return_sequences=True, name="lstm_1"), layers.LSTM(32, name="lstm_2")]
    return keras.Sequential([keras.Input(shape), layers.Reshape(shape[:2]), *recurrent, _head()])


def transformer(shape: Sequence[int]) -> keras.Model:
    inputs = keras.Input(shape)
    x = layers.Dense(32, name="embed")(layers.Reshape(shape[:2])(inputs))
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 16, name="attention")(x, x)]))
    y = layers.Dense(32, name="project")(layers.Dense(64, "relu", name="expand")(x))
    x = layers.LayerNormalization()(layers.Add()([x, y]))
    return keras.Model(inputs, _head()(layers.Flatten()(x)))


def _normalised(x: Any, filters: int, name: str) -> Any:
    x = layers.Conv2D(filters, 3, padding="same", name=f"conv_{name}")(x)
    return layers.BatchNormalization(momentum=0.9, name=f"norm_{name}")(x)


def _head() -> keras.Layer:
    return layers.Dense(10, "softmax", name="out")
