"""Data as people bring it, from opening to the page. Each trains as in Keras, or is refused with its cause."""

import itertools

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from models import LOSS, same, steps, values
from numpy.testing import assert_allclose
from page import shown

from regraft import EditError, Editor

DRAW = np.random.default_rng(0)
X, Y = DRAW.normal(size=(12, 4)).astype("float32"), np.arange(12) % 3
IMAGES = DRAW.integers(0, 256, (12, 4, 4, 1), "uint8")
ONE_HOT, SHUFFLED, NAMES = np.eye(3, dtype="float32")[Y], DRAW.permutation(12), np.array(["cat", "dog", "eel"])[Y]
TABLE = np.column_stack([X[:, 0], Y, Y == 1, Y + 1]).astype("float32")
CATEGORICAL, BINARY = "categorical_crossentropy", "binary_crossentropy"


def network(loss=None, shape=(4,), units=3, activation="softmax"):
    """It is compiled if it has a loss."""
    keras.utils.set_random_seed(0)
    stem = [layers.Rescaling(1 / 255), layers.Conv2D(2, 2), layers.Flatten()] if len(shape) == 3 else []
    hidden = [layers.Dense(6, "tanh", name="first"), layers.Dense(5, "tanh", name="second")]
    model = keras.Sequential(
        [keras.Input(shape, name="x"), *stem, *hidden, layers.Dense(units, activation, name="out")]
    )
    if loss:
        model.compile("adam", loss, run_eagerly=True)
    return model


def frame(**columns):
    plain = {"height": X[:, 0].astype("float64"), "rooms": Y, "sold": Y == 1, "floor": (Y + 1).astype("uint8")}
    return pd.DataFrame(plain | columns, index=SHUFFLED)


def spoiled(array, place, value=np.nan):
    array = array.astype(object if value is None or isinstance(value, str) else "float64")
    array[place] = value
    return array


def dataset(*arrays):
    return pytest.importorskip("tensorflow").data.Dataset.from_tensor_slices(arrays)


def for_ever(x, y):
    while True:
        yield from ((x[start : start + 8], y[start : start + 8]) for start in (0, 8))


PLAIN = {
    "classes": (X, Y, {"loss": LOSS}),
    "table": (TABLE, Y, {"loss": LOSS}),
    "images": (IMAGES.astype("float32"), Y, {"loss": LOSS, "shape": (4, 4, 1)}),
    "one-hot": (X, ONE_HOT, {"loss": CATEGORICAL}),
    "binary": (X, ONE_HOT[:, :1], {"loss": BINARY, "units": 1, "activation": "sigmoid"}),
    "values": (X, Y[:, None] * np.float32(7) - 5, {"loss": "mean_squared_error", "units": 1, "activation": None}),
    "from 1": (X, Y + 1, {"loss": LOSS, "units": 4}),
    "three rows": (X[:3], Y[:3], {"loss": LOSS}),
    "one row": (X[1:2], Y[1:2], {"loss": LOSS}),
}
"""Arrays that plain Keras trains on, each with the right model and loss."""

NULLABLE = {"rooms": pd.array(Y, "Int64"), "sold": pd.array(Y == 1, "boolean"), "floor": pd.Categorical(Y + 1)}
BROUGHT = {
    "a frame of all sorts": ("table", frame(**NULLABLE), pd.Series(Y, SHUFFLED[::-1], "category")),
    "uint8 with no channel axis": ("images", IMAGES[..., 0], Y.astype("uint8")[:, None]),
    "labels as True and False": ("binary", [tuple(row) for row in X], list(Y == 0)),
    "one row": ("one row", X[1:2].astype("float64"), [1.0]),
    "a frame of mixed types": ("table", frame(), pd.Series(Y, SHUFFLED, "Int64")),
    "a frame of objects": ("table", frame().astype(object), pd.DataFrame({"kind": Y})),
    "uint8 images": ("images", IMAGES, Y),
    "float16 labels in a column": ("classes", X.astype("float64"), Y.astype("float16")[:, None]),
    "lists": ("classes", X.tolist(), tuple(Y.tolist())),
    "a spare last axis": ("classes", X[..., None], Y),
    "another byte order, backwards": ("classes", X[::-1].astype(">f8")[::-1], Y[::-1].copy()[::-1]),
    "dummies": ("one-hot", X, pd.get_dummies(NAMES)),
    "one-hot integers": ("one-hot", X, ONE_HOT.astype(int).tolist()),
    "zeros and ones": ("binary", X, (Y == 0).astype(int)),
    "whole numbers to predict": ("values", X, pd.Series(Y * 7 - 5)),
    "labels from 1, with a unit to spare": ("from 1", X, Y + 1),
    "fewer rows than a batch": ("three rows", X[:3], Y[:3]),
}


