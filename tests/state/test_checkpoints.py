import gc
import weakref

import internals
import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, after_batch, array, cnn, mlp, same, state, steps, two_heads, values

from regraft import EditError, Editor

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="uses a GradientTape")
MLP_BYTES = 4 * (64 * 16 + 16 + 2 * (16 * 16 + 16) + 16 * 10 + 10)


def nudge(editor, layer="out", by=1.0):
    kernel = editor.model.get_layer(layer).kernel
    kernel.assign(kernel + by)


@pytest.mark.core
def test_rewind_restores_everything_and_training_repeats_itself(few):
    editor = Editor(cnn(), data=few, seed=0)
    editor.fit(epochs=2, verbose=0)
    assert editor.checkpoint("trained") == "trained"
    then = state(editor)
    editor.fit(verbose=0)
    onwards = state(editor)
    editor.update("conv", filters=6)
    editor.freeze("out")
    editor.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    editor.fit(verbose=0)
    report = editor.rewind("trained")
    assert state(editor) == then
    assert "conv/kernel" in report.kept and not report.new
    editor.fit(verbose=0)
    assert state(editor) == onwards
    editor.rewind("trained")
    assert state(editor) == then


def test_rewind_can_be_undone_and_redone_even_after_a_new_optimizer(editor):
    editor.checkpoint("start")
    editor.fit(verbose=0)
    trained = state(editor)
    editor.remove("hidden_2")
    removed = state(editor)
    editor.rewind("start")
    editor.compile("rmsprop")
    editor.fit(epochs=2, verbose=0)
    elsewhere = state(editor)
    editor.undo()
    assert state(editor) == removed
    editor.redo()
    assert state(editor) == elsewhere
    editor.undo()
    editor.undo()
    assert state(editor) == trained


def test_rewind_can_be_undone_with_no_room_on_the_device(few):
    editor = Editor(mlp(), data=few, cache_bytes=0)
    editor.checkpoint("start")
    start = state(editor)
    editor.fit(verbose=0)
    trained = state(editor)
    assert not editor.rewind("start").notes
    assert state(editor) == start
    assert editor.memory().cached_bytes == 0
    assert not editor.undo().new
    assert state(editor) == trained
    editor.redo()
    assert state(editor) == start


@on_tensorflow
@pytest.mark.parametrize("copy", [True, False])
def test_a_gradient_tape_cannot_reach_a_checkpoint(copy):
    import tensorflow as tf

    parts = [layers.Embedding(20, 4), layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten()]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *parts, layers.Dense(1)])
    editor, x = Editor(model, copy=copy), np.arange(18).reshape(6, 3)

    def train(wrap):
        model, optimizer = editor.model, editor.optimizer

        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x, training=True) - 1) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        wrap(step)()
        model.layers[0].embeddings.value.scatter_add(tf.IndexedSlices(tf.ones((1, 4)), [2]))

    for wrap in (lambda step: step, tf.function, tf.function(jit_compile=True)):
        editor.checkpoint("here")
        then = state(editor)
        for _ in range(2):
            train(wrap)
            assert state(editor)["variables"] != then["variables"]
            editor.rewind("here")
            assert state(editor) == then
        train(wrap)


def test_equal_weights_are_stored_once(editor):
    editor.checkpoint("a")
    assert editor.memory().cached_bytes == MLP_BYTES
    editor.checkpoint("b")
    assert editor.memory().cached_bytes == MLP_BYTES
    nudge(editor)
    editor.checkpoint("c")
    assert editor.memory().cached_bytes == MLP_BYTES + 4 * 16 * 10
    editor.forget("a")
    editor.forget("b")
    assert editor.memory().cached_bytes == MLP_BYTES
    editor.forget("c")
    assert (editor.checkpoints, editor.memory().cached_bytes) == ([], 0)


def test_a_negative_zero_is_not_taken_for_zero(editor):
    editor.checkpoint("plus")
    editor.model.get_layer("out").bias.assign(np.full(10, -0.0, "float32"))
    editor.checkpoint("minus")
    editor.rewind("minus")
    assert np.signbit(array(editor.model.get_layer("out").bias)).all()


def test_training_after_edits_keeps_the_model_from_before_and_after_them(editor):
    editor.fit(epochs=2, verbose=0)
    assert editor.checkpoints == []
    before = state(editor)
    editor.remove("hidden_2")
    editor.update("hidden_1", units=20)
    after = state(editor)
    assert editor.checkpoints == []
    editor.fit(verbose=0)
    editor.fit(verbose=0)
    assert editor.checkpoints == ["before_edit_1", "after_edit_2"]
    editor.rewind("before_edit_1")
    assert state(editor) == before
    editor.rewind("after_edit_2")
    assert state(editor) == after


def test_no_automatic_checkpoint_repeats_another_or_follows_an_undone_edit(editor):
    editor.remove("hidden_2")
    editor.undo()
    editor.fit(verbose=0)
    editor.checkpoint("mine")
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    assert editor.checkpoints == ["mine", "after_edit_3"]
    left = state(editor)
    editor.rewind("mine")
    editor.fit(verbose=0)
    assert editor.checkpoints == ["mine", "after_edit_3", "before_edit_4"]
    editor.rewind("before_edit_4")
    assert state(editor) == left


def test_an_edit_in_mid_run_gets_its_checkpoints(editor):
    seen = []

    def edit():
        seen.append(values(editor.model))
        editor.remove("hidden_2")

    editor.fit(epochs=2, verbose=0, callbacks=[after_batch(6, edit)])
    editor.rewind("before_edit_1")
    assert same(values(editor.model), seen[0])
    assert (len(editor.history["loss"]), steps(editor)) == (1, 6)


