import gc
import threading
import weakref

import internals
import keras
import numpy as np
import pytest
from keras import layers
from models import cnn, keras_config, mlp, moments, same, steps, values

from regraft import EditError, Editor

HIDDEN = (16 * 16 + 16) * 4
TOTAL = (64 * 16 + 16 + 16 * 10 + 10) * 4 + 2 * HIDDEN


def test_twenty_edits_and_a_fit_build_one_model(editor, monkeypatch):
    built, wire = [], keras.Function.__init__

    def noting(*args, **kwargs):
        wire(*args, **kwargs)
        if threading.current_thread() is threading.main_thread():  # Copies for tracing keep no edit waiting.
            built.append(args[0])

    monkeypatch.setattr(keras.Function, "__init__", noting)
    assert editor.widget.config
    for number in range(10):
        editor.insert(layers.Dense(8 + number, name="extra"), after="hidden_1")
        editor.remove("extra")
    assert (editor.config, editor.layers, editor.memory(), editor.learning_rate) and not built
    editor.fit(verbose=0)
    assert editor.model is editor.model
    assert len(built) == 1


@pytest.mark.core
def test_no_weight_goes_through_numpy(monkeypatch, few):
    model = mlp()
    model.fit(*few, verbose=0)

    def forbid(method):
        def guarded(variable, *args, **kwargs):
            assert len(variable.shape) == 0, f"{variable.path} went to the host"
            return method(variable, *args, **kwargs)

        return guarded

    for name in ("numpy", "__array__"):
        monkeypatch.setattr(keras.Variable, name, forbid(getattr(keras.Variable, name)))
    with pytest.raises(AssertionError):
        model.get_weights()
    editor = Editor(model)
    editor.update("hidden_2", units=4)
    assert editor.optimizer.built
    editor.undo()
    assert editor.model.count_params() == TOTAL // 4


def test_memory_counts_live_cached_and_optimizer_bytes(editor):
    memory = editor.memory()
    assert (memory.live_bytes, memory.cached_bytes, memory.optimizer_bytes) == (TOTAL, 0, 0)
    assert memory.device in ("cpu:0", "gpu:0", "mps:0")
    editor.fit(verbose=0)
    editor.remove("hidden_2")
    memory = editor.memory()
    # Undo needs the layer that went and the one that was refitted, each with Adam's two moments.
    assert (memory.live_bytes, memory.cached_bytes) == (TOTAL - HIDDEN, 2 * 3 * HIDDEN)
    assert editor.optimizer.built
    assert editor.memory().optimizer_bytes == pytest.approx(2 * (TOTAL - HIDDEN), abs=8)


@pytest.mark.core
def test_past_the_budget_the_oldest_leave_the_device_and_undo_brings_them_back(few):
    # With no refit, each removal puts just one layer into the cache.
    editor = Editor(mlp(), few, repair=False, cache_bytes=3 * HIDDEN)
    editor.fit(verbose=0)
    trained, slots = values(editor.model), moments(editor, "hidden_2")
    oldest = weakref.ref(editor.model.get_layer("hidden_2").kernel)
    newest = editor.model.get_layer("hidden_3").kernel
    editor.remove("hidden_2")
    editor.remove("hidden_3")
    assert editor.memory().cached_bytes == 3 * HIDDEN
    gc.collect()
    assert oldest() is None

    assert editor.undo().new == ()
    assert editor.model.get_layer("hidden_3").kernel is newest
    assert editor.undo().new == ()
    assert same(values(editor.model), trained) and same(moments(editor, "hidden_2"), slots)


def test_with_no_room_on_the_device_or_the_host_they_go_into_a_file(few, monkeypatch):
    internals.remove_the_least_default_budget(monkeypatch)
    editor, states = Editor(mlp(), few, cache_bytes=0), []
    for _ in range(8):
        states.append(values(editor.model))
        editor.reset()
    assert editor.memory().cached_bytes == 0
    offloaded = internals.offloaded_bytes(editor)
    assert len(offloaded) == 8 * 8 and sum(offloaded) <= 4 * TOTAL
    for then in reversed(states):
        editor.undo()
        assert same(values(editor.model), then)


