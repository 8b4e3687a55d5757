"""One harness for every layer type: a wider layer changes nothing, and a narrower one loses only what it drops."""

import keras
import numpy as np
import pytest
import zoo
from keras import layers
from keras.src.applications.convnext import LayerScale
from models import array
from zoo import IMAGE, SEQUENCE, chain, conv, dense, difference, inputs_for, outputs, says_changed

from regraft import EditError, Editor

FIRST = {"data_format": "channels_first"}


def after_conv(*parts):
    return lambda: chain(IMAGE, conv(4, "a"), *(part() for part in parts)), "a", {"filters": 8}


def after_dense(*parts, shape=SEQUENCE):
    return lambda: chain(shape, dense(4, "a"), *(part() for part in parts)), "a", {"units": 8}


def alone(shape, make, **settings):
    return lambda: chain(shape, make(), dtype="int32" if shape == (6,) else None), "a", settings


def attention(kind, *sizes, **settings):
    return lambda: lambda x: kind(*sizes, **settings, name="a")(x, x)


CASES = {
    "dense": after_dense(lambda: dense(3, "b"), shape=(5,)),
    "batch norm and flatten": after_conv(layers.BatchNormalization, lambda: layers.MaxPooling2D(2)),
    "prelu and dropout": after_conv(layers.PReLU, lambda: layers.Dropout(0.5, noise_shape=(None, 1, 1, 4))),
    "group norm": after_conv(lambda: layers.GroupNormalization(2)),
    "instance norm": after_conv(lambda: layers.GroupNormalization(-1)),
    "depthwise": after_conv(lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), lambda: conv(3, "b")),
    "separable": after_conv(lambda: layers.SeparableConv2D(3, 3, depth_multiplier=2)),
    "transposed": after_conv(lambda: layers.Conv2DTranspose(3, 3, strides=2)),
    "groups": after_conv(lambda: conv(6, "b", groups=2)),
    "a group for each channel": after_conv(lambda: conv(4, "b", groups=4), lambda: LayerScale(0.5, 4)),
    "squeeze and excite": after_conv(lambda: zoo.squeeze_excite),
    "concatenated twice": after_conv(lambda: lambda x: layers.Concatenate()([x, conv(3, "b")(x), ops_relu(x)])),
    "concatenated then added": after_conv(
        lambda: lambda x: layers.Concatenate()([x, conv(2, "b")(x)]) + conv(6, "c")(x)
    ),
    "permuted": after_conv(lambda: layers.Permute((3, 1, 2)), lambda: layers.Reshape((4, 64))),
    "into an image": (
        lambda: chain((5,), dense(18, "a"), layers.Reshape((3, 3, 2)), conv(3, "b")),
        "a",
        {"units": 27},
    ),
    "operations": after_dense(lambda: zoo.operations),
    "into recurrent layers": after_dense(lambda: layers.Bidirectional(layers.GRU(3))),
    "into attention": after_dense(lambda: lambda x: x + layers.MultiHeadAttention(2, 3)(x, x)),
    "repeated": after_dense(lambda: layers.RepeatVector(3), lambda: layers.LSTM(3), shape=(5,)),
    "conv 1D": alone(SEQUENCE, lambda: layers.Conv1D(3, 2, padding="causal", name="a"), filters=5),
    "conv 3D": alone((4, 4, 4, 2), lambda: layers.Conv3D(3, 2, name="a"), filters=5),
    "own transposed": alone(IMAGE, lambda: layers.Conv2DTranspose(3, 3, name="a"), filters=5),
    "own separable": alone(IMAGE, lambda: layers.SeparableConv2D(3, 3, name="a"), filters=5, depth_multiplier=2),
    "own depthwise": alone(IMAGE, lambda: layers.DepthwiseConv2D(3, name="a"), depth_multiplier=3),
    "own groups": alone((8, 8, 4), lambda: conv(4, "a", groups=2), filters=6),
    "embedding": alone((6,), lambda: layers.Embedding(9, 3, name="a"), output_dim=5, input_dim=12),
    "lstm": alone(SEQUENCE, lambda: layers.LSTM(3, return_sequences=True, name="a"), units=5),
    "gru": alone(SEQUENCE, lambda: layers.GRU(3, name="a"), units=5),
    "gru, reset before": alone(SEQUENCE, lambda: layers.GRU(3, reset_after=False, name="a"), units=5),
    "simple rnn": alone(SEQUENCE, lambda: layers.SimpleRNN(3, name="a"), units=5),
    "cell": alone(SEQUENCE, lambda: layers.RNN(layers.LSTMCell(3), name="a"), units=5),
    "conv lstm": alone((3, 5, 2), lambda: layers.ConvLSTM1D(2, 3, name="a"), filters=4),
    "bidirectional": alone(SEQUENCE, lambda: layers.Bidirectional(layers.LSTM(3), name="a"), units=5),
    "bidirectional sum": alone(SEQUENCE, lambda: layers.Bidirectional(layers.GRU(3), "sum", name="a"), units=5),
    "time distributed": alone(SEQUENCE, lambda: layers.TimeDistributed(layers.Dense(3), name="a"), units=5),
    "initial state": alone(SEQUENCE, lambda: zoo.encoder_decoder, units=6),
    "einsum": alone(
        SEQUENCE, lambda: layers.EinsumDense("abc,cd->abd", (6, 3), bias_axes="d", name="a"), output_shape=(6, 5)
    ),
    "heads": alone(SEQUENCE, attention(layers.MultiHeadAttention, 2, 3), num_heads=4),
    "keys and values": alone(SEQUENCE, attention(layers.MultiHeadAttention, 2, 3, value_dim=2), key_dim=5, value_dim=4),
    "grouped heads": alone(SEQUENCE, attention(layers.GroupQueryAttention, 3, 4, 2), num_query_heads=6),
    "residual": (zoo.resnet, "one_b", {"filters": 9}),
    "transformer": (zoo.transformer, "expand", {"units": 20}),
    "called twice": (zoo.siamese, "tower/b", {"units": 5}),
    "shared with a nested model": (zoo.shared_with_nested, "inner/a", {"units": 9}),
}


