"""A model's own attributes follow the edits of its graph."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array
from numpy.testing import assert_allclose

from regraft import EditError, Editor, FormatError

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")


class Tower(keras.Model):
    """A Functional model whose config is its constructor's arguments."""

    def __init__(self, depth=3, width=4, classes=3, **kwargs):
        head, noise = layers.Dense(classes, name="head"), layers.GaussianNoise(0.1, name="noise")
        blocks = [layers.Dense(width, "tanh", name=f"block_{at}") for at in range(depth)]
        self.by_role, self.blocks = {"last": head, "first": blocks[0]}, blocks
        x = noise(start := keras.Input((4,), name="x"))
        for block in blocks:
            x = block(x)
        norm = layers.LayerNormalization(name="norm")
        super().__init__(start, head(norm(x)), **kwargs)
        self.head, self.noise, self.norm = head, noise, norm
        self.depth, self.width, self.classes = depth, width, classes

    def get_config(self):
        return {"name": self.name, "depth": self.depth, "width": self.width, "classes": self.classes}

    def logits(self, x):
        for at in range(self.depth):
            x = self.blocks[at](x)
        return self._finish(x)

    def _finish(self, x):
        return self.head(self.norm(x))


def names(held):
    return [layer.name for layer in held]


def assert_methods_agree(model):
    assert_allclose(array(model.logits(X)), array(model(X)), atol=1e-6)


@pytest.mark.core
def test_a_list_and_its_count_lose_a_removed_layer_and_get_it_back_with_undo():
    editor = Editor(Tower())
    editor.remove("block_0")
    model = editor.model
    assert (names(model.blocks), list(model.by_role)) == (["block_1", "block_2"], ["last"])
    assert (model.depth, model.width, model.classes) == (2, 4, 3)
    assert_methods_agree(model)
    editor.undo()
    assert (names(editor.model.blocks), editor.model.depth) == (["block_0", "block_1", "block_2"], 3)


def test_undo_brings_back_what_followed_an_edit_and_keeps_what_was_set_by_hand_since():
    editor = Editor(Tower())
    editor.remove("block_1", "noise")
    editor.model.note = "mine"
    editor.undo()
    model = editor.model
    assert (names(model.blocks), model.noise.name) == (["block_0", "block_1", "block_2"], "noise")
    assert (model.depth, model.note) == (3, "mine")
    editor.redo()
    assert (names(editor.model.blocks), editor.model.depth, editor.model.note) == (["block_0", "block_2"], 2, "mine")


def test_a_list_gains_what_is_inserted_among_its_layers_and_follows_a_replacement():
    editor = Editor(Tower())
    editor.insert(layers.Dense(4, "relu", name="front"), before="block_0")
    editor.insert(layers.ELU(name="between"), after="block_1")
    editor.insert(layers.Dense(4, "relu", name="back"), after="block_2")
    editor.replace("block_0", layers.Dense(4, "sigmoid", name="other"))
    assert names(editor.model.blocks) == ["front", "other", "block_1", "between", "block_2", "back"]
    assert editor.model.by_role["first"] is editor.model.get_layer("other")
    assert_methods_agree(editor.model)
    editor.insert(layers.Dense(4, "relu", name="elsewhere"), after="norm")
    assert "elsewhere" not in names(editor.model.blocks)


def test_a_size_follows_once_all_the_layers_that_were_given_it_agree():
    editor = Editor(Tower(depth=2, classes=2))
    editor.update("head", units=5)
    editor.update("block_0", units=6)
    assert (editor.model.depth, editor.model.width, editor.model.classes) == (2, 4, 5)
    editor.update("block_1", units=6)
    assert (editor.model.depth, editor.model.width, editor.model.classes) == (2, 6, 5)


def test_a_layer_is_kept_from_going_only_by_a_method_that_reads_it():
    editor = Editor(Tower())
    editor.remove("noise")
    assert editor.model.noise is None
    line = r'"norm" is needed by Tower._finish, line \d+ of test_attribute_following.py: `return self.head\(self.norm'
    with pytest.raises(EditError, match=line):
        editor.remove("norm")
    assert "norm" in editor.layers


def test_the_weights_are_listed_in_the_order_that_the_constructor_gives():
    editor = Editor(Tower())
    editor.remove("block_1")
    (stock := Tower(depth=2)).set_weights(editor.model.get_weights())
    assert_allclose(array(stock(X)), editor.predict(X), atol=1e-6)


@pytest.mark.core
def test_a_model_that_its_constructor_can_make_is_saved_as_its_class(tmp_path):
    editor = Editor(Tower())
    editor.remove("block_1")
    editor.update("head", units=2)
    editor.export(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras", custom_objects={"Tower": Tower})
    assert (type(loaded), loaded.depth, loaded.width, loaded.classes) == (Tower, 2, 4, 2)
    assert_allclose(array(loaded(X)), editor.predict(X), atol=1e-6)


def test_a_model_that_its_constructor_cannot_make_is_saved_as_a_plain_one_with_its_optimizer(tmp_path):
    (tower := Tower()).compile("adam", "mse")
    editor = Editor(tower, (X, X[:, :3]))
    editor.remove("noise")
    editor.update("block_1", activation="relu")
    editor.fit(verbose=0)
    with pytest.raises(EditError, match='it would not make "block_1"'):
        editor.model.get_config()
    editor.model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    for model in (loaded, editor.model):
        model.train_on_batch(X, X[:, :3])
    assert_allclose(array(loaded(X)), array(editor.model(X)), atol=1e-6)


def test_a_model_with_a_call_of_its_own_is_not_saved_without_it(tmp_path):
    class Doubled(Tower):
        def call(self, x):
            return 2 * super().call(x)

    editor = Editor(Doubled())
    editor.update("block_1", activation="relu")
    with pytest.raises(FormatError, match=r"a plain model would lack its call\(\)"):
        editor.export(tmp_path / "a.keras")