@pytest.mark.parametrize("kind", BROUGHT)
def test_it_trains_as_in_keras_and_serves_all_along_the_way(kind, page_of):
    plain, *data = BROUGHT[kind]
    x, y, settings = PLAIN[plain]
    by_keras = network(**settings)
    history = by_keras.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0).history
    editor = Editor(network(**settings | {"loss": None}), validation_data=tuple(data), batch_size=8, seed=0)
    editor.data, page = tuple(data), page_of(editor)
    editor.fit(shuffle=False, verbose=0)
    page.ask("train", epochs=1)
    editor.wait()
    assert editor.model.loss.name == settings["loss"]
    for got, wanted in zip(values(editor.model), values(by_keras), strict=True):
        assert_allclose(got, wanted, atol=1e-5)
    assert_allclose(editor.history["loss"], history["loss"], rtol=1e-4)
    loss, outputs = by_keras.evaluate(x, y, verbose=0), by_keras.predict(x, verbose=0)
    assert [editor.history["val_loss"][-1], editor.evaluate()["loss"]] == pytest.approx([loss] * 2, rel=1e-4)
    assert_allclose(editor.predict(data[0]), outputs, atol=1e-4)

    page.watch(mode="activations", paths=["x", "out"], inside="first", outcome=0)
    outcome, inside = page.insight("outcome"), page.insight("inside")["layers"]["first"]
    assert (outcome["reason"], outcome["rows"], inside["rows"]) == (None, len(x), len(x))
    assert list(page.insight("activations")["layers"]) == ["x", "out"] and inside["health"]["gradient_norm"] > 0
    if plain == "values":
        assert sorted(outcome["scatter"]["true"]) == sorted(y[:, 0])
    else:
        right = (outputs > 0.5) == y if plain == "binary" else outputs.argmax(1) == (y.argmax(1) if y.ndim > 1 else y)
        assert outcome["confusion"]["accuracy"] == pytest.approx(right.mean())

    preview, twin = editor.preview.remove("second"), editor.fork()
    twin.data = x, y
    refitted = editor.remove("second").refitted
    assert refitted == twin.remove("second").refitted and (refitted or len(x) < 12)
    assert_allclose(editor.predict(data[0]), twin.predict(x), atol=1e-3)
    assert preview.before["loss"] == pytest.approx(loss, rel=1e-4)
    assert preview.after["loss"] == pytest.approx(twin.evaluate((x, y))["loss"], rel=1e-3)


