"""`editor.script()`: run on an editor that was opened the same way, it gives the same model, bit for bit."""

import _thread
import gc
import itertools
import os
import random
import threading
import time
import weakref
from contextlib import suppress

import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, after_batch, array, cnn, mlp, nested, residual, same, steps, values
from numpy.testing import assert_equal

from regraft import EditError, Editor


@pytest.fixture
def opened(few):
    """Opens editors that are all alike. Their steps are not traced, which would be most of a test's time."""
    editors = []

    def open_editor(make=mlp, eagerly=False, **options):
        keras.utils.set_random_seed(0)
        model = make()
        model.name = "model"
        if model.compiled and (eagerly or keras.backend.backend() == "tensorflow"):
            model.compile(model.optimizer, model.loss, metrics=["accuracy"], run_eagerly=True)
        data = few[0][:48], few[1][:48]
        editor = Editor(model, **{"data": data, "batch_size": 16, "seed": 0, **options})
        editors.append(editor)
        keras.utils.set_random_seed(len(editors))
        return editor

    yield open_editor
    for editor in editors:
        editor.stop()


def check(editor, fresh, **supplied):
    script = editor.script()
    exec(script, {"editor": fresh, **supplied})
    assert fresh.config == editor.config, script
    assert same(values(fresh.model), values(editor.model)), script
    assert same(*([array(each) for each in one.optimizer.variables] for one in (fresh, editor))), script
    assert_equal(fresh.history, editor.history, script)
    assert (fresh.batch_size, fresh.repair) == (editor.batch_size, editor.repair)
    return script


def code(script):
    return [line for line in script.splitlines() if line and not line.startswith("#")]


@pytest.fixture
def step(step):
    """One batch at a time."""
    return lambda editor, batches, epochs=3: [step(editor, 1, epochs) for _ in range(batches)]


def test_it_reads_as_a_person_would_write_it(opened):
    editor = opened()
    editor.insert(layers.Dense(32, activation="relu", name="dense"), after="hidden_1")
    editor.fit(epochs=2)
    with pytest.raises(EditError), editor.batch():
        editor.remove("hidden_2")
        editor.remove("nothing")
    editor.preview.remove("hidden_2")
    with editor.batch():
        editor.update("dense", kernel_regularizer=keras.saving.serialize_keras_object(keras.regularizers.L2(0.5)))
        editor.preview.reset()
        editor.replace("hidden_3", layers.Dense(8, kernel_initializer="he_normal"))
    editor.undo()
    editor.redo()
    for rate in (0.3, 0.2, 0.1):
        editor.learning_rate = rate
    editor.compile(keras.optimizers.SGD(0.05, momentum=0.9), LOSS, metrics=[keras.metrics.SparseCategoricalAccuracy()])
    config = editor.config
    config["config"]["layers"][1]["config"]["units"] = 20
    del config["config"]["layers"][3]
    editor.config = config
    config.clear()
    assert code(check(editor, opened())) == [
        "import keras",
        'editor.insert(keras.layers.Dense(32, activation="relu", name="dense"), after="hidden_1")',
        "editor.fit(epochs=2)",
        "with editor.batch():",
        '    editor.update("dense", kernel_regularizer=keras.regularizers.L2(l2=0.5))',
        "    editor.replace(",
        '        "hidden_3",',
        '        keras.layers.Dense(8, kernel_initializer=keras.initializers.HeNormal(), name="hidden_3"),',
        "    )",
        "editor.undo()",
        "editor.redo()",
        "editor.learning_rate = 0.1",
        "editor.compile(",
        "    optimizer=keras.optimizers.SGD(learning_rate=0.05, momentum=0.9),",
        f'    loss="{LOSS}",',
        "    metrics=[keras.metrics.SparseCategoricalAccuracy()],",
        ")",
        "config = editor.config",
        'config["config"]["layers"][1]["config"]["units"] = 20  # "hidden_1"',
        'del config["config"]["layers"][3]  # "hidden_2"',
        "editor.config = config",
    ]