def test_nothing_is_called_before_an_edit_once_a_custom_loop_has_trained(editor):
    editor.remove("hidden_2")
    nudge(editor)
    editor.log(loss=1.0)
    editor.fit(verbose=0)
    assert editor.checkpoints == []


def test_past_the_budget_they_move_off_the_device(few):
    budget = int(2.5 * MLP_BYTES)
    editor = Editor(mlp(optimizer="sgd"), data=few, cache_bytes=budget)
    editor.freeze("out")
    editor.fit(verbose=0)
    assert editor.checkpoints == ["before_edit_1", "after_edit_1"]
    kept = {}
    for name in "abcde":
        kept[editor.checkpoint(name)] = state(editor)
        assert 0 < editor.memory().cached_bytes <= budget
        editor.fit(verbose=0)
    assert editor.checkpoints == ["before_edit_1", "after_edit_1", *"abcde"]
    for name, then in kept.items():
        editor.rewind(name)
        assert state(editor) == then
        assert editor.memory().cached_bytes <= budget


def test_names(editor):
    assert [editor.checkpoint(), editor.checkpoint("a"), editor.checkpoint()] == ["checkpoint_1", "a", "checkpoint_2"]
    nudge(editor)
    nudged = values(editor.model)
    editor.checkpoint("a")
    assert editor.checkpoints == ["checkpoint_1", "checkpoint_2", "a"]
    editor.rewind("checkpoint_1")
    editor.rewind("a")
    assert same(values(editor.model), nudged)


@pytest.mark.parametrize(
    ("act", "says"),
    [
        (
            lambda editor: editor.rewind("bset"),
            'Cannot rewind to "bset": there is no checkpoint "bset". Did you mean "best"',
        ),
        (lambda editor: editor.forget("bset"), 'Cannot forget "bset": there is no checkpoint'),
        (lambda editor: editor.compare("best", "bset"), 'Cannot compare: there is no checkpoint "bset"'),
        (lambda editor: editor.compare(editor.model), "by its name, as text, but this is a Sequential"),
        (lambda editor: editor.rewind(0), "by its name, as text"),
        (lambda editor: editor.checkpoint(" "), "not blank"),
        (lambda editor: editor.checkpoint(3), "must be text"),
    ],
)
def test_refusals_change_nothing(editor, act, says):
    editor.checkpoint("best")
    model = editor.model
    with pytest.raises(EditError, match=says):
        act(editor)
    assert editor.checkpoints == ["best"] and editor.model is model


def test_they_are_no_part_of_a_batch(editor):
    editor.checkpoint("a")
    for act in (editor.checkpoint, lambda: editor.rewind("a"), editor.fork):
        with pytest.raises(EditError, match="a batch is open"), editor.batch():
            act()


def test_rewind_stops_background_training(editor):
    editor.fit(verbose=0)
    editor.checkpoint("one")
    then = state(editor)
    editor.fit(epochs=10**6, background=True)
    with pytest.raises(EditError):
        editor.rewind("none")
    editor.checkpoint("running")
    editor.rewind("one")
    editor.wait()
    assert state(editor) == then


@pytest.mark.parametrize("hook", ["on_epoch_end", "on_train_batch_end", "on_epoch_begin"])
def test_a_callback_may_rewind(editor, hook):
    editor.fit(verbose=0)
    editor.checkpoint("one")
    then = state(editor)
    rewinding = keras.callbacks.LambdaCallback(**{hook: lambda index, logs: index == 2 and editor.rewind("one")})
    editor.fit(epochs=5, verbose=0, callbacks=[rewinding, keras.callbacks.EarlyStopping(restore_best_weights=True)])
    assert state(editor) == then


def test_observers_hear_of_a_rewind(editor):
    editor.checkpoint("a")
    editor.learning_rate = 0.5
    heard = []
    editor.observe(lambda change: heard.append((change.name, change.new)), ["config", "learning_rate"])
    editor.rewind("a")
    assert heard == [("config", editor.config), ("learning_rate", 0.001)]


def test_losses_and_labels_come_back_with_an_output(few):
    x, y = few
    editor = Editor(two_heads(), data=(x, [y, x.mean(1)]), seed=0)
    editor.checkpoint("both")
    expected = editor.evaluate(editor.data)
    editor.remove("ink")
    editor.rename("digit", "class")
    editor.compile("sgd", LOSS)
    editor.rewind("both")
    assert editor.evaluate(editor.data) == expected
    assert "ink_loss" in editor.fit(verbose=0)


def test_an_empty_canvas_can_be_a_checkpoint(few):
    editor = Editor(data=few)
    editor.checkpoint("empty")
    editor.insert(layers.Dense(10, name="out"))
    editor.fit(verbose=0)
    assert editor.compare("empty").added == ("out",)
    editor.rewind("empty")
    assert (editor.layers, editor.history) == (["input"], {})


def test_the_script_repeats_checkpoints_and_rewinds(editor, few):
    editor.fit(verbose=0)
    editor.checkpoint('a "b"')
    editor.update("hidden_1", units=8)
    editor.fit(verbose=0)
    editor.rewind('a "b"')
    editor.update("hidden_2", units=8)
    editor.fit(verbose=0)
    editor.rewind("after_edit_1")
    editor.forget('a "b"')
    editor.fit(verbose=0)
    again = Editor(mlp(), data=few, validation_data=few, seed=0)
    assert "NOT" not in editor.script()
    exec(editor.script(), {"editor": again})
    assert (state(again), again.checkpoints) == (state(editor), editor.checkpoints)


def test_close_frees_checkpoints(few):
    editor = Editor(mlp(), data=few)
    editor.checkpoint("a")
    held = weakref.ref(internals.values_in_checkpoint(editor, "a")[0])
    editor.close()
    gc.collect()
    assert held() is None
