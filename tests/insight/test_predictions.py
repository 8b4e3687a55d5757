"""What the page is shown of predictions, against NumPy and plain Keras."""

import base64
import json

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, mlp, two_heads
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import confusion_matrix
from test_layer_views import assert_shows, stack

from regraft import Editor

RANDOM = np.random.default_rng(0)
POINTS = RANDOM.normal((0, 5), (1, 3), (200, 2)).astype("float32")
SIDES = (POINTS[:, 0] > 0).astype(int)


@pytest.fixture
def outcome_of(view_of):
    def outcome_of(model, *data, output=0):
        outcome = view_of(model, *data).outcome(output)
        assert outcome["reason"] is None
        return outcome

    return outcome_of


def grid_of(boundary):
    side, (left, right), (bottom, top) = boundary["picture"]["width"], boundary["x"], boundary["y"]
    centres = (np.arange(side) + 0.5) / side
    return side, np.array([[left + x * (right - left), top - y * (top - bottom)] for y in centres for x in centres])


@pytest.mark.parametrize("activation", ["softmax", None])
@pytest.mark.parametrize("one_hot", [False, True])
def test_confusion_and_samples_of_a_classifier(digits, few, activation, one_hot, outcome_of):
    model, (x, y) = stack((64,), layers.Dense(10, activation)), digits[1]
    labels = np.eye(10)[y] if one_hot else y
    outcome = outcome_of(model, (x[:40], labels[:40]), (x, labels))
    chances = array(model(x) if activation else keras.ops.softmax(model(x)))
    assert (outcome["rows"], outcome["source"], outcome["boundary"]) == (len(x), "validation", None)
    assert outcome["confusion"] == {
        "classes": list(range(10)),
        "counts": confusion_matrix(y, chances.argmax(1)).tolist(),
        "totals": np.bincount(y).tolist(),
        "total_classes": 10,
        "accuracy": np.mean(y == chances.argmax(1)),
    }
    assert len(outcome["samples"]) == 12
    for sample in outcome["samples"]:
        row = sample["row"]
        assert (sample["label"], sample["predicted"]) == (y[row], chances[row].argmax())
        assert sample["confidence"] == pytest.approx(chances[row].max(), rel=1e-4)
        assert_shows(sample["picture"], x[row].reshape(8, 8))


@pytest.mark.parametrize("activation", ["sigmoid", None])
def test_boundary_of_a_binary_classifier(activation, outcome_of):
    model = stack((2,), layers.Dense(1, activation))
    model.set_weights([np.array([[2.0], [-0.5]]), np.array([1.0])])
    outcome = outcome_of(model, (POINTS, SIDES))
    boundary = outcome["boundary"]
    side, grid = grid_of(boundary)
    chance = 1 / (1 + np.exp(-(grid @ [2, -0.5] + 1)))
    assert_shows(boundary["picture"], np.maximum(chance, 1 - chance).reshape(side, side))
    assert_array_equal(list(base64.b64decode(boundary["labels"])), chance > 0.5)
    assert (boundary["classes"], boundary["picture"]["low"], boundary["picture"]["high"]) == (2, 0, 1)
    assert sorted(boundary["points"]) == sorted(np.column_stack([POINTS, SIDES]).tolist())
    assert outcome["confusion"]["counts"] == confusion_matrix(SIDES, POINTS @ [2, -0.5] + 1 > 0).tolist()


def test_regression_has_a_scatter_and_a_surface_whose_range_covers_the_labels(outcome_of):
    model, values = stack((2,), layers.Dense(1)), 100 * POINTS[:, 0]
    outcome = outcome_of(model, (POINTS, values))
    boundary, scatter = outcome["boundary"], outcome["scatter"]
    side, grid = grid_of(boundary)
    assert_shows(boundary["picture"], array(model(grid)).reshape(side, side))
    assert (boundary["classes"], boundary["labels"], outcome["confusion"]) == (0, None, None)
    assert boundary["picture"]["high"] == np.abs(values).max()
    expected = sorted(zip(values, array(model(POINTS))[:, 0], strict=True))
    assert_allclose(sorted(zip(scatter["true"], scatter["predicted"], strict=True)), expected, atol=1e-5)


def test_each_head_is_judged_by_its_own_labels(few, outcome_of):
    model, (x, y) = two_heads(), few
    data = {"pixels": x}, {"ink": x.sum(1), "digit": y}
    digit, ink = outcome_of(model, data, output=7), outcome_of(model, data, output=1)
    assert (digit["outputs"], digit["output"], ink["output"]) == (["digit", "ink"], 0, 1)
    assert digit["confusion"]["accuracy"] == np.mean(array(model(x)[0]).argmax(1) == y)
    assert sorted(ink["scatter"]["true"]) == sorted(x.sum(1))


