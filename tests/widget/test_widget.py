"""The widget's kernel side, spoken to as the page would."""

import gc
import json
import re
import threading
import time
import weakref

import internals
import keras
import numpy as np
import pytest
from keras import layers
from keras.src.saving.serialization_lib import SafeModeScope
from keras.src.utils.python_utils import func_dump
from models import cnn, mlp, same, steps, two_heads, values
from page import shown

from regraft import EditError, Editor


@pytest.fixture
def sent(page):
    return page.sent


@pytest.fixture
def ask(page):
    return lambda content: page.reply(content)["error"]


def test_an_edit_is_one_message_of_strict_json(editor, sent):
    editor.insert(layers.ReLU(max_value=float("inf"), name="relu"), after="pixels")
    (message,) = sent
    assert {"config", "_model", "_edits", "_curves"} <= set(message["state"])
    assert json.loads(message["state"]["config"], parse_constant=pytest.fail) == editor.widget.config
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
        {"type": "insert", "class_name": "Dense", "settings": {"units": 0}, "after": "pixels", "before": None},
        {"type": "place", "class_name": "os.system", "settings": {}, "source": None},
        {"type": "place", "class_name": "Dense", "settings": {}, "source": "nothing"},
        {"type": "wire", "source": "out", "target": "hidden_1", "how": "Add"},
        {"type": "wire", "source": "hidden_1", "target": "pixels", "how": "also"},
        {"type": "unwire", "source": "pixels", "target": "out"},
        {"type": "unwire", "source": "out", "target": None},
        {"type": "output", "name": "nothing", "instead": None},
        {"type": "duplicate", "names": []},
        {"type": "preview", "gesture": {"type": "undo"}},
        {"type": "travel", "to": 7},
        {"type": "set", "name": "config", "value": "{}"},
        {"type": "set", "name": "optimizer", "value": "get"},
        {"type": "loss", "class_name": "Huber", "output": 3},
        {"type": "watch", "view": "one", "watch": {"paths": 1}},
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
    assert (editor.config, editor.selected, editor.history, shown(editor, "_draft")) == (config, (), {}, None)
    assert editor.model is model and same(values(model), weights)


@pytest.mark.parametrize("form", ["bytecode", "module"])
def test_a_config_from_the_page_never_runs_code(editor, page, tmp_path, monkeypatch, form):
    """Either would only make a file. Keras' own guard is off, as it is for anyone who has loaded a Lambda."""
    touch = f"open({str(tmp_path / 'touched')!r}, 'w').close()"
    (tmp_path / "page_canary.py").write_text(f"{touch}\ndef act(x): return x\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    hostile = {
        "bytecode": {"class_name": "__lambda__", "config": {"value": list(func_dump(eval(f"lambda x: {touch} or x")))}},
        "module": {"module": "page_canary", "class_name": "function", "config": "act", "registered_name": "act"},
    }[form]
    settings, before, config = {"units": 16, "activation": hostile}, editor.config, editor.config
    new = {"class_name": "Dense", "settings": settings}
    update = {"type": "update", "name": "hidden_1", "settings": settings}
    config["config"]["layers"][1]["config"]["activation"] = hostile
    with SafeModeScope(False):
        for message in [
            update,
            {"type": "preview", "gesture": update},
            {"type": "insert", **new, "after": "hidden_1", "before": None},
            {"type": "place", **new, "source": "hidden_1"},
            {"type": "replace", **new, "name": "hidden_1"},
        ]:
            assert page.reply(message)["error"].startswith("Cannot ")
        page.sent.clear()
        editor.widget.set_state({"config": config})
    assert page.sent[0]["content"]["error"].startswith("Cannot ")
    assert (editor.config, shown(editor, "_draft"), (tmp_path / "touched").exists()) == (before, None, False)


def test_traits_written_by_the_page_are_put_right(editor, sent):
    config = editor.config
    editor.widget.set_state({"config": {"layers": 1}, "_progress": "junk", "_esm": "junk", "other": 1})
    assert "Cannot assign the config" in sent[0]["content"]["error"]
    assert json.loads(sent[1]["state"]["config"]) == config == editor.config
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
    assert len(shown(editor, "_curves")["columns"]["loss"]) == 4
    assert shown(editor, "_progress")["state"] == "idle"


def test_a_flood_of_logs_is_thinned_and_the_last_one_arrives(editor, sent):
    for number in range(300):
        editor.log(loss=number)
    while not sent or len(sent[-1]["state"]["_curves"]["epochs"]) < 300:
        time.sleep(0.02)
    assert len(sent) < 100
    assert sent[-1]["state"]["_curves"]["columns"]["loss"] == list(range(300))


