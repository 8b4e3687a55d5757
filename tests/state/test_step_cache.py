"""A traced step is used again wherever it is still right, and nowhere else."""

import importlib
import logging.handlers

import keras
import numpy as np
import pytest
from counting import Counting
from keras import layers
from models import LOSS, array, state, values

import regraft
from regraft import Editor

pytestmark = pytest.mark.core

Decay = keras.optimizers.schedules.ExponentialDecay


def counted(optimizer="adam", first=()):
    hidden = [layers.Dense(16, "tanh", kernel_regularizer="l2", name=name) for name in ("a", "b")]
    parts = [*first, *hidden, layers.Dropout(0.1, seed=1, name="drop"), Counting(), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *parts])
    model.compile(optimizer, LOSS)
    return model


def train(editor):
    """Returns how many traces that took."""
    before = Counting.traces
    editor.fit(shuffle=False, verbose=0)
    return Counting.traces - before


def assert_trains_like_a_new_model(editor):
    """A fork is built and traced anew."""
    twin = editor.fork()
    traces = train(editor)
    train(twin)
    assert state(editor) == state(twin)
    return traces


def test_new_rates_and_schedules_need_no_trace_and_train_as_in_keras(few):
    stock = counted(keras.optimizers.SGD(Decay(0.2, 1, 0.5)))
    editor = Editor(stock, few)
    traces = [train(editor)]
    for rate in (0.1, 0.03, Decay(0.4, 2, 0.5, staircase=True), 0.07):
        editor.learning_rate = rate
        traces.append(train(editor))
    rates = iter([0.2, 0.1, 0.05, 0.025, *[0.1] * 4, *[0.03] * 4, 0.4, 0.4, 0.2, 0.2, *[0.07] * 4])
    stock.compile(keras.optimizers.SGD(), LOSS)
    for start in list(range(0, 128, 32)) * 5:
        stock.optimizer.learning_rate = next(rates)
        stock.train_on_batch(*(part[start : start + 32] for part in few))
    assert traces[1:] == [0] * 4 and bool(traces[0]) == (keras.backend.backend() != "torch")
    for ours, theirs in zip(values(editor.model), values(stock), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_undo_and_redo_to_a_model_that_has_trained_need_no_trace(few):
    editor = Editor(counted(), few, seed=0)
    train(editor)
    with editor.batch():
        editor.update("b", units=24)
        editor.update("a", kernel_regularizer=None)
        editor.freeze("a")
    train(editor)
    editor.learning_rate = Decay(0.01, 2, 0.5)
    editor.undo()
    assert editor.model.get_layer("a").kernel.regularizer is not None
    assert assert_trains_like_a_new_model(editor) == 0
    editor.learning_rate = 0.02
    editor.redo()
    assert assert_trains_like_a_new_model(editor) == 0
    assert editor.learning_rate == 0.02 and int(array(editor.optimizer.iterations)) == 16


def new_statistics(editor, _):
    source = editor.fork()
    source.model.get_layer("scale").adapt(np.random.default_rng(0).normal(1, 3, (50, 64)))
    regraft.sync(source, editor)


MEANWHILE = {
    "the old model is frozen": lambda editor, old: setattr(old.get_layer("a"), "trainable", False),
    "the old model is compiled": lambda editor, old: old.compile("sgd", "mse"),
    "the optimizer is set": lambda editor, old: setattr(editor.optimizer, "beta_1", 0.5),
    "there is a new loss": lambda editor, old: editor.compile(loss=LOSS, loss_weights=[3.0]),
    "there are new statistics": new_statistics,
}


@pytest.mark.parametrize("change", MEANWHILE)
def test_undo_does_not_bring_back_a_model_that_has_gone_out_of_date(change, few):
    editor = Editor(counted(first=[layers.Normalization(name="scale")]), few, seed=0)
    editor.fit(verbose=0, steps_per_epoch=1)
    old = editor.model
    editor.remove("drop")
    MEANWHILE[change](editor, old)
    editor.undo()
    assert editor.model is not old
    assert len(editor.model.trainable_weights) == 6


def test_having_keras_trace_again_reaches_the_editors_step(few):
    editor = Editor(counted(), few)
    train(editor)
    editor.model.get_layer("b").activation = lambda x: 0 * x
    editor.model.make_train_function(force=True)
    kernel = editor.model.layers[-1].kernel
    editor.optimizer._momentums[editor.optimizer._get_variable_index(kernel)].assign(np.zeros(kernel.shape))
    before = array(kernel)
    train(editor)
    assert np.array_equal(array(kernel), before)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The warning is TensorFlow's.")
def test_a_trace_after_each_edit_brings_no_warning_but_the_users_own_traces_do(editor, few, monkeypatch):
    tracing = importlib.import_module("tensorflow.python.eager.polymorphic_function.polymorphic_function")
    monkeypatch.setattr(tracing, "FREQUENT_TRACING_WARNING_THRESHOLD", 1)
    monkeypatch.setattr(tracing, "FREQUENT_TRACING_WARNING_MAX_WARNING_PER_DETECTOR", 10**9)
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(logging.getLogger("tensorflow"), "handlers", [handler])
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    editor.predict(few[0])
    assert handler.buffer == []
    editor.remove("hidden_3")
    editor.model.predict(few[0][:2], verbose=0)
    assert "retracing" in handler.buffer[0].msg
