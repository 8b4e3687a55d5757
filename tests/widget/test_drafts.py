"""Wiring gestures, and the drafts that hold them until the graph is whole."""

import os
import random

import keras
import numpy as np
import pytest
from internals import before_each_edit_of_a_gesture
from keras import layers
from models import mlp, nested, residual, same, two_heads, values
from page import layers_on_screen, shown

from regraft import Editor

SEEDS = int(os.environ.get("REGRAFT_SEEDS", "8"))


def feeds(editor, name):
    return [tensor._keras_history[0].name for tensor in keras.tree.flatten(editor.model.get_layer(name).input)]


def test_a_draft_leaves_the_model_alone_and_then_applies_as_one_edit(editor, page):
    model = editor.model
    name = page.place("Dense", units=16)
    assert page.problems == {name: "Has no input"}
    page.ask("wire", source="hidden_1", target=name, how="also")
    assert page.problems == {name: "Nothing uses it"}
    assert editor.model is model and editor.last_report is None and shown(editor, "_selected") == [name]

    page.ask("wire", source=name, target="out", how="Concatenate")
    assert page.problems is None
    assert (feeds(editor, name), feeds(editor, "concatenate")) == (["hidden_1"], ["hidden_3", name])
    editor.undo()
    assert same(values(editor.model), values(model))


def test_a_wire_that_cuts_layers_off_waits_until_they_are_removed(editor, page):
    page.ask("wire", source="hidden_1", target="out", how="instead")
    assert page.problems == {"hidden_3": "Nothing uses it"}
    page.ask("remove", names=["hidden_2", "hidden_3"])
    assert editor.layers == ["pixels", "hidden_1", "out"]


def test_an_update_from_training_in_the_middle_of_a_gesture_still_has_the_draft(editor, page, monkeypatch):
    name, seen = page.place("Dense"), []
    before_each_edit_of_a_gesture(monkeypatch, lambda: (page.send("sync", awaited=[]), seen.append(page.problems)))
    page.ask("wire", source="hidden_1", target=name, how="also")
    assert seen == [{name: "Has no input"}] * 2  # The layer is placed again, and then wired.


def test_a_draft_that_follows_an_edit_makes_none_of_its_own(editor, page):
    page.place("Dense")
    heard = []
    editor.observe(heard.append, "config")
    with editor.batch():
        editor.update("hidden_2", units=5)
        page.send("sync", awaited=[])
        assert "dense" not in editor.layers and "dense" in layers_on_screen(editor)
    assert len(heard) == 1 and "Dense(" not in editor.script()
    assert layers_on_screen(editor)["hidden_2"]["settings"]["units"] == 5 and page.problems == {"dense": "Has no input"}


def test_a_refused_gesture_leaves_the_draft_as_it_was(editor, page):
    page.ask("unwire", source="hidden_1", target="hidden_2")
    draft = shown(editor, "_draft")
    assert "cycle" in page.refusal("wire", source="out", target="hidden_2", how="also")
    assert "already a layer" in page.refusal("rename", name="out", to="pixels")
    assert shown(editor, "_draft") == draft
    page.ask("undo")
    assert page.problems is None and editor.last_report is None


def test_a_draft_follows_an_edit_from_python_or_says_that_it_went(editor, page):
    name = page.place("Dense", source="hidden_2")
    editor.update("hidden_2", units=5)
    assert layers_on_screen(editor)[name]["weights"][0][:2] == ["kernel", [5, 64]] and name not in editor.layers
    editor.remove("hidden_2")
    assert page.problems is None
    assert 'no layer "hidden_2"' in shown(editor, "_drafting")["notice"]


def test_a_draft_keeps_what_can_still_be_made_after_an_edit_from_python(editor, page):
    page.place("Dense", source="hidden_2")
    name = page.place("Dropout", source="hidden_1")
    editor.remove("hidden_2")
    assert page.problems == {name: "Nothing uses it"}
    assert 'no layer "hidden_2"' in shown(editor, "_drafting")["notice"]


