"""`shrink` and `scale`."""

import re
import signal

import keras
import numpy as np
import pytest
from blocks import Encoder, PreNormBlock
from keras import layers
from models import LOSS, mlp, nested, residual, same, state, two_heads, values
from models_with_parts import portable_vae
from numpy.testing import assert_allclose
from zoo import then

from regraft import EditError, Editor


def classifier(body, shape=(8, 8), pool=layers.Flatten):
    pixels = keras.Input((64,), name="pixels")
    x = body(layers.Reshape(shape, name="image")(pixels))
    model = keras.Model(pixels, layers.Dense(10, "softmax", name="out")(pool(name="pool")(x)))
    model.compile("adam", LOSS, metrics=["accuracy"])
    return model


def residual_convolutions(x):
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(24, 3, use_bias=False, name="stem")(x)))
    y = layers.Conv2D(32, 3, padding="same", activation="relu", name="a")(x)
    return layers.ReLU()(layers.Add()([x, layers.Conv2D(24, 3, padding="same", name="b")(y)]))


def branches(x):
    x = layers.Concatenate()([layers.Conv2D(each, 3, activation="relu")(x) for each in (16, 24)])
    gate = layers.Dense(40, "sigmoid")(layers.Dense(12, "relu")(layers.GlobalAveragePooling2D()(x)))
    x = layers.DepthwiseConv2D(3)(layers.Multiply()([x, gate]))
    return layers.SeparableConv2D(32, 3, activation="relu")(x)


def attention(x):
    x = layers.Dense(16, name="stem")(x)
    x = layers.LayerNormalization(name="norm")(x + layers.MultiHeadAttention(8, 4, name="attention")(x, x))
    return x + layers.Dense(16, name="down")(layers.Dense(64, "gelu", name="up")(x))


def blocks():
    return then(layers.Dense(8, name="stem"), PreNormBlock(4, 128, name="block"))


MODELS = {
    "dense": lambda: mlp(48),
    "residual": lambda: classifier(residual_convolutions, (8, 8, 1)),
    "branches": lambda: classifier(branches, (8, 8, 1)),
    "groups": lambda: classifier(
        then(layers.Conv2D(32, 3), layers.Conv2D(32, 3, groups=2, activation="relu"), layers.Conv2D(24, 1)), (8, 8, 1)
    ),
    "recurrent": lambda: classifier(then(layers.Bidirectional(layers.GRU(20, return_sequences=True)), layers.LSTM(24))),
    "attention": lambda: classifier(attention),
    "blocks": lambda: classifier(blocks()),
    "list of blocks": lambda: classifier(then(layers.Dense(8), Encoder(2, 128))),
}


def widths(editor):
    found = {layer.name: getattr(layer, "units", getattr(layer, "filters", None)) for layer in editor.model.layers}
    return {name: width for name, width in found.items() if width}


MARKS = {"recurrent": pytest.mark.colab, "list of blocks": pytest.mark.thorough}


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=MARKS.get(kind, ())) for kind in MODELS])
def test_a_model_lands_on_its_budget_and_twice_the_width_keeps_its_function(kind, few):
    model, rows = MODELS[kind](), few[0][:16]
    editor = Editor(model, (few[0][:64], few[1][:64]), seed=0)
    measure = "params" if list(MODELS).index(kind) % 2 else "flops"
    report = editor.shrink(**{measure: 0.6})
    assert 0.98 <= getattr(report, f"{measure}_after") / (0.6 * getattr(report, f"{measure}_before")) <= 1
    assert report.params_after == editor.model.count_params()
    assert "worth on 64 rows" in " ".join(report.notes)
    assert not report.new
    for layer in editor.model.layers:
        if isinstance(layer, layers.Bidirectional):
            assert layer.forward_layer.units == layer.backward_layer.units < 20
    editor.undo()
    assert same(values(editor.model), values(model))
    assert editor.scale(2.0).params_after > 1.3 * model.count_params()
    assert_allclose(editor.model(rows), model(rows), atol=1e-5)


@pytest.fixture(scope="module")
def trained(digits):
    model = mlp(64)
    model.optimizer.learning_rate = 0.01
    model.fit(*digits[0], batch_size=128, epochs=10, verbose=0)
    model.optimizer.learning_rate = 0.001
    return model


@pytest.mark.core
def test_shrinking_keeps_what_was_learned_and_trains_on(trained, digits):
    editor = Editor(trained, *digits, seed=0)
    before = editor.evaluate()["accuracy"]
    editor.shrink(params=0.35)
    assert editor.evaluate()["accuracy"] > before - 0.02
    assert editor.fit(verbose=0)["val_accuracy"][-1] > before - 0.02


