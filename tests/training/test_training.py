import math

import keras
import numpy as np
import pytest
from keras import layers, optimizers
from models import LOSS, after_batch, array, cnn, mlp, moments, same, steps, values

from regraft import EditError, Editor

OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(amsgrad=True),
    "sgd": lambda: optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=3),
    "nadam": optimizers.Nadam,
    "adafactor": lambda: optimizers.Adafactor(epsilon_1=1e-8),
    "schedule": lambda: optimizers.RMSprop(optimizers.schedules.ExponentialDecay(0.01, 2, 0.5), centered=True),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), dynamic_growth_steps=3),
}


def assert_close(model, other):
    for one, two in zip(values(model), values(other), strict=True):
        np.testing.assert_allclose(one, two, atol=1e-5)


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.core] * (kind in ("adam", "scaled"))) for kind in OPTIMIZERS]
)
def test_training_across_an_edit_equals_keras_with_no_edit(kind, few):
    stock = mlp(optimizer=OPTIMIZERS[kind]())
    editor = Editor(stock, few, few)
    wanted = stock.fit(*few, epochs=2, shuffle=False, verbose=0, validation_data=few).history
    editor.fit(shuffle=False, verbose=0)
    editor.rename("hidden_2", "middle")
    history = editor.fit(shuffle=False, verbose=0)
    assert_close(editor.model, stock)
    assert history == {name: pytest.approx(column, rel=1e-4) for name, column in wanted.items()}


def test_exclusion_from_weight_decay_survives_an_edit(few):
    stock = mlp(optimizer=optimizers.AdamW(0.01, weight_decay=5.0))
    stock.optimizer.exclude_from_weight_decay(var_list=[stock.get_layer("out").kernel], var_names=["bias"])
    editor = Editor(stock, few)
    editor.rename("out", "last")
    editor.fit(shuffle=False, verbose=0)
    stock.fit(*few, shuffle=False, verbose=0)
    assert_close(editor.model, stock)


@pytest.mark.parametrize(
    "options",
    [
        {"validation_split": 0.25, "validation_freq": 2, "batch_size": 20},
        {"class_weight": {digit: 1.0 + digit for digit in range(10)}},
        {"sample_weight": np.linspace(0, 2, 128)},
    ],
)
def test_keras_arguments_mean_what_they_mean_in_keras(options, few):
    stock = cnn()
    stock.compile("sgd", LOSS)
    editor = Editor(stock, few)
    stock.fit(*few, epochs=2, shuffle=False, verbose=0, **options)
    history = editor.fit(epochs=2, shuffle=False, verbose=0, **options)
    assert_close(editor.model, stock)
    assert {name: column[-1] for name, column in history.items()} == pytest.approx(
        {name: column[-1] for name, column in stock.history.history.items()}, rel=1e-4
    )


def test_a_moving_average_does_not_wipe_out_a_new_layer(few):
    editor = Editor(mlp(optimizer=optimizers.Adam(use_ema=True)), few)
    editor.fit(verbose=0)
    editor.reset("out")
    drawn = array(editor.model.get_layer("out").kernel)
    editor.fit(verbose=0)
    np.testing.assert_allclose(array(editor.model.get_layer("out").kernel), drawn, atol=0.01)


def test_fit_shows_progress_and_epoch_numbers_continue(editor, capsys):
    editor.fit(verbose=0)
    editor.fit(epochs=2)
    output = capsys.readouterr().out
    assert "Epoch 2/3" in output and "4/4" in output and "val_accuracy" in output


def test_history_has_equal_lengths_with_nan_for_gaps(editor):
    editor.log(reward=keras.ops.ones(()) * 3)
    history = editor.fit(verbose=0)
    assert history["reward"][0] == 3 and math.isnan(history["reward"][1]) and math.isnan(history["loss"][0])
    assert {len(column) for column in history.values()} == {2}
    with pytest.raises(EditError, match='"loss"'):
        editor.log(reward=1, loss="high")
    assert len(editor.history["reward"]) == 2


def test_compile_keeps_what_it_is_not_given(editor):
    editor.fit(verbose=0)
    before = moments(editor, "out")
    editor.compile(loss=LOSS, metrics=["sparse_top_k_categorical_accuracy"])
    assert same(moments(editor, "out"), before)
    optimizer = optimizers.Adam(0.01)
    editor.compile(optimizer)
    assert editor.optimizer is optimizer
    assert (steps(editor), editor.learning_rate) == (0, 0.01)
    assert not any(np.any(moment) for moment in moments(editor, "out"))
    assert set(editor.evaluate()) == {"loss", "sparse_top_k_categorical_accuracy"}


