"""An edit redoes only what it reaches, which must come to what the long way gives."""

import gc
import os
import random

import internals
import keras
import pytest
import zoo
from keras import layers
from models import array, keras_config, mlp, same, values
from test_random_edits import random_edit, random_model

from regraft import EditError, Editor


def test_layers_that_differ_only_in_name_stay_apart():
    def twins():
        return [layers.Dense(64, name=name) for name in "abc"] + [layers.Identity(name=name) for name in "de"]

    model = keras.Sequential([keras.Input((64,)), *twins()])
    editor = Editor(model)
    assert editor.config == keras_config(model) == keras_config(editor.model)
    again = [array(layer.kernel_initializer((3, 3))) for layer in editor.model.layers[:3]]
    editor.reset()
    for drawn in (again, values(editor.model)[::2]):
        assert len({each.tobytes() for each in drawn}) == 3


def edited(seed, after_each=lambda editor: None):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    pick = random.Random(seed).choice
    model = random_model(pick)
    editor, outcomes = Editor(model, pick([zoo.inputs_for(model, 32), None]), seed=seed), []
    for step in range(6):
        try:
            outcomes.append(repr(random_edit(editor, pick, step)))
        except EditError as error:
            outcomes.append(str(error))
        after_each(editor)
    return outcomes, values(editor.model)


@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("REGRAFT_SEEDS", 4))))
def test_random_edits_come_to_the_same_with_nothing_reused(seed, monkeypatch):
    def compare(editor):
        assert internals.shapes_and_channels(editor, afresh=True) == internals.shapes_and_channels(editor, afresh=False)

    reports, weights = edited(seed, compare)
    internals.let_repair_skip_no_layer(monkeypatch)
    plain_reports, plain_weights = edited(seed)
    assert reports == plain_reports and same(weights, plain_weights)


def test_an_edit_shares_what_it_does_not_reach_and_undo_holds_no_channel_layout():
    editor = Editor(mlp(optimizer=None))
    layout, node = internals.weak_reference_to_channel_layout(editor), internals.node_of(editor, "hidden_1")
    for units in (3, 4, 5):
        editor.update("out", units=units)
    gc.collect()
    assert layout() is None
    assert internals.node_of(editor, "hidden_1") is node