def test_cheap_widths_are_not_cut_to_nothing_to_come_closer_to_the_budget(digits):
    costly = then(layers.Conv2D(8, 5, padding="same", activation="relu"), layers.MaxPooling2D(4), layers.Flatten())
    model = classifier(then(costly, layers.Dense(16, "relu", name="cheap")), (8, 8, 1))
    model.optimizer.learning_rate = 0.02
    model.fit(*digits[0], batch_size=128, epochs=8, verbose=0)
    editor = Editor(model, digits[0], seed=0)
    for share in (0.48, 0.6):
        report = editor.shrink(flops=share)
        assert report.flops_after <= share * report.flops_before
        assert widths(editor)["cheap"] > 4
        editor.undo()


def test_the_cut_falls_where_units_are_worth_least(trained, digits):
    editor = Editor(trained, digits[0], seed=0)
    editor.update("hidden_2", units=400)  # Nothing reads the new units.
    editor.shrink(params=1.02 * trained.count_params() / editor.model.count_params())
    assert widths(editor)["hidden_2"] < 100
    assert_allclose(editor.predict(digits[1][0]), trained(digits[1][0]), atol=0.01)


def test_shrinking_loses_less_than_an_even_cut_of_a_lopsided_model(trained, digits):
    editor, x = Editor(trained, digits[0], seed=0), digits[1][0]
    editor.scale(4, only="hidden_3")  # An even cut suits a model whose widths are all as full.
    even = editor.scale(0.2)
    error = np.abs(editor.predict(x) - trained(x)).mean()
    editor.undo()
    assert editor.shrink(params=even.params_after / even.params_before).params_after <= even.params_after
    assert np.abs(editor.predict(x) - trained(x)).mean() < error


def test_the_head_that_is_read_stays(few):
    model = classifier(attention)
    kernel = model.get_layer("attention").output_dense.kernel
    kernel.assign(kernel * np.eye(8, dtype="float32")[5][:, None, None])
    editor = Editor(model, few)
    heads = model.get_layer("attention").count_params()
    editor.shrink(params=1 - 0.85 * heads / model.count_params(), only="attention")
    assert editor.model.get_layer("attention").num_heads == 1
    assert_allclose(editor.model(few[0]), model(few[0]), atol=1e-5)


def test_without_data_the_cut_is_even():
    editor = Editor(mlp(100))
    report = editor.shrink(params=0.5)
    assert 0.49 <= report.params_after / report.params_before <= 0.5
    assert np.ptp([widths(editor)[f"hidden_{number}"] for number in (1, 2, 3)]) <= 1
    assert "no training data" in " ".join(report.notes)


def test_a_layer_with_no_gradient_leaves_an_even_cut(few):
    editor = Editor(classifier(then(layers.Dense(64), layers.Lambda(keras.ops.stop_gradient))), few)
    editor.set_outputs("pool")
    editor.insert(layers.Dense(10, "softmax"))
    editor.insert(layers.Lambda(keras.ops.stop_gradient))
    report = editor.shrink(params=0.5)
    assert "The cut is even" in " ".join(report.notes)
    assert report.params_after <= report.params_before / 2


def test_flops_that_a_layer_with_no_weights_sums_away():
    ids = [keras.Input((), dtype="int32") for _ in range(2)]
    editor = Editor(keras.Model(ids, layers.Dot(1)([layers.Embedding(9, 64)(each) for each in ids])))
    editor.shrink(flops=0.5)
    assert [weight.shape for weight in editor.model.weights] == [(9, 32)] * 2


def test_only_and_multiple_of(few):
    editor = Editor(mlp(60), few)
    report = editor.shrink(flops=0.6, only=["hidden_2", "hidden_3"], multiple_of=8)
    found = widths(editor)
    assert (found["hidden_1"], found["out"]) == (60, 10)
    assert all(found[name] % 8 == 0 or found[name] == 60 for name in ("hidden_2", "hidden_3"))
    assert 0.55 < report.flops_after / report.flops_before <= 0.6


def test_tied_layers_are_scaled_once_and_only_if_all_are_named():
    editor = Editor(residual())
    editor.scale(0.5)
    assert widths(editor) == {"stem": 8, "a": 8, "b": 8, "out": 10}
    assert '"b" is tied to "stem"' in " ".join(editor.scale(2, only=["a", "b"]).notes)
    assert widths(editor) == {"stem": 8, "a": 16, "b": 8, "out": 10}
    with pytest.raises(EditError, match=r'no hidden width .* "b" is tied to "stem"'):
        editor.scale(2, only="b")


