"""Optimizers that a model holds as attributes, and those of a MultiOptimizer."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from models import LOSS, array, mlp, same, values
from models_with_parts import CLASSES, gan, on_tensorflow
from numpy.testing import assert_allclose
from page import shown

import regraft
from regraft import EditError, Editor

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

not_on_jax = pytest.mark.skipif(keras.backend.backend() == "jax", reason="A step is given one optimizer's variables.")
has_multi = pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has no MultiOptimizer.")
FIT = {"shuffle": False, "verbose": 0}


def gradients(loss_of, weights):
    if keras.backend.backend() == "tensorflow":
        with tf.GradientTape() as tape:
            loss = loss_of()
        return loss, tape.gradient(loss, weights)
    import torch

    loss = loss_of()
    return loss.detach(), torch.autograd.grad(loss, [each.value for each in weights])


class TwoTasks(keras.Model):
    """Both optimizers train the body, and each one head."""

    def compile(self, digit_optimizer, ink_optimizer, ink_share=1.0, run_eagerly=True):
        super().compile(run_eagerly=run_eagerly)
        self.digit_optimizer, self.ink_optimizer, self.ink_share = digit_optimizer, ink_optimizer, ink_share

    def weights_without(self, head):
        return [weight for layer in self.layers if layer.name != head for weight in layer.trainable_weights]

    def train_step(self, data):
        x, y = data
        weights = self.weights_without("ink")
        digit, found = gradients(lambda: ops.mean(keras.losses.get(LOSS)(y, self(x)[0])), weights)
        self.digit_optimizer.apply(found, weights)
        weights, wanted = self.weights_without("digit"), ops.mean(x, axis=1, keepdims=True)
        ink, found = gradients(lambda: self.ink_share * ops.mean(ops.square(self(x)[1] - wanted)), weights)
        self.ink_optimizer.apply(found, weights)
        return {"digit_loss": digit, "ink_loss": ink}


def two_tasks(compiled=True, **settings):
    keras.utils.set_random_seed(0)
    pixels = keras.Input((64,), name="pixels")
    body = layers.Dense(8, "relu", name="body")(pixels)
    model = TwoTasks(pixels, [layers.Dense(10, "softmax", name="digit")(body), layers.Dense(1, name="ink")(body)])
    if compiled:
        decay = optimizers.schedules.ExponentialDecay(0.02, 4, 0.5)
        model.compile(optimizers.Adam(0.01), optimizers.RMSprop(decay, momentum=0.5), 0.5, **settings)
    return model


def states(model, *names):
    return [array(each) for name in names for each in getattr(model, name).variables]


def close(one, other):
    return all(np.allclose(a, b, rtol=1e-4, atol=1e-6) for a, b in zip(one, other, strict=True))


@not_on_jax
@pytest.mark.core
def test_two_optimizers_go_on_as_in_keras_through_edits_undo_rewind_and_a_workspace(few, tmp_path):
    model = two_tasks()
    model.fit(*few, **FIT)
    editor = Editor(model, few)
    editor.fit(**FIT)
    editor.checkpoint("two")
    editor.update("body", units=12)
    editor.fit(**FIT)
    editor.rewind("two")
    editor.rename("body", "trunk")
    editor.fit(**FIT)
    editor.undo()
    editor.save(tmp_path / "two.regraft")
    other = regraft.load(tmp_path / "two.regraft", few, custom_objects={"TwoTasks": TwoTasks}).fork()
    history = model.fit(*few, epochs=3, **FIT).history
    for each in (editor, other):
        assert each.fit(**FIT).keys() == {"digit_loss", "ink_loss"}
        assert each.history["ink_loss"] == pytest.approx(history["ink_loss"], rel=1e-3)
        assert close(values(each.model), values(model))
        assert close(*(states(one, "digit_optimizer", "ink_optimizer") for one in (each.model, model)))


@not_on_jax
def test_each_optimizer_s_slots_follow_a_resized_weight_and_take_in_a_new_layer(few):
    editor = Editor(two_tasks(), few)
    editor.fit(**FIT)
    old = editor.model
    editor.update("body", units=12)
    for name in ("digit_optimizer", "ink_optimizer"):
        before, after = (array(getattr(each, name)._velocities[0]) for each in (old, editor.model))
        assert before.any() and same([after[:, :8]], [before])
        assert after[:, 8:] == pytest.approx(before.mean(), rel=1e-4)
    editor.insert(layers.Dense(12, name="more"), after="body")
    start = values(editor.model.get_layer("more"))[0]
    editor.fit(steps_per_epoch=1, **FIT)
    optimizer, kernel = editor.model.digit_optimizer, editor.model.get_layer("more").kernel
    assert int(array(optimizer.iterations)) == 5 and len(optimizer._momentums) == 6
    assert array(optimizer._momentums[optimizer._get_variable_index(kernel)]).any()
    assert 0 < np.abs(array(kernel) - start).max() < 0.1


@not_on_jax
def test_the_compile_of_the_class_works_through_the_editor_and_its_model(few):
    editor, model = Editor(two_tasks(compiled=False), few), two_tasks(compiled=False)
    with pytest.raises(EditError, match=r"Call editor.compile\(digit_optimizer, ink_optimizer"):
        editor.fit(**FIT)
    with pytest.raises(EditError, match="missing 1 required positional argument: 'ink_optimizer'"):
        editor.compile(optimizers.Adam())
    for each in (editor, model):
        each.compile(optimizers.Adam(0.01), optimizers.SGD(0.1, 0.9), ink_share=0.25)
        each.fit(x=few[0], y=few[1], **FIT)
    editor.rename("body", "trunk")
    script = editor.script()
    for each in (editor.model, model):
        each.compile(each.digit_optimizer, optimizers.Adagrad(0.1), 2.0)
    editor.undo()
    editor.fit(**FIT)
    model.fit(*few, **FIT)
    assert editor.model.ink_share == 2.0 and close(values(editor.model), values(model))
    with pytest.raises(EditError, match='trains with "digit_optimizer", "ink_optimizer", and would not use'):
        editor.compile(optimizer="sgd")

    again = Editor(two_tasks(compiled=False), few)
    exec(script, {"editor": again, "given_x": few[0], "given_y": few[1]})
    assert "NOT REPEATED" not in script and again.history["ink_loss"] == editor.history["ink_loss"][:1]


@not_on_jax
def test_the_learning_rate_is_the_first_optimizer_s_and_the_others_keep_their_ratios(few, page_of):
    editor = Editor(two_tasks(), few)

    def rates():
        return [float(array(getattr(editor.model, f"{name}_optimizer").learning_rate)) for name in ("digit", "ink")]

    assert editor.learning_rate == 0.01 and shown(editor, "_setup")["optimizer"] == "Adam, RMSprop"
    editor.learning_rate = 0
    editor.learning_rate = 0.1
    assert rates() == pytest.approx([0.1, 0.2])
    decay = optimizers.schedules.ExponentialDecay(0.001, 4, 0.5)
    with pytest.raises(EditError, match="their learning rates differ"):
        editor.learning_rate = decay
    with pytest.raises(EditError, match='Did you mean "ink_optimizer"'):
        editor.learning_rate = {"digit_optimizer": 0.5, "ink_optimiser": 0.5}
    editor.learning_rate = {"ink_optimizer": decay}
    editor.fit(**FIT)
    assert rates() == pytest.approx([0.1, 0.0005])
    assert "Give other optimizers to editor.compile" in page_of(editor).refusal("set", name="optimizer", value="SGD")


@on_tensorflow
def test_a_loss_that_becomes_nan_winds_back_the_slots_that_its_step_made(few):
    editor, model = Editor(two_tasks(), few), two_tasks()
    editor.model.ink_share = float("nan")
    with pytest.raises(FloatingPointError, match="The ink_loss became NaN in epoch 1"):
        editor.fit(**FIT)
    editor.model.ink_share = 0.5
    editor.fit(**FIT)
    model.fit(*few, **FIT)
    assert close(values(editor.model), values(model))


@on_tensorflow
def test_a_gan_goes_on_as_in_keras_through_an_edit_and_a_workspace(few, tmp_path):
    editor, model = Editor(gan(), few[0]), gan()
    editor.fit(**FIT)
    editor.rename("generator/hidden", "first")
    editor.fit(**FIT)
    editor.save(tmp_path / "gan.regraft")
    editor = regraft.load(tmp_path / "gan.regraft", few[0], custom_objects=CLASSES)
    history = editor.fit(**FIT)
    expected = model.fit(few[0], epochs=3, **FIT).history
    assert history.keys() == expected.keys() == {"d_loss", "g_loss"}
    assert_allclose(list(history.values()), list(expected.values()), rtol=1e-4)
    assert close(*(states(each, "d_optimizer", "g_optimizer") for each in (editor.model, model)))


class Learner(layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.optimizer = layers.Dense(units), optimizers.Adam(0.01)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x)


class Greedy(keras.Model):
    """Its layer has an optimizer, and so has the part that it has compiled."""

    def __init__(self):
        super().__init__()
        self.learners = [Learner(4, name="learner")]
        self.learners[0](np.zeros((1, 64)))
        self.head = keras.Sequential([keras.Input((4,)), layers.Dense(2, name="out")], name="head")
        self.head.compile(optimizers.SGD(0.1, momentum=0.9))

    def train_step(self, x):
        for part in (*self.learners, self.head):
            loss, found = gradients(lambda part=part, x=x: ops.mean(ops.square(part(x))), part.trainable_weights)
            part.optimizer.apply(found, part.trainable_weights)
            x = part(x)
        return {"size": loss}


@on_tensorflow
def test_the_optimizers_of_a_model_s_parts_go_on_and_the_user_s_own_stay_as_they_are(few):
    editor = Editor(model := Greedy(), few[0][:64])
    editor.fit(**FIT)
    editor.rename("head/out", "last")
    editor.fit(**FIT)
    assert not model.learners[0].optimizer.built and not model.head.optimizer.built
    model.compile(run_eagerly=True)
    model.fit(few[0][:64], epochs=2, **FIT)
    assert close(values(editor.model), values(model))


def by_pattern():
    head = optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 4, 0.5), momentum=0.9)
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.01), {".*/(out|extra)/.*": head}))


def trained_by(editor, layer):
    kernel = editor.model.get_layer(layer).kernel
    (found,) = (each for each in editor.optimizer.optimizers if any(kernel is one for one in each._trainable_variables))
    return type(found).__name__


@has_multi
@pytest.mark.core
def test_a_multi_optimizer_goes_on_as_in_keras_through_edits_and_a_workspace(few, tmp_path):
    model = mlp(optimizer=by_pattern())
    model.fit(*few, **FIT)
    editor = Editor(model, few)
    editor.rename("out", "digit")
    editor.update("hidden_3", units=20)
    editor.undo()
    editor.fit(**FIT)
    editor.save(tmp_path / "multi.regraft")
    editor = regraft.load(tmp_path / "multi.regraft", few).fork()
    editor.fit(**FIT)
    model.fit(*few, epochs=2, **FIT)
    assert close(values(editor.model), values(model))
    assert close(states(editor.model, "optimizer"), states(model, "optimizer"))

    editor.insert(layers.Dense(16, name="extra"), after="hidden_3")
    editor.insert(layers.Dense(16, name="other"), after="hidden_3")
    assert [trained_by(editor, each) for each in ("digit", "extra", "other")] == ["SGD", "SGD", "Adam"]
    editor.learning_rate = 0.02
    assert [float(array(each.learning_rate)) for each in editor.optimizer.optimizers] == pytest.approx([0.025, 0.02])
    editor.export(tmp_path / "multi.keras")
    assert same(
        states(keras.saving.load_model(tmp_path / "multi.keras"), "optimizer"), states(editor.model, "optimizer")
    )


@has_multi
def test_a_multi_optimizer_s_function_may_go_by_the_user_s_own_variables(few):
    model, head, body, late = mlp(optimizer=None), optimizers.SGD(0.1), optimizers.Adam(), optimizers.RMSprop()
    of_head = set(map(id, model.get_layer("out").weights))

    def choose(variable):
        return head if id(variable) in of_head else late if "late" in variable.path else body

    model.compile(optimizers.MultiOptimizer(choose), LOSS, run_eagerly=True)
    editor = Editor(model, few)
    editor.update("hidden_3", units=20)
    editor.insert(layers.Dense(16, name="late"), after="hidden_1")
    editor.fit(steps_per_epoch=1, **FIT)
    assert [trained_by(editor, each) for each in ("out", "late", "hidden_3")] == ["SGD", "RMSprop", "Adam"]
    assert [int(array(each.iterations)) for each in (*editor.optimizer.optimizers, head, body, late)] == [1] * 3 + [
        0
    ] * 3
