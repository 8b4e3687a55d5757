"""`fit(teacher=…)`. Steps of SGD are checked against gradients that are worked out here, in NumPy."""

import gc
import threading
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers, losses
from models import LOSS, after_batch, cnn, mlp, same, state, two_heads, values
from models_with_parts import gan
from numpy.testing import assert_allclose

import regraft
from regraft import EditError, Editor

TEMPERATURE, SHARE, RATE = 2, 0.75, 0.5
RANDOM = np.random.default_rng(0)
X, CLASSES = RANDOM.normal(size=(8, 4)).astype("float32"), RANDOM.integers(3, size=8)
BITS, AMOUNTS = RANDOM.integers(2, size=(8, 3)).astype("float32"), RANDOM.normal(size=(8, 3)).astype("float32")
WEIGHTS = RANDOM.uniform(size=8).astype("float32")


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def of_classes(z, teachers, y):
    soft = TEMPERATURE * (softmax(z / TEMPERATURE) - softmax(teachers / TEMPERATURE))
    return (1 - SHARE) * (softmax(z) - np.eye(3)[y]) + SHARE * soft


def of_bits(z, teachers, y):
    soft = TEMPERATURE * (sigmoid(z / TEMPERATURE) - sigmoid(teachers / TEMPERATURE))
    return ((1 - SHARE) * (sigmoid(z) - y) + SHARE * soft) / 3


def of_squares(z, teachers, y):
    return 2 * ((1 - SHARE) * (z - y) + SHARE * (z - teachers)) / 3


def of_distances(z, teachers, y):
    return ((1 - SHARE) * np.sign(z - y) + SHARE * np.sign(z - teachers)) / 3


def linear(activation=None, cls=keras.Model):
    x = keras.Input((4,))
    return cls(x, layers.Dense(3, activation, use_bias=False, name="out")(x))


def stepped(model, teacher, data, loss, eager=True, **compiled):
    """The editor after one step on all of the data."""
    model.compile(keras.optimizers.SGD(RATE), loss, run_eagerly=eager, **compiled)
    editor = Editor(model, data=data)
    editor.fit(teacher=teacher, verbose=0)
    return editor


def own_crossentropy(y, logits):
    return keras.ops.sparse_categorical_crossentropy(y, logits, from_logits=True)


OF_LOGITS = losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.mark.parametrize(
    ("activation", "teachers", "loss", "y", "gradient"),
    [
        pytest.param("softmax", None, LOSS, CLASSES, of_classes, marks=pytest.mark.core),
        (None, "softmax", OF_LOGITS, CLASSES, of_classes),
        (None, None, own_crossentropy, CLASSES, of_classes),
        ("sigmoid", None, "binary_crossentropy", BITS, of_bits),
        (None, "sigmoid", losses.BinaryCrossentropy(from_logits=True), BITS, of_bits),
        (None, None, "mse", AMOUNTS, of_squares),
        (None, None, "mae", AMOUNTS, of_distances),
    ],
)
def test_a_step_follows_both_losses_and_the_history_has_the_plain_one(activation, teachers, loss, y, gradient):
    model, teacher = linear(activation), linear(teachers)
    (kernel,), (theirs,) = values(model), values(teacher)
    editor = stepped(model, teacher, (X, y, WEIGHTS), loss, eager=loss != LOSS)
    expected = kernel - RATE * X.T @ (WEIGHTS[:, None] * gradient(X @ kernel, X @ theirs, y)) / len(X)
    assert_allclose(values(editor.model)[0], expected, atol=1e-5)
    assert editor.history == {"loss": [pytest.approx(model.test_on_batch(X, y, WEIGHTS), rel=1e-5)]}