def test_layers_of_many_kinds_are_written_as_constructors(opened):
    editor = opened(cnn)
    with editor.batch():
        editor.insert(layers.MaxPooling2D(3, strides=2, padding="same"), after="conv")
        editor.insert(layers.Conv2D(4, 1, kernel_constraint="non_neg", trainable=False), after="conv")
        editor.insert(layers.Dense(4, bias_initializer=keras.initializers.Constant(np.arange(4.0))), after="conv")
        editor.insert(layers.Dense(4, dtype="mixed_float16"), after="conv")
        editor.insert(layers.Reshape((-1, 4), name="rows"), after="norm")
        editor.insert(layers.Bidirectional(layers.GRU(2, return_sequences=True)), after="rows")
        editor.insert(keras.Sequential([layers.Dense(4), layers.Dropout(0.1)]), after="rows")
        editor.insert(layers.ReLU(max_value=float("inf")), after="rows")
    script = check(editor, opened(cnn))
    assert "given_" not in script
    assert "deserialize" not in script


def test_rewiring_and_nested_layers(opened):
    editor = opened(residual)
    with editor.batch():
        editor.insert(layers.Concatenate(name="both"), inputs=[])
        editor.connect("both", ["add", "a"])
        editor.connect("out", "both")
    editor.insert(layers.Dense(1, name="side"), inputs="stem")
    editor.set_outputs({"digit": "out"})
    with editor.batch():
        editor.replace("a", layers.Dense(16, name="dense_7"))
        config = editor.config
        config["config"]["layers"][1]["config"]["activation"] = "tanh"
        editor.config = config
    fresh = opened(residual)
    [layers.Dense(1) for _ in range(9)]
    check(editor, fresh)
    editor = opened(nested)
    editor.replace("block/one", layers.Dense(5))
    editor.freeze("block")
    editor.reset("head/out")
    check(editor, opened(nested))


def test_a_canvas_that_got_its_data_later(few):
    editor = Editor(seed=0)
    editor.data = few
    editor.insert(layers.Dense(10))
    script = check(editor, Editor(seed=0), given_data=few)
    assert "given_data: what was assigned to editor.data" in script


def test_what_happens_in_the_middle_of_a_run_is_repeated_at_the_same_batch(opened, few, step):
    options = {"validation_data": (few[0][:16], few[1][:16])}
    editor = opened(**options)
    step(editor, 1)
    editor.update("hidden_1", units=20)
    editor.learning_rate = 0.01
    step(editor, 2)
    editor.batch_size = 12
    editor.remove("hidden_2")
    step(editor, 2)
    editor.undo()
    editor.stop()
    step(editor, 2)
    editor.freeze("out")
    fresh = opened(**options)
    assert check(editor, fresh) == fresh.script()


def test_the_train_button_does_not_repeat_what_a_script_did_in_mid_run(opened, step, page_of):
    editor, fresh = opened(), opened()
    step(editor, 1)
    editor.stop()
    check(editor, fresh)
    page_of(fresh).ask("train", epochs=1)
    fresh.wait()
    assert len(fresh.history["loss"]) == 1


def test_layers_that_keras_has_numbered_anew_are_still_found(opened):
    def unnamed():
        head = keras.Sequential([keras.Input((8,)), layers.Dense(10)])
        return keras.Sequential([keras.Input((64,)), layers.Dense(8), layers.Dense(8), head])

    editor = opened(unnamed)
    editor.update(editor.layers[2], units=5)
    editor.reset(editor.layers[-1])
    check(editor, opened(unnamed))


def test_edits_from_another_thread_while_training_runs(opened, few):
    options = {"validation_data": (few[0][:16], few[1][:16])}
    editor = opened(**options)
    editor.fit(epochs=10**6, background=True)
    for units in (17, 18, 19, 20):
        editor.update("hidden_2", units=units)
        editor.learning_rate = units / 1000
        editor.batch_size = units
        time.sleep(0.03 * (units - 17))
    editor.stop()
    check(editor, opened(**options))


