"""What the page is answered while a step, a picture or a preview holds the editor's lock."""

import threading
from contextlib import contextmanager

import internals
import keras
import pytest
from keras import layers
from page import Mirror, layers_on_screen, shown, until

from regraft import Editor


class Gate(keras.Layer):
    """Holds up the next thread of that name which runs it. `calls` has the layers that such threads have run."""

    thread, calls = "", []
    reached, opened = threading.Event(), threading.Event()

    def call(self, x):
        if Gate.thread and threading.current_thread().name.startswith(Gate.thread):
            Gate.calls.append(self.name)
            Gate.reached.set()
            assert Gate.opened.wait(60)
        return x

    def compute_output_shape(self, shape):
        return shape


@contextmanager
def held_up(thread, start):
    Gate.thread, Gate.calls, Gate.reached, Gate.opened = thread, [], threading.Event(), threading.Event()
    try:
        started = start()
        assert Gate.reached.wait(60)
        yield started
    finally:
        Gate.thread = ""
        Gate.opened.set()


@pytest.fixture
def editor(few):
    parts = [Gate(name="early"), layers.Dense(8, "relu", name="a"), Gate(name="late"), layers.Dense(8, name="b")]
    model = keras.Sequential([keras.Input((64,), name="x"), *parts, layers.Dense(10, "softmax", name="out")])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    with Editor(model, few, seed=0) as editor:
        yield editor


def in_a_step(editor):
    return held_up("regraft", lambda: editor.fit(epochs=10**6, background=True))


@pytest.mark.core
def test_during_a_step_reading_and_stop_overtake_the_edits_which_then_land_in_order(editor, page):
    mirror = Mirror(page)
    with in_a_step(editor):
        seen = page.send(
            "watch", view="one", watch={"mode": "weights", "paths": ["a"], "inside": "a", "row": 0, "outcome": 0}
        )
        edits = [page.send("rename", name="b", to="c"), page.send("duplicate", names=["c"]), page.send("undo")]
        for kind, fields in [
            ("select", {"names": ["a"]}),
            ("fields", {"family": "layers", "class_name": "Dense"}),
            ("fitting", {"sources": ["a"]}),
            ("script", {}),
            ("sync", {"awaited": []}),
            ("stop", {}),
        ]:
            assert page.send(kind, **fields)()["error"] is None
        assert mirror["_selected"] == ["a"] and mirror["_progress"]["stopping"]
        assert [each() for each in (seen, *edits)] == [None] * 4 and "b" in layers_on_screen(editor)
    page.settle()
    editor.wait()
    assert [each()["error"] for each in (seen, *edits)] == [None] * 4
    assert editor.layers == ["x", "early", "a", "late", "c", "out"]
    assert editor.selected == ("a",)  # The click came after the edits, which would have selected their own layers.
    assert list(mirror["_pictures"]["weights"]) == ["a"]


def test_stop_also_ends_a_run_that_was_asked_for_before_it(editor, page):
    with in_a_step(editor):
        page.send("checkpoint", name="here"), page.send("rewind", name="here"), page.send("train", epochs=10**6)
        page.send("stop")
    page.settle()
    until(lambda: shown(editor, "_progress")["state"] == "idle")


def test_a_sync_tells_a_request_that_waits_from_one_that_was_lost_and_repeats_an_answer(editor, page):
    with in_a_step(editor):
        answer = page.send("remove", names=["nothing"])
        assert page.send("sync", awaited=["request 0", "lost"])()["result"] == ["lost"]
    page.settle()
    refusal = answer()
    page.sent.clear()
    assert page.ask("sync", awaited=["request 0"]) == []
    assert refusal["error"].startswith("Cannot remove") and {"method": "custom", "content": refusal} in page.sent


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("watch", {"view": "one", "watch": {"mode": "nothing", "paths": [], "inside": None, "row": 0, "outcome": 0}}),
        ("watch", {"view": "one", "watch": {"mode": "nothing", "paths": [], "inside": "b", "row": 0, "outcome": None}}),
        ("preview", {"gesture": {"type": "reset", "names": ["a"]}}),
        ("preview", {"gesture": {"type": "update", "name": "b", "settings": {"units": 4}}}),
        ("units", {"name": "b"}),
    ],
    ids=["predictions", "inside", "preview", "slider", "ranking"],
)
def test_what_runs_the_model_lets_a_click_by_and_gives_way_to_an_edit_at_the_next_layer(editor, page, kind, fields):
    ran = []
    editor.observe(lambda _: ran.extend(Gate.calls), "last_report")
    edit = threading.Thread(target=lambda: page.send("freeze", names=["a"]))
    with held_up("regraft questions", lambda: page.send(kind, **fields)) as answer:
        assert page.send("select", names=["a"])()["error"] is None and answer() is None
        edit.start()
        until(lambda: internals.waits_for_the_lock(editor, edit))
        Gate.opened.set()
        edit.join(60)
    page.settle()
    assert set(ran) == {"early"} and not editor.model.get_layer("a").trainable
    if kind == "watch":
        topic = "inside" if fields["watch"]["inside"] else "outcome"
        assert page.insight(topic)["version"] == shown(editor, "_setup")["version"]
        assert answer()["error"] is None and not page.insight(topic).get("reason")
    else:
        assert answer()["error"] == "The model was edited before this was worked out."


def test_a_preview_that_gave_way_is_worked_out_as_if_it_had_not(editor, page, few):
    gesture = {"type": "reset", "names": ["a"]}
    undisturbed = page.ask("preview", gesture=gesture)
    predicting = threading.Thread(target=editor.predict, args=[few[0]])
    with held_up("regraft questions", lambda: page.send("preview", gesture=gesture)) as answer:
        predicting.start()
        until(lambda: internals.waits_for_the_lock(editor, predicting))
    predicting.join(60)
    page.settle()
    assert answer()["result"] == undisturbed


def test_the_page_is_told_which_layers_undo_and_redo_would_change(editor):
    editor.freeze("a")
    editor.insert(layers.Dropout(0.5, name="new"), after="b")
    assert shown(editor, "_edits")["undo_changes"] == ["new", "out"]
    editor.undo()
    assert [shown(editor, "_edits")[key] for key in ("undo_changes", "redo_changes")] == [["a"], ["out"]]


def test_train_after_a_stop_that_still_waits_for_its_step_starts_a_new_run(editor, page):
    with in_a_step(editor):
        page.send("stop")
        train = page.send("train", epochs=2)
    assert until(train)["error"] is None
    editor.wait()
    assert len(editor.history["loss"]) >= 2
