"""Most of what regraft does, on small models. As a script it runs on a moved Keras, and writes what it found."""

import sys
import warnings
from pathlib import Path

if __name__ == "__main__":
    import moving  # noqa: F401

import keras
import numpy as np
import pytest
import zoo
from keras import layers
from models import LOSS, array, values
from page import Page

import regraft
from regraft.insight.lens import Lens

X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")
Y = np.arange(16) % 3


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 2

    def __getitem__(self, at):
        return X[8 * at : 8 * at + 8], Y[8 * at : 8 * at + 8]


def first_model():
    keras.utils.set_random_seed(0)
    parts = [zoo.dense(6, "a"), layers.BatchNormalization(name="norm"), zoo.dense(5, "b"), zoo.dense(5, "c")]
    model = keras.Sequential([keras.Input((4,), name="x"), *parts, zoo.dense(3, "out", "softmax")])
    optimizer = keras.optimizers.AdamW(0.01, weight_decay=0.5)
    optimizer.exclude_from_weight_decay([parts[0].kernel], ["bias"])
    zoo.scrambled(model).compile(optimizer, LOSS, metrics=["accuracy"], run_eagerly=True)
    return model


def state(editor):
    return [*values(editor.model), *map(array, editor.optimizer.variables)]


def tour(folder):
    """Yields the name of each stop, and arrays."""
    editor = regraft.Editor(first_model(), Batches(), (X, Y), seed=0)
    editor.fit(verbose=0, shuffle=False, class_weight={0: 2.0})
    yield "trained", (trained := state(editor))
    editor.checkpoint("trained")
    editor.update("a", units=8)
    yield "widened", [editor.predict(X), *state(editor)]
    editor.undo()
    assert all(np.array_equal(*pair) for pair in zip(trained, state(editor), strict=True))

    with pytest.MonkeyPatch.context() as patch:
        page = Page(editor, patch)
        assert page.ask("fitting", sources=["a"])
        assert editor.remove("b").refitted
        editor.freeze("norm")
        lens = Lens(editor._trainer)
        lens.health(["a"])
        editor.learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 10)
        editor.fit(verbose=0, shuffle=False)
        yield "repaired", [*state(editor), editor.history["val_loss"]]
        yield "gradients", [each["gradient_norm"] for each in lens.health(["a", "out"]).values()]
        page.ask("remove", names=["c"])
        assert "c" not in editor.layers

    editor.save(folder / "work.regraft")
    loaded = regraft.load(folder / "work.regraft", (X, Y))
    loaded.rewind("trained")
    assert all(np.array_equal(*pair) for pair in zip(trained, state(loaded), strict=True))
    loaded.undo()
    loaded.learning_rate = 0.02
    loaded.export(folder / "m.keras")
    yield "exported", state(regraft.Editor(folder / "m.keras"))
    twin = loaded.fork(reset=True)
    regraft.sync(loaded, twin, 0.25)
    yield "synced", values(twin.model)

    stored = regraft.load(Path(__file__).parents[1] / "stored" / "version1_tensorflow.regraft")
    yield "stored", state(stored)

    keras.utils.set_random_seed(0)
    shared = regraft.Editor(zoo.shared_with_nested(), (x := np.tile(X, 2)[:, :5], X), seed=0)
    shared.update("out", use_bias=False)
    shared.fit(verbose=0, shuffle=False)
    yield "shared layer, traced", [shared.predict(x), *state(shared)]

    keras.utils.set_random_seed(0)
    text = [layers.Embedding(9, 3, mask_zero=True), layers.Dense(4, name="a"), layers.GlobalAveragePooling1D()]
    words = np.random.default_rng(0).integers(0, 3, (16, 6))
    masked = regraft.Editor(zoo.chain((6,), *text, dtype="int32"), (words, X), seed=0)
    assert masked.remove("a").refitted
    yield "masked", [array(masked.model(words))]


def found_in(folder):
    return {f"{name} {at}": np.asarray(each) for name, arrays in tour(folder) for at, each in enumerate(arrays)}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        np.savez(folder / "found.npz", **found_in(folder))
    ours = [str(each.message) for each in caught if "regraft" in str(each.message)]
    (folder / "warnings.txt").write_text("\n".join(ours), encoding="utf-8")
