"""Configs that are damaged, given as a dict or as text. `test_fuzzing.py` damages them at random."""

import json

import internals
import keras
import numpy as np
import pytest
from keras import layers

from regraft import EditError, Editor


@pytest.fixture(scope="module")
def editor():
    parts = [layers.Normalization(name="centre"), layers.Rescaling(2, name="scale"), layers.Dense(2, name="out")]
    return Editor(keras.Sequential([keras.Input((3,), name="x"), *parts], name="model"))


def changed(editor, place, **settings):
    config = editor.config
    config["config"]["layers"][place]["config"] |= settings
    return config


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"units": 10**400}, "a whole number of 1329 bits"),
        ({"activation": "\ud800"}, "not valid Unicode"),
        ({"activation": json.loads("[" * 600 + "]" * 600)}, "nested deeper than the limit"),
    ],
    ids=["number", "text", "depth"],
)
def test_what_no_config_can_hold_is_refused(editor, settings, cause):
    start, config = editor.config, changed(editor, 3, **settings)
    for source in (config, json.dumps(config)):
        with pytest.raises(EditError, match=cause):
            Editor(source)
        with pytest.raises(EditError, match=cause):
            editor.config = source
    assert editor.config == start


def test_an_input_has_one_output_in_a_nested_model_too():
    inner = keras.Model(start := keras.Input((3,), name="start"), layers.Dense(2)(start))
    config = Editor(keras.Sequential([keras.Input((3,)), inner])).config
    config["config"]["layers"][1]["config"]["input_layers"] = ["start", 0, 257]
    with pytest.raises(EditError, match='output 257 of the input "start", which has only output 0'):
        Editor(config)


def test_a_config_opens_within_the_limits_of_a_file(editor, monkeypatch):
    with pytest.raises(EditError, match=r'"centre" \(Normalization\) would fill more than'):
        Editor(changed(editor, 0, batch_shape=[None, 10**12]))
    internals.lower_a_limit(monkeypatch, "MAX_CALLS", 3)
    with pytest.raises(EditError, match="more layers than the limit"):
        Editor(json.dumps(editor.config))


def test_a_setting_that_fails_only_on_data_is_traced_to_its_layer(editor):
    opened, x = Editor(changed(editor, 2, offset={"x": 1})), np.ones((2, 3))
    with pytest.raises(EditError, match="Cannot predict: the model fails on this data, in a Rescaling"):
        opened.predict(x)
    with pytest.raises(EditError, match="Cannot evaluate: the model fails on this data, in a Rescaling"):
        opened.evaluate((x, x[:, :2] * 2.5))
    opened.update("scale", offset=0)
    assert opened.predict(x).shape == (2, 2)