def test_redo_goes_back_through_edits_and_drafts_in_the_order_that_undo_came(editor, page):
    editor.rename("out", "digit")
    editor.remove("hidden_2")
    editor.undo()
    page.ask("unwire", source="hidden_1", target="hidden_2")
    assert "nothing in the draft" in page.refusal("redo")
    name, whole = page.place("Dense"), editor.layers
    states = [(editor.layers, page.problems)]
    for _ in range(3):
        page.ask("undo")
        states.append((editor.layers, page.problems))
    assert name in states[0][1] and states[2] == (whole, None) and "out" in states[3][0]
    for state in states[-2::-1]:
        page.ask("redo")
        assert (editor.layers, page.problems) == state


def test_an_edit_after_a_draft_was_undone_is_what_redo_brings_back(editor, page):
    page.ask("unwire", source="hidden_1", target="hidden_2")
    page.ask("undo")
    editor.remove("hidden_3")
    assert "nothing to redo" in page.refusal("redo")
    page.ask("undo")
    page.ask("redo")
    assert "hidden_3" not in editor.layers and page.problems is None


def test_only_a_gesture_that_would_reach_the_model_has_a_preview(editor, page):
    cut = {"source": "hidden_1", "target": "hidden_2"}
    assert page.ask("preview", gesture={"type": "unwire", **cut}) is None
    page.ask("wire", source="hidden_1", target="out", how="instead")
    draft = shown(editor, "_draft")
    assert page.ask("preview", gesture={"type": "remove", "names": ["hidden_3"]}) is None
    report = page.ask("preview", gesture={"type": "remove", "names": ["hidden_2", "hidden_3"]})
    assert shown(editor, "_draft") == draft and editor.last_report is None
    page.ask("remove", names=["hidden_2", "hidden_3"])
    assert report["dropped"] == list(editor.last_report.dropped) != []
    assert report["after"]["loss"] == pytest.approx(editor.evaluate()["loss"], rel=1e-4)