def ops_relu(x):
    return keras.ops.relu(x - 0.2)


def setting(editor, path, key):
    layer = editor.model
    for name in path.split("/"):
        layer = layer.get_layer(name)
    config = layer.get_config()
    return config[key] if key in config else (config.get("layer") or config["cell"])["config"][key]


def runnable(case):
    if case == "keys and values" and keras.backend.backend() == "jax":
        pytest.skip("On JAX, Keras cannot run attention whose keys and values differ in size.")
    return CASES[case]


@pytest.mark.parametrize("case", CASES)
def test_widening_changes_no_output_and_narrowing_drops_the_units_that_add_nothing(case):
    make, name, settings = runnable(case)
    model = make()
    x, editor = inputs_for(model), Editor(model)
    wanted, earlier = outputs(model, x), {key: setting(editor, name, key) for key in settings}

    report = editor.update(name, **settings)
    assert report.params_after > report.params_before
    assert report.resized and not (report.new or report.refitted or report.dropped or says_changed(report))
    assert difference(outputs(editor.model, x), wanted) < 1e-5

    assert editor.update(name, **earlier).params_after == model.count_params()
    assert difference(outputs(editor.model, x), wanted) < 1e-5


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="TensorFlow has no such convolution on every CPU")
def test_widening_with_channels_first():
    model = chain((3, 6, 6), conv(4, "a", **FIRST), layers.BatchNormalization(axis=1), layers.Flatten(**FIRST))
    x, editor = inputs_for(model), Editor(model)
    editor.update("a", filters=7)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


@pytest.mark.parametrize("case", ["batch norm and flatten", "lstm", "keys and values", "residual"])
@pytest.mark.core
def test_the_new_units_learn(case):
    make, name, settings = runnable(case)
    model = make()
    editor = Editor(model, (inputs_for(model, 64), np.random.default_rng(0).normal(size=(64, 4))))
    editor.update(name, **settings)
    start = [array(weight) for weight in editor.model.get_layer(name).weights]
    editor.fit(epochs=2, verbose=0)
    for before, weight in zip(start, editor.model.get_layer(name).weights, strict=True):
        if "kernel" in weight.name:
            assert np.mean(before[..., -1] != array(weight)[..., -1]) > 0.5


@pytest.mark.parametrize("initializer", ["identity", "zeros"])
def test_new_units_learn_where_the_initializer_would_leave_them_dead(initializer):
    model = chain((6,), layers.Dense(6, "relu", kernel_initializer=initializer, name="a"))
    x = inputs_for(model, 64)
    editor = Editor(model, (x, x[:, :4]))
    editor.update("a", units=12)
    editor.fit(verbose=0)
    assert np.abs(keras.ops.convert_to_numpy(editor.model.get_layer("out").kernel)[6:]).min() > 0


@pytest.mark.parametrize("settings", [{"output_dim": 6}, {"input_dim": 12}])
def test_an_embedding_that_began_from_an_array_is_widened(settings):
    vectors = keras.initializers.Constant(np.random.default_rng(0).normal(size=(9, 4)).astype("float32"))
    model = chain((6,), layers.Embedding(9, 4, embeddings_initializer=vectors, name="embed"), dtype="int32")
    editor, x = Editor(model), inputs_for(model)
    assert 'default takes over: "embed/embeddings"' in " ".join(editor.update("embed", **settings).notes)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5
    assert type(editor.model).from_config(editor.model.get_config()).count_params() > model.count_params()


