"""Narrowing, removing and replacing: the next layer is solved from the training data."""

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, mlp, same, values
from zoo import IMAGE, SEQUENCE, chain, conv, dense, difference, inputs_for, outputs, resnet, says_changed

from regraft import Editor


def trained(parts, digits, epochs):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), *parts(), layers.Dense(10, "softmax", name="out")])
    model.compile(keras.optimizers.Adam(3e-3), LOSS, metrics=["accuracy"])
    model.fit(*digits[0], epochs=epochs, verbose=0)
    return model


@pytest.fixture(scope="module")
def shuffled(digits):
    x, y = (np.concatenate(parts) for parts in zip(*digits, strict=True))
    order = np.random.default_rng(0).permutation(len(x))
    return (x[order[:1400]], y[order[:1400]]), (x[order[1400:]], y[order[1400:]])


@pytest.fixture(scope="module")
def networks(shuffled):
    def convolutions():
        stack = [conv(filters, f"conv_{number}") for number, filters in enumerate((16, 32, 32), start=1)]
        return layers.Reshape((8, 8, 1)), *stack, layers.MaxPooling2D(), layers.Flatten()

    return {
        "mlp": trained(lambda: [dense(units, f"dense_{units}") for units in (128, 64, 32)], shuffled, 15),
        "cnn": trained(convolutions, shuffled, 6),
    }


def accuracy(model, data):
    return float(np.mean(array(model(data[0])).argmax(axis=1) == data[1]))


ON_DIGITS = {
    "remove a Dense": ("mlp", lambda e: e.remove("dense_64"), "dense_32"),
    "narrow a Dense": ("mlp", lambda e: e.update("dense_128", units=32), "dense_64"),
    "replace a Dense": ("mlp", lambda e: e.replace("dense_64", layers.Dense(48, "tanh")), "dense_32"),
    "change an activation": ("mlp", lambda e: e.update("dense_64", activation="sigmoid"), "dense_32"),
    "halve a convolution": ("cnn", lambda e: e.update("conv_2", filters=16), "conv_3"),
    "remove a convolution": ("cnn", lambda e: e.remove("conv_2"), "conv_3"),
    "halve before Flatten": ("cnn", lambda e: e.update("conv_3", filters=16), "out"),
}


@pytest.mark.parametrize("case", ON_DIGITS)
def test_accuracy_on_held_out_digits_survives_with_no_training(case, networks, shuffled):
    kind, edit, following = ON_DIGITS[case]
    model, (training, held_out) = networks[kind], shuffled
    editor = Editor(model, training, seed=0)
    report = edit(editor)
    assert report.refitted == (f"{following}/kernel", f"{following}/bias")
    assert says_changed(report)
    assert accuracy(model, held_out) > 0.95
    assert accuracy(editor.model, held_out) > accuracy(model, held_out) - 0.03
    editor.undo()
    assert same(values(editor.model), values(model))
    editor.repair = False
    assert edit(editor).refitted == ()
    assert accuracy(editor.model, held_out) < 0.9


def test_narrowing_keeps_units_that_differ_and_not_large_copies_of_one():
    model = chain((4,), dense(6, "a"))
    kernel = np.concatenate([np.tile([[5.0], [0], [0], [0]], 3), np.eye(4)[:, 1:]], axis=1)
    model.get_layer("a").set_weights([kernel, np.zeros(6)])
    x = inputs_for(model, 256)
    editor = Editor(model, (x, x))
    editor.update("a", units=4)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-3