def test_a_long_history_is_thinned_and_keeps_its_last_epoch(editor):
    for number in range(1001):
        editor.log(loss=number)
    curves = shown(editor, "_curves")
    assert 200 < len(curves["epochs"]) <= 400 and curves["epochs"][-1] == 1001
    assert curves["columns"]["loss"] == [epoch - 1 for epoch in curves["epochs"]]


def test_a_long_history_keeps_its_spikes_and_a_metric_that_few_epochs_have(editor):
    for epoch in range(1, 600):
        editor.log(loss=9.0 if epoch == 302 else 1.0, **({} if epoch % 2 else {"val_loss": 2.0}))
    internals.update_the_page(editor)
    curves = shown(editor, "_curves")
    assert curves["columns"]["loss"][curves["epochs"].index(302)] == 9
    assert curves["columns"]["val_loss"].count(2) >= 40


@pytest.mark.parametrize(
    ("shape", "old", "new", "settings"),
    [
        ((4,), lambda: layers.Dense(3, "softmax", False), "Dense", {"activation": "softmax", "use_bias": False}),
        ((4,), lambda: layers.Dense(3), "Dense", {"units": 3, "activation": "linear"}),
        (
            (4,),
            lambda: layers.Dense(1, bias_initializer=keras.initializers.Constant(np.ones(1))),
            "Dense",
            {"units": 1},
        ),
        ((4,), layers.Identity, "Hashing", {"num_bins": 16}),
        ((4,), layers.Softmax, "Dense", {"activation": "softmax"}),
        ((4, 2), lambda: layers.LSTM(3, dropout=0.5), "GRU", {"units": 3, "dropout": 0.5, "return_sequences": False}),
        ((6, 6, 2), lambda: layers.Conv2D(3, 5), "SeparableConv2D", {"kernel_size": (5, 5), "padding": "valid"}),
        ((6, 2), lambda: layers.Dense(3, "tanh"), "Conv1D", {"activation": "tanh", "kernel_size": (3,)}),
        ((4,), layers.LayerNormalization, "BatchNormalization", {"axis": -1}),
    ],
)
def test_a_replacement_starts_from_the_settings_that_both_types_have(page_of, shape, old, new, settings):
    editor = Editor(keras.Sequential([keras.Input(shape), old()]))
    page_of(editor).ask("replace", class_name=new, settings={}, name=editor.layers[-1])
    config = editor.model.layers[-1].get_config()
    assert type(editor.model.layers[-1]).__name__ == new and {key: config[key] for key in settings} == settings


def test_a_chosen_optimizer_keeps_clipping_and_weight_decay(editor, page):
    editor.compile(optimizer=keras.optimizers.AdamW(0.5))
    page.ask("set", name="optimizer", value="SGD")
    assert editor.optimizer.weight_decay is None

    old = keras.optimizers.Adam(0.5, clipnorm=1e-12, weight_decay=0.25)
    old.exclude_from_weight_decay([editor.model.get_layer("out").kernel], ["bias"])
    editor.compile(optimizer=old)
    page.ask("set", name="optimizer", value="SGD")
    editor.model.set_weights([np.ones_like(each) for each in values(editor.model)])
    editor.fit(batch_size=128, verbose=0)
    assert [each.mean() for each in values(editor.model)] == pytest.approx([0.875, 1] * 3 + [1, 1])


def test_choosing_an_optimizer_does_not_drop_a_schedule(editor, page):
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.1, 10, 0.5)
    assert "schedule" in page.refusal("set", name="optimizer", value="SGD")
    assert shown(editor, "_progress")["scheduled"] and shown(editor, "_setup")["optimizer"] == "Adam"


def test_what_is_seen_of_the_rows_reaches_each_view_and_is_no_part_of_the_state(editor, page):
    state = editor.widget.get_state()
    for view in ("first", "second"):
        page.sent.clear()
        page.watch(view, mode="activations", paths=["pixels"], inside="pixels", outcome=0)
        (sights,) = (each["content"]["insights"] for each in page.sent if "insights" in each.get("content", ()))
        assert sights["activations"]["layers"]["pixels"]["width"] == 8 and len(sights["outcome"]["samples"]) == 12
        assert sights["inside"]["layers"]["pixels"]["activations"]["width"] == 8
    assert editor.widget.get_state() | {"_memory": {}} == state


def test_one_heads_loss_changes_and_the_rest_stays(few, page_of):
    editor = Editor(two_heads(), data=(few[0], [few[1], few[0].mean(1)]))
    page_of(editor).ask("loss", class_name="Huber", output=1)
    assert [loss["name"] for loss in shown(editor, "_setup")["losses"]] == [
        "sparse_categorical_crossentropy",
        "huber_loss",
    ]
    assert "digit_accuracy" in editor.fit(verbose=0)


def test_a_chosen_loss_knows_whether_it_gets_logits(editor, page):
    for activation in ("softmax", "linear"):
        editor.update("out", activation=activation)
        page.ask("loss", class_name="SparseCategoricalCrossentropy", output=0)
        assert editor.model.loss.get_config()["from_logits"] == (activation == "linear")