def test_a_run_that_is_stopped_between_epochs_is_a_plain_fit(opened, step):
    editor = opened()
    step(editor, 3)
    editor.remove("hidden_2")
    editor.stop()
    assert code(check(editor, opened())) == ["editor.fit(epochs=1)", 'editor.remove("hidden_2")']


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("batch", [2, 3])
def test_an_interrupt_leaves_a_moving_average_and_the_epoch_unfinished(opened, monkeypatch, batch):
    def make():
        return mlp(optimizer=keras.optimizers.SGD(0.1, use_ema=batch == 2))

    editor, count, apply = opened(make, eagerly=True), itertools.count(1), keras.optimizers.SGD.apply

    def interrupt_and_apply(*arguments):
        if next(count) == batch:
            _thread.interrupt_main()
        return apply(*arguments)

    monkeypatch.setattr(keras.optimizers.SGD, "apply", interrupt_and_apply)
    with pytest.raises(KeyboardInterrupt):
        editor.fit(verbose=0)
    assert (steps(editor), editor.history) == (batch, {})
    check(editor, opened(make, eagerly=True))


def test_failed_runs_and_a_look_at_the_model_are_accounted_for(opened, few):
    editor = opened()
    with pytest.raises(EditError):
        editor.fit(x=few[0][:, :5], y=few[1])
    editor.fit(verbose=0)
    editor.insert(layers.Dense(9), after="hidden_1")
    editor.predict(few[0])
    editor.update("hidden_3", units=30)
    editor.insert(layers.Dense(9), after="hidden_2")
    editor.learning_rate = 1e30
    with pytest.raises(FloatingPointError):
        editor.fit(verbose=0)
    editor.learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 10)
    editor.fit(verbose=0)
    check(editor, opened())


def test_the_users_callbacks_and_data_are_asked_for_and_their_edits_are_not_made_twice(opened, few):
    def widen(editor):
        return after_batch(1, lambda: editor.insert(layers.Dense(9, name="more"), after="hidden_1"))

    editor, fresh = opened(), opened()
    x, y = few[0][:40], few[1][:40]
    editor.fit(x=x, y=y, callbacks=[widen(editor)], class_weight={0: 2.0}, validation_split=0.2, verbose=0)
    editor.fit(x=x, y=y, shuffle=False, verbose=0)
    with pytest.raises(NameError, match="given_x"):
        exec(editor.script(), {"editor": fresh})
    check(editor, fresh, given_x=x, given_y=y, given_lambda_callback=widen(fresh))


