"""An editor that starts with no model, and layers that are connected after they are inserted."""

import keras
import numpy as np
import pytest
from keras import layers
from models import keras_config

from regraft import EditError, Editor


def test_a_network_built_from_nothing_learns(digits):
    editor = Editor(data=digits[0], seed=0)
    assert editor.layers == ["input"]
    editor.insert(layers.Dense(64, "relu", name="hidden"))
    editor.insert(layers.Dense(10, "softmax", name="out"))
    assert editor.config == keras_config(editor.model)
    editor.learning_rate = 0.01
    assert editor.fit(epochs=3, verbose=0)["accuracy"][-1] > 0.9


def test_the_canvas_can_be_emptied_again_and_says_that_it_cannot_train(few):
    editor = Editor(data=few)
    editor.insert(layers.Dense(10, name="out"))
    for empty in (editor.undo, lambda: editor.remove("out")):
        empty()
        assert editor.layers == ["input"]
        for use in (editor.fit, lambda: editor.model, lambda: editor.predict(few[0])):
            with pytest.raises(EditError, match="no layers yet"):
                use()
        editor.redo() if empty == editor.undo else editor.undo()
    assert editor.predict(few[0][:3]).shape == (3, 10)


def test_with_no_data_an_input_comes_first(few):
    editor = Editor()
    assert editor.layers == []
    with pytest.raises(EditError, match="no input yet"):
        editor.insert(layers.Dense(3))
    editor.insert(keras.Input((5,), name="x"))
    editor.insert(layers.Dense(3, name="out"))
    assert editor.predict(np.ones((2, 5))).shape == (2, 3)

    later = Editor()
    later.data = few
    later.insert(keras.Input((64,), name="pixels"))
    assert later.layers == ["pixels"]


@pytest.mark.parametrize("keyed", [False, True])
def test_each_array_of_the_data_gets_an_input(few, keyed):
    x, y = few
    names = ["left", "right"] if keyed else ["input_1", "input_2"]
    parts = [x[:, :20], x[:, 20:]]
    editor = Editor(data=(dict(zip(names, parts, strict=True)) if keyed else parts, y))
    assert editor.layers == names
    editor.insert(layers.Concatenate(name="both"), inputs=names)
    editor.insert(layers.Dense(10, name="out"))
    assert editor.model.get_layer("out").kernel.shape == (64, 10)
    assert len(editor.fit(verbose=0)["loss"]) == 1


def test_a_loose_layer_is_connected_later_in_its_batch(editor):
    with editor.batch():
        editor.insert(layers.Add(name="skip"), inputs=[])
        editor.insert(layers.Dense(3, name="spare"), inputs=[])
        editor.connect("out", [])
        editor.connect("out", "skip")
        editor.connect("skip", ["hidden_1", "spare", "hidden_3"])
        editor.remove("spare")
    feeds = [tensor._keras_history[0].name for tensor in editor.model.get_layer("skip").input]
    assert feeds == ["hidden_1", "hidden_3"]


def test_a_layer_that_is_left_loose_is_refused(editor):
    config = editor.config
    with pytest.raises(EditError, match='"hidden_2" would have no input'):
        editor.connect("hidden_2", [])
    with pytest.raises(EditError, match="nothing would use its output"):
        editor.insert(layers.Dense(3), inputs=[])
    assert editor.config == config


def test_an_input_that_goes_idle_in_a_batch_and_is_used_again_stays_an_input():
    left, right = keras.Input((2,), name="left"), keras.Input((3,), name="right")
    editor = Editor(keras.Model([left, right], [layers.Dense(1, name="a")(left), layers.Dense(1, name="b")(right)]))
    x = [np.ones((1, 2)), np.ones((1, 3))]
    before = editor.predict(x)
    with editor.batch():
        editor.set_outputs("b")
        editor.set_outputs(["a", "b"])
    np.testing.assert_array_equal(editor.predict(x), before)