def test_a_loss_that_was_compiled_for_another_head_can_be_adapted(editor, page):
    before = editor.evaluate()["loss"]
    editor.update("out", activation="linear")
    assert shown(editor, "_setup")["hints"] == []
    editor.compile(loss="sparse_categorical_crossentropy")
    (hint,) = shown(editor, "_setup")["hints"]
    assert '"out" gives logits, but its loss takes probabilities' in hint["text"]
    page.reply(hint["request"])
    assert shown(editor, "_setup")["hints"] == []
    assert editor.evaluate()["loss"] == pytest.approx(before, rel=1e-4)


@pytest.mark.parametrize(
    ("classes", "units", "end"), [(10, 64, (10, "softmax")), (10, 10, (10, "softmax")), (2, 1, (1, "sigmoid"))]
)
def test_a_network_from_nothing_is_offered_the_end_that_its_labels_need(few, page_of, classes, units, end):
    editor = Editor(data=(few[0], few[1] % classes))
    editor.insert(layers.Dense(units, "relu"))
    page_of(editor).reply(shown(editor, "_setup")["hints"][0]["request"])
    last = editor.model.layers[-1].get_config()
    assert ((last["units"], last["activation"]), shown(editor, "_setup")["hints"]) == (end, [])
    assert len(editor.layers) == (2 if units == end[0] else 3)


def test_every_optimizer_on_offer_can_be_chosen(editor, page):
    for name in shown(editor, "_catalog")["optimizers"]:
        page.ask("set", name="optimizer", value=name)
        assert shown(editor, "_setup")["optimizer"] == name


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="the others do not fail on a bad index alike")
def test_an_error_inside_a_traced_step_is_given_without_its_stack(page_of):
    model = keras.Sequential([keras.Input((1,)), layers.Embedding(3, 2), layers.Flatten()])
    editor = Editor(model, (np.full((4, 1), 26), np.zeros((4, 2)) + 0.5))
    page_of(editor).ask("train", epochs=1)
    with pytest.raises(Exception, match="26"):
        editor.wait()
    assert shown(editor, "_progress")["error"].endswith("Error: indices[0,0] = 26 is not in [0, 3).")


def test_only_what_a_view_shows_is_looked_at(editor, page):
    page.watch(paths=["hidden_1"])
    page.watch("other", paths=["out"], inside="out")
    assert set(shown(editor, "_pictures")["weights"]) == {"hidden_1", "out"}
    assert not any("outcome" in each.get("content", {}).get("insights", {}) for each in page.sent)
    page.ask("watch", view="other", watch=None)
    inside, picture = page.insight("inside"), shown(editor, "_pictures")["weights"]["hidden_1"]
    editor.fit(verbose=0)
    assert page.insight("inside") == inside
    assert shown(editor, "_pictures")["weights"].keys() == {"hidden_1"}
    assert shown(editor, "_pictures")["weights"]["hidden_1"] != picture


@pytest.mark.parametrize("kind", ["arrays", "reshuffled"])
def test_watching_and_previews_leave_a_seeded_run_as_it_is(few, page_of, kind):
    def run(watched):
        data = (
            few
            if kind == "arrays"
            else pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(few).shuffle(128, seed=1).batch(32)
        )
        editor = Editor(cnn(), data, seed=0)
        if watched:
            page = page_of(editor)
            page.watch(paths=editor.layers, inside="conv", outcome=0)
            page.ask("fitting", sources=["conv"])
            page.ask("preview", gesture={"type": "reset", "names": []})
            page.place("Dense")
            page.ask("discard")
        editor.reset()
        editor.fit(epochs=2, verbose=0)
        return values(editor.model)

    assert same(run(watched=True), run(watched=False))


def test_an_update_never_waits_for_a_turn(editor, page):
    page.watch(paths=["out"], outcome=0)
    update = threading.Thread(target=internals.work_out_every_trait_again, args=[editor])
    with editor.batch():
        update.start()
        update.join(60)
        assert not update.is_alive()


def test_closing_frees_what_the_widget_has_looked_at(few, page_of):
    editor = Editor(mlp(), few)
    page = page_of(editor)
    page.watch(paths=editor.layers, inside="out", outcome=0)
    page.place("Dense", source="hidden_1")
    editor.fit(verbose=0)
    kernel = weakref.ref(editor.model.get_layer("out").kernel)
    editor.close()
    gc.collect()
    assert kernel() is None


def test_a_table_stands_in_where_widgets_do_not_render(editor):
    bundle, _ = editor._repr_mimebundle_()
    assert "application/vnd.jupyter.widget-view+json" in bundle
    assert "hidden_2" in bundle["text/html"] and "hidden_2" in bundle["text/plain"]