def test_the_model_can_be_compiled_and_fitted_directly(editor, few):
    editor.model.compile(optimizers.Adam(0.02), LOSS)
    editor.model.fit(*few, verbose=0)
    before = moments(editor, "out")
    editor.remove("hidden_2")
    assert same(moments(editor, "out"), before)
    assert (steps(editor), editor.learning_rate) == (4, 0.02)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda editor: editor.compile(loss="nope"), "nope"),
        (lambda editor: editor.compile("sgd", LOSS, metrics=["nope"]), "nope"),
        (lambda editor: editor.compile(optimiser="sgd"), "optimiser"),
        (lambda editor: editor.compile(loss={"oot": LOSS}), 'Did you mean "out"'),
        (lambda editor: editor.compile(loss=[LOSS, LOSS]), "2 entries"),
        (lambda editor: editor.compile(loss=keras.activations.relu), "relu is not a loss"),
        (lambda editor: editor.compile(metrics=[keras.initializers.Ones()]), "Ones is not a metric"),
        (lambda editor: editor.compile(loss_weights="x"), "numbers"),
        (lambda editor: editor.fit(class_weight=[1, 2]), "dict"),
        (lambda editor: editor.predict(None), "None"),
        (lambda editor: editor.predict(np.zeros((0, 64))), "no rows"),
        (lambda editor: editor.log(score=[1, [2]]), "one number"),
        (lambda editor: editor.fit(epochs=0), "epochs"),
        (lambda editor: editor.fit(callback=[]), 'Did you mean "callbacks"'),
        (lambda editor: editor.fit(callbacks=[print]), "Callback"),
        (lambda editor: editor.fit(initial_epoch=3), "continue"),
        (lambda editor: setattr(editor, "learning_rate", -1), "-1"),
        (lambda editor: setattr(editor, "learning_rate", math.nan), "nan"),
        (lambda editor: setattr(editor, "batch_size", 2.5), "batch_size"),
    ],
)
def test_bad_training_settings_are_refused(editor, act, message):
    optimizer = editor.optimizer
    with pytest.raises(EditError, match=message):
        act(editor)
    assert editor.optimizer is optimizer
    assert (editor.learning_rate, editor.batch_size, editor.history) == (0.001, 32, {})


def test_a_schedule_starts_from_its_step_zero_and_a_number_replaces_it(editor):
    editor.fit(verbose=0)
    before = moments(editor, "out")
    editor.learning_rate = optimizers.schedules.PolynomialDecay(0.08, 8, 0.0)
    assert editor.learning_rate == pytest.approx(0.08)
    assert same(moments(editor, "out"), before)
    editor.remove("hidden_2")
    editor.fit(verbose=0)
    assert editor.learning_rate == pytest.approx(0.04)
    editor.learning_rate = 0
    weights = values(editor.model)
    with pytest.warns(UserWarning, match="zero"):
        editor.fit(verbose=0)
    assert same(values(editor.model), weights)
    assert steps(editor) == 12


@pytest.mark.parametrize("first_rate", ["fast", [0.1, 0.2]])
def test_a_schedule_that_gives_no_number_is_refused_and_the_moments_stay(editor, first_rate):
    editor.fit(verbose=0)
    broken, before = optimizers.schedules.ExponentialDecay(first_rate, 2, 0.5), moments(editor, "out")
    with pytest.raises(EditError, match=r"^Cannot set the learning rate: .*schedule gives no number"):
        editor.learning_rate = broken
    with pytest.raises(EditError, match=r"^Cannot compile.*schedule gives no number"):
        editor.compile(optimizers.SGD(broken))
    with pytest.raises(EditError, match=r"^Cannot .*schedule gives no number"):
        Editor(mlp(optimizer=optimizers.SGD(broken)))
    assert editor.learning_rate == 0.001
    assert same(moments(editor, "out"), before)