def test_no_file_is_written_that_would_lack_the_open_draft(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page.place("Dense")
    assert "a draft is open" in page.refusal("export", format="workspace", name="today")
    assert list(tmp_path.iterdir()) == []


def test_a_draft_that_python_has_mended_waits_for_apply(editor, page):
    editor.update("hidden_1", units=8)
    page.ask("wire", source="hidden_1", target="out", how="Add")
    assert list(page.problems) == ["add"]
    editor.update("hidden_1", units=16)
    assert page.problems == {} and "add" not in editor.layers
    page.ask("apply")
    assert feeds(editor, "add") == ["hidden_3", "hidden_1"]


def test_on_an_empty_canvas_the_last_layer_becomes_the_output(few, page_of):
    editor = Editor(data=([few[0][:, :8], few[0][:, 8:]], few[1]))
    page = page_of(editor)
    merge = page.place("Concatenate", source="input_1")
    head = page.place("Dense", source=merge, units=10)
    page.ask("wire", source="input_2", target=merge, how="also")
    assert editor.layers == ["input_1", "input_2", merge, head]
    assert editor.model.output_shape == (None, 10)


def test_outputs_are_moved_and_taken_away(page_of):
    editor = Editor(two_heads())
    page = page_of(editor)
    page.ask("output", name=page.place("Dense", source="ink", units=2), instead="ink")
    assert editor.model.output_shape == [(None, 10), (None, 2)]
    page.ask("unwire", source="digit", target=None)
    page.ask("remove", names=["digit"])
    assert editor.model.output_shape == (None, 2)


def test_wiring_works_inside_a_nested_model(page_of):
    editor = Editor(nested())
    page = page_of(editor)
    page.ask("wire", source="block/in", target="block/two", how="Add")
    assert editor.selected == ("block/add",)
    page.ask("unwire", source="block/in", target="block/add")
    assert page.problems == {"block/add": "Needs a second input"}


def test_a_duplicated_block_keeps_its_operations_and_call_arguments(page_of):
    start = keras.Input((4, 8), name="in")
    attended = layers.MultiHeadAttention(2, 4, name="attend")(start, start, use_causal_mask=True)
    editor = Editor(keras.Model(start, layers.Dense(1, name="out")(start + attended)))
    page_of(editor).ask("duplicate", names=editor.layers[1:3])
    assert editor.layers[3:] == [*editor.selected, "out"]
    x = np.random.default_rng(0).random((2, 4, 8), dtype="float32")
    later = x + (np.arange(4) == 3)[:, None]
    np.testing.assert_allclose(editor.predict(x)[:, :3], editor.predict(later)[:, :3], atol=1e-5)
    assert "attend_copy/query/kernel" in editor.last_report.new


def test_a_plain_block_is_duplicated_by_inserts(page_of):
    editor = Editor(residual())
    page_of(editor).ask("duplicate", names=["add", "a", "b"])
    assert [feeds(editor, name) for name in ("a_copy", "add_copy", "out")] == [["add"], ["add", "b_copy"], ["add_copy"]]
    assert editor.script().count("editor.insert(") == 3


@pytest.mark.parametrize(
    "minus", [lambda a, b: layers.Subtract()([a, b]), lambda a, b: a - b], ids=["layer", "operation"]
)
@pytest.mark.parametrize("source", ["a", "c"])
def test_a_wire_takes_the_place_of_the_one_that_was_cut(minus, source, page_of):
    start = keras.Input((2,), name="in")
    a, b, c = (layers.Rescaling(scale, name=name)(start) for name, scale in {"a": 5, "b": 3, "c": 10}.items())
    editor = Editor(keras.Model(start, [minus(a, b), a, c]))
    page, merge = page_of(editor), editor.model.output[0]._keras_history[0].name
    page.ask("unwire", source="a", target=merge)
    assert page.problems == {merge: "Needs a second input"}
    page.ask("wire", source=source, target=merge, how="also")
    assert page.problems is None
    assert editor.predict(np.ones((1, 2)))[0][0, 0] == {"a": 2, "c": 7}[source]
    assert (editor.last_report is None) == (source == "a")


def test_half_a_block_cannot_be_duplicated(page_of):
    assert "one way in and one way out" in page_of(Editor(residual())).refusal("duplicate", names=["b", "add"])


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_gestures_are_done_drafted_or_refused_and_the_script_repeats_them(seed, few, page_of):
    def opened():
        keras.utils.set_random_seed(0)
        make = [lambda: mlp(optimizer=None), residual, nested, lambda: None][seed % 4]
        return Editor(make(), few, seed=seed)

    editor, choose = opened(), random.Random(seed).choice
    page = page_of(editor)
    for _ in range(40):
        paths = list(layers_on_screen(editor))
        one, other = choose(paths), choose(paths)
        new = {"class_name": choose(["Dense", "Dense", "Add", "Dropout", "InputLayer"]), "settings": {}}
        kind, fields = choose(
            [
                ("insert", {**new, "after": one, "before": choose([None, other])}),
                ("place", {**new, "source": choose([None, one])}),
                ("replace", {**new, "name": one}),
                ("wire", {"source": one, "target": other, "how": choose(["also", "instead", "Add", "Concatenate"])}),
                ("unwire", {"source": one, "target": choose([None, other])}),
                ("output", {"name": one, "instead": choose([None, other])}),
                ("update", {"name": one, "settings": {"units": choose([10, 16])}}),
                *((kind, {"names": [one]}) for kind in ("remove", "remove", "duplicate", "reset")),
                *((kind, {}) for kind in ("undo", "redo", "discard", "discard")),
            ]
        )
        config, draft = editor.config, shown(editor, "_draft")
        if refusal := page.refusal(kind, **fields):
            assert refusal.startswith("Cannot"), (kind, fields)
            assert (editor.config, shown(editor, "_draft")) == (config, draft)
        elif page.problems is not None:
            assert editor.config == config
    again = opened()
    exec(editor.script(), {"editor": again})
    assert again.config["config"]["layers"] == editor.config["config"]["layers"]
    assert len(editor.layers) == 1 or same(values(again.model), values(editor.model))