def test_labels_per_time_step_leave_out_the_padding_and_the_rare_classes(outcome_of):
    model = stack((6,), layers.Embedding(30, 4, mask_zero=True), layers.Dense(30, "softmax"), dtype="int32")
    x = RANDOM.integers(1, 30, (50, 6)) * (np.arange(6) < RANDOM.integers(1, 7, (50, 1)))
    y = RANDOM.integers(5, 25, x.shape)
    y[0, 0] = 29
    confusion = outcome_of(model, (x, y))["confusion"]
    truth, predicted = y[x > 0], array(model(x)).argmax(-1)[x > 0]
    assert (confusion["classes"], confusion["total_classes"]) == (list(range(5, 25)), 30)
    assert confusion["counts"] == confusion_matrix(truth, predicted, labels=range(5, 25)).tolist()
    assert confusion["accuracy"] == np.mean(truth == predicted)


def test_a_tf_dataset_shows_the_same_as_its_arrays(few, view_of):
    tf = pytest.importorskip("tensorflow")
    stream, arrays = view_of(mlp(), tf.data.Dataset.from_tensor_slices(few).batch(24)), view_of(mlp(), few)
    assert (stream.inside("out")["rows"], stream.outcome()["rows"]) == (128, 128)
    assert stream.outcome() == arrays.outcome()
    assert stream.activations(["out"], row=100) == arrays.activations(["out"], row=100)


def test_the_sample_of_a_generator_grows_with_what_training_has_drawn(few, view_of):
    editor = Editor(mlp(), ((few[0][at : at + 32], few[1][at : at + 32]) for at in range(0, 128, 32)))
    view = view_of(editor)
    assert view.outcome()["rows"] == 32
    editor.fit(verbose=0)
    assert view.outcome()["rows"] == 128


def test_a_fixed_batch_size_is_kept_to(few, view_of):
    model = keras.Sequential([keras.Input(batch_shape=(24, 64)), layers.Dense(10, "softmax", name="out")])
    view = view_of(model, few, batch_size=24)
    assert (
        view.outcome()["confusion"]["counts"]
        == confusion_matrix(few[1], array(model.layers[0](few[0])).argmax(1)).tolist()
    )
    assert view.health(["out"])["out"]["gradient_norm"] > 0


def test_it_follows_training_edits_and_new_data(editor, digits, view_of):
    view = view_of(editor)

    def assert_up_to_date():
        x, y = editor.validation_data
        expected = confusion_matrix(y, array(editor.model(x)).argmax(1)).tolist()
        assert [view.outcome()["confusion"]["counts"] for _ in range(5)] == [expected] * 5

    assert_up_to_date()
    editor.fit(epochs=3, verbose=0)
    assert_up_to_date()
    editor.remove("hidden_2")
    assert_up_to_date()
    editor.validation_data = digits[1]
    assert_up_to_date()


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        (None, "The data has no labels for this output."),
        (np.full(8, 12), "The output has 10 classes, but the labels go from 12 to 12."),
        (np.zeros((8, 3)), "The output has shape (None, 10), but the labels have (None, 3)."),
    ],
)
def test_labels_that_do_not_fit_give_a_reason(few, labels, reason, view_of):
    assert view_of(mlp(optimizer=None), (few[0][:8], labels)).outcome()["reason"] == reason


def test_a_model_that_gives_nan_says_so(few, view_of):
    model = stack((64,), layers.Dense(10, "softmax", name="out"))
    model.layers[0].bias.assign([np.nan] * 10)
    model.compile("adam", LOSS)
    view = view_of(model, few)
    assert view.outcome()["reason"] == "The model gives NaN or infinity."
    json.dumps([view.health(["out"]), view.activations(["out"]), view.inside("out")["weights"]], allow_nan=False)


def test_an_empty_canvas_has_only_its_input_to_show(view_of):
    editor = Editor(data=(POINTS, SIDES))
    view = view_of(editor)
    assert view.outcome()["reason"] == "The model has no layers yet."
    assert view.thumbnails(editor.layers) == {}
    assert_shows(view.activations(editor.layers, row=3)[editor.layers[0]], POINTS[3:4])


def test_steps_whose_sample_weight_is_zero_are_not_counted(outcome_of):
    model = keras.Sequential([keras.Input((3,), dtype="int32"), layers.Embedding(4, 4), layers.Softmax()])
    model.compile("adam", LOSS)
    ids = np.tile([1, 2, 0], (5, 1))
    confusion = outcome_of(model, (ids, ids, (ids > 0).astype("float32")))["confusion"]
    assert confusion["totals"] == [0, 5, 5, 0]
