"""`regraft.load` against `keras.saving.load_model`, on the same compiled models with Adam's moments, in one run.

Run it with `python benchmarks/loading.py`. It fails if the target is missed.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
from timing import seconds

import regraft

MOST, ROUNDS = 1.2, 5


def mlp(width: int, depth: int) -> keras.Model:
    hidden = [keras.layers.Dense(width, activation="relu") for _ in range(depth)]
    return keras.Sequential([keras.Input((width,)), *hidden, keras.layers.Dense(10)])


def transformer() -> keras.Model:
    tokens = keras.Input((32,), dtype="int32")
    x = keras.layers.Embedding(5000, 128)(tokens)
    for _ in range(4):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 32)(x, x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(128)(keras.layers.Dense(512, "gelu")(x)))
    return keras.Model(tokens, keras.layers.Dense(10)(keras.layers.Bidirectional(keras.layers.LSTM(32))(x)))


MODELS: dict[str, Callable[[], keras.Model]] = {
    "small MLP": partial(mlp, 64, 3),
    "25M MLP": partial(mlp, 2048, 6),
    "transformer": transformer,
    "ResNet50": partial(keras.applications.ResNet50, weights=None),
    "DenseNet201": partial(keras.applications.DenseNet201, weights=None),
}


def ready(path: Path) -> object:
    """As far as `load_model` gets: the model is built, and so is its optimizer."""
    editor = regraft.load(path)
    return editor, editor.model, editor.optimizer


def main() -> None:
    print(f"Keras {keras.__version__} on {keras.backend.backend()}; the median of {ROUNDS}, in ms")
    worst = 0.0
    for name, make in MODELS.items():
        model = make()
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        with tempfile.TemporaryDirectory() as folder:
            theirs, ours = Path(folder, "model.keras"), Path(folder, "model.regraft")
            model.save(theirs)
            with regraft.Editor(model) as editor:
                editor.save(ours)
            loads = partial(keras.saving.load_model, theirs), partial(ready, ours)
            times = [[seconds(load) for load in loads] for _ in range(ROUNDS)]
        stock, own = (1000 * statistics.median(column) for column in zip(*times, strict=True))
        worst = max(worst, own / stock)
        print(f"{name:12} load_model {stock:6.0f}   regraft.load {own:6.0f}   ratio {own / stock:.2f}")
    if worst > MOST:
        sys.exit(f"The target, a ratio of {MOST} or less, was missed.")


if __name__ == "__main__":
    main()
