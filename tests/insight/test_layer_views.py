"""What the page is shown of layers, against NumPy and plain Keras."""

# ruff: noqa: RUF001
import base64
import json

import internals
import keras
import numpy as np
import pytest
import zoo
from keras import layers
from models import LOSS, array, mlp, nested, two_heads
from numpy.testing import assert_allclose, assert_array_equal

from regraft import Editor

RANDOM = np.random.default_rng(0)


def stack(shape, *parts, dtype=None):
    return keras.Sequential([keras.Input(shape, name="x", dtype=dtype), *parts])


def assert_shows(picture, expected):
    """`expected` has NaN where there is no cell. The values agree to within one level."""
    json.dumps(picture, allow_nan=False)
    levels = np.frombuffer(base64.b64decode(picture["data"]), np.uint8).astype(float)
    shape = (picture["height"], picture["width"], *[3][: picture["channels"] // 3])
    assert shape == expected.shape
    low, high, shown = picture["low"], picture["high"], np.isfinite(expected)
    if picture["channels"] == 1:
        assert_array_equal(levels.reshape(shape) > 0, shown)
    share = (levels - 1) / 254 if picture["channels"] == 1 else levels / 255
    assert_allclose((low + share * (high - low)).reshape(shape)[shown], expected[shown], atol=(high - low) / 254)
    assert low == -high if expected[shown].min() < 0 else low == 0


def side_by_side(tiles, across):
    height, width, *colours = tiles[0].shape
    cells = np.full((-(-len(tiles) // across) * (height + 1) - 1, across * (width + 1) - 1, *colours), np.nan)
    for at, tile in enumerate(tiles):
        top, left = at // across * (height + 1), at % across * (width + 1)
        cells[top : top + height, left : left + width] = tile
    return cells


@pytest.mark.parametrize(
    ("shape", "layer", "caption", "expected"),
    [
        ((5,), lambda: layers.Dense(7), "5 inputs × 7 units", lambda kernel: kernel),
        ((300,), lambda: layers.Dense(200), "first 32 of 300 inputs × first 32 of 200 units", lambda k: k[:32, :32]),
        ((4,), lambda: layers.Embedding(9, 3), "9 tokens × 3 features", lambda table: table),
        ((6, 6, 5), lambda: layers.Conv2D(4, 1), "5 inputs × 4 filters", lambda kernel: kernel[0, 0]),
        ((9, 2), lambda: layers.Conv1D(4, 3), "6 taps × 4 filters", lambda k: np.vstack([k[:, 0], k[:, 1]])),
        (
            (6, 6, 3),
            lambda: layers.Conv2D(4, 3),
            "4 filters, 3 × 3",
            lambda kernel: side_by_side([kernel[..., at] for at in range(4)], 2),
        ),
        (
            (6, 6, 16),
            lambda: layers.Conv2D(256, 3),
            "first 64 of 256 filters, 3 × 3, first of 16 inputs",
            lambda kernel: side_by_side([kernel[:, :, 0, at] for at in range(64)], 8),
        ),
        (
            (6, 6, 5),
            lambda: layers.DepthwiseConv2D(3),
            "5 filters, 3 × 3",
            lambda kernel: side_by_side([kernel[:, :, at, 0] for at in range(5)], 3),
        ),
        ((7,), layers.BatchNormalization, "7 values", lambda gamma: np.append(gamma, [np.nan] * 2).reshape(3, 3)),
    ],
)
def test_a_thumbnail_shows_the_main_weight(shape, layer, caption, expected, view_of):
    model = zoo.scrambled(stack(shape, layer := layer()))
    pictures = view_of(model).thumbnails(["x", layer.name, "unknown"])
    assert list(pictures) == [layer.name]
    assert pictures[layer.name]["caption"] == caption
    assert_shows(pictures[layer.name], expected(array(layer.weights[0])))


@pytest.mark.parametrize("units", [8, 400])
@pytest.mark.parametrize("spoiled", [False, True])
def test_histograms_count_the_finite_values(units, spoiled, view_of):
    model = stack((64,), layers.Dense(units, name="dense"))
    kernel = RANDOM.normal(1, 2, (64, units)).astype("float32")
    kernel[0, :2] = (np.nan, np.inf) if spoiled else 0
    model.layers[0].kernel.assign(kernel)
    of_kernel, of_bias = views = view_of(model).inside("dense")["weights"]
    json.dumps(views, allow_nan=False)
    finite = kernel[np.isfinite(kernel)]
    counts, edges = np.histogram(finite, 32)
    assert (of_kernel["name"], of_kernel["shape"], of_bias["name"]) == ("kernel", [64, units], "bias")
    assert np.abs(of_kernel["histogram"]["counts"] - counts).sum() <= 2
    found = [of_kernel["histogram"]["low"], of_kernel["histogram"]["high"], of_kernel["mean"], of_kernel["std"]]
    assert_allclose(found, [edges[0], edges[-1], finite.mean(), finite.std()], rtol=1e-4)
    assert_shows(of_kernel["picture"], kernel[:, :96])
    assert sum(of_bias["histogram"]["counts"]) == units


def test_weights_of_a_nested_model_are_named_from_within_it_and_leave_out_random_state(view_of):
    inner = keras.Sequential([keras.Input((4,)), layers.Dropout(0.5), layers.Dense(2, name="a")], name="inner")
    assert [each["name"] for each in view_of(stack((4,), inner)).inside("inner")["weights"]] == ["a/kernel", "a/bias"]


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_activations_of_images(data_format, view_of):
    images = RANDOM.random((5, 6, 6, 3)).astype("float32")
    fed = images if data_format == "channels_last" else images.transpose(0, 3, 1, 2)
    up = layers.UpSampling2D(16, data_format, name="up")
    model = stack(fed.shape[1:], layers.Conv2D(4, 3, data_format=data_format, name="conv"), layers.Dropout(0.5), up)
    try:
        model(fed)
    except Exception:
        pytest.skip("This backend cannot convolve in that format on the CPU.")
    pictures = view_of(model, fed).activations(["x", "conv", "up"], row=2)
    kernel, patches = array(model.layers[0].kernel), np.lib.stride_tricks.sliding_window_view(images[2], (3, 3), (0, 1))
    maps = np.einsum("hwcij,ijcf->fhw", patches, kernel)
    assert_shows(pictures["x"], images[2])
    assert_shows(pictures["conv"], side_by_side(maps, 2))
    assert_shows(pictures["up"], side_by_side(maps.repeat(16, 1).repeat(16, 2)[:, 2::5, 2::5], 2))


def test_activations_are_of_the_held_out_row_and_reach_into_nested_models(digits, few, view_of):
    model, (x, y) = nested(), digits[1]
    view = view_of(model, few, (x, y))
    stem = model.get_layer("stem")(x[300:301])
    block = model.get_layer("block")
    expected = {"pixels": x[300], "block/in": stem, "block/one": block.get_layer("one")(stem), "block": block(stem)}
    assert view.inside("stem")["rows"] == len(x)
    for path, picture in zip(expected, view.activations(list(expected), row=300).values(), strict=True):
        assert_shows(picture, array(expected[path]).reshape(2 * [8 if path == "pixels" else 4]))
    assert view.inside("stem", row=len(x))["row"] == 0


@pytest.mark.parametrize("make", [zoo.transformer, zoo.siamese, zoo.shared_with_nested, zoo.resnet])
@pytest.mark.parametrize("size", [3, 32])
def test_every_layer_has_a_picture_within_the_size(make, size):
    model = make()
    editor = Editor(model, (zoo.inputs_for(model), RANDOM.normal(size=(8, 4))))
    inspector = internals.inspector_of(editor)
    activations, thumbnails = inspector.activations(editor.layers, 1, size), inspector.thumbnails(editor.layers, size)
    assert list(activations) == editor.layers
    assert_shows(activations["out"], zoo.outputs(model, zoo.inputs_for(model))[1].reshape(2, 2))
    for picture in (*activations.values(), *thumbnails.values()):
        assert max(picture["width"], picture["height"]) <= size


def norms_from_a_step(model, *batch):
    """One step of plain SGD at a rate of 1 moves each weight by its gradient."""
    trained = [layer for layer in model.layers if layer.trainable_weights]
    before = [[array(weight) for weight in layer.trainable_weights] for layer in trained]
    model.train_on_batch(*batch)
    moves = [zip(old, layer.trainable_weights, strict=True) for old, layer in zip(before, trained, strict=True)]
    norms = [np.sqrt(sum(np.sum((old - array(new)) ** 2) for old, new in pairs)) for pairs in moves]
    return {layer.name: norm for layer, norm in zip(trained, norms, strict=True)}


def test_gradient_norms_are_those_of_a_training_step(view_of):
    tokens = keras.Input((5,), dtype="int32", name="tokens")
    x = layers.GlobalAveragePooling1D()(layers.Embedding(6, 4, mask_zero=True, name="embed")(tokens))
    x = layers.Dense(8, kernel_regularizer=keras.regularizers.L2(0.3), activity_regularizer="l1", name="body")(x)
    x = layers.Dense(8, trainable=False, name="frozen")(layers.BatchNormalization(name="norm")(x))
    x = stack((8,), layers.BatchNormalization())(x, training=False)
    model = keras.Model(tokens, {"kind": layers.Dense(3, "softmax", name="a")(x), "size": layers.Dense(1, name="b")(x)})
    model.compile(keras.optimizers.SGD(1.0), {"kind": LOSS, "size": "mse"}, {"kind": 1.0, "size": 0.2})
    x = np.hstack([RANDOM.integers(1, 6, (24, 1)), RANDOM.integers(0, 6, (24, 4))])
    data = x, {"kind": RANDOM.integers(0, 3, 24), "size": RANDOM.normal(size=(24, 1))}, RANDOM.random(24)
    view = view_of(model, data)
    expected = norms_from_a_step(model, *data)
    for _ in range(5):  # The later ones are traced.
        found = view.health([layer.name for layer in model.layers])
        norms = {path: each["gradient_norm"] for path, each in found.items() if each["gradient_norm"] is not None}
        assert norms == pytest.approx(expected, rel=2e-3)


def test_health_follows_freezing_and_a_new_regularizer(few, view_of):
    x, y = few[0][:32], few[1][:32]
    editor = Editor(mlp(optimizer=keras.optimizers.SGD(1.0)), (x, y))
    view = view_of(editor)
    editor.freeze("hidden_1")
    assert view.health(["hidden_1"])["hidden_1"]["gradient_norm"] is None
    editor.unfreeze("hidden_1")
    editor.update("hidden_1", kernel_regularizer=keras.regularizers.L2(0.5))
    found = view.health(["hidden_1"])["hidden_1"]["gradient_norm"]
    assert found == pytest.approx(norms_from_a_step(editor.model, x, y)["hidden_1"], rel=1e-3)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_gives_nearly_the_same(few, policy, view_of):
    def model(dtype):
        keras.utils.set_random_seed(0)
        return stack((64,), layers.Dense(16, "relu", name="a", dtype=dtype), layers.Dense(10, name="b", dtype=dtype))

    mixed, plain = view_of(model(policy), few), view_of(model("float32"), few)
    assert mixed.health(["a"])["a"] == pytest.approx(plain.health(["a"])["a"], rel=0.05)
    assert mixed.activations(["b"])["b"]["high"] == pytest.approx(plain.activations(["b"])["b"]["high"], 0.05)
    assert mixed.outcome()["confusion"]["accuracy"] == pytest.approx(plain.outcome()["confusion"]["accuracy"], abs=0.03)


def test_dead_units_are_counted_by_channel_even_with_no_labels(view_of):
    model = stack((4, 4, 1), layers.Conv2D(8, 3, name="conv"), layers.ReLU(name="relu"))
    model.layers[0].bias.assign([-99.0] * 3 + [99.0] * 5)
    assert view_of(model, RANDOM.random((9, 4, 4, 1))).health(["conv", "relu", "unknown"]) == {
        "conv": {"gradient_norm": None, "dead_share": None},
        "relu": {"gradient_norm": None, "dead_share": 3 / 8},
    }


def test_without_data_or_fitting_labels_there_are_no_gradients(few, view_of):
    editor = Editor(two_heads())
    view = view_of(editor)
    assert (view.inside("body")["rows"], view.activations(["body"])) == (0, {})
    assert view.outcome()["reason"] == "There is no data."
    assert view.health(["body"]) == {"body": {"gradient_norm": None, "dead_share": None}}
    editor.data = few[0], [few[1], few[0].sum(1)]
    assert view.health(["body"])["body"]["gradient_norm"] > 0


@pytest.mark.parametrize("activation", ["sigmoid", "softmax", "tanh", "linear"])
def test_a_small_output_is_not_stretched_to_full_colour(activation, view_of):
    width = 1 if activation == "linear" else 100
    model = stack((width,), layers.Activation(activation), layers.Dropout(0.5, name="out"))
    rows = np.linspace(0.001, 0.002, width)[None] - 7 * (activation == "sigmoid")
    picture = view_of(model, (rows, rows)).activations(["out"])["out"]
    assert (picture["low"], picture["high"]) == (0, 1) and max(base64.b64decode(picture["data"])) <= 4


def grey_cells(picture):
    """Those that the page draws as exact zeros."""
    levels = np.frombuffer(base64.b64decode(picture["data"]), np.uint8).reshape(picture["height"], picture["width"])
    return picture["marks_zeros"] & (levels == 128)


@pytest.mark.parametrize(
    ("shape", "make", "old", "new", "rows"),
    [
        ((4,), layers.Dense, 8, 12, 4),
        ((4,), layers.Dense, 48, 64, 8),
        pytest.param((4,), layers.Dense, 900, 901, 1, marks=pytest.mark.core),
        ((4, 4, 1), lambda size, **named: layers.Conv2D(size, 2, **named), 12, 16, 8),
    ],
)
def test_the_rows_of_zeros_after_a_widening_are_in_the_picture(shape, make, old, new, rows, view_of):
    editor = Editor(stack(shape, make(old, name="wide"), make(40, name="next")))
    view = view_of(editor)
    assert not grey_cells(view.thumbnails(["next"])["next"]).any()  # However small a value is.
    editor.update("wide", **{"units" if len(shape) == 1 else "filters": new})
    picture = view.thumbnails(["next"])["next"]
    grey = grey_cells(picture)
    assert grey[-rows:].all() and not grey[:-rows].any()
    assert "zeros in grey" in picture["caption"] and not picture["caption"].startswith("first")
