"""Exported layers models, run by the real TensorFlow.js."""

import json

import keras
import numpy as np
import pytest
import tfjs
import zoo
from keras import layers, ops
from models import array, mlp, nested, two_heads
from numpy.testing import assert_allclose
from zoo import IMAGE, SEQUENCE, chain, then

import regraft
from regraft import Editor, FormatError

FIRST = {"data_format": "channels_first"}
ACTIVATIONS = ["relu", "relu6", "elu", "selu", "sigmoid", "tanh", "softmax", "log_softmax", "softplus", "softsign"]
ACTIVATIONS += ["gelu", "mish", "silu", "hard_sigmoid", "hard_silu", "leaky_relu"]


def side_by_side(shape, *parts, dtype=None):
    """Each part takes the input and gives outputs of its own, so that no later layer can hide its mistake."""
    x = keras.Input(shape, name="x", dtype=dtype)
    return zoo.scrambled(keras.Model(x, keras.tree.flatten([part(x) for part in parts])))


def gru(**settings):
    return layers.GRU(3, reset_after=False, **settings)


def embedded(*parts):
    return side_by_side((6,), then(layers.Embedding(9, 4, mask_zero=True), *parts), dtype="int32")


def late_first_call():
    """The loader meets the second call of "b" ready before its first."""
    a, b = layers.Dense(5, "tanh", name="a"), layers.Dense(5, name="b")
    return side_by_side((5,), then(a, layers.Dense(5), a, b), b)


def awkward_names():
    names = ["constructor", "größe", "gr__e", "my_snake_case", "a", "a_activation"]
    return side_by_side((5,), then(*(layers.Dense(3, "hard_sigmoid", name=name) for name in names)))


def used_twice(x):
    y = layers.Dense(3)(x)
    z = layers.Dense(3)(layers.Add()([y, y]))
    return [layers.Multiply()([z, y]), z, z]


def spelt_out_mask(ids):
    mask, x = ops.not_equal(ids, 0), layers.Embedding(9, 3, mask_zero=True)(ids)
    x = layers.LSTM(3, return_sequences=True)(x, mask=mask)
    return layers.LSTM(2)(layers.Dense(2)(x), mask=mask)


def adapted(**settings):
    layer = layers.Normalization(**settings)
    layer.adapt(np.random.default_rng(0).normal(3, 2, (20, *SEQUENCE)).astype("float32"))
    return layer


