"""The widget's kernel side, spoken to as the page would."""

import json
import re
from pathlib import Path

import keras
import pytest
from keras import layers
from models import same, steps, values

from regraft import EditError
from regraft.widget.messages import REQUESTS
from regraft.widget.palette import PALETTE


@pytest.fixture
def sent(editor, monkeypatch):
    messages = []
    # Without a kernel, older ipywidgets sends nothing.
    monkeypatch.setattr(type(editor.widget.comm), "kernel", "present", raising=False)
    monkeypatch.setattr(editor.widget, "_send", lambda message, buffers=None: messages.append(message))
    return messages


@pytest.fixture
def ask(editor, sent):
    def ask(content):
        editor.widget._handle_msg({"content": {"data": {"method": "custom", "content": content}}, "buffers": []})
        return [message["content"] for message in sent if message["method"] == "custom"][-1]["error"]

    return ask


def test_python_and_typescript_list_the_same_requests():
    source = (Path(__file__).parents[1] / "js/src/protocol.ts").read_text(encoding="utf-8")
    listed = {kind: re.findall(r"(\w+):", fields) for kind, fields in re.findall(r'\| \{ type: "(\w+)"(.*)\}', source)}
    assert listed == {kind: list(fields) for kind, fields in REQUESTS.items()}


def test_each_layer_in_the_palette_can_be_made():
    assert [type(getattr(layers, name)(**settings)).__name__ for name, settings in PALETTE.items()] == list(PALETTE)


def test_an_edit_is_one_message_of_strict_json(editor, sent):
    editor.insert(layers.ReLU(max_value=float("inf"), name="relu"), after="pixels")
    (message,) = sent
    assert {"config", "_details", "_curves"} <= set(json.loads(json.dumps(message, allow_nan=False))["state"])
    editor.remove("relu")
    assert editor.widget.config == editor.config


def test_assigning_the_widgets_config_is_an_edit(editor):
    config = editor.config
    del config["config"]["layers"][2]
    editor.widget.config = config
    assert "hidden_2" not in editor.layers
    with pytest.raises(EditError):
        editor.widget.config = {}
    assert editor.widget.config == editor.config


def test_the_page_gets_the_same_words_as_python(editor, ask):
    with pytest.raises(EditError) as refusal:
        editor.update("hidden_1", units=-3)
    assert ask({"id": "1", "type": "update", "name": "hidden_1", "settings": {"units": -3}}) == str(refusal.value)


@pytest.mark.parametrize(
    "message",
    [
        None,
        "undo",
        [],
        {},
        {"type": ["undo"]},
        {"type": "close"},
        {"type": "undo", "extra": 1},
        {"type": "remove"},
        {"type": "remove", "names": "hidden_1"},
        {"type": "remove", "names": ["hidden_1", {}]},
        {"type": "select", "names": [3]},
        {"type": "update", "name": "hidden_1", "settings": [1]},
        {"type": "insert", "class_name": "Lambda", "settings": {}, "after": "pixels", "before": None},
        {"type": "insert", "class_name": "Dense", "settings": {}, "after": "pixels", "before": None},
        {"type": "train", "epochs": True},
        {"type": "train", "epochs": -1},
    ],
    ids=str,
)
def test_a_malformed_message_changes_nothing(editor, ask, message):
    editor.freeze("out")
    config, model, weights = editor.config, editor.model, values(editor.model)
    assert re.match("Cannot|The page sent", ask(message))
    editor.wait()
    assert (editor.config, editor.selected, editor.history) == (config, (), {})
    assert editor.model is model and same(values(model), weights)


def test_traits_written_by_the_page_are_put_right(editor, sent):
    config = editor.config
    editor.widget.set_state({"config": {"layers": 1}, "_progress": "junk", "_esm": "junk", "other": 1})
    assert "Cannot assign the config" in sent[0]["content"]["error"]
    assert sent[1]["state"]["config"] == config == editor.config
    assert sent[1]["state"]["_progress"]["state"] == "idle"
    assert sent[1]["state"]["_esm"] != "junk"


def test_train_uses_the_last_fits_other_arguments_and_prints_nothing(editor, ask, capsys):
    epochs = []
    editor.fit(
        batch_size=64, verbose=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: epochs.append(n))]
    )
    capsys.readouterr()
    assert ask({"type": "train", "epochs": 3}) is None
    editor.wait()
    assert (epochs, steps(editor), capsys.readouterr().out) == ([0, 1, 2, 3], 8, "")
    assert len(editor.widget._curves["columns"]["loss"]) == 4
    assert editor.widget._progress["state"] == "idle"


def test_a_flood_of_logs_is_thinned_and_the_last_one_arrives(editor, sent):
    for number in range(300):
        editor.log(loss=number)
    with editor.widget._sending:
        timer = editor.widget._trailing
    if timer:
        timer.join()
    assert len(sent) < 100
    assert sent[-1]["state"]["_curves"]["columns"]["loss"] == list(range(300))
