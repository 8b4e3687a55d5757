"""Finding what to cut and cutting it, from the page: units, colours, edits of many layers, and shrinking."""

import json
import threading

import keras
import numpy as np
import pytest
from blocks import PreNormBlock
from internals import undo_steps
from keras import layers
from models import mlp, nested, residual, same, state, values
from page import layers_on_screen, shown

from regraft import Editor

HALF = {"of": "params", "fraction": 0.5, "only": None, "multiple_of": 1, "preview": False}
HIDDEN = ["hidden_1", "hidden_2", "hidden_3"]


def widths(editor):
    return [editor.model.get_layer(name).units for name in HIDDEN]


def model_view(editor):
    return json.loads(shown(editor, "_model"))


def finished(page):
    """What is left to show of the task, once it has ended."""
    for thread in threading.enumerate():
        if thread.name == "regraft task":
            thread.join(120)
    return shown(page, "_task")


class Gate(layers.Layer):
    """Holds up a task's thread, until the test lets it go on."""

    reached, opened = threading.Event(), threading.Event()

    def call(self, x):
        if threading.current_thread().name == "regraft task":
            Gate.reached.set()
            assert Gate.opened.wait(60)
        return x

    def compute_output_shape(self, shape):
        return shape


@pytest.fixture
def gated(editor):
    editor.insert(Gate(name="gate"), after="pixels")
    Gate.reached.clear()
    Gate.opened.clear()
    yield editor
    Gate.opened.set()


def test_units_are_ranked_and_dead_ones_come_last(few, page_of):
    model = mlp()
    kernel, bias = model.get_layer("hidden_2").get_weights()
    model.get_layer("hidden_2").set_weights([kernel, np.where(np.arange(16) % 4, -1e3, bias + 5)])
    page = page_of(Editor(model, few))
    (width,) = page.ask("units", name="hidden_2")
    assert (width["setting"], width["size"], len(width["shares"])) == ("units", 16, 16)
    assert sum(width["shares"][:4]) == pytest.approx(1, abs=1e-3)
    assert page.ask("units", name="out") == []
    assert 'no layer "gone"' in page.refusal("units", name="gone")


def test_looking_at_units_widths_and_the_profile_does_not_change_how_training_goes(few, page_of):
    plain, watched = (Editor(mlp(), few, few, seed=0) for _ in range(2))
    page = page_of(watched)
    page.ask("units", name="hidden_1")
    page.ask("preview", gesture={"type": "update", "name": "hidden_1", "settings": {"units": 4}})
    page.ask("profile")
    page.ask("shrink", **HALF | {"preview": True})
    finished(page)
    for each in (plain, watched):
        each.update("hidden_2", units=20)
        each.fit(epochs=1, verbose=0)
    assert state(watched) == state(plain)


def test_the_preview_at_a_width_is_what_the_edit_then_gives(editor, page):
    gesture = {"type": "update", "name": "hidden_3", "settings": {"units": 6}}
    preview = page.ask("preview", gesture=gesture)
    assert preview["flops_before"] - preview["flops_after"] == 10 * (2 * 16 + 2 + 2 * 10)
    page.ask("update", name="hidden_3", settings={"units": 6})
    assert preview["after"]["loss"] == pytest.approx(editor.evaluate()["loss"], rel=1e-4)
    assert (
        shown(editor, "_edits")["flops"] == shown(editor, "_edits")["report"]["flops_after"] == preview["flops_after"]
    )


def test_the_graph_comes_with_the_widths_that_can_be_narrowed_and_the_ties():
    view = model_view(Editor(residual()))
    assert [(path, each["setting"], each["size"]) for path, (each,) in view["widths"]] == [
        (name, "units", 16) for name in ("stem", "a", "b")
    ]
    assert view["ties"] == [["stem", "b"]]
    wrapped = layers.Bidirectional(layers.GRU(3), name="both")
    text = keras.Sequential(
        [keras.Input((5,), dtype="int32"), layers.Embedding(9, 4, name="words"), wrapped, layers.Dense(2)]
    )
    found = {path: [each["setting"] for each in own] for path, own in model_view(Editor(text))["widths"]}
    assert found == {"words": ["output_dim"], "both": ["units"]}


def test_a_blocks_heads_and_units_are_ranked_too(page_of):
    keras.utils.set_random_seed(0)
    block = PreNormBlock(num_heads=3, ff_dim=12, name="block")
    model = keras.Sequential([keras.Input((5, 8)), block, layers.GlobalAveragePooling1D(), layers.Dense(1)])
    block.down.kernel.assign(np.where(np.arange(12)[:, None] % 3, 0, block.down.get_weights()[0]))
    x = np.random.default_rng(0).normal(size=(64, 5, 8)).astype("float32")
    found = {each["setting"]: each for each in page_of(Editor(model, (x, x[:, 0, 0]))).ask("units", name="block")}
    assert (len(found["num_heads"]["shares"]), len(found["ff_dim"]["shares"])) == (3, 12)
    assert sum(found["ff_dim"]["shares"][:4]) == pytest.approx(1, abs=1e-3)


def test_a_profile_is_outdated_by_training_and_gone_after_an_edit(editor, page):
    page.ask("profile")
    assert finished(page) is None
    profile = shown(editor, "_profile")
    assert list(profile["milliseconds"]) == [*HIDDEN, "out"] and not profile["outdated"]
    rise = editor.profile().rows["hidden_2"]["importance"]
    assert profile["importance"]["hidden_2"] == pytest.approx(rise, rel=1e-4)
    editor.fit(epochs=1, verbose=0)
    assert shown(editor, "_profile")["outdated"]
    editor.remove("hidden_2")
    assert shown(editor, "_profile") is None