def test_a_schedule_needs_no_config(few):
    class Halving(optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.16 * 0.5 ** keras.ops.cast(step, "float32")

    editor = Editor(mlp(optimizer=optimizers.SGD(Halving())), few)
    editor.fit(verbose=0)
    editor.remove("hidden_2")
    assert editor.learning_rate == pytest.approx(0.01)


def test_a_schedule_that_has_run_down_warns_and_a_warm_up_does_not(editor, recwarn):
    editor.fit(verbose=0)
    editor.learning_rate = optimizers.schedules.CosineDecay(0.0, 6, warmup_target=0.01, warmup_steps=2)
    editor.fit(epochs=2, verbose=0)
    assert not [each for each in recwarn if "zero" in str(each.message)]
    with pytest.warns(UserWarning, match="run down to zero"):
        editor.fit(verbose=0)


def test_an_edit_in_mid_epoch_takes_effect_at_the_next_batch(few):
    (x, y), model = few, mlp()
    during, between = Editor(model, few, seed=0), Editor(model, few, seed=0)

    def change(editor):
        editor.remove("hidden_2")
        editor.freeze("hidden_1")
        editor.learning_rate = 0.05

    history = during.fit(shuffle=False, verbose=0, callbacks=[after_batch(1, lambda: change(during))])
    between.fit(steps_per_epoch=1, shuffle=False, verbose=0)
    change(between)
    between.fit(x=x[32:], y=y[32:], shuffle=False, verbose=0)
    assert same(values(during.model), values(between.model))
    assert len(history["loss"]) == 1


def test_evaluating_in_mid_epoch_leaves_the_epochs_metrics_alone(few, digits):
    plain, disturbed = (Editor(mlp(), few, seed=0) for _ in range(2))
    look = after_batch(2, lambda: disturbed.evaluate(digits[1]))
    assert disturbed.fit(verbose=0, callbacks=[look]) == plain.fit(verbose=0)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="a GradientTape is TensorFlow's")
@pytest.mark.parametrize("compiled", [True, False])
def test_a_gradient_tape_loop_goes_on_across_edits(few, compiled):
    import tensorflow as tf

    editor = Editor(mlp(optimizer="adam" if compiled else None))

    def train():
        model, optimizer = editor.model, editor.optimizer

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(keras.losses.get(LOSS)(few[1], model(few[0], training=True)))
            optimizer.apply_gradients(
                zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True)
            )
            return loss

        for _ in range(30):
            editor.log(loss=step())

    train()
    before = moments(editor, "hidden_1")
    editor.insert(layers.Dense(16, name="extra"), after="hidden_2")
    assert same(moments(editor, "hidden_1"), before)
    train()
    assert steps(editor) == 60
    assert editor.history["loss"][59] < editor.history["loss"][30]
    assert all(np.any(moment) for moment in moments(editor, "extra"))


def test_mixed_precision_keeps_its_loss_scale_in_the_background(few):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        editor = Editor(mlp(optimizer=None), few)
    finally:
        keras.config.set_dtype_policy("float32")
    editor.remove("hidden_2")
    editor.fit(background=True)
    editor.wait()
    assert isinstance(editor.optimizer, optimizers.LossScaleOptimizer)
    assert editor.model.get_layer("out").compute_dtype == "float16"


def test_a_direct_compile_with_the_same_optimizer_outlasts_an_edit(editor):
    editor.model.compile(editor.optimizer, keras.losses.SparseCategoricalCrossentropy(reduction="sum"))
    editor.rename("out", "last")
    assert editor.evaluate()["loss"] > 32


def test_another_models_optimizer_gives_only_its_settings(editor, few):
    other = mlp(optimizer=optimizers.Adam(0.02))
    other.fit(*few, verbose=0)
    editor.compile(other.optimizer)
    assert (steps(editor), editor.learning_rate) == (0, 0.02)
    editor.learning_rate = 0.5
    editor.fit(verbose=0)
    assert (int(array(other.optimizer.iterations)), float(array(other.optimizer.learning_rate))) == (
        4,
        pytest.approx(0.02),
    )


def test_a_custom_optimizer_keeps_its_settings_or_is_refused(editor):
    class Boosted(optimizers.Optimizer):
        def __init__(self, boost=1.0, learning_rate=0.1, **kwargs):
            super().__init__(learning_rate=learning_rate, **kwargs)
            self.boost = boost

    class Demanding(Boosted):
        def __init__(self, boost, **kwargs):
            super().__init__(boost, **kwargs)

    editor.compile(Boosted(5.0))
    with pytest.raises(EditError, match=r"Demanding.*get_config"):
        editor.compile(Demanding(2.0))
    assert editor.optimizer.boost == 5
    editor.remove("hidden_2")
    assert editor.optimizer.boost == 5


def test_a_batch_size_that_is_set_while_training_overrides_fits(editor):
    editor.fit(
        epochs=2, batch_size=64, verbose=0, callbacks=[after_batch(1, lambda: setattr(editor, "batch_size", 16))]
    )
    assert steps(editor) == 2 + 8