class Scale(layers.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


def test_the_users_own_classes_functions_and_weights_go_by_name(opened):
    def halve(x):
        return x / 2

    built, double = layers.Dense(16), lambda x: 2 * x
    built.build((None, 16))
    editor = opened()
    editor.insert(Scale(3.0, name="scale"), after="hidden_1")
    editor.insert(layers.Lambda(double, name="twice"), after="scale")
    editor.update("hidden_2", activation=halve)
    editor.insert(layers.Dense(4, activation=halve), after="hidden_3")
    editor.replace("hidden_2", built)
    script = check(editor, opened(), given_halve=halve, given_lambda=double, given_hidden_2=built)
    assert "from test_script import Scale" in script
    assert 'Scale(factor=3.0, name="scale")' in script
    assert "with the weights that it had then" in script


def test_losses_and_schedules_are_written_only_if_their_configs_say_all(opened):
    class Weighted(keras.losses.SparseCategoricalCrossentropy):
        def __init__(self, factor=1.0, **kwargs):
            super().__init__(**kwargs)
            self.factor = factor

    editor, loss = opened(), Weighted(3.0)
    schedule = keras.optimizers.schedules.PiecewiseConstantDecay([2], [0.1, 0.01])
    editor.compile(keras.optimizers.AdamW(schedule), keras.losses.sparse_categorical_crossentropy)
    editor.compile(loss=loss)
    script = check(editor, opened(), given_loss=loss)
    assert "PiecewiseConstantDecay(" in script
    assert script.count("=given_") == 1
    assert "loss=given_loss" in script


def test_a_look_at_the_model_does_not_reach_the_next_optimizer(opened, few):
    editor = opened()
    editor.fit(verbose=0)
    editor.insert(layers.Dense(9), after="hidden_1")
    editor.predict(few[0][:4])
    editor.compile("adam")
    editor.fit(verbose=0)
    check(editor, opened())


def test_text_stays_text(opened):
    nasty = 'a"b\'c"""\nraise SystemExit  # \\\r\u2028{0}\ud800'
    editor = opened()
    editor.log(**{nasty: 1.0, "class": float("nan"), "self": 2})
    editor.compile(loss=keras.losses.SparseCategoricalCrossentropy(name=nasty))
    editor.insert(layers.Activation("relu", name="end"))
    with editor.batch():
        editor.set_outputs({nasty: "end"})
        editor.set_outputs({"plain": "end"})
    check(editor, opened())


def test_what_cannot_be_repeated_is_said(opened, few):
    editor = opened(seed=None)
    assert "no seed" in editor.script()
    editor.model.train_on_batch(*few)
    editor.remove("hidden_2")
    assert code(editor.script()) == ['editor.remove("hidden_2")']
    assert 'from step 0 to step 1.\neditor.remove("hidden_2")' in editor.script()
    optimizer = keras.optimizers.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    editor.compile(optimizer)
    editor.model.train_on_batch(*few)
    assert "editor.compile(optimizer=given_optimizer)\n# NOT REPEATED" in editor.script()
    editor.log(loss=0.5)
    assert "Run your own loop in their place.\neditor.log(loss=0.5)" in editor.script()


def test_recording_keeps_no_weights_or_data_alive(opened, few):
    editor, built = opened(), layers.Dense(16)
    built.build((None, 16))
    x, callback, optimizer = few[0][:16].copy(), keras.callbacks.TerminateOnNaN(), keras.optimizers.Adam()
    editor.insert(built, after="hidden_1")
    editor.compile(optimizer)
    editor.data = x, few[1][:16]
    editor.fit(x=x, y=few[1][:16], callbacks=[callback], verbose=0)
    editor.data = few[0][:16], few[1][:16]
    editor.compile("sgd")
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    held = [weakref.ref(each) for each in (built, built.kernel, x, callback, optimizer)]
    del built, x, callback, optimizer
    gc.collect()
    assert [each() for each in held] == [None] * 5


def test_it_does_not_wait_for_a_step(opened, step):
    editor, scripts = opened(), []
    step(editor, 1)
    with editor.batch():  # It holds the lock, as a step does.
        reader = threading.Thread(target=lambda: scripts.append(editor.script()))
        reader.start()
        reader.join(30)
        assert "editor.stop()" in scripts[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("REGRAFT_SEEDS", "1"))))
def test_random_edits_undos_and_training_replay_bit_for_bit(opened, few, seed, step):
    chance = random.Random(seed)
    options = {"validation_data": (few[0][:16], few[1][:16])} if seed % 2 == 0 else {}
    editor = opened(**options)

    def name():
        return chance.choice(editor.layers[1:-1] or ["nothing"])

    def layer():
        return chance.choice(
            [layers.Dense(chance.randint(4, 20), "relu"), layers.Dropout(0.2), layers.BatchNormalization()]
        )

    def assign():
        config = editor.config
        del config["config"]["layers"][chance.randrange(1, len(editor.layers))]
        editor.config = config

    def batch():
        with editor.batch(preview=chance.random() < 0.2):
            for edit in chance.choices(edits, k=2):
                edit()

    edits = [
        lambda: editor.insert(layer(), after=name()),
        lambda: editor.replace(name(), layer()),
        lambda: editor.remove(name()),
        lambda: editor.update(name(), units=chance.randint(4, 20)),
        lambda: editor.rename(name(), f"layer_{chance.randrange(99)}"),
        lambda: chance.choice([editor.freeze, editor.unfreeze, editor.reset])(name()),
        assign,
    ]
    others = [
        batch,
        editor.undo,
        editor.undo,
        editor.redo,
        editor.stop,
        lambda: editor.predict(few[0][:4]),
        lambda: editor.compile(chance.choice(["adam", "rmsprop", keras.optimizers.SGD(0.1, use_ema=True)])),
        lambda: setattr(editor, "learning_rate", chance.random() / 50),
        lambda: setattr(editor, "batch_size", chance.choice([12, 24])),
        lambda: setattr(editor, "repair", chance.random() < 0.7),
        *[lambda: step(editor, chance.randint(1, 3), epochs=2)] * 5,
    ]
    for _ in range(24):
        with suppress(EditError):
            chance.choice(edits + others)()
    check(editor, opened(**options))