def test_every_relu_becomes_gelu_in_one_step(editor, page):
    editor.insert(layers.ReLU(name="plain"), after="pixels")
    names = [path for path, each in layers_on_screen(editor).items() if each["settings"].get("activation") == "relu"]
    assert names == ["plain", *HIDDEN]
    page.ask("update", name=names, settings={"activation": "gelu"})
    assert [editor.model.get_layer(name).activation.__name__ for name in names] == ["gelu"] * 4
    assert len(undo_steps(editor)[0]) == 2


def test_a_layer_is_added_after_each_or_takes_the_place_of_each_in_one_step(page_of):
    editor = Editor(nested())
    page, before = page_of(editor), editor.layers
    page.ask("insert", class_name="Dropout", settings={"rate": 0.25}, after=["stem", "block/one"], before=None)
    added = [path for path in editor.layers if path not in before]
    assert [editor.layers[editor.layers.index(path) - 1] for path in added] == ["stem", "block/one"]
    assert list(editor.selected) == added
    page.ask("replace", class_name="GaussianNoise", settings={"stddev": 0.5}, name=added)
    assert [layers_on_screen(editor)[path]["type"] for path in added] == ["GaussianNoise"] * 2
    assert 'no layer "gone"' in page.refusal("update", name=["stem", "gone"], settings={"activation": "tanh"})
    editor.undo()
    editor.undo()
    assert editor.layers == before


@pytest.mark.core
def test_shrinking_is_previewed_and_then_made_in_one_step(editor, page):
    params = editor.model.count_params()
    page.ask("shrink", **HALF | {"preview": True})
    preview = finished(page)["preview"]
    assert widths(editor) == [16] * 3 and "loss" in preview["after"]
    page.ask("shrink", **HALF)
    assert finished(page) is None
    assert editor.model.count_params() == preview["params_after"] == pytest.approx(params / 2, abs=0.02 * params)
    assert len(undo_steps(editor)[0]) == 1


def test_some_layers_are_shrunk_or_scaled(editor, page):
    page.ask("shrink", **HALF | {"of": "flops", "fraction": 0.88, "only": ["hidden_2"], "multiple_of": 4})
    assert finished(page) is None and widths(editor) == [16, 8, 16]
    page.ask("shrink", **HALF | {"of": "widths", "fraction": 2})
    assert finished(page) is None and widths(editor) == [32, 16, 32]


def test_a_budget_that_cannot_be_met_shows_its_error_until_it_is_dismissed(editor, page):
    page.ask("shrink", **HALF | {"fraction": 0.001})
    assert finished(page)["error"].startswith("Cannot shrink")
    page.ask("cancel")
    assert (shown(page, "_task"), widths(editor)) == (None, [16] * 3)
    page.ask("unwire", source="hidden_1", target="hidden_2")
    assert "draft" in page.refusal("shrink", **HALF)


def test_the_page_is_answered_while_it_shrinks_and_cancel_changes_nothing(gated, page):
    weights, steps = values(gated.model), undo_steps(gated)
    page.ask("shrink", **HALF)
    assert Gate.reached.wait(60)
    page.watch(paths=HIDDEN)
    page.ask("select", names=["hidden_1"])
    page.request("sync", awaited=[])
    assert shown(page, "_task")["state"] == "running"
    assert "press Cancel" in page.refusal("remove", names=["hidden_2"])
    page.ask("cancel")
    assert shown(page, "_task")["state"] == "cancelling"
    Gate.opened.set()
    assert finished(page) is None
    assert same(values(gated.model), weights) and undo_steps(gated) == steps
    assert list(page.insight("pictures")["weights"]) == HIDDEN


def test_a_profile_gives_way_to_an_edit(gated, page):
    page.ask("profile")
    assert Gate.reached.wait(60)
    threading.Timer(0.2, Gate.opened.set).start()
    page.ask("freeze", names=["hidden_2"])
    assert not gated.model.get_layer("hidden_2").trainable
    assert (finished(page), shown(page, "_profile")) == (None, None)


def test_any_number_of_checkpoints_are_compared_with_their_flops(editor, page):
    losses = []
    for units in (16, 8, 4):
        editor.update("hidden_3", units=units)
        editor.checkpoint(f"{units} units")
        losses.append(editor.evaluate()["loss"])
    found = page.ask("compare", names=["16 units", "8 units"])
    assert found["names"] == ["16 units", "8 units", "now"]
    assert list(-np.diff(found["flops"])) == [cut * (2 * 16 + 2 + 2 * 10) for cut in (8, 4)]
    assert [each["flops"] for each in shown(editor, "_checkpoints")] == found["flops"]
    assert dict(found["metrics"])["loss"] == pytest.approx(losses, rel=1e-4)


def test_train_learns_from_the_chosen_teacher_as_fit_does(few, editor, page):
    twin = Editor(mlp(), few, few, seed=0)
    for each in (editor, twin):
        each.checkpoint("before")
        each.update("hidden_1", units=4)
    page.ask("teacher", name="before")
    page.ask("train", epochs=1)
    editor.wait()
    twin.fit(epochs=1, verbose=0, teacher="before")
    assert same(values(editor.model), values(twin.model))
    assert "nothing" in page.refusal("teacher", name="nothing")
    page.ask("forget", name="before")
    assert shown(editor, "_teacher") is None