def test_the_default_budget_grows_with_the_model(few, monkeypatch):
    internals.remove_the_least_default_budget(monkeypatch)
    editor = Editor(mlp(), few)
    editor.update("hidden_2", units=2000)
    editor.fit(verbose=0)
    kernel, trained = editor.model.get_layer("hidden_2").kernel, values(editor.model)
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    assert editor.checkpoints[-2:] == ["before_edit_2", "after_edit_2"]
    editor.undo()
    assert editor.model.get_layer("hidden_2").kernel is kernel
    editor.rewind("before_edit_2")
    assert same(values(editor.model), trained)


def test_undo_leaves_other_weights_their_training(editor):
    removed = values(editor.model.get_layer("hidden_2"))
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    trained = values(editor.model.get_layer("hidden_1"))
    editor.undo()
    assert same(values(editor.model.get_layer("hidden_1")), trained)
    assert same(values(editor.model.get_layer("hidden_2")), removed)


def test_an_earlier_model_keeps_working_and_shares_the_kept_weights(editor, few):
    earlier, config = editor.model, editor.config
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    assert keras_config(earlier) == config
    editor.undo()
    assert np.array_equal(earlier.predict(few[0], verbose=0), editor.predict(few[0]))


def test_optimizer_state_outlives_the_optimizers_that_made_it(editor):
    editor.fit(verbose=0)
    before = moments(editor, "hidden_1")
    for name in ("hidden_2", "hidden_3"):
        editor.remove(name)
        assert editor.optimizer.built
        gc.collect()
    assert same(moments(editor, "hidden_1"), before) and all(map(np.any, before))
    assert steps(editor) == 4


def test_dropout_goes_on_with_its_random_state(few):
    editor = Editor(cnn(), few)
    editor.fit(verbose=0)
    state = editor.model.get_layer("drop").seed_generator.state
    report = editor.update("drop", rate=0.4)
    assert editor.model.get_layer("drop").seed_generator.state is state
    assert len(report.kept) == len(editor.model.weights)


def test_the_edited_model_saves_and_loads_with_its_optimizer(editor, few, tmp_path):
    editor.fit(verbose=0)
    editor.remove("hidden_2")
    editor.learning_rate = keras.optimizers.schedules.CosineDecay(0.1, 10)
    editor.learning_rate = 0.02
    editor.model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert np.array_equal(loaded.predict(few[0], verbose=0), editor.predict(few[0]))
    assert same(
        [each.numpy() for each in loaded.optimizer.variables], [each.numpy() for each in editor.optimizer.variables]
    )


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="a SavedModel is TensorFlow's")
def test_the_edited_model_exports_as_a_saved_model(few, tmp_path):
    import tensorflow as tf

    editor = Editor(cnn(), few)
    editor.fit(verbose=0)
    editor.remove("norm")
    editor.model.export(str(tmp_path))
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(few[0]), editor.predict(few[0]), atol=1e-6)


@pytest.mark.core
def test_close_frees_the_weights_and_the_widget(few):
    with Editor(mlp(), few) as editor:
        editor.fit(verbose=0)
        held = [weakref.ref(each) for each in (*editor.model.weights, editor.widget)]
        editor.remove("hidden_2")
        editor.fit(epochs=10**6, background=True)
    assert [each() for each in held] == [None] * len(held)
    assert editor.memory().live_bytes == 0
    with pytest.raises(EditError, match="closed"):
        editor.remove("hidden_1")


class Own(keras.layers.Dense):
    def build(self, shape):
        super().build(shape)


def test_an_editor_keeps_none_of_the_layers_that_it_copied():
    x = keras.Input((4, 4))
    kinds = [keras.layers.LSTM(4, return_sequences=True), Own(4), keras.layers.Normalization(mean=0, variance=1)]
    kinds += [keras.layers.TimeDistributed(keras.layers.Dense(4, keras.ops.square)), keras.layers.Lambda(keras.ops.abs)]
    y = keras.layers.MultiHeadAttention(2, 2)(x, keras.Sequential(kinds)(x))
    editor, held = Editor(keras.Model(x, y)), [weakref.ref(each) for each in (*kinds, y._keras_history[0])]
    del x, y, kinds
    gc.collect()
    assert [each() for each in held] == [None] * 6 and editor.model.built