DATES = pd.date_range("2020-01-01", periods=12)
REFUSED = {
    'text in "town", "kind", and numbers.*get_dummies': lambda: (frame(town=NAMES, kind=pd.Categorical(NAMES)), Y),
    'text in "height"': lambda: (frame(height=NAMES), Y),
    r"""column "rooms" has the text '\?' in row 5, but 0 in row 0""": lambda: (frame(rooms=spoiled(Y, 5, "?")), Y),
    'the column "floor" holds dates': lambda: (frame(floor=DATES), Y),
    "a Series in the data holds dates": lambda: (X, pd.Series(DATES)),
    "named fields": lambda: (frame().to_records(), Y),
    "lists of unequal lengths": lambda: ([[1, 2, 3, 4], [1, 2]], [0, 1]),
    r"\(4,\) and 7 more. If they are rows, join them with np.stack": lambda: (list(X), Y),
    "labels are text.*np.unique": lambda: (X, pd.Series(NAMES, dtype="category")),
    "text 'dog' in row 1, but nan in row 0.*none missing": lambda: (X, pd.Series(spoiled(NAMES, 0, None))),
    r"need \(None, 4\). They go from 1 to 3, and class numbers start at 0": lambda: (X, Y + 1),
    r"gives shape \(None, 3\).*need \(None, 11\)\.$": lambda: (X, Y * 5),
    "from 0 up, and the labels have -1": lambda: (X, Y - 1),
    "label in row 7 is nan": lambda: (X, pd.Series(spoiled(Y, 7), dtype="Int64")),
    "label in row 0 is nan": lambda: (X, Y * np.nan),
    "label in row 2 is inf": lambda: (X, spoiled(Y, 2, np.inf)),
    r"no rows: its shape is \(0, 4\)": lambda: (frame().query("rooms > 9"), []),
    "no batches": lambda: iter([]),
    "no arrays": lambda: ({}, {}),
    r"same number of rows.*\(12, 4\), \(11,\)": lambda: (frame(), pd.Series(Y[1:])),
    r"single values, not batches.*batch\(32\)": lambda: dataset(X, Y),
    "single values": lambda: zip(X, Y.tolist(), strict=True),
    r"\(None, 4\), but the data has \(4,\).*dataset.batch": lambda: dataset(X, ONE_HOT),
}
REFUSED_BY_OTHERS = {
    "from 0 to 1, and these go from 1 to 2": (PLAIN["binary"][2], (X, Y % 2 + 1)),
    "from 0 to 1, and these go from -1 to 1": (PLAIN["binary"][2], (X, Y % 2 * 2 - 1)),
    r"has \(12, 4, 4\). It has no axis for the 3 channels": ({"loss": LOSS, "shape": (4, 4, 3)}, (IMAGES[..., 0], Y)),
}


@pytest.fixture(scope="module")
def trained():
    editor = Editor(network(LOSS), (X, Y))
    editor.fit(verbose=0)
    return editor


@pytest.mark.parametrize("cause", REFUSED)
def test_it_is_refused_with_its_cause_and_nothing_is_lost(cause, trained):
    weights, data, make = values(trained.model), trained.data, REFUSED[cause]
    for act in (
        lambda: Editor(network(), make()).fit(),
        lambda: setattr(trained, "data", make()),
        lambda: trained.fit(validation_data=make()),
        lambda: trained.evaluate(make()),
    ):
        with pytest.raises(EditError, match=cause):
            act()
    assert trained.data is data and same(values(trained.model), weights) and steps(trained) == 1


@pytest.mark.parametrize("cause", REFUSED_BY_OTHERS)
def test_it_is_refused_whether_the_loss_is_given_or_inferred(cause):
    settings, data = REFUSED_BY_OTHERS[cause]
    for loss in (settings["loss"], None):
        with pytest.raises(EditError, match=cause):
            Editor(network(**settings | {"loss": loss}), data).fit()


def test_class_numbers_are_whole(trained):
    with pytest.raises(EditError, match=r"are whole, and the labels have 0\.5"):
        trained.evaluate((X, Y / 2))


@pytest.mark.parametrize("labels", [Y + 1, NAMES, spoiled(Y, 3), Y * np.nan], ids=["from 1", "text", "NaN", "all NaN"])
def test_the_page_shows_and_edits_a_model_that_its_labels_do_not_suit(labels, page_of):
    for editor in (Editor(network(), (X, labels)), Editor(data=(X, labels))):
        page = page_of(editor)
        page.place("Dense", editor.layers[-1], units=3, activation="softmax")
        page.watch(mode="gradients", paths=editor.layers, outcome=0)
        assert "label" in page.refusal("train", epochs=1)
        assert "label" in editor.preview.reset().notes[-1]
        editor.data = X, Y
        assert editor.preview.reset().before["loss"] > 0


