import signal
import threading
import time

import keras
import numpy as np
import pytest
from keras import layers
from models import after_batch, mlp, same, steps, values

from regraft import EditError, Editor

FOR_EVER = {"epochs": 10**6, "background": True}


def train_on(editor, count=3):
    target = steps(editor) + count
    while steps(editor) < target:
        time.sleep(0.01)


def is_usable(editor, few):
    return np.isfinite(editor.predict(few[0])).all() and np.isfinite(editor.fit(verbose=0)["loss"][-1])


def test_pause_holds_resume_goes_on_and_stop_ends_the_thread(editor):
    threads = set(threading.enumerate())
    editor.fit(**FOR_EVER)
    train_on(editor)
    editor.pause()
    held = values(editor.model)
    time.sleep(0.3)
    assert same(values(editor.model), held)
    with pytest.raises(EditError, match="paused"):
        editor.wait()
    with pytest.raises(EditError, match="already running"):
        editor.fit()
    editor.resume()
    train_on(editor)
    editor.pause()
    editor.stop()
    assert not same(values(editor.model), held)
    assert set(threading.enumerate()) <= threads


def test_edits_and_questions_from_another_thread_while_training_goes_on(editor, few):
    editor.fit(**FOR_EVER)
    train_on(editor)
    editor.insert(layers.Dense(7, name="extra"), after="hidden_1")
    train_on(editor)
    assert editor.predict(few[0]).shape == (128, 10)
    with pytest.raises(EditError):
        editor.remove("nothing")
    editor.freeze("extra")
    editor.pause()
    frozen = values(editor.model.get_layer("extra"))
    editor.learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 10**6)
    editor.resume()
    train_on(editor, 10)
    assert np.isfinite(editor.evaluate()["loss"])
    editor.stop()
    editor.wait()
    assert same(values(editor.model.get_layer("extra")), frozen)
    assert np.any(frozen[1]), "the bias starts at zero, so the inserted layer never trained"


def test_a_callback_that_is_stuck_does_not_hold_up_an_edit(editor):
    stuck, released = threading.Event(), threading.Event()
    editor.fit(background=True, callbacks=[after_batch(1, lambda: (stuck.set(), released.wait()))])
    stuck.wait()
    editor.remove("hidden_2")
    released.set()
    editor.wait()
    assert steps(editor) == 4


def test_wait_raises_what_training_raised_once(editor, few):
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        editor.fit(background=True, callbacks=[after_batch(2, lambda: 1 / 0)])
        with pytest.raises(ZeroDivisionError):
            editor.wait()
    editor.wait()
    assert steps(editor) == 2
    assert is_usable(editor, few)


def test_an_edit_that_the_labels_do_not_fit_stops_training_and_says_why(editor, few):
    with pytest.raises(EditError, match=r"\(None, 3\).*\(None, 10\)"):
        editor.fit(verbose=0, callbacks=[after_batch(1, lambda: editor.update("out", units=3))])
    assert any("no longer fits" in note for note in editor.last_report.notes)
    editor.undo()
    assert is_usable(editor, few)


@pytest.mark.parametrize("first_bad_row", [0, 100])
def test_nan_that_the_loss_does_not_show_stops_training_in_its_epoch(few, first_bad_row):
    hiding = layers.Lambda(lambda x: keras.ops.where(keras.ops.isnan(x), 0.0, x), output_shape=(8,))
    model = keras.Sequential([keras.Input((64,)), layers.Dense(8), hiding, layers.Dense(10, "softmax")])
    editor = Editor(model, few)
    editor.fit(verbose=0)
    good, poisoned, ended = values(editor.model), few[0].copy(), []
    poisoned[first_bad_row] = np.nan
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: ended.append(epoch))
    with pytest.raises(FloatingPointError, match=r"weights blew up.*at the start of epoch 2"):
        editor.fit(epochs=5, x=poisoned, y=few[1], shuffle=False, verbose=0, callbacks=[note])
    assert same(values(editor.model), good)
    assert (ended, steps(editor), len(editor.history["loss"])) == ([], 4, 1)


def test_nan_in_the_data_winds_weights_and_moments_back(editor, few):
    editor.fit(verbose=0)
    good = values(editor.model)
    poisoned = few[0].copy()
    poisoned[100] = np.nan
    with pytest.raises(FloatingPointError, match="at the start of epoch 2"):
        editor.fit(x=poisoned, y=few[1], shuffle=False, verbose=0)
    assert same(values(editor.model), good)
    assert (steps(editor), len(editor.history["loss"])) == (4, 1)
    assert is_usable(editor, few)


@pytest.mark.parametrize("batch", [1, 3, 7])
def test_a_rate_that_blows_up_leaves_usable_weights_wherever_it_falls(few, batch):
    model = mlp(optimizer="sgd")
    model.compile("sgd", "mse")
    editor = Editor(model, (few[0], np.eye(10)[few[1]]))
    editor.update("out", activation="linear")
    with pytest.raises(FloatingPointError, match="learning rate"):
        editor.fit(epochs=2, verbose=0, callbacks=[after_batch(batch, lambda: setattr(editor, "learning_rate", 1e38))])
    editor.learning_rate = 0.01
    assert is_usable(editor, few)


def test_an_interrupt_in_a_step_lets_the_step_finish(few, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Interrupting(keras.losses.SparseCategoricalCrossentropy):
        armed = True

        def call(self, y_true, y_pred):
            if self.armed and steps(editor) == 1:
                self.armed = False
                signal.raise_signal(signal.SIGINT)
            return super().call(y_true, y_pred)

    editor = Editor(mlp(), few)
    editor.compile(loss=Interrupting(), run_eagerly=True)
    with pytest.raises(KeyboardInterrupt):
        editor.fit(verbose=0)
    assert steps(editor) == 2
    assert is_usable(editor, few)
