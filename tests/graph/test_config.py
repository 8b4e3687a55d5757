import json

import keras
import pytest
from keras import layers
from models import keras_config, mlp, residual, two_heads

from regraft import EditError, Editor


def entries(config):
    return config["config"]["layers"]


def test_config_is_what_keras_writes_and_reading_gives_a_copy():
    model = mlp()
    editor = Editor(model)
    entries(editor.config).clear()
    assert editor.config == keras_config(model)


def test_change_then_assign_is_an_edit_that_can_be_undone(editor):
    start, config = editor.config, editor.config
    entries(config)[1]["config"]["units"] = 8
    editor.config = config
    assert editor.last_report.resized == ("hidden_1/kernel", "hidden_1/bias")
    assert editor.last_report.refitted == ("hidden_2/kernel", "hidden_2/bias")
    assert editor.config == keras_config(editor.model)
    editor.undo()
    assert editor.config == start


def test_a_short_hand_written_entry_is_filled_in(editor):
    config = editor.config
    entries(config).insert(2, {"class_name": "Dense", "config": {"units": 16}})
    editor.config = json.dumps(config)
    assert editor.last_report.new == ("dense/kernel", "dense/bias")
    assert editor.config == keras_config(editor.model)


@pytest.mark.parametrize(("make", "name"), [(mlp, "hidden_2"), (residual, "a"), (residual, "add"), (residual, "out")])
def test_deleting_an_entry_is_the_same_as_remove(make, name):
    model = make()
    assigned, removed = Editor(model), Editor(model)
    config = assigned.config
    entries(config)[:] = [entry for entry in entries(config) if entry["config"]["name"] != name]
    assigned.config = config
    assert assigned.last_report == removed.remove(name)
    assert assigned.config == removed.config


def test_a_layer_that_returns_regains_its_weights_and_an_inserted_namesake_does_not(editor):
    start, kernel = editor.config, editor.model.get_layer("hidden_2").kernel
    editor.remove("hidden_2")
    assert editor.insert(layers.Dense(16, name="hidden_2"), after="hidden_1").new == (
        "hidden_2/kernel",
        "hidden_2/bias",
    )
    editor.undo()
    editor.freeze("out")
    editor.config = start
    assert editor.model.get_layer("hidden_2").kernel is kernel
    assert editor.last_report.new == ()
    assert editor.memory().cached_bytes == (16 * 16 + 16) * 4  # Only "hidden_3" as the removal had refitted it.


def test_a_lambda_is_never_loaded_from_its_bytecode(editor):
    foreign = keras.Sequential([keras.Input((16,)), layers.Lambda(lambda x: x * 2, name="twice")])
    config = editor.config
    entries(config).insert(2, entries(keras_config(foreign))[1])
    with pytest.raises(EditError, match=r'"twice".*bytecode'):
        editor.config = config


def test_custom_objects_serve_a_config():
    class Double(keras.Layer):
        def call(self, x):
            return x * 2

    config = keras.Sequential([keras.Input((1,)), Double()]).to_json()
    with pytest.raises(EditError, match=r'no layer type "Double".*custom_objects'):
        Editor(config)
    assert Editor(config, custom_objects={"Double": Double}).predict([[4.0]]).tolist() == [[8.0]]


def test_a_reset_in_a_batch_is_not_cancelled_by_an_assignment(editor):
    editor.reset("out")
    with editor.batch():
        editor.reset("out")
        editor.config = editor.config
    assert editor.last_report.new == ("out/kernel", "out/bias")


def test_losses_find_their_outputs_after_one_goes_and_returns(few):
    editor = Editor(two_heads(), (few[0], {"digit": few[1], "ink": few[0].mean(1)}))
    loss = editor.evaluate(editor.data)["loss"]
    editor.rename("digit", "number")
    config = editor.config
    del config["config"]["output_layers"][1]
    editor.config = config
    editor.undo()
    assert editor.evaluate(editor.data)["loss"] == loss
