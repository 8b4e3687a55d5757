"""The optimizer's state across edits that resize weights or bring new ones."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, mlp, moments, same, steps, values
from zoo import difference

from regraft import Editor


@pytest.mark.core
def test_moments_follow_the_units_that_a_widening_and_a_narrowing_keep(few):
    editor = Editor(mlp(), few, seed=0)
    editor.fit(epochs=2, verbose=0)
    own, following = moments(editor, "hidden_2"), moments(editor, "hidden_3")
    editor.update("hidden_2", units=24)
    assert same([each[..., :16] for each in moments(editor, "hidden_2")], own)
    momentum, velocity, *_ = moments(editor, "hidden_3")
    assert same([momentum[:16], velocity[:16]], following[:2])
    assert not momentum[16:].any() and velocity[16:] == pytest.approx(following[1].mean(), rel=1e-4)
    editor.undo()

    kernel = values(editor.model.get_layer("hidden_2"))[0]
    editor.update("hidden_2", units=5)
    narrow = values(editor.model.get_layer("hidden_2"))[0]
    kept = [np.flatnonzero((kernel == column[:, None]).all(axis=0))[0] for column in narrow.T]
    assert kept != list(range(5))
    assert same(moments(editor, "hidden_2"), [each[..., kept] for each in own])
    assert same(moments(editor, "hidden_3")[:2], [each[kept] for each in following[:2]])
    assert steps(editor) == 8


OPTIMIZERS = ["Adafactor", "Lion", "Muon", "Nadam", "RMSprop", "ScheduleFreeAdamW", "SGD", "with an average"]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_with_any_optimizer_a_step_after_a_resize_stays_near_the_function(name, few):
    if name == "with an average":
        optimizer = keras.optimizers.Adam(use_ema=True, ema_overwrite_frequency=1)
    elif name == "Adafactor":
        optimizer = keras.optimizers.Adafactor(epsilon_1=1e-12)  # With the default, a dead unit gives NaN in Keras.
    elif hasattr(keras.optimizers, name):
        optimizer = getattr(keras.optimizers, name)(1e-3)
    else:
        pytest.skip(f"This Keras has no {name}.")
    editor = Editor(mlp(optimizer=optimizer), few, seed=0)
    editor.fit(epochs=2, verbose=0)
    editor.update("hidden_1", units=24)
    editor.update("hidden_2", units=6)
    editor.insert(layers.Dense(6, "relu"), after="hidden_2")
    before = editor.predict(few[0])
    editor.fit(steps_per_epoch=1, verbose=0)
    assert 0 < difference(editor.predict(few[0]), before) < 0.1


NEW_WEIGHTS = {
    "widened": (lambda e: e.update("hidden_2", units=32), "hidden_3"),
    "inserted": (lambda e: e.insert(layers.Dense(16, "relu", name="extra"), after="hidden_2"), "extra"),
    "reset": (lambda e: e.reset("hidden_2"), "hidden_2"),
    "replaced": (lambda e: e.replace("hidden_2", layers.Dense(16, "tanh")), "hidden_2"),
    "refitted": (lambda e: e.remove("hidden_2"), "hidden_3"),
    "redrawn": (lambda e: (setattr(e, "repair", False), e.update("hidden_2", units=32)), "hidden_2"),
}


@pytest.fixture(scope="module")
def long_trained(digits):
    model = mlp()
    model.fit(*digits[0], epochs=40, verbose=0)
    return model


@pytest.mark.parametrize("case", NEW_WEIGHTS)
def test_new_weights_take_no_larger_steps_than_under_a_new_adam(case, long_trained, digits):
    """Those are about the learning rate at most. From moments of zero, the first would be three times that."""
    edit, layer = NEW_WEIGHTS[case]
    editor = Editor(long_trained, digits[0], seed=0)
    edit(editor)
    kernels = [array(editor.model.get_layer(layer).kernel)]

    def note(batch, logs):
        kernels.append(array(editor.model.get_layer(layer).kernel))

    editor.fit(steps_per_epoch=12, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=note)])
    sizes = np.quantile(np.abs(np.diff(kernels, axis=0)), 0.95, axis=(1, 2)) / editor.learning_rate
    assert 0.05 < sizes.max() < 1.2, sizes


@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_body_that_is_unfrozen_after_its_head_has_trained_learns_at_the_learning_rate(amsgrad, few):
    """Its gradients are far smaller than the head's, whose second moments would all but hold it still."""
    body = layers.Dense(16, "tanh", name="body", trainable=False)
    head = layers.Dense(10, "softmax", kernel_initializer=keras.initializers.RandomNormal(stddev=1e-3))
    model = keras.Sequential([keras.Input((64,)), body, head])
    model.compile(keras.optimizers.Adam(1e-5, amsgrad=amsgrad), "sparse_categorical_crossentropy")
    editor = Editor(model, few, batch_size=128, seed=0)
    editor.fit(epochs=20, verbose=0)
    editor.unfreeze()
    before = array(editor.model.get_layer("body").kernel)
    editor.fit(epochs=20, verbose=0)
    # With a steady gradient, a new Adam moves a weight by the learning rate in each step.
    moved = np.abs(array(editor.model.get_layer("body").kernel) - before) / (20 * 1e-5)
    assert 0.2 < np.quantile(moved, 0.95) < 1.2
