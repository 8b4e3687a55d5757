"""The timeline, the control run and the export menu, spoken to as the page would."""

import json
import threading
import time
import weakref

import keras
import numpy as np
import pytest
from internals import control_of
from keras import layers
from models import mlp, same, steps, values
from page import shown

from regraft import Editor


def overlays(page):
    return {each["title"]: each for each in json.loads(shown(page, "_overlays"))}


def run_control(page, epochs=1):
    page.ask("control", epochs=epochs)
    control_of(page).wait()
    return control_of(page)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "notebooks").mkdir()
    monkeypatch.chdir(tmp_path / "notebooks")
    return tmp_path / "notebooks"


def test_the_timeline_lists_checkpoints_and_a_rewind_can_be_undone(editor, page):
    editor.fit(verbose=0)
    page.ask("checkpoint", name="first")
    first, params = values(editor.model), editor.model.count_params()
    editor.remove("hidden_2")
    history = editor.fit(verbose=0)
    listed, last = shown(page, "_checkpoints"), values(editor.model)
    assert [each["name"] for each in listed] == editor.checkpoints
    assert [each["automatic"] for each in listed] == [False, True]
    assert (listed[0]["epoch"], listed[0]["params"]) == (1, params)
    assert listed[0]["metric"] == ("val_accuracy", pytest.approx(history["val_accuracy"][0], rel=1e-5))
    assert [each["changed_since"] for each in listed] == [False, True]
    page.ask("rewind", name="first")
    assert same(values(editor.model), first) and shown(page, "_curves")["epochs"] == [1]
    page.ask("undo")
    assert same(values(editor.model), last) and shown(page, "_curves")["epochs"] == [1, 2]
    page.ask("forget", name="first")
    assert [each["automatic"] for each in shown(page, "_checkpoints")] == [True]


def test_a_checkpoints_curves_travel_once_and_only_when_it_is_overlaid(editor, page):
    editor.log(loss=0.123456)
    editor.log(loss=float("nan"))
    page.ask("sync", awaited=[])
    page.sent.clear()
    page.ask("checkpoint", name="a")
    assert "0.123456" not in json.dumps([each for each in page.sent if "_script" not in each.get("state", {})])
    page.ask("overlay", name="a", shown=True)
    assert overlays(page)["a"]["columns"] == {"loss": [0.123456, None]}
    page.sent.clear()
    editor.log(loss=3)
    page.ask("checkpoint", name=None)
    assert not any("_overlays" in message.get("state", {}) for message in page.sent)
    editor.checkpoint("a")
    assert overlays(page)["a"]["epochs"] == [1, 2, 3]
    editor.forget("a")
    editor.checkpoint("a")
    assert overlays(page) == {}


def test_the_gauge_follows_checkpoints(editor, page):
    page.watch()
    page.ask("checkpoint", name=None)
    page.ask("sync", awaited=[])
    assert shown(page, "_memory")["cached_bytes"] == 4 * editor.model.count_params()


def test_an_overlay_keeps_its_slot_and_a_seventh_is_refused(editor, page):
    for name in "abcdefg":
        editor.checkpoint(name)
    for name in "aabcdef":
        page.ask("overlay", name=name, shown=True)
    assert "Untick one" in page.refusal("overlay", name="g", shown=True)
    page.ask("overlay", name="b", shown=False)
    page.ask("overlay", name="g", shown=True)
    assert shown(page, "_overlaid") == list("agcdef")


def test_a_comparison_has_both_sides(editor, page):
    editor.checkpoint("start")
    before, params = editor.evaluate(), editor.model.count_params()
    editor.update("hidden_1", units=20)
    editor.insert(layers.ReLU(max_value=float("inf"), name="cap"), after="hidden_2")
    editor.rename("hidden_3", "last")
    found = page.ask("compare", names=["start"])
    assert (found["added"], found["removed"], found["renamed"]) == (["cap"], [], [["hidden_3", "last"]])
    assert found["changed"] == [["hidden_1", "units", 16, 20], ["last", "inputs", ["hidden_2"], ["cap"]]]
    assert found["params"] == [params, editor.model.count_params()]
    assert (dict(found["moved"])["hidden_1"], dict(found["moved"])["out"]) == ("other shapes", 0)
    losses = next(sides for name, sides in found["metrics"] if name.endswith("loss"))
    assert losses == pytest.approx([before["loss"], editor.evaluate()["loss"]], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("rewind", {"name": "nothing"}),
        ("forget", {"name": "nothing"}),
        ("overlay", {"name": "nothing", "shown": True}),
        ("compare", {"names": ["nothing"]}),
        ("compare", {"names": [None]}),
        ("compare", {"names": []}),
        ("control", {"epochs": 0}),
        ("export", {"format": "pickle", "name": "a"}),
        ("export", {"format": "keras", "name": " "}),
    ],
)
def test_a_request_for_what_is_not_there_is_refused(page, folder, kind, fields):
    assert page.refusal(kind, **fields).startswith("Cannot ")
    assert (shown(page, "_control"), overlays(page), list(folder.iterdir())) == (None, {}, [])


