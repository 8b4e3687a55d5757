"""The kernel's side of `page.py`: its models, and the race between the editor and plain Keras."""

import sys
import time
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import layers

__all__ = ["Race", "chain", "residual_tower", "resnet_and_data"]
_SECONDS = 2


def chain(count: int) -> Any:
    return keras.Sequential([keras.Input((64,)), *(layers.Dense(64, "relu") for _ in range(count - 1))])


def resnet_and_data() -> tuple[Any, tuple[Any, Any]]:
    """ResNet50 for 32 px images, and more random ones than a benchmark gets through."""
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    model.compile("adam", "sparse_categorical_crossentropy")
    random = np.random.default_rng(0)
    return model, (random.random((8192, 32, 32, 3), dtype="float32"), random.integers(10, size=8192))


def residual_tower(count: int) -> Any:
    """Blocks of four layers and an Add."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 10 * count))  # Keras walks a model's graph by recursion.
    x = trunk = start = keras.Input((8,), name="input")
    for number in range(1, count):
        x = layers.Dense(8, name=f"dense_{number}")(x) if number % 5 else layers.Add(name=f"add_{number}")([trunk, x])
        trunk = trunk if number % 5 else x
    return keras.Model(start, x)


class Race:
    """The same model, data and validation under `editor.fit` and `model.fit`, turn about."""

    def __init__(self, name: str) -> None:
        first, rest, shape, rows = {
            "tiny": (layers.Dense(16, "relu", name="first"), [layers.Dense(16, "relu")], (2,), 2048),
            "mlp": (layers.Dense(512, "relu", name="first"), [layers.Dense(512, "relu")], (784,), 8192),
            "cnn": (
                layers.Conv2D(16, 3, activation="relu", name="first"),
                [layers.MaxPooling2D(), layers.Conv2D(32, 3, activation="relu"), layers.Flatten()],
                (28, 28, 1),
                4096,
            ),
        }[name]
        self.model = keras.Sequential([keras.Input(shape), first, *rest, layers.Dense(10, "softmax")])
        self.model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
        random = np.random.default_rng(0)
        self.data = random.random((rows, *shape), dtype="float32"), random.integers(10, size=rows)
        self.validation_data = tuple(part[:256] for part in self.data)
        self._steps, self._epochs = rows // 32, 1

    def warm_up(self, editor: Any) -> None:
        self.round(editor)
        self._epochs = max(1, round(_SECONDS * self.round(editor)[1] / self._steps))
        self.round(editor)

    def round(self, editor: Any) -> tuple[float, float]:
        """Steps a second: the editor's, and plain Keras'."""
        ours = self._rate(editor.fit)
        time.sleep(0.5)  # The page draws the last update.
        return ours, self._rate(partial(self.model.fit, *self.data, validation_data=self.validation_data))

    def _rate(self, fit: Any) -> float:
        """From the first epoch's start to the last one's end, which leaves out what Keras spends setting a fit up."""
        times: list[float] = []

        def note(epoch: int, logs: Any) -> None:
            times.append(time.perf_counter())

        fit(epochs=self._epochs, verbose=0, callbacks=[keras.callbacks.LambdaCallback(note, note)])
        return self._epochs * self._steps / (times[-1] - times[0])
