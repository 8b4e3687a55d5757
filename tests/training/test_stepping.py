"""Single steps, and what the page reads while training runs: the loss per batch, marks, the rate and the time left."""

import json

import internals
import keras
import numpy as np
import pytest
from models import LOSS, after_batch, mlp, same, steps, values
from numpy.testing import assert_allclose
from page import shown

from regraft import EditError, Editor


def curve_of(editor):
    """The place and the loss of each batch."""
    return {name: curve for name, *curve in json.loads(shown(editor, "_batches"))}.get("loss", [[], []])


def titles(editor):
    return [(mark["title"], mark["at"]) for mark in shown(editor, "_curves")["marks"]]


def test_each_step_is_one_batch_and_together_they_are_a_fit(editor, few, step):
    progress = step(editor)
    assert (progress["state"], progress["batch"], steps(editor)) == ("paused", 1, 1)
    progress = step(editor, times=3)
    assert (progress["state"], progress["epoch"], progress["batch"], steps(editor)) == ("paused", 1, 4, 4)
    assert len(editor.history["val_loss"]) == 1
    with pytest.raises(EditError, match="paused"):
        editor.wait()
    step(editor)
    editor.resume()
    editor.wait()
    twin = Editor(mlp(), data=few, validation_data=few, seed=0)
    assert twin.fit(epochs=2, verbose=0) == editor.history
    assert same(values(twin.model), values(editor.model))
    assert (step(editor, times=4, epochs=1)["state"], steps(editor)) == ("idle", 12)


def test_a_step_pauses_training_that_runs(editor, step):
    editor.fit(epochs=10**6, background=True)
    assert step(editor)["state"] == "paused"


def test_the_curve_has_the_loss_of_each_batch_alone_across_an_edit(few):
    x, y = few[0][:100], few[1][:100]
    editor = Editor(mlp(optimizer=keras.optimizers.SGD(0.0)), data=(x, y))
    losses = keras.ops.convert_to_numpy(keras.losses.get(LOSS)(y, editor.predict(x)))
    with pytest.warns(UserWarning, match="zero"):
        editor.fit(shuffle=False, verbose=0, callbacks=[after_batch(2, lambda: editor.rename("hidden_1", "first"))])
    at, curve = curve_of(editor)
    assert at == [0.25, 0.5, 0.75, 1.0]
    assert_allclose(curve, [losses[start : start + 32].mean() for start in range(0, 100, 32)], rtol=1e-4)
    assert titles(editor) == [('Rename "hidden_1" to "first"', 0.5)]


@pytest.mark.parametrize("length", [700, None])
def test_a_long_curve_is_thinned_evenly(length):
    history = internals.empty_history()
    for epoch in range(30):
        history.begin_epoch(length)
        for batch in range(1, 701):
            history.add_batch({"loss": epoch + batch / 700})
        history.add({"loss": 0.0})
    at, curve = history.batches()["loss"]
    assert 200 <= len(at) <= 400
    assert_allclose(curve, at)
    assert 0 < np.diff(at).min() <= np.diff(at).max() < 30 / 130


@pytest.mark.parametrize("length", [10, None])
def test_the_curve_never_runs_backwards_after_a_stop(length):
    history = internals.empty_history()
    for batches in (5, 10, 3, 10):
        history.begin_epoch(length)
        for _ in range(batches):
            history.add_batch({"loss": 1.0})
        history.mark("Edit")
        history.add({"loss": 1.0}) if batches == 10 else history.end_pass()
    at = history.batches()["loss"][0]
    assert (np.diff(at) > 0).all()
    assert [mark.at for mark in history.marks] == [at[4], 1.0, pytest.approx(1.3), 2.0]


def test_a_generators_batches_and_marks_find_their_places_when_the_epoch_ends(few, step):
    editor = Editor(mlp(), data=((few[0][:8], few[1][:8]) for _ in range(5)))
    step(editor, times=2, epochs=1)
    editor.learning_rate = 0.5
    editor.resume()
    editor.wait()
    assert curve_of(editor)[0] == [0.2, 0.4, 0.6, 0.8, 1.0]
    assert titles(editor) == [("Learning rate 0.5", 0.4)]


def test_settings_are_marked_once_training_has_begun(editor, step):
    editor.learning_rate = 0.1
    step(editor)
    for rate in (0.03, 0.02, 0.01):
        editor.learning_rate = rate
    editor.batch_size = 64
    editor.compile("sgd", keras.losses.SparseCategoricalCrossentropy(name="mine"))
    assert titles(editor) == [
        (each, 0.25) for each in ("Learning rate 0.01", "Batch size 64", "Optimizer SGD", "Loss mine")
    ]


def test_what_callbacks_and_custom_loops_set_is_not_marked(editor):
    def halve(batch=None, logs=None):
        editor.learning_rate /= 2

    editor.fit(verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=halve)])
    for _ in range(3):
        halve()
        editor.optimizer.iterations.assign_add(1)
        editor.log(loss=1.0)
    assert titles(editor) == []


def test_the_page_knows_the_rate_and_optimizer_whoever_has_set_them(editor):
    def known():
        progress = shown(editor, "_progress")
        return progress["learning_rate"], progress["scheduled"], shown(editor, "_setup")["optimizer"]

    assert known() == (0.001, False, "Adam")
    editor.compile(keras.optimizers.SGD(0.5))
    assert known() == (0.5, False, "SGD")
    quarter = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: editor.optimizer.learning_rate.assign(0.25))
    editor.fit(verbose=0, callbacks=[quarter])
    assert known() == (0.25, False, "SGD")
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.125, 4, 0.5)
    editor.fit(verbose=0)
    assert known() == (0.0625, True, "SGD")


def test_the_time_left_ignores_tracing_and_pauses(monkeypatch):
    clock = [0.0]
    timer = internals.estimate_of_time_left(monkeypatch, lambda: clock[0])

    def batch(seconds, first=False):
        clock[0] += seconds
        timer.batch_ended(first)

    batch(30, first=True)
    assert timer.seconds_left(1, 4, 9) is None
    for validation in (20, 3):
        for seconds in (1, 1, 9 if validation == 20 else 1):
            batch(seconds)
        batch(validation + 1, first=True)
    timer.skip()
    batch(4)
    assert timer.seconds_left(2, 4, 7) == 2 + 7 * (4 + 3)


def test_progress_has_the_time_left_only_while_training(editor, page):
    left = []

    def note():
        page.ask("sync", awaited=[])
        left.append(shown(editor, "_progress")["seconds_left"])

    editor.fit(verbose=0, callbacks=[after_batch(3, note)])
    assert left[0] > 0
    assert shown(editor, "_progress")["seconds_left"] is None