READERS = {
    "Dense": (SEQUENCE, lambda: layers.Dense(4)),
    "strided": (IMAGE, lambda: layers.Conv2D(4, 3, strides=2, padding="same")),
    "dilated": (IMAGE, lambda: layers.Conv2D(4, 2, dilation_rate=2)),
    "causal": (SEQUENCE, lambda: layers.Conv1D(4, 3, padding="causal")),
    "3D": ((4, 4, 4, 2), lambda: layers.Conv3D(3, 2)),
    "transposed": (IMAGE, lambda: layers.Conv2DTranspose(4, 3, strides=2, padding="same")),
    "transposed, valid": (SEQUENCE, lambda: layers.Conv1DTranspose(4, 4, strides=3)),
    "separable": (IMAGE, lambda: layers.SeparableConv2D(4, 1, depthwise_initializer="ones")),
    "LSTM": (SEQUENCE, lambda: layers.LSTM(4)),
    "GRU": (SEQUENCE, lambda: layers.Bidirectional(layers.GRU(4))),
    "TimeDistributed": (SEQUENCE, lambda: layers.TimeDistributed(layers.Dense(4))),
    "attention": (SEQUENCE, lambda: lambda x: layers.MultiHeadAttention(2, 3, output_shape=4)(x, x)),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_removed_linear_layer_is_folded_into_whatever_reads_it(reader):
    shape, make = READERS[reader]
    model = chain(shape, layers.Dense(shape[-1], use_bias=False, name="gone"), make())
    x, unseen = inputs_for(model, 256), inputs_for(model, seed=1)
    editor = Editor(model, (x, np.zeros((256, 4))))
    assert editor.remove("gone").refitted
    assert difference(outputs(editor.model, unseen), outputs(model, unseen)) < 1e-3


def test_the_first_convolution_of_a_residual_network_is_replaced_by_a_fit_to_it():
    model = resnet()
    x, unseen = inputs_for(model, 256), inputs_for(model, seed=1)
    editor = Editor(model, (x, np.zeros((256, 4))))
    report = editor.replace("stem", layers.Conv2D(10, 5, padding="same", activation="relu"))
    assert report.new == ("stem/kernel", "stem/bias")
    assert '"one_b", "two_b"' in " ".join(report.notes)
    assert difference(outputs(editor.model, unseen), outputs(model, unseen)) < 1e-2


@pytest.mark.parametrize("seed", [1, 4])
def test_training_goes_on_after_a_refit_on_nearly_collinear_inputs(seed):
    """Twelve units on two inputs. The closest fit has weights of some hundreds, and Adam then takes the loss past 5."""
    x = np.random.default_rng(0).normal(size=(96, 2)).astype("float32")
    keras.utils.set_random_seed(seed)
    hidden = [layers.Dense(8, "tanh", name="first"), layers.Dense(6, "relu", name="second")]
    model = keras.Sequential([keras.Input((2,)), *hidden, layers.Dense(2, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), LOSS)
    editor = Editor(model, (x, (x[:, 0] * x[:, 1] > 0).astype("int32")), seed=seed)
    editor.fit(epochs=40, verbose=0)
    editor.update("first", units=12)
    assert editor.remove("second").refitted
    editor.fit(epochs=3, verbose=0)
    assert max(editor.history["loss"][40:]) < 1.5


def test_a_refit_that_is_no_better_is_not_kept():
    model = chain((4,), layers.ReLU(name="idle"), dense(5, "a"))
    x = np.abs(inputs_for(model, 64))
    editor = Editor(model, (x, x))
    report = editor.remove("idle")
    assert report.refitted == () and report.notes == ("On the 64 rows that were tried, the outputs are unchanged.",)
    assert same(values(editor.model), values(model))


def test_with_no_data_narrowing_keeps_the_largest_units_and_says_that_there_is_no_refit():
    model = mlp()
    kernel, bias = values(model.get_layer("hidden_2"))
    kernel[:, [3, 8]] *= 10
    model.get_layer("hidden_2").set_weights([kernel, bias])
    editor = Editor(model)
    report = editor.update("hidden_2", units=2)
    assert same(values(editor.model.get_layer("hidden_2"))[:1], [kernel[:, [3, 8]]])
    assert report.refitted == () and "no training data" in " ".join(report.notes)


def test_a_frozen_layer_is_refitted_and_stays_frozen(few):
    editor = Editor(mlp(), few)
    editor.freeze("hidden_3")
    assert "hidden_3/kernel" in editor.update("hidden_2", units=8).refitted
    before = values(editor.model.get_layer("hidden_3"))
    editor.fit(verbose=0)
    assert same(values(editor.model.get_layer("hidden_3")), before)


def test_a_layer_that_returns_by_config_brings_back_the_weights_from_before_the_refit(few):
    editor = Editor(model := mlp(), few)
    config = editor.config
    assert editor.remove("hidden_2").refitted
    editor.config = config
    assert same(values(editor.model), values(model))


@pytest.mark.parametrize("trains", [False, True])
def test_a_config_with_an_earlier_width_brings_the_old_weights_back_only_if_nothing_was_learned_since(trains, few):
    editor = Editor(model := mlp(), few)
    config = editor.config
    editor.update("hidden_2", units=4)
    if trains:
        editor.fit(verbose=0)
    before = editor.predict(few[0])
    editor.config = config
    assert same(values(editor.model), values(model)) != trains
    assert (difference(editor.predict(few[0]), before) < 1e-5) == trains != says_changed(editor.last_report)


def test_a_weight_that_happens_to_be_in_the_cache_does_not_stand_in_for_a_refit():
    model = chain((5,), dense(8, "a"), dense(7, "b"), dense(6, "c"))
    x = inputs_for(model, 128)
    editor = Editor(keras.Sequential(model.layers), (x, x[:, :4]))
    editor.remove("b")
    editor.undo()
    config = editor.config
    config["config"]["layers"][2:4] = config["config"]["layers"][3:1:-1]
    editor.config = config
    assert {"b/kernel", "c/kernel", "out/kernel"} <= set(editor.last_report.refitted)


@pytest.mark.parametrize("padding", [(0, 5), (5, 0)])
def test_more_padding_under_a_mask_is_not_refitted(padding):
    pad = layers.Lambda(lambda x: keras.ops.pad(x, ((0, 0), padding)), output_shape=(11,))
    model = chain((6,), layers.Embedding(9, 4, mask_zero=True, name="embed"), layers.GRU(4), dtype="int32")
    x = inputs_for(model, 128)
    editor = Editor(model, (x, np.zeros((128, 4))))
    assert editor.insert(pad, before="embed").refitted == ()
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


def test_a_row_with_nan_does_not_stop_a_refit(few):
    x = few[0].copy()
    x[5, 20] = np.nan
    editor = Editor(mlp(), (x, few[1]))
    assert editor.update("hidden_1", units=4).refitted
    assert all(np.isfinite(each).all() for each in values(editor.model))


@pytest.mark.parametrize("edit", [lambda e: e.reset("hidden_1"), lambda e: e.update("pixels", dtype="int32")])
def test_a_change_that_no_refit_can_follow_is_reported(edit, few):
    report = edit(Editor(mlp(), few))
    assert says_changed(report) and not report.refitted


def test_a_seed_makes_repairs_repeatable_whatever_the_global_seed_and_earlier_previews(few):
    def session(seed, global_seed):
        editor = Editor(mlp(), few, seed=seed)
        keras.utils.set_random_seed(global_seed)
        if global_seed:
            editor.preview.update("hidden_1", units=40)
        editor.update("hidden_1", units=24)
        editor.replace("hidden_2", layers.Dense(20, "tanh"))
        editor.update("hidden_3", units=7)
        editor.insert(layers.Dense(12, "relu"), after="hidden_3")
        return values(editor.model)

    assert same(session(1, 0), session(1, 5))
    assert not same(session(1, 0), session(2, 0))