MODELS = {
    "sequential": lambda: zoo.scrambled(mlp()),
    "two heads": lambda: zoo.scrambled(two_heads()),
    "nested": lambda: zoo.scrambled(nested()),
    "resnet": zoo.resnet,
    "siamese": zoo.siamese,
    "shared with nested": zoo.shared_with_nested,
    "late first call": late_first_call,
    "awkward names": awkward_names,
    "used twice": lambda: side_by_side((5,), used_twice),
    "no weights": lambda: side_by_side((5,), layers.Softmax()),
    "integers": lambda: side_by_side((5,), layers.Rescaling(0.5), layers.Embedding(9, 2), dtype="int32"),
    "activations": lambda: side_by_side((5,), *(layers.Dense(6, name) for name in ACTIVATIONS)),
    "activation layers": lambda: side_by_side(
        SEQUENCE,
        *(layers.ReLU(), layers.ReLU(0.5), layers.ReLU(negative_slope=0.1), layers.ReLU(threshold=0.4)),
        *(layers.LeakyReLU(0.4), layers.ELU(), layers.PReLU(), layers.PReLU(shared_axes=[1])),
        *(
            layers.Softmax(),
            layers.Softmax(1),
            layers.Activation("hard_silu"),
        ),
        layers.Dense(2, layers.LeakyReLU()),
    ),
    "norms": lambda: side_by_side(
        SEQUENCE,
        *(layers.BatchNormalization(), layers.BatchNormalization(1, center=False, scale=False, epsilon=0.1)),
        *(layers.LayerNormalization(), layers.LayerNormalization([1, 2], center=False), layers.LayerNormalization(1)),
        *(adapted(), adapted(axis=1), adapted(axis=None), adapted(invert=True)),
        *(layers.Normalization(mean=1.0, variance=4.0), layers.Rescaling(0.3, -1), layers.Rescaling([1, 2, 3, 4, 5])),
    ),
    "images": lambda: side_by_side(
        (9, 8, 4),
        *(layers.Conv2D(4, 3, 2, "same"), layers.Conv2D(6, (2, 3), groups=2), layers.Conv2D(2, 2, dilation_rate=2)),
        layers.DepthwiseConv2D(2, padding="same", dilation_rate=3, depth_multiplier=2, activation="relu"),
        *(layers.SeparableConv2D(3, 3, 2, depth_multiplier=2), layers.SeparableConv2D(3, 2, dilation_rate=2)),
        *(layers.Conv2DTranspose(2, 3, 2, "same"), layers.Conv2DTranspose(2, 2, 3), layers.Conv2DTranspose(2, 4, 2)),
        *(layers.MaxPooling2D(3, 2, "same"), layers.AveragePooling2D(3, 2, "same"), layers.AveragePooling2D(2)),
        *(layers.GlobalMaxPooling2D(), layers.GlobalAveragePooling2D(keepdims=True), zoo.squeeze_excite),
        *(layers.ZeroPadding2D(((1, 2), (0, 3))), layers.Cropping2D(((1, 2), (0, 3))), layers.UpSampling2D((3, 2))),
        *(
            layers.CenterCrop(4, 5),
            layers.Rescaling([1, 2, 3, 4], 1),
            layers.RandomFlip(),
            layers.SpatialDropout2D(0.5),
        ),
    ),
    "channels first": lambda: side_by_side(
        (3, 6, 5),
        *(layers.Conv2D(4, 3, activation="softmax", **FIRST), layers.Conv2D(4, 1, activation="relu", **FIRST)),
        *(layers.Flatten(**FIRST), layers.GlobalMaxPooling2D(**FIRST), layers.ZeroPadding2D((1, 2), **FIRST)),
        *(layers.UpSampling2D(**FIRST), layers.GlobalAveragePooling2D(keepdims=True, **FIRST)),
    ),
    "sequences of any length": lambda: side_by_side(
        (None, 4),
        *(
            layers.Conv1D(3, 2, 2),
            layers.Conv1D(3, 3, padding="causal", dilation_rate=2),
            layers.Conv1D(4, 2, groups=2),
        ),
        *(layers.DepthwiseConv1D(3, 2, "same"), layers.SeparableConv1D(3, 2), layers.Conv1DTranspose(2, 3, 2)),
        *(layers.MaxPooling1D(), layers.AveragePooling1D(3, 2, "same"), layers.GlobalAveragePooling1D()),
        *(layers.ZeroPadding1D((1, 2)), layers.Cropping1D((2, 1)), layers.UpSampling1D(3), layers.LSTM(2)),
    ),
    "volumes": lambda: side_by_side(
        (4, 5, 4, 2),
        *(layers.Conv3D(2, 2, padding="same"), layers.Conv3DTranspose(2, 2, 2), layers.BatchNormalization()),
        *(layers.MaxPooling3D(), layers.AveragePooling3D(2), layers.GlobalAveragePooling3D()),
        layers.TimeDistributed(keras.Sequential([layers.Conv2D(2, 2, activation="hard_sigmoid"), layers.Flatten()])),
    ),
    "shapes and merges": lambda: side_by_side(
        SEQUENCE,
        *(
            layers.Reshape((-1, 3)),
            layers.Permute((2, 1)),
            then(layers.Flatten(), layers.Flatten(), layers.RepeatVector(2)),
        ),
        *(layers.Dropout(0.5), layers.GaussianNoise(1), layers.GaussianDropout(0.5), layers.AlphaDropout(0.5)),
        *(
            lambda x, merge=merge: merge([x, layers.Dense(5)(x)])
            for merge in (
                *(layers.Subtract(), layers.Average(), layers.Maximum(), layers.Minimum(), layers.Concatenate(1)),
                *(layers.Dot(1), layers.Dot(-1, normalize=True)),
            )
        ),
        lambda x: layers.Dot(1)([layers.Flatten()(x), layers.Dense(30)(layers.Flatten()(x))]),
        lambda x: layers.Add()([x, layers.GlobalMaxPooling1D()(x)]),
    ),
    "recurrent": lambda: side_by_side(
        SEQUENCE,
        *(layers.SimpleRNN(3, go_backwards=True), layers.LSTM(3, return_sequences=True, return_state=True), gru()),
        *(
            layers.LSTM(3, recurrent_activation="hard_sigmoid", use_bias=False),
            gru(recurrent_activation="hard_sigmoid"),
        ),
        *(layers.Bidirectional(layers.LSTM(2, return_sequences=True)), layers.Bidirectional(gru(), "ave")),
        *(layers.Bidirectional(gru(return_state=True), None), layers.TimeDistributed(layers.Dense(2, "relu"))),
        zoo.encoder_decoder,
    ),
    "masked": lambda: embedded(
        *(layers.Dropout(0.1), layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.Dense(3, "relu")),
        *(layers.LayerNormalization(), gru(return_sequences=True), layers.TimeDistributed(layers.Dense(3))),
        *(layers.Bidirectional(gru()), layers.Softmax()),
    ),
    "masked sequence": lambda: embedded(layers.LSTM(3, return_sequences=True), layers.Dense(2)),
    "masking": lambda: side_by_side(SEQUENCE, then(layers.ReLU(threshold=1), layers.Masking(), layers.LSTM(3))),
    "masked mean": lambda: embedded(layers.Dense(3), layers.GlobalAveragePooling1D()),
    "masked both ways": lambda: embedded(layers.Bidirectional(layers.LSTM(2, return_sequences=True))),
    "mask that only Keras passes on": lambda: embedded(layers.LeakyReLU(), layers.LSTM(2)),
    "masked and not": lambda: embedded(
        lambda x: layers.Concatenate()([layers.LSTM(2)(x), layers.LSTM(2)(layers.Conv1D(2, 1)(x)), layers.LSTM(2)(x)])
    ),
    "spelt out mask": lambda: side_by_side((6,), spelt_out_mask, dtype="int32"),
    "unused mask": lambda: embedded(layers.Conv1D(3, 2), layers.LSTM(2)),
    "operations": lambda: side_by_side(
        SEQUENCE,
        *(zoo.operations, lambda x: (3 - x / 4) * np.arange(5, dtype="float32") - 1, lambda x: -x - ops.square(x)),
        *(
            lambda x: x[:, 1:4, -2:],
            lambda x: x[..., 0],
            lambda x: x[:, None, 2],
            lambda x: ops.maximum(x, ops.sigmoid(x)),
        ),
        *(lambda x: ops.sum(x, (1, 2), keepdims=True), lambda x: ops.max(x, 1), lambda x: ops.softmax(x, 1)),
        *(lambda x: ops.squeeze(ops.expand_dims(x, 2), 2), keras.activations.relu, keras.activations.gelu),
        *(ops.hard_sigmoid, ops.silu, ops.leaky_relu, ops.log_softmax),
    ),
    "mixed precision": lambda: side_by_side((5,), layers.Dense(3, dtype="mixed_float16")),
}