@pytest.mark.parametrize("by", [pytest.param("mask", marks=pytest.mark.core), "weights", "ignore_class"])
def test_padding_teaches_nothing(by):
    def tagger():
        return keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(5, 3, mask_zero=by == "mask")])

    tokens, tags = np.array([[1, 2, 0], [3, 4, 0], [0, 0, 0]]), np.array([[0, 1, 2], [2, 1, 0], [0, 0, 0]])
    model, teacher = tagger(), tagger()
    teacher.set_weights([RANDOM.normal(size=(5, 3))])
    (table,), (theirs,) = values(model), values(teacher)
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1 if by == "ignore_class" else None)
    data = {"weights": (tags, (tokens > 0) * 1.0), "ignore_class": (np.where(tokens, tags, -1),)}.get(by, (tags,))
    editor = stepped(model, teacher, (tokens, *data), loss, eager=by != "mask")
    table[1:] -= RATE * of_classes(table[1:], theirs[1:], [0, 1, 2, 1]) / (9 if by == "weights" else 4)
    assert_allclose(values(editor.model)[0], table, atol=1e-5)


def test_outputs_go_by_name_and_keep_their_loss_weights():
    def heads(*names):
        x = keras.Input((4,))
        return keras.Model(x, [layers.Dense(3, use_bias=False, name=name)(x) for name in names])

    model, teacher = heads("kind", "amount"), heads("amount", "spare", "kind")
    editor = stepped(model, teacher, (X, [CLASSES, AMOUNTS]), [OF_LOGITS, "mse"], loss_weights=[1.0, 0.1])
    for name, gradient, y, weight in (("kind", of_classes, CLASSES, 1), ("amount", of_squares, AMOUNTS, 0.1)):
        kernel, theirs, after = (values(each.get_layer(name))[0] for each in (model, teacher, editor.model))
        assert_allclose(after, kernel - RATE * weight * X.T @ gradient(X @ kernel, X @ theirs, y) / 8, atol=1e-5)


def test_the_outputs_of_a_checkpoint_are_followed_through_edits(few):
    model = two_heads()
    model.compile("sgd", {"digit": LOSS, "ink": "mse"}, run_eagerly=True)
    one, other = (Editor(model, data=(few[0], {"digit": few[1], "ink": few[0].mean(1)}), seed=0) for _ in range(2))
    for editor in (one, other):
        editor.checkpoint("before")
    other.rename("digit", "number")
    other.set_outputs(["ink", "number"])
    for editor in (one, other):
        editor.fit(teacher="before", verbose=0)
    assert_allclose(*(values(each.model.get_layer("body"))[0] for each in (one, other)), atol=1e-6)


def test_a_checkpoint_an_editor_and_a_model_teach_alike_and_never_change(few):
    model = cnn()
    model.run_eagerly = True
    editor = Editor(model, data=(few[0][:64], few[1][:64]), validation_data=few, seed=0)
    editor.fit(verbose=0)
    original = editor.fork()
    then = state(original)
    editor.checkpoint("before")
    editor.update("conv", filters=2)
    editor.checkpoint("cut")
    results = []
    for teacher in ("before", original, original.model, None):
        editor.rewind("cut")
        history = editor.fit(teacher=teacher, verbose=0)
        assert history["val_loss"][-1] == pytest.approx(editor.model.test_on_batch(*few), rel=1e-4)
        results.append(values(editor.model))
    assert [same(results[0], each) for each in results[1:]] == [True, True, False]
    editor.rewind("before")
    assert state(original) == then == state(editor)


@pytest.mark.core
def test_it_goes_on_through_edits_in_the_background_and_the_script_repeats_it(few, tmp_path):
    def opened():
        return Editor(mlp(optimizer="sgd"), data=few, seed=0)

    editor = opened()
    editor.checkpoint("before")
    editor.update("hidden_1", units=8)
    paused = threading.Event()
    pausing = after_batch(2, lambda: (editor.pause(), paused.set()))
    editor.fit(epochs=2, teacher="before", background=True, callbacks=[pausing])
    assert paused.wait(100)
    editor.forget("before")
    editor.update("hidden_2", units=8)
    editor.resume()
    editor.wait()
    editor.save(tmp_path / "taught.regraft")
    script = regraft.load(tmp_path / "taught.regraft").script()
    for text, is_same in ((script, True), (script.replace('teacher="before"', "teacher=None"), False)):
        again = opened()
        exec(text, {"editor": again, "given_lambda_callback": keras.callbacks.Callback()})
        assert same(values(again.model), values(editor.model)) == is_same