def test_nested_and_shared_layers_and_several_outputs(few):
    editor = Editor(nested(), few)
    editor.scale(0.5, only="block")
    assert [layer.units for layer in editor.model.get_layer("block").layers[1:]] == [8, 16]
    editor = Editor(two_heads(), (few[0], [few[1], few[0].mean(axis=1)]))
    editor.shrink(params=0.55)
    assert widths(editor) == {"body": 8, "digit": 10, "ink": 1}


def test_the_parts_of_a_model_keep_their_inputs_and_outputs(few):
    editor = Editor(portable_vae(), (few[0],))
    report = editor.shrink(params=0.6)
    assert report.params_after <= 0.6 * report.params_before
    assert report.refitted
    assert np.isfinite(editor.fit(verbose=0)["loss"]).all()


def test_a_width_that_a_normalisation_works_across_is_not_widened():
    editor = Editor(classifier(attention))
    assert 'what "norm" gives' in " ".join(editor.scale(1.5).notes)
    assert widths(editor) == {"stem": 16, "up": 96, "down": 16, "out": 10}
    assert (editor.model.get_layer("attention").num_heads, editor.model.get_layer("attention").key_dim) == (12, 4)


def test_a_width_that_the_users_code_fixes_stays(few):
    fixed = layers.Lambda(lambda x: x * np.ones(32, "float32"))
    editor = Editor(classifier(then(layers.Dense(32, name="held"), fixed, layers.Dense(64, name="free"))), few)
    assert 'The width of "held" stays' in " ".join(editor.shrink(params=0.5).notes)
    assert widths(editor)["held"] == 32


def test_a_budget_that_cannot_be_met_says_which_can(editor):
    before = state(editor)
    with pytest.raises(EditError, match="has 89 of its 1,754 parameters") as refusal:
        editor.shrink(params=0.01)
    assert state(editor) == before
    editor.shrink(params=float(re.search(r"params=([\d.]+\d)", str(refusal.value))[1]))
    assert editor.model.count_params() == 89


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either params= or flops="),
        ({"params": 0.5, "flops": 0.5}, "either params= or flops="),
        *(({"flops": each}, "is a fraction") for each in (0, 1000, "half", True, float("nan"))),
        ({"params": 0.5, "multiple_of": 2.5}, "a whole number"),
        ({"params": 0.5, "only": []}, "names no layers"),
        ({"params": 0.5, "only": "hiden_1"}, 'no layer "hiden_1"'),
        ({"params": 0.5, "only": "out"}, "no hidden width"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause, editor):
    with pytest.raises(EditError, match=f"Cannot shrink.*{cause}"):
        editor.shrink(**arguments)
    assert editor.last_report is None


def test_other_refusals_and_no_change(editor):
    with pytest.raises(EditError, match="above 0"):
        editor.scale(-2)
    with pytest.raises(EditError, match="a batch is open"), editor.batch():
        editor.shrink(params=0.5)
    assert editor.shrink(params=1).params_after == editor.scale(1).params_after == 1754
    with pytest.raises(EditError, match="nothing to undo"):
        editor.undo()


def test_the_preview_the_edit_and_the_script_agree(editor, few, capsys):
    before, preview = state(editor), editor.preview.shrink(flops=0.5, multiple_of=2)
    assert state(editor) == before
    assert "100/100" in capsys.readouterr().out
    editor.shrink(flops=np.float32(0.5), multiple_of=2)
    assert preview.after["loss"] == pytest.approx(editor.evaluate()["loss"], rel=1e-5)
    editor.scale(1.5, only="hidden_2")
    other = Editor(mlp(), few, few, seed=0)
    exec(editor.script(), {"editor": other})
    assert same(values(other.model), values(editor.model))


@pytest.mark.parametrize("call", [1, 2, 3, 4])
def test_an_interrupt_changes_nothing(call, few, interruptible):
    calls = []

    def interrupting(x):
        if x.shape[0] == len(few[0]) and len(calls) < call and calls.append(1) is None and len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return x

    editor = Editor(classifier(then(layers.Dense(32), layers.Dense(32), layers.Lambda(interrupting))), few, seed=0)
    before = state(editor)
    with pytest.raises(KeyboardInterrupt):
        editor.shrink(params=0.5)
    assert state(editor) == before
    assert editor.shrink(params=0.5).refitted