GAPS = {
    'NaN in row 9, column "rooms" of its inputs': (frame(rooms=pd.array(spoiled(Y, 9), "Int64")), Y * 0.5),
    'NaN in row 4, column "sold" of its inputs': (frame(sold=pd.array(spoiled(Y == 1, 4, None), "boolean")), Y * 0.5),
    "infinity in row 3, column 0 of its inputs": (spoiled(X, (3, 0), -np.inf), Y * 0.5),
    "NaN in row 11 of its labels": (X, spoiled(Y * 0.5, 11, None).tolist()),
    "infinity in row 2 of its labels": (X, spoiled(Y, 2, 1e300)),
    "NaN in row 0 of its sample weights": (X, Y * 0.5, spoiled(Y, 0)),
}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("gap", GAPS)
def test_nan_stops_training_with_its_place_and_spoils_no_weight(gap, page_of):
    editor = Editor(network("mse", units=1, activation=None), GAPS[gap], batch_size=8)
    page, weights = page_of(editor), values(editor.model)
    page.watch(mode="gradients", paths=editor.layers, inside="first", outcome=0)
    page.ask("train", epochs=1)
    with pytest.raises(FloatingPointError, match=f"The data has {gap}"):
        editor.wait()
    assert gap in shown(editor, "_progress")["error"]
    assert same(values(editor.model), weights) and steps(editor) == 0
    editor.preview.update("first", units=3)
    editor.update("first", units=3)
    editor.insert(layers.BatchNormalization(), after="first")
    editor.remove("second")
    assert all(np.isfinite(each).all() for each in values(editor.model))


def test_nan_in_a_stream_or_in_validation_data_is_named_too():
    editor = Editor(network(LOSS), for_ever(spoiled(X, (9, 2)), Y))
    with pytest.raises(FloatingPointError, match="The data has NaN in column 2 of its inputs"):
        editor.fit(steps_per_epoch=2, verbose=0)
    with pytest.raises(EditError, match="validation data has NaN in row 9, column 2 of its inputs"):
        editor.fit(x=X, y=Y, validation_data=(spoiled(X, (9, 2)), Y), verbose=0)
    editor.learning_rate = 1e38
    with pytest.raises(FloatingPointError, match="Lower the learning rate, or scale the data"):
        editor.fit(x=X, y=Y, epochs=9, verbose=0)


ENDLESS = {
    "a generator of frames and lists": lambda: for_ever(pd.DataFrame(X), Y.tolist()),
    "tf.data": lambda: dataset(X.astype("float64"), Y).batch(8).repeat(),
    "a cycle": lambda: itertools.cycle([(X[:8], Y[:8]), (X[8:], Y[8:])]),
}


@pytest.mark.parametrize("kind", ["a generator of frames and lists", "tf.data", "a cycle"])
def test_data_that_repeats_for_ever_needs_steps_and_then_trains_as_in_keras(kind, page_of):
    by_keras, make = network(LOSS), ENDLESS[kind]
    history = by_keras.fit(X, Y, batch_size=8, epochs=2, shuffle=False, validation_data=(X, Y), verbose=0).history
    editor = Editor(network(LOSS), make(), make())
    page = page_of(editor)
    page.watch(mode="activations", paths=editor.layers, outcome=0)
    if "generator" not in kind:  # A generator does not say whether it ends.
        assert "editor.fit(steps_per_epoch=" in page.refusal("train", epochs=1)
        for act in (lambda: editor.fit(steps_per_epoch=2), editor.evaluate, lambda: editor.predict(make())):
            with pytest.raises(EditError, match="repeats for ever"):
                act()
    editor.fit(steps_per_epoch=2, validation_steps=2, verbose=0)
    page.ask("train", epochs=1)
    editor.wait()
    for got, wanted in zip(values(editor.model), values(by_keras), strict=True):
        assert_allclose(got, wanted, atol=1e-6)
    assert_allclose(editor.history["val_loss"], history["val_loss"], rtol=1e-5)
    assert editor.evaluate()["loss"] == pytest.approx(history["val_loss"][-1], rel=1e-5)
    assert page.insight("outcome")["reason"] is None
    assert editor.preview.remove("second").before["loss"] == pytest.approx(history["val_loss"][-1], rel=1e-2)
    assert editor.remove("second").refitted == ("out/kernel", "out/bias")


def test_a_generator_that_ends_is_read_once_and_then_said_to_have_run_out():
    def once():
        for turn in itertools.count():
            if turn:
                return
            yield X, Y

    editor = Editor(network(LOSS), (X, Y), once())
    with pytest.warns(UserWarning, match="validation data has run out"):
        assert np.isnan(editor.fit(epochs=2, verbose=0)["val_loss"]).tolist() == [False, True]
    with pytest.raises(EditError, match="has run out"):
        editor.evaluate()
    with pytest.raises(EditError, match="repeats for ever"):
        editor.evaluate(itertools.repeat((X, Y)))