def test_the_script_names_the_editor_itself_and_asks_for_any_other_teacher():
    editor = stepped(linear(), linear(), (X, AMOUNTS), "mse")
    editor.fit(teacher=editor, verbose=0)
    assert "teacher=given_teacher)" in editor.script() and editor.script().endswith("teacher=editor)\n")


def test_afterwards_the_teacher_is_freed_and_training_is_plain():
    class Watched(layers.Dense):
        def call(self, x):
            seen.add(self)
            return super().call(x)

    seen, model = weakref.WeakSet(), linear()
    teacher = keras.Sequential([keras.Input((4,)), Watched(3)])
    editor = stepped(model, teacher, (X, AMOUNTS), "mse", eager=False)
    during = []
    editor.fit(teacher=teacher, verbose=0, callbacks=[after_batch(1, lambda: during.append(len(seen)))])
    gc.collect()
    assert during[0] > 0 and set(seen) <= {teacher.layers[0]}
    model.set_weights(values(editor.model))
    editor.fit(verbose=0)
    editor.model.train_on_batch(X, AMOUNTS)
    model.fit(X, AMOUNTS, epochs=2, verbose=0)
    assert_allclose(values(editor.model)[0], values(model)[0], atol=1e-6)


def two_outputs():
    x = keras.Input((4,))
    return keras.Model(x, [layers.Dense(3, name="a")(x), layers.Dense(3, name="b")(x)])


def broken():
    model = linear()
    model.set_weights([np.full((4, 3), np.nan)])
    return model


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda: "befor", 'no checkpoint "befor". Did you mean "before"'),
        (lambda: 3, "a checkpoint's name, an editor or a keras.Model, not a"),
        (lambda: keras.Sequential([layers.Dense(3)]), "has not been built"),
        (lambda: keras.Sequential([keras.Input((4,)), layers.Dense(2)]), r'"out" has shape \(None, 3\).*\(None, 2\)'),
        (lambda: keras.Sequential([keras.Input((5,)), layers.Dense(3)]), "the teacher cannot be used: the input"),
        (two_outputs, 'the teacher\'s outputs are "a", "b"'),
        (broken, 'the teacher gives NaN for "out"'),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(teacher, message):
    editor = Editor(linear(), data=(X, AMOUNTS))
    editor.checkpoint("before")
    then = state(editor)
    with pytest.raises(EditError, match=message):
        editor.fit(teacher=teacher(), verbose=0)
    assert state(editor) == then


def test_a_teacher_that_knows_the_columns_in_another_order_is_refused():
    table = pd.DataFrame(X, columns=list("abcd"))
    editor, teacher = (Editor(linear(), data=(each, AMOUNTS)) for each in (table, table[list("dcba")]))
    with pytest.raises(EditError, match="columns in another order"):
        editor.fit(teacher=teacher, verbose=0)


def test_a_model_of_parts_is_refused():
    editor = Editor(linear(), data=(X, AMOUNTS))
    with pytest.raises(EditError, match="the teacher is made of parts"):
        editor.fit(teacher=Editor(gan()))


class HandsOn(keras.Model):
    def train_step(self, *arguments):
        return super().train_step(*arguments)


class MixesRows(keras.Model):
    def train_step(self, *arguments):
        *held, (x, y) = arguments
        return super().train_step(*held, tuple((each + keras.ops.flip(each, 0)) / 2 for each in (x, y)))


@pytest.mark.core
@pytest.mark.parametrize("eager", [True, False])
def test_a_step_of_the_users_learns_if_it_can_and_is_refused_if_not(eager):
    model, teacher = linear(cls=HandsOn), linear()
    (kernel,), (theirs,) = values(model), values(teacher)
    editor = stepped(model, teacher, (X, AMOUNTS), "mse", eager)
    expected = kernel - RATE * X.T @ of_squares(X @ kernel, X @ theirs, AMOUNTS) / 8
    assert_allclose(values(editor.model)[0], expected, atol=1e-5)
    model = linear(cls=MixesRows)
    model.compile("sgd", "mse", run_eagerly=eager)
    editor = Editor(model, data=(X, AMOUNTS))
    then = state(editor)
    with pytest.raises(EditError, match="own train_step cannot learn from a teacher"):
        editor.fit(teacher=teacher, verbose=0)
    assert state(editor) == then