def expected(model, x):
    return [array(each).astype("float32") for each in keras.tree.flatten(model(x, training=False))]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    tfjs.require()
    keras.utils.set_random_seed(0)
    cases, jobs = {}, {}
    for name, make in MODELS.items():
        model, folder = make(), tmp_path_factory.mktemp("tfjs")
        x = keras.tree.map_structure(lambda a: a * 2 if a.dtype.kind == "f" else a % 4, zoo.inputs_for(model, rows=3))
        Editor(model).export(folder, format="tfjs")
        cases[name], jobs[name] = (folder, x, expected(model, x)), tfjs.Job(folder, x)
    return {name: (*cases[name], answer) for name, answer in tfjs.run(jobs).items()}


def assert_close(name, outputs, wanted):
    tolerance = 1e-2 if name == "mixed precision" else 2e-5
    for place, (got, each) in enumerate(zip(outputs, wanted, strict=True)):
        assert (got.shape, got.dtype) == (each.shape, each.dtype), f"output {place}"
        assert_allclose(got, each, rtol=tolerance, atol=tolerance, err_msg=f"output {place}")


@pytest.mark.parametrize("name", MODELS)
def test_tensorflow_js_predicts_the_same(name, exported):
    _, _, wanted, answer = exported[name]
    assert_close(name, answer.outputs, wanted)


