"""Input, target and output as pictures, against plain Keras."""

import base64

import keras
import numpy as np
import pytest
from keras import layers
from models import array
from numpy.testing import assert_allclose, assert_array_equal
from test_attention import shaken
from test_layer_views import stack

RANDOM = np.random.default_rng(0)
PHOTOS = RANDOM.random((7, 6, 5, 3)).astype("float32")
MASKS = RANDOM.integers(0, 4, (7, 6, 5))


def levels_of(picture):
    shape = (picture["height"], picture["width"], *[3][: picture["channels"] // 3])
    return np.frombuffer(base64.b64decode(picture["data"]), np.uint8).reshape(shape).astype(int)


def assert_values(picture, expected):
    low, high, levels = picture["low"], picture["high"], levels_of(picture)
    share = (levels - 1) / 254 if picture["channels"] == 1 else levels / 255
    assert_allclose(low + share * (high - low), expected, atol=(high - low) / 254)


@pytest.mark.parametrize(
    ("shape", "drawn"), [((64,), (8, 8)), ((10,), (1, 10)), ((36, 1), (1, 36)), ((6, 5, 1), (6, 5))]
)
def test_an_autoencoder_shows_target_and_output_on_one_scale(shape, drawn, view_of):
    model, clean = stack(shape, layers.Dense(shape[-1])), RANDOM.random((9, *shape))
    noisy = 5 * clean + RANDOM.random(clean.shape)
    outcome = view_of(model, (noisy, clean)).outcome()
    rows = outcome["side_by_side"]["rows"]
    assert (len(rows), outcome["side_by_side"]["classes"], outcome["reason"]) == (6, None, None)
    assert len({(row[part]["low"], row[part]["high"]) for row in rows for part in ("target", "output")}) == 1
    for row in rows:
        for part, values in (("input", noisy), ("target", clean), ("output", array(model(noisy)))):
            assert_values(row[part], values[row["row"]].reshape(drawn))


@pytest.mark.parametrize("first", [False, True])
def test_a_photo_keeps_its_colours_whatever_the_output(first, view_of):
    x = np.moveaxis(PHOTOS, -1, 1) if first else PHOTOS
    row = view_of(stack(x.shape[1:], layers.Rescaling(4, -2)), (x, x)).outcome()["side_by_side"]["rows"][0]
    photo, target = PHOTOS[row["row"]], row["target"]
    assert (target["low"], target["high"]) == pytest.approx((0, 1), abs=0.02)
    assert_values(row["input"], photo)
    assert_values(target, photo)
    assert_values(row["output"], np.clip(4 * photo - 2, target["low"], target["high"]))


@pytest.mark.parametrize("first", [False, pytest.param(True, marks=pytest.mark.core)])
@pytest.mark.parametrize("kind", ["binary", "sparse", "one-hot"])
def test_segmentation_shows_masks(kind, first, view_of):
    axis, masks = 1 if first else -1, MASKS % 2 if kind == "binary" else MASKS
    labels = {"binary": masks[..., None], "sparse": masks, "one-hot": np.eye(4)[masks]}[kind]
    labels = np.moveaxis(labels, -1, axis) if labels.ndim == 4 else labels
    loss = {"binary": "Binary", "sparse": "SparseCategorical", "one-hot": "Categorical"}[kind] + "Crossentropy"
    x, dense = np.moveaxis(PHOTOS, -1, axis), layers.Dense(1 if kind == "binary" else 4)
    parts = [layers.Permute((2, 3, 1)), dense, layers.Permute((3, 1, 2))] if first else [dense]
    model = stack(x.shape[1:], layers.Rescaling(2, -1), *parts)
    model.compile("sgd", getattr(keras.losses, loss)(from_logits=True, axis=axis))
    scores = (2 * PHOTOS - 1) @ array(dense.kernel)
    guesses = scores[..., 0] > 0 if kind == "binary" else scores.argmax(-1)
    outcome = view_of(model, (x, labels)).outcome()
    assert outcome["side_by_side"]["classes"] == list(range(masks.max() + 1))
    assert outcome["confusion"]["accuracy"] == np.mean(guesses == masks)
    for row in outcome["side_by_side"]["rows"]:
        assert_values(row["input"], PHOTOS[row["row"]])
        assert_array_equal(levels_of(row["target"]) - 1, masks[row["row"]])
        assert_array_equal(levels_of(row["output"]) - 1, guesses[row["row"]])


def test_a_softmax_over_the_first_axis_needs_no_loss_to_be_read_as_a_mask(view_of):
    x = np.moveaxis(PHOTOS, -1, 1)
    row = view_of(stack(x.shape[1:], layers.Softmax(axis=1)), (x, MASKS % 3)).outcome()["side_by_side"]["rows"][0]
    assert_array_equal(levels_of(row["output"]) - 1, PHOTOS[row["row"]].argmax(-1))


def test_a_mask_of_any_size_is_thinned_and_ignored_pixels_have_no_class(view_of):
    x, masks = RANDOM.random((2, 128, 96, 3)), RANDOM.choice([0, 1, 255], (2, 128, 96, 1))
    model = shaken(stack((None, None, 3), layers.Conv2D(2, 1, activation="softmax")))
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(ignore_class=255))
    row = view_of(model, (x, masks)).outcome()["side_by_side"]["rows"][0]
    assert_array_equal(levels_of(row["target"]), (masks[row["row"], 1::2, 1::2, 0] + 1) % 256)
    assert_array_equal(levels_of(row["output"]) - 1, array(model(x))[row["row"], 1::2, 1::2].argmax(-1))


def test_each_output_has_its_own_view_and_one_without_labels_says_so(few, view_of):
    (x, y), pixels = few, keras.Input((64,))
    heads = {
        name: layers.Dense(units, name=name)(pixels) for name, units in (("again", 64), ("code", 3), ("digit", 10))
    }
    model = keras.Model(pixels, heads)
    view = view_of(model, (x, {"again": x, "digit": y}))
    again, code, digit = map(view.outcome, range(3))
    row = again["side_by_side"]["rows"][0]
    assert_values(row["target"], x[row["row"]].reshape(8, 8))
    row = code["side_by_side"]["rows"][0]
    assert (code["reason"], row["target"]) == ("The data has no labels for this output.", None)
    assert_values(row["output"], array(model(x)["code"])[[row["row"]]])
    assert (digit["side_by_side"], len(digit["samples"])) == (None, 12)