def test_a_control_trains_all_layers_from_scratch_as_the_editor_was_trained(editor, page):
    heard = []
    editor.freeze("hidden_1")
    listen = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: heard.append(epoch))
    history = editor.fit(epochs=3, batch_size=64, verbose=0, callbacks=[listen])
    weights, script, checkpoints = values(editor.model), editor.script(), editor.checkpoints
    control = run_control(page, epochs=9)
    assert steps(control) == 3 * 128 // 64
    assert control.model.non_trainable_weights == [] and not editor.model.get_layer("hidden_1").trainable
    assert not np.allclose(values(control.model)[0], weights[0], atol=0.05)
    assert same(values(editor.model), weights)
    assert (editor.history, editor.script(), editor.checkpoints, heard) == (history, script, checkpoints, [0, 1, 2])
    assert control.checkpoints == []
    on_page = shown(page, "_control")
    assert (on_page["state"], on_page["reached"], on_page["epochs"], on_page["error"]) == ("idle", 3, 3, None)
    assert '"hidden_1"' in on_page["notes"][0] and "callbacks" in on_page["notes"][1]
    assert shown(page, "_control_curves")["columns"]["val_loss"] == pytest.approx(control.history["val_loss"], rel=1e-5)
    assert page.ask("compare", names=[None])["names"][0] == "control"
    editor.remove("hidden_2")
    assert "before your latest edits" in shown(page, "_control")["notes"][-1]


def test_a_control_has_the_rates_that_a_callback_gave_the_editor(editor, page):
    rates = [0.5, 0.125, 2**-20]
    editor.fit(epochs=3, verbose=0, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: rates[epoch])])
    assert run_control(page).history["learning_rate"] == rates


class Quarters(keras.utils.PyDataset):
    def __init__(self, data):
        super().__init__()
        self.data = data

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return tuple(part[32 * index : 32 * index + 32] for part in self.data)


def test_a_running_control_leaves_a_seeded_run_as_it_is_and_ends_with_the_editor(few, page_of):
    def run(controlled):
        with Editor(mlp(), few, few, seed=0) as editor:
            editor.insert(layers.Dropout(0.5), after="hidden_1")
            page = page_of(editor)
            if controlled:
                page.ask("control", epochs=10**6)
                control = control_of(page)  # Its run would stop with it.
                while not control.history:
                    assert shown(page, "_control")["state"] == "training"
                    time.sleep(0.01)
            editor.insert(layers.Dense(16), after="hidden_2")
            return editor.fit(epochs=3, verbose=0), values(editor.model)

    threads = set(threading.enumerate())
    (history, weights), (expected_history, expected_weights) = run(controlled=True), run(controlled=False)
    assert history == expected_history and same(weights, expected_weights)
    assert [each for each in threading.enumerate() if each.name == "regraft" and each not in threads] == []


def test_a_control_waits_while_the_editor_reads_their_data_set(few, page_of):
    with Editor(mlp(), Quarters(few)) as editor:
        page, seen = page_of(editor), []
        page.ask("control", epochs=10**6)
        control = control_of(page)
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: seen.append((shown(page, "_control")["state"], steps(control)))
        )
        editor.fit(epochs=3, verbose=0, callbacks=[note])
        assert set(seen) == {("paused", seen[0][1])}
        assert shown(page, "_control")["state"] == "training"


def test_a_control_can_be_stopped_and_removing_it_frees_it(page):
    page.ask("control", epochs=10**6)
    control = control_of(page)
    page.ask("control", epochs=1)
    page.ask("stop_control")
    control.wait()
    assert control_of(page).model is control.model
    assert (shown(page, "_control")["state"], shown(page, "_control")["epochs"]) == ("idle", 10**6)
    kernel = weakref.ref(control.model.get_layer("out").kernel)
    del control
    page.ask("remove_control")
    assert (kernel(), shown(page, "_control"), shown(page, "_control_curves")) == (None, None, None)


def test_a_control_that_fails_says_why_and_the_editor_does_not(few, page_of):
    x, y = few[0], few[0].mean(axis=1)
    editor = Editor(keras.Sequential([keras.Input((64,)), layers.Dense(1)]), (x * np.nan, y), (x, y))
    page = page_of(editor)
    with pytest.raises(FloatingPointError):
        run_control(page)
    assert "NaN" in shown(page, "_control")["error"] and shown(page, "_progress")["error"] is None


def test_a_control_takes_nothing_from_a_generator(few, page_of):
    editor = Editor(mlp(), ((few[0][start::4], few[1][start::4]) for start in range(4)))
    assert "Cannot run a control: the data comes from a generator" in page_of(editor).refusal("control", epochs=1)
    editor.fit(verbose=0)
    assert steps(editor) == 4
