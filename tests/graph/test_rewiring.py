"""Edits of where tensors go: connections, branches, inputs and outputs."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, mlp, nested, residual, same, two_heads, values
from zoo import difference, inputs_for, outputs, resnet, says_changed, scrambled

from regraft import EditError, Editor

FORMS = ["list", "by name", "dict", "dict with keys of its own"]


def value_and_policy(form):
    """A game network, with its data. `form` is how its inputs, outputs, losses and labels are arranged."""
    decay = {"kernel_regularizer": keras.regularizers.L2(1e-3)}
    board, turn = keras.Input((4, 4), dtype="int32", name="board"), keras.Input((1,), name="turn")
    x = layers.Conv2D(6, 3, padding="same", name="conv", **decay)(layers.Embedding(3, 4, name="pieces")(board))
    x = layers.Flatten(name="flat")(layers.ReLU(name="relu")(layers.BatchNormalization(name="norm")(x)))
    v = layers.Dense(8, "relu", name="value_hidden", **decay)(layers.Concatenate(name="with_turn")([x, turn]))
    p = layers.Dense(8, "relu", name="policy_hidden", **decay)(x)
    heads = {"value": layers.Dense(1, "tanh", name="value")(v), "policy": layers.Dense(16, name="policy")(p)}
    random = np.random.default_rng(0)
    given = {"board": random.integers(0, 3, (64, 4, 4)), "turn": random.integers(0, 2, (64, 1)).astype("float32")}
    labels = {"value": random.uniform(-1, 1, (64, 1)).astype("float32"), "policy": random.integers(0, 16, 64)}

    own_keys = {"value": "worth", "policy": "move"} if form == FORMS[-1] else {}

    def arranged(by_name, as_dict=form != "list"):
        return {own_keys.get(name, name): item for name, item in by_name.items()} if as_dict else list(by_name.values())

    model = keras.Model(arranged({"board": board, "turn": turn}, "dict" in form), arranged(heads, "dict" in form))
    model.compile(
        "adam",
        arranged({"value": "mse", "policy": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}),
        arranged({"value": 0.25, "policy": 2.0}),
        arranged({"value": ["mae"], "policy": ["accuracy"]}),
    )
    return scrambled(model), (arranged(given), arranged(labels))


def loss_of(scores, head):
    return scores.get(f"{head}_loss") or scores[{"value": "worth_loss", "policy": "move_loss"}[head]]


def penalty(model):
    return sum(float(array(each)) for each in model.losses)


@pytest.mark.parametrize("form", FORMS)
def test_a_two_headed_network_keeps_its_losses_weights_and_metrics_through_edits(form):
    model, data = value_and_policy(form)
    editor = Editor(model, data, data, seed=0)
    start = editor.evaluate()
    assert start == pytest.approx(model.evaluate(*data, return_dict=True, verbose=0))
    editor.update("conv", filters=9)
    editor.insert(layers.Dense(8, "relu", name="deeper"), after="policy_hidden")
    assert editor.evaluate() == pytest.approx(
        {**start, "loss": 0.25 * loss_of(start, "value") + 2 * loss_of(start, "policy") + penalty(editor.model)},
        rel=1e-4,
    )
    assert len(editor.model.losses) == 3
    assert "conv/kernel" in editor.update("pieces", output_dim=2).refitted
    history = editor.fit(epochs=3, verbose=0)
    assert history["loss"][-1] < history["loss"][0]


@pytest.mark.parametrize("form", FORMS)
def test_removing_an_output_takes_its_branch_its_loss_and_its_input(form):
    model, data = value_and_policy(form)
    editor = Editor(model, data, data)
    start = editor.evaluate()
    report = editor.remove("value")
    assert set(report.dropped) == {"value/kernel", "value/bias", "value_hidden/kernel", "value_hidden/bias"}
    notes = " ".join(report.notes)
    assert all(word in notes for word in ('"value_hidden"', '"with_turn"', '"turn"'))
    assert '"value" is no longer an output, so its loss (mse)' in notes
    assert not report.refitted and not says_changed(report)
    assert editor.layers == ["board", "pieces", "conv", "norm", "relu", "flat", "policy_hidden", "policy"]
    assert editor.evaluate()["loss"] == pytest.approx(2 * loss_of(start, "policy") + penalty(editor.model), rel=1e-4)
    editor.undo()
    assert editor.evaluate() == start
    editor.redo()
    assert np.isfinite(editor.fit(verbose=0)["loss"]).all()


@pytest.mark.parametrize("form", FORMS)
def test_reordered_outputs_keep_their_losses_and_labels(form):
    model, data = value_and_policy(form)
    editor = Editor(model, data, data)
    start = editor.evaluate()
    editor.set_outputs(["policy", "value"])
    assert editor.evaluate() == pytest.approx(start)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_a_batch", [False, True])
def test_inputs_and_outputs_that_swap_names_keep_their_data_and_losses(form, in_a_batch):
    model, data = value_and_policy(form)
    editor = Editor(model, data, data)
    start = editor.evaluate()["loss"]
    with editor.batch() if in_a_batch else contextlib.nullcontext():
        for one, other in (("value", "policy"), ("board", "turn")):
            for old, new in ((one, "spare"), (other, one), ("spare", other)):
                editor.rename(old, new)
    assert editor.last_report.notes == ()
    assert editor.evaluate()["loss"] == pytest.approx(start)


@pytest.mark.parametrize(("old", "new"), [("LSTM", "GRU"), ("GRU", "LSTM")])
def test_recurrent_layers_of_another_type_keep_the_initial_state(old, new):
    source, target = keras.Input((4, 3), name="source"), keras.Input((4, 3), name="target")
    _, *state = getattr(layers, old)(5, return_state=True, name="encoder")(source)
    editor = Editor(keras.Model([source, target], getattr(layers, old)(5, name="decoder")(target, initial_state=state)))
    with pytest.raises(EditError, match="nothing would use its output"):
        editor.insert(layers.Dropout(0.1), after="encoder")
    with editor.batch():
        editor.replace("encoder", getattr(layers, new)(5, return_state=True))
        editor.replace("decoder", getattr(layers, new)(5))
    x, y = inputs_for(editor.model)
    _, *state = editor.model.get_layer("encoder")(x)
    assert difference(editor.predict([x, y]), array(editor.model.get_layer("decoder")(y, initial_state=state))) < 1e-5


def test_outputs_become_a_dict_with_keys_of_their_own():
    model, data = value_and_policy("list")
    model.compile("adam", model.loss, [0.25, 2.0])
    editor = Editor(model, data, data)
    start = editor.evaluate()
    editor.set_outputs({"move": "policy", "score": "value"})
    assert {key: each.shape for key, each in editor.predict(data[0]).items()} == {"move": (64, 16), "score": (64, 1)}
    assert editor.evaluate()["loss"] == pytest.approx(start["loss"])


def test_a_new_head_trains_once_it_has_labels(few):
    editor = Editor(mlp(), few)
    report = editor.insert(layers.Dense(1, name="ink"), inputs="hidden_2")
    assert editor.model.output_shape == [(None, 10), (None, 1)]
    assert not says_changed(report) and "no longer fits" in " ".join(report.notes)
    with pytest.raises(EditError, match='labels for "out", "ink"'):
        editor.fit(verbose=0)
    editor.data = few[0], {"out": few[1], "ink": few[0].mean(axis=1, keepdims=True)}
    history = editor.fit(epochs=3, verbose=0)
    assert history["ink_loss"][-1] < history["ink_loss"][0]
    assert "out_accuracy" in history


def test_an_output_that_takes_anothers_place_uses_labels_under_its_own_name(few):
    editor = Editor(mlp(optimizer=None), (few[0], {"hidden_3": np.full((128, 16), 0.5), "out": few[1]}))
    editor.set_outputs("hidden_3")
    assert editor.evaluate(editor.data)["loss"] == pytest.approx(np.mean((editor.predict(few[0]) - 0.5) ** 2), rel=1e-4)


def test_connect_skips_layers_and_refits_the_one_that_it_feeds(few):
    editor = Editor(mlp(), few)
    report = editor.connect("hidden_3", "hidden_1")
    assert editor.layers == ["pixels", "hidden_1", "hidden_3", "out"]
    assert (report.dropped, report.refitted) == (
        ("hidden_2/kernel", "hidden_2/bias"),
        ("hidden_3/kernel", "hidden_3/bias"),
    )


def test_connect_gives_a_concatenation_another_input_without_changing_the_function():
    x = keras.Input((5,), name="x")
    a, b = layers.Dense(3, name="a")(x), layers.Dense(4, name="b")(x)
    model = scrambled(keras.Model(x, layers.Dense(2)(layers.Concatenate(name="both")([a, b]))))
    editor, given = Editor(model), inputs_for(model)
    assert not says_changed(editor.connect("both", ["b", "x", "a"]))
    assert editor.model.get_layer("both").output.shape == (None, 12)
    assert difference(outputs(editor.model, given), outputs(model, given)) < 1e-5


def test_a_second_input_comes_and_goes(few):
    editor = Editor(model := mlp(), few)
    with editor.batch():
        editor.insert(keras.Input((3,), name="hint"))
        editor.insert(layers.Concatenate(name="both"), after="hidden_2", inputs=["hidden_2", "hint"])
    hints = np.ones((128, 3), "float32")
    assert difference(editor.predict([few[0], hints]), array(model(few[0]))) < 1e-5
    editor.data = {"pixels": few[0], "hint": hints}, few[1]
    editor.remove("hint")
    assert editor.layers == Editor(model).layers
    assert same(values(editor.model), values(model))
    assert np.isfinite(editor.fit(verbose=0)["loss"]).all()


def test_a_model_is_cut_at_a_layer_inside_a_nested_one():
    backbone, x = resnet(), keras.Input((8, 8, 3), name="image")
    backbone.name = "backbone"
    editor = Editor(keras.Model(x, layers.Dense(2, name="head")(backbone(x))))
    report = editor.set_outputs("backbone/one_relu")
    assert editor.layers[-1] == "backbone/one_relu"
    assert {path.rpartition("/")[0] for path in report.dropped} == {
        *(f"backbone/{name}" for name in ("two_a", "two_norm", "two_b", "out")),
        "head",
    }
    given = inputs_for(backbone)
    assert same(
        [array(editor.model(given))], [array(keras.Model(backbone.input, backbone.get_layer("one_relu").output)(given))]
    )


def test_a_head_is_connected_to_a_layer_inside_a_nested_model(few):
    editor = Editor(nested(), few)
    editor.insert(layers.Dense(1, name="probe"), inputs="head/out")
    assert editor.model.output_shape == [(None, 10), (None, 1)]
    editor.remove("probe")
    assert editor.model.output_shape == (None, 10)


@pytest.mark.parametrize("whole", [True, False])
def test_a_residual_block_is_removed_by_its_layers_or_by_its_add(whole):
    editor = Editor(model := resnet())
    editor.remove("two_a", "two_norm", "two_b", "two_add", "two_relu") if whole else editor.connect("pool", "one_relu")
    assert not [name for name in editor.layers if name.startswith("two")]
    given, shorter = inputs_for(model), model.get_layer("pool")(model.get_layer("one_relu").output)
    assert same([array(editor.model(given))], [array(keras.Model(model.input, model.get_layer("out")(shorter))(given))])


def test_removing_only_a_blocks_branch_warns_that_the_add_doubles():
    assert "adds a tensor to itself" in " ".join(Editor(residual()).remove("a", "b").notes)


def test_after_the_last_layer_is_removed_training_says_that_the_labels_do_not_fit(few):
    editor = Editor(mlp(width=4), few)
    report = editor.remove("out")
    assert "no longer fits" in " ".join(report.notes) and says_changed(report)
    assert editor.predict(few[0]).shape == (128, 4)
    with pytest.raises(EditError, match=r'"hidden_3".*shape \(None, 4\), but'):
        editor.fit(verbose=0)
    editor.insert(layers.Dense(10, "softmax"))
    assert np.isfinite(editor.fit(verbose=0)["loss"]).all()


def test_a_trained_model_is_inserted_with_its_weights_untouched(few):
    pretrained = scrambled(keras.Sequential([keras.Input((16,)), layers.Dense(12, "relu")], name="pretrained"))
    editor = Editor(mlp(), few)
    report = editor.insert(pretrained, after="hidden_2")
    assert same(values(editor.model.get_layer("pretrained")), values(pretrained))
    assert report.refitted == ("hidden_3/kernel", "hidden_3/bias")
    editor.compile(loss=LOSS)
    before = values(pretrained)
    editor.fit(verbose=0)
    assert same(values(pretrained), before)


REFUSALS = {
    'cycle through "a", "b". Feed': (residual, lambda e: e.connect("a", "b")),
    '"add".*Make its inputs match': (residual, lambda e: e.connect("add", ["pixels", "b"])),
    '"b".*Concatenate': (residual, lambda e: e.connect("b", ["a", "stem"])),
    '"add" .ReLU. takes one input': (residual, lambda e: e.replace("add", layers.ReLU())),
    "Dropout. takes one input": (residual, lambda e: e.insert(layers.Dropout(0.5), inputs=["a", "b"])),
    '"pixels" is an input': (residual, lambda e: e.connect("pixels", "a")),
    'no layer.*"stme"': (residual, lambda e: e.connect("b", "stme")),
    '"block/one" .Conv1D. cannot take': (nested, lambda e: e.replace("block/one", layers.Conv1D(2, 1))),
    "called 2 times": (nested, lambda e: e.connect("block", "stem")),
    "at least one layer": (residual, lambda e: e.set_outputs([])),
    '"a" would be an output twice': (residual, lambda e: e.set_outputs(["a", "a"])),
    "no output would be left": (two_heads, lambda e: e.remove("digit", "ink")),
    "say where it goes": (two_heads, lambda e: e.insert(layers.Dense(3))),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_rewiring_that_cannot_work_names_the_layer_and_changes_nothing(message):
    make, edit = REFUSALS[message]
    editor = Editor(make())
    model = editor.model
    with pytest.raises(EditError, match=message):
        edit(editor)
    assert editor.model is model
