"""Removing a normalisation, a rescaling or one of two linear layers: the layer beside it takes it over exactly."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, moments, same, values
from zoo import IMAGE, SEQUENCE, chain, conv, dense, difference, inputs_for, outputs, says_changed, scrambled

from regraft import Editor

FLAT, FIRST = (5,), {"data_format": "channels_first"}


def norm(name="gone", **settings):
    return layers.BatchNormalization(name=name, **settings)


def rescaling(offset=0.5, name="gone"):
    return layers.Rescaling(0.3, offset, name=name)


def linear(name="a", units=6, **settings):
    return layers.Dense(units, name=name, **settings)


def convolution(name="a", kernel=3, filters=6, **settings):
    return conv(filters, name, kernel, activation=None, **settings)


def valid(kind=layers.Conv2D, *arguments, **settings):
    return kind(*(arguments or (4, 3)), activation="relu", name="a", **settings)


def adapted():
    layer = layers.Normalization(name="gone")
    layer.adapt(np.random.default_rng(0).normal(3, 2, (50, 5)))
    return layer


def beside(*parts, merge=layers.Concatenate):
    return lambda x: merge()([part(x) for part in parts])


def self_attention(x):
    return layers.MultiHeadAttention(2, 3, use_bias=False, name="a")(x, x)


def twice(*parts):
    """Two calls of one nested model."""
    tower = keras.Sequential([keras.Input(FLAT), *parts], name="tower")
    return beside(tower, lambda x: tower(x * 2))


def says_folded(report):
    return any("folded exactly" in note for note in report.notes)


def removed_from(model, *, data=None, **options):
    editor = Editor(model, data, seed=0, **options)
    names = [name for name in editor.layers if name.rpartition("/")[2].startswith("gone")]
    return editor, editor.remove(*names)


def relu():
    return layers.ReLU()


EXACT = {
    "Dense with no bias": lambda: (FLAT, linear(use_bias=False), layers.Dropout(0.5), norm(), relu()),
    "no centre or scale": lambda: (IMAGE, convolution(use_bias=False), norm(center=False, scale=False), relu()),
    "a chain": lambda: (FLAT, linear(), norm(epsilon=0.3), norm("gone_2"), rescaling(name="gone_3"), relu()),
    "grouped": lambda: ((8, 8, 4), convolution(groups=2), layers.MaxPooling2D(), norm(), relu()),
    "depthwise": lambda: (IMAGE, layers.DepthwiseConv2D(3, depth_multiplier=2, use_bias=False), norm(), relu()),
    "separable": lambda: (IMAGE, layers.SeparableConv2D(4, 3, use_bias=False), norm(), relu()),
    "transposed": lambda: (IMAGE, layers.Conv2DTranspose(4, 3, 2, "same", use_bias=False), norm(), relu()),
    "channels first": lambda: ((3, 6, 6), convolution(**FIRST), norm(axis=1), relu()),
    "EinsumDense": lambda: (SEQUENCE, layers.EinsumDense("abc,dc->abd", (6, 4)), norm(), relu()),
    "Embedding": lambda: ((6,), lambda x: keras.ops.cast(abs(x), "int32"), layers.Embedding(9, 4), norm(), relu()),
    "after attention": lambda: (SEQUENCE, self_attention, norm(), relu()),
    "wrapped": lambda: (SEQUENCE, layers.TimeDistributed(linear(use_bias=False)), norm(), relu()),
    "a wrapped norm": lambda: (SEQUENCE, linear(), layers.TimeDistributed(norm("in"), name="gone"), relu()),
    "Reshape": lambda: (FLAT, linear(units=12), layers.Reshape((2, 2, 3)), norm(), relu()),
    "two makers": lambda: (FLAT, beside(linear(), linear("b")), norm(), relu()),
    "a sum": lambda: (FLAT, beside(linear(), linear("b"), merge=layers.Add), norm(), relu()),
    "into the next Dense": lambda: (FLAT, dense(6, "b"), norm(), layers.Dropout(0.5), linear(use_bias=False)),
    "Flatten": lambda: (IMAGE, conv(4, "b"), norm(), layers.AveragePooling2D(3, 2, "same")),
    "Flatten, channels first": lambda: ((3, 4, 5), norm(axis=1), layers.Flatten(**FIRST)),
    "Permute": lambda: (SEQUENCE, norm(axis=1), layers.Permute((2, 1)), dense(3, "a")),
    "global pooling": lambda: ((None, None, 3), conv(4, "b"), norm(), layers.GlobalMaxPooling2D()),
    "next convolution": lambda: (IMAGE, norm(), valid(use_bias=False)),
    "next grouped": lambda: ((8, 8, 4), norm(), valid(groups=2)),
    "next depthwise": lambda: (IMAGE, norm(), valid(layers.DepthwiseConv2D, 3, depth_multiplier=2)),
    "next separable": lambda: (IMAGE, norm(), valid(layers.SeparableConv2D, depth_multiplier=2)),
    "next transposed": lambda: (IMAGE, layers.Rescaling([1, 2, 3], name="gone"), valid(layers.Conv2DTranspose)),
    "next EinsumDense": lambda: (SEQUENCE, norm(), layers.EinsumDense("abc,bcd->abd", (6, 4), "relu")),
    "padding with no shift": lambda: (IMAGE, rescaling(0), layers.ZeroPadding2D(), conv(4, "a")),
    "adapted": lambda: (FLAT, adapted(), dense(4, "a")),
    "given": lambda: (FLAT, layers.Normalization(axis=None, mean=2.0, variance=9.0, invert=True, name="gone")),
    "one of two features": lambda: (FLAT, beside(adapted(), relu())),
    "two readers": lambda: (FLAT, norm(), beside(dense(3, "a"), dense(4, "b"))),
    "LSTM": lambda: (SEQUENCE, norm(), layers.Bidirectional(layers.LSTM(3, use_bias=False))),
    "GRU": lambda: (SEQUENCE, norm(), layers.GRU(3)),
    "before attention": lambda: (SEQUENCE, norm(), self_attention),
    "a shared model": lambda: (FLAT, twice(linear(use_bias=False), norm(), relu())),
    "a whole nested model": lambda: (FLAT, keras.Sequential([keras.Input(FLAT), rescaling(name="in")], name="gone")),
    "the first Dense": lambda: (FLAT, dense(7, "b"), linear("gone", 3), dense(4, "a")),
    "the second Dense": lambda: (FLAT, linear(), linear("gone"), relu()),
    "the second, narrower": lambda: (FLAT, linear(use_bias=False), linear("gone", 3), relu()),
    "Dense and norm": lambda: (FLAT, relu(), linear("gone", 3), norm("gone_2"), linear("gone_3"), dense(4, "a")),
    "first pointwise": lambda: (IMAGE, convolution("gone", 1, use_bias=False), conv(4, "a")),
    "second pointwise": lambda: (IMAGE, convolution(), convolution("gone", 1, 4), relu()),
    "pointwise and Flatten": lambda: (IMAGE, convolution("gone", 1), layers.AveragePooling2D(2)),
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.core] * (case in ("no centre or scale", "GRU"))) for case in EXACT]
)
def test_a_removed_layer_is_folded_with_no_data(case):
    model = chain(*EXACT[case]())
    x = inputs_for(model)
    editor, report = removed_from(model)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 2e-5
    assert says_folded(report)
    assert not says_changed(report)


def with_negative_gain(x):
    y = (layer := norm())(x)
    layer.gamma.assign(-array(layer.gamma))
    return y


def shared(x):
    layer = linear(units=5)
    return layer(relu()(norm()(layer(x))))


def also_read(x):
    y = linear()(x)
    return layers.Add()([y, relu()(norm()(y))])


def never_varies():
    return layers.Normalization(mean=[1.0] * 5, variance=[0.0] * 5, name="gone")


INEXACT = {
    "a shift into padding": lambda: (IMAGE, rescaling(), conv(4, "a")),
    "a shift into a transposed convolution": lambda: (IMAGE, norm(), valid(layers.Conv2DTranspose)),
    "between activations": lambda: (FLAT, dense(6, "a"), norm(), relu()),
    "a negative gain and a maximum": lambda: (IMAGE, with_negative_gain, layers.MaxPooling2D()),
    "by position": lambda: (IMAGE, convolution(), layers.Flatten(), norm(), relu()),
    "a shared layer": lambda: (FLAT, shared),
    "another reader": lambda: (FLAT, also_read),
    "a constraint": lambda: (FLAT, linear(kernel_constraint="unit_norm"), norm(), relu()),
    "a LoRA": lambda: (FLAT, linear(lora_rank=2), norm(), relu()),
    "in training": lambda: (FLAT, linear(), lambda x: norm()(x, training=True), relu()),
    "a bias too large for floats": lambda: (FLAT, never_varies()),
    "an output as wide as the input": lambda: (SEQUENCE, linear("gone", 7), self_attention),
    "a window": lambda: (IMAGE, convolution("gone", 3, 3), convolution(kernel=1), relu()),
}


@pytest.mark.parametrize("case", INEXACT)
def test_what_would_not_be_exact_is_not_folded(case):
    _, report = removed_from(chain(*INEXACT[case]()))
    assert says_changed(report)
    assert not says_folded(report)


def test_an_input_of_integers_takes_the_floats_that_its_rescaling_gave():
    model = chain(IMAGE, rescaling(0), layers.AveragePooling2D(2), conv(4, "a"), dtype="uint8")
    x = inputs_for(model)
    editor, report = removed_from(model, data=(x, np.zeros((len(x), 4))))
    assert difference(editor.predict(x), outputs(model, x)) < 2e-5
    assert any("Takes floats" in note for note in report.notes) and not says_changed(report)


def test_a_quantised_layer_is_not_folded_into():
    model = chain(FLAT, linear(), norm(), relu())
    model.get_layer("a").quantize("int8")
    assert not says_folded(removed_from(model)[1])


def residual_network():
    def unit(x, name, filters=4, kernel=3):
        return norm(f"gone_{name}")(convolution(name, kernel, filters, use_bias=False)(x))

    def block(name, filters):
        def call(x):
            y = unit(relu()(unit(x, f"{name}_a", filters)), f"{name}_b", filters)
            return relu()(layers.Add()([x if filters == x.shape[-1] else unit(x, f"{name}_skip", filters, 1), y]))

        return call

    return chain(IMAGE, lambda x: relu()(unit(x, "stem")), block("one", 4), block("two", 6))


def test_a_residual_network_loses_every_norm_in_one_step_and_trains_on():
    model = residual_network()
    x = inputs_for(model, 32)
    y = np.arange(32) % 4
    model.compile(keras.optimizers.Adam(1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    editor = Editor(model, (x, y), seed=0)
    editor.fit(epochs=2)
    before, weights, kept = outputs(editor.model, x), values(editor.model), moments(editor, "out")
    report = editor.remove(*(name for name in editor.layers if name.startswith("gone")))
    assert difference(outputs(editor.model, x), before) < 2e-5
    convolutions = {"stem", "one_a", "one_b", "two_a", "two_b", "two_skip"}
    assert set(report.refitted) == {f"{name}/kernel" for name in convolutions}
    assert set(report.new) == {f"{name}/bias" for name in convolutions}
    assert any("gained a bias" in note and '"stem"' in note for note in report.notes)
    assert not says_changed(report)
    assert same(moments(editor, "out"), kept)
    folded, loss = array(editor.model.get_layer("stem").kernel), editor.evaluate((x, y))["loss"]
    editor.fit(epochs=1)
    assert 0 < np.abs(array(editor.model.get_layer("stem").kernel) - folded).max() < 1.5e-3
    assert editor.evaluate((x, y))["loss"] < loss
    editor.undo()
    assert not editor.model.get_layer("stem").use_bias
    assert same(values(editor.model)[:-2], weights[:-2])


def test_the_rest_of_a_batch_is_repaired_from_the_folded_model():
    model = chain(FLAT, linear(use_bias=False), norm(), relu(), linear("gone_2", 3), dense(4, "b"))
    editor, x, weights = Editor(model, seed=0), inputs_for(model), values(model)
    with editor.batch() as result:
        editor.remove("gone", "gone_2")
        editor.update("a", units=9)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 2e-5
    assert not says_changed(result.report)
    editor.undo()
    assert same(values(editor.model), weights)


def test_a_kernel_that_ends_up_with_its_old_shape_is_not_written_into():
    model = chain(FLAT, dense(3, "a"), linear("gone", 6), dense(4, "b"))
    editor, x, weights = Editor(model, seed=0), inputs_for(model), values(model)
    with editor.batch():
        editor.remove("gone")
        editor.update("a", units=6)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 2e-5
    editor.undo()
    assert same(values(editor.model), weights)


def test_without_repair_nothing_is_folded():
    model = chain(FLAT, linear(use_bias=False), norm(), relu())
    editor, report = removed_from(model, repair=False)
    assert set(report.kept) == {"a/kernel", "out/kernel", "out/bias"}
    assert not editor.model.get_layer("a").use_bias


def test_removing_a_head_gives_the_features_that_it_was_given():
    model = scrambled(keras.Sequential([keras.Input(FLAT), linear(), linear("gone", 3)]))
    editor, report = removed_from(model)
    assert editor.model.output_shape == (None, 6)
    assert report.kept == ("a/kernel", "a/bias")


def test_the_normalisation_of_an_input_that_is_removed_is_not_folded():
    one, other = keras.Input(FLAT, name="one"), keras.Input(FLAT, name="other")
    model = scrambled(keras.Model([one, other], linear()(layers.Concatenate()([one, adapted()(other)]))))
    assert "a/bias" in Editor(model).remove("other").kept


def test_a_norm_that_was_just_inserted_leaves_no_trace():
    model = chain(FLAT, linear(use_bias=False), relu())
    editor = Editor(model, (inputs_for(model, 64), np.zeros((64, 4))))
    editor.insert(norm(), after="a")
    report = editor.remove("gone")
    assert set(report.kept) == {"a/kernel", "out/kernel", "out/bias"}
    assert not report.new and not says_changed(report)


def test_assigning_the_earlier_config_takes_a_fold_back():
    model = chain(FLAT, linear(use_bias=False), norm(), relu(), linear("b"), norm("gone_2"), relu())
    editor = Editor(model)
    config = editor.config
    editor.remove("gone", "gone_2")
    editor.config = config
    assert same(values(editor.model), values(model))