@pytest.mark.parametrize("name", MODELS)
def test_it_reads_back(name, exported):
    folder, x, wanted, _ = exported[name]
    assert_close(name, expected(regraft.read_model(folder / "model.json"), x), wanted)


class Doubled(layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


REFUSED = {
    "reset_after=False": lambda: chain(SEQUENCE, layers.GRU(2, name="it")),
    "interpolation='nearest'": lambda: chain(IMAGE, layers.UpSampling2D(interpolation="bilinear", name="it")),
    "no MultiHeadAttention": lambda: chain(SEQUENCE, lambda x: layers.MultiHeadAttention(1, 2, name="it")(x, x)),
    'no activation "exponential"': lambda: chain((3,), layers.Dense(2, "exponential", name="it")),
    "Lambda.*Python code": lambda: chain((3,), layers.Lambda(lambda x: x + 1, name="it")),
    "Doubled.*Python code": lambda: chain((3,), Doubled(2, name="it")),
    'called with "training"': lambda: chain((3,), lambda x: layers.Dropout(0.5, name="it")(x, training=True)),
    "treat the mask otherwise": lambda: embedded(layers.Softmax(1, name="it")),
    "hand the initial_state on": lambda: side_by_side(
        SEQUENCE, lambda x: layers.SimpleRNN(5, name="it")(layers.Masking()(x), initial_state=x[:, 0])
    ),
    "alpha=1.0": lambda: chain((3,), layers.ELU(0.5, name="it")),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_it_would_get_wrong_is_refused_by_name(cause, tmp_path):
    with pytest.raises(FormatError, match=cause) as refusal:
        Editor(REFUSED[cause]()).export(tmp_path / "web", format="tfjs")
    assert '"it"' in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_a_new_export_replaces_the_old_shards_and_nothing_else(tmp_path):
    (tmp_path / "index.html").write_text("mine", encoding="utf-8")
    large = side_by_side((1100,), layers.Dense(1000))
    Editor(large).export(tmp_path, format="tfjs")
    names = ["group1-shard1of2.bin", "group1-shard2of2.bin", "index.html", "model.json"]
    assert sorted(each.name for each in tmp_path.iterdir()) == names
    x = zoo.inputs_for(large)
    assert_close("large", tfjs.run({"large": tfjs.Job(tmp_path, x)})["large"].outputs, expected(large, x))

    Editor(mlp()).export(tmp_path / "model.json", format="tfjs")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["group1-shard1of1.bin", "index.html", "model.json"]


def test_a_model_json_that_is_something_else_is_not_overwritten(tmp_path):
    (tmp_path / "model.json").write_text('{"mine": 1}', encoding="utf-8")
    with pytest.raises(FormatError, match=r'"model\.json" is no part of an earlier export'):
        Editor(mlp()).export(tmp_path, format="tfjs")
    assert [json.loads(each.read_bytes()) for each in tmp_path.iterdir()] == [{"mine": 1}]
