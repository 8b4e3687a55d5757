"""Memory runs out within a real step: in the optimizer's update of one weight, or in a metric."""

import itertools
import sys
import warnings

import internals
import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, after_batch, array, state, steps

from regraft import Editor

BACKEND = keras.backend.backend()


class Fault:
    """Fails at the numbered passages."""

    def __init__(self):
        self.fail_at()

    def fail_at(self, *passages):
        self._passages, self._count, self.failures = passages, itertools.count(1), 0

    def __call__(self, tensor):
        library = sys.modules[BACKEND]
        if BACKEND == "tensorflow":
            return library.ensure_shape(library.numpy_function(self._pass, [tensor], tensor.dtype), tensor.shape)
        if BACKEND == "jax":
            return library.pure_callback(self._pass, library.ShapeDtypeStruct(tensor.shape, tensor.dtype), tensor)
        return self._pass(tensor)

    def _pass(self, values):
        if next(self._count) in self._passages:
            self.failures += 1
            raise MemoryError("RESOURCE_EXHAUSTED")
        return values


IN_UPDATE, IN_METRIC = Fault(), Fault()


class FailingAdam(keras.optimizers.Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(
            IN_UPDATE(gradient) if tuple(variable.shape) == (8, 6) else gradient, variable, learning_rate
        )


class FailingMean(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(IN_METRIC(y_pred[:, 0]))


@pytest.fixture(scope="module")
def trained(few):
    """With statistics and random state, so there is much to get wrong."""
    keras.utils.set_random_seed(0)
    parts = [
        layers.Dense(8, name="a"),
        layers.BatchNormalization(name="norm"),
        layers.Dropout(0.2),
        layers.Dense(6, name="b"),
    ]
    model = keras.Sequential([keras.Input((64,)), *parts, layers.Dense(10, "softmax")])
    model.compile(FailingAdam(0.01), LOSS, metrics=[FailingMean()])
    editor = Editor(model, few, validation_data=few, seed=0)
    editor.fit(verbose=0)
    return editor


def fork_of(trained):
    IN_UPDATE.fail_at()
    IN_METRIC.fail_at()
    editor = trained.fork()
    editor.checkpoint("start")
    return editor


@pytest.fixture(scope="module")
def shared(trained):
    editor = fork_of(trained)
    editor.fit(verbose=0)
    return editor, state(editor)


@pytest.fixture
def editor(shared):
    IN_UPDATE.fail_at()
    IN_METRIC.fail_at()
    shared[0].rewind("start")
    return shared[0]


@pytest.fixture
def undisturbed(shared):
    return shared[1]


def fit_without_warning(editor, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*out of memory")
        editor.fit(verbose=0, **options)


def on_each_batch(act):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: act())


@pytest.mark.core
def test_a_step_that_fails_half_way_frees_the_device_and_changes_no_result(editor, undisturbed):
    memories = []
    IN_UPDATE.fail_at(3)
    fit_without_warning(editor, callbacks=[on_each_batch(lambda: memories.append(editor.memory().cached_bytes))])
    assert IN_UPDATE.failures == 1
    assert state(editor) == undisturbed
    assert memories[1] > 0 and memories[2:] == [0, 0]


def test_a_first_step_after_an_edit_sizes_its_second_moments_as_if_nothing_had_failed(editor):
    editor.insert(layers.Dense(8, name="new"), after="a")
    twin = editor.fork()
    twin.fit(verbose=0)
    IN_UPDATE.fail_at(1, 3)  # In the trial, and in the step that follows when it is made again.
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        editor.fit(verbose=0)
    IN_UPDATE.fail_at(3)  # After the trial and the first step.
    fit_without_warning(editor)
    assert IN_UPDATE.failures == 1
    assert [state(editor)[part] for part in ("variables", "optimizer")] == [
        state(twin)[part] for part in ("variables", "optimizer")
    ]


@pytest.mark.core
def test_a_validation_step_that_fails_counts_its_batch_once(editor, undisturbed):
    IN_METRIC.fail_at(4 + 3)
    fit_without_warning(editor)
    assert IN_METRIC.failures == 1 and editor.memory().cached_bytes == 0
    assert state(editor) == undisturbed


def test_with_still_no_room_the_error_is_raised_and_the_last_finished_batch_stays(editor):
    seen = []
    IN_UPDATE.fail_at(3, 3 + 3)
    with pytest.warns(UserWarning, match="out of memory"), pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        editor.fit(verbose=0, callbacks=[on_each_batch(lambda: seen.append(state(editor)))])
    assert len(seen) == 2 and state(editor) == seen[-1]


def test_with_no_room_for_any_batch_the_copy_stays(editor):
    before = state(editor)
    IN_UPDATE.fail_at(*range(3, 99))
    with pytest.warns(UserWarning, match="the last 2 could not"), pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        editor.fit(verbose=0)
    assert state(editor) == before


def test_a_write_between_batches_that_cannot_be_repeated_is_told_of(editor):
    notes = editor.script().count("ran out of memory")
    IN_UPDATE.fail_at(3)
    with pytest.warns(UserWarning, match="at the start of epoch 2 and repeated the batches since, without any change"):
        editor.fit(verbose=0, callbacks=[after_batch(2, lambda: editor.model.get_layer("b").bias.assign(np.ones(6)))])
    assert editor.script().count("ran out of memory") == notes + 1


def test_batches_past_those_that_are_kept_are_left_out_and_told_of(editor, monkeypatch):
    internals.keep_one_execution_for_repeating(monkeypatch)
    before = steps(editor)
    IN_UPDATE.fail_at(4)
    with pytest.warns(UserWarning, match="the last 2 could not be repeated"):
        editor.fit(verbose=0)
    assert steps(editor) == before + 2


def test_an_execution_of_several_steps_is_taken_back_whole(trained):
    editor, twin = fork_of(trained), fork_of(trained)
    for each in (editor, twin):
        each.compile(steps_per_execution=2)
    twin.fit(verbose=0)
    IN_UPDATE.fail_at(4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        editor.fit(verbose=0)
    assert IN_UPDATE.failures == 1 and state(editor) == state(twin)


def test_memory_counts_the_copy_against_nan_while_training_runs(trained):
    editor, seen = trained.fork(), []
    editor.fit(verbose=0, callbacks=[on_each_batch(lambda: seen.append(editor.memory().cached_bytes))])
    copied = sum(array(each).nbytes for each in (*editor.model.variables, *editor.optimizer.variables))
    assert seen == pytest.approx([copied] * 4, abs=32) and editor.memory().cached_bytes == 0


def test_the_copy_still_winds_back_from_the_host(editor):
    before, bias = state(editor), editor.model.get_layer("b").bias
    IN_UPDATE.fail_at(1)
    with pytest.raises(FloatingPointError, match="at the start of epoch 2"):
        editor.fit(verbose=0, callbacks=[after_batch(2, lambda: bias.assign(np.full(6, np.nan)))])
    assert IN_UPDATE.failures == 1 and state(editor) == before


def test_the_states_of_a_stateful_layer_go_back_too(few, monkeypatch):
    parts = [keras.Input(batch_shape=(32, 64)), layers.Reshape((2, 32)), layers.SimpleRNN(4, stateful=True)]
    model = keras.Sequential([*parts, layers.Dense(10, "softmax")])
    model.compile("sgd", LOSS, run_eagerly=True)
    editor, twin = Editor(model, few, seed=0), Editor(model, few, seed=0)
    twin.fit(verbose=0)
    internals.fail_after_training_step(monkeypatch, 2, MemoryError())
    fit_without_warning(editor)
    assert state(editor) == state(twin)