def test_the_report_names_the_layers_that_an_add_ties():
    editor = Editor(zoo.resnet())
    report = editor.update("one_b", filters=9)
    assert report.notes == ('Tied to the same channels, and so resized too: "stem", "two_b".',)
    assert {"stem/kernel", "one_a/kernel", "two_b/bias", "out/kernel"} < set(report.resized)
    assert {"one_a/bias", "one_norm/gamma", "out/bias"} < set(report.kept)


def test_a_tie_that_the_same_batch_undoes_does_not_hold():
    editor = Editor(zoo.resnet())
    with editor.batch():
        editor.update("two_b", filters=9)
        editor.remove("two_add")
    assert [editor.model.get_layer(name).filters for name in ("stem", "one_b", "two_b")] == [6, 6, 9]


def test_a_width_in_an_assigned_config_is_carried_too():
    model = zoo.resnet()
    x, editor = inputs_for(model), Editor(model)
    config = editor.config
    config["config"]["layers"][1]["config"]["filters"] = 8
    editor.config = config
    assert editor.model.get_layer("two_b").filters == 8
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


def test_across_a_layer_normalization_the_report_says_that_the_function_changed():
    report = Editor(zoo.transformer()).update("embed", output_dim=12)
    assert 'The function changed: "norm_1" (LayerNormalization) works across channels' in "".join(report.notes)
    assert not report.new


def test_more_input_channels_leave_the_old_function_intact():
    model = chain(IMAGE, layers.Normalization(mean=[1, 2, 3], variance=[4, 5, 6]), conv(4, "a"))
    editor = Editor(model)
    assert editor.update("x", shape=(8, 8, 5)).resized == ("a/kernel",)
    x = inputs_for(editor.model)
    assert difference(outputs(editor.model, x), outputs(model, x[..., :3])) < 1e-5


@pytest.mark.parametrize("by", ["update", "replace"])
def test_a_head_with_more_classes_keeps_those_that_it_had(by):
    model = chain((5,), dense(6, "a"))
    x, editor = inputs_for(model), Editor(model)
    report = editor.update("out", units=7) if by == "update" else editor.replace("out", layers.Dense(7))
    assert report.resized == ("out/kernel", "out/bias")
    assert difference(outputs(editor.model, x)[:, :4], outputs(model, x)) < 1e-6


def test_a_layer_with_no_rule_follows_a_wider_input():
    class Gain(keras.Layer):
        def build(self, shape):
            self.gain = self.add_weight(shape=shape[-1:], initializer="ones", name="gain")
            self.shift = self.add_weight(shape=(), initializer="ones", name="shift")

        def call(self, x):
            return x * self.gain + self.shift

    report = Editor(chain((5,), dense(6, "a"), Gain(name="own"))).update("a", units=8)
    assert "own/gain" in report.resized and "own/shift" in report.kept and not says_changed(report)


def test_a_weight_that_changes_its_rank_is_new_and_the_report_says_so():
    class Gain(keras.Layer):
        def __init__(self, each):
            super().__init__(name="own")
            self.each = each

        def build(self, shape):
            self.gain = self.add_weight(shape=shape[-1:] if self.each else (), initializer="ones", name="gain")

        def call(self, x):
            return x * self.gain

    model = chain((5,), dense(6, "a"), Gain(each=False))
    model.get_layer("own").gain.assign(2.0)
    report = Editor(model).update("own", each=True)
    assert report.new == ("own/gain",) and says_changed(report)
    assert 'The axes of "own" cannot be told' in "".join(report.notes)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (
            lambda: [layers.Reshape((2, 3), name="b")],
            r'"b" \(Reshape\) cannot take.*\(None, 7\).*Change its target_shape',
        ),
        (lambda: [layers.GroupNormalization(2, name="b")], r'"b" \(GroupNormalization\).*multiples of 2'),
    ],
)
def test_a_width_that_cannot_be_followed_names_the_layer_and_a_remedy(parts, message):
    with pytest.raises(EditError, match=message):
        Editor(chain((5,), dense(6, "a"), *parts())).update("a", units=7)


def test_a_width_that_is_tied_to_an_input_is_refused():
    editor = Editor(chain((5,), lambda x: layers.Add(name="add")([x, dense(5, "a")(x)])))
    with pytest.raises(
        EditError, match=r'"add" \(Add\) cannot take.*\(None, 5\) and \(None, 7\).*Make its inputs match'
    ):
        editor.update("a", units=7)


def test_without_repair_a_weight_whose_shape_changes_is_drawn_and_nothing_follows():
    editor = Editor(zoo.resnet())
    editor.repair = False
    report = editor.update("one_a", filters=7)
    assert not report.resized and {"one_a/kernel", "one_norm/gamma", "one_b/kernel"} < set(report.new)
    with pytest.raises(EditError, match='"one_add"'):
        editor.update("one_b", filters=9)
