"""Subclassed models that hold other models and train them."""

import json
import random

import keras
import models_with_parts as zoo
import numpy as np
import pytest
from keras import layers, ops
from models_with_parts import MAKERS, PORTABLE, arrays_for, chain, on_tensorflow
from numpy.testing import assert_allclose, assert_array_equal
from page import layers_on_screen

from regraft import EditError, Editor, FormatError


def each_model(*quick):
    marks = {name: [] if name in PORTABLE else [on_tensorflow] for name in MAKERS}
    for name in MAKERS:
        marks[name] += [pytest.mark.thorough] if name not in quick else [pytest.mark.core] * (name in PORTABLE)
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in MAKERS])


def opened(name, data, **options):
    return Editor(MAKERS[name](), arrays_for(name, *data), seed=0, **options)


def values_of(model):
    return [ops.convert_to_numpy(each) for each in model.variables]


def assert_same_values(one, other):
    for ours, theirs in zip(one, other, strict=True):
        assert_array_equal(ours, theirs)


def run(part, x):
    return ops.convert_to_numpy(keras.tree.flatten(part(x))[0])


@each_model("gan", "portable_vae")
def test_training_gives_the_weights_of_the_models_own_fit(name, few):
    model, data = MAKERS[name](), arrays_for(name, *few)
    for critic in getattr(model, "critics", ()):
        critic.build((None, 64))  # The editor would draw other weights for them than a first step does.
    editor = Editor(model, data)
    assert type(editor.model) is type(model)
    assert [part.name for part in editor.model.layers] == [part.name for part in model.layers]
    editor.fit(epochs=1, shuffle=False, verbose=0)
    expected = model.fit(*data, shuffle=False, verbose=0).history
    for ours, theirs in zip(editor.model.get_weights(), model.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=2e-5)
    for key, values in expected.items():
        assert_allclose(editor.history[key], values, rtol=1e-3)


@on_tensorflow
def test_the_model_has_its_attributes_and_methods_on_the_edited_parts(few):
    editor, x = opened("actor_critic", few), few[0]
    before = editor.model.act(x)
    report = editor.update("actor/body", units=24)
    model = editor.model
    assert {"actor/policy/kernel", "critic_1/value/kernel", "critic_2/value/kernel"} <= set(report.resized)
    assert model.actions == 10
    assert [critic.layers[0].units for critic in model.critics] == [24, 24]
    assert model.critics[1].layers[0].kernel is model.actor.get_layer("body").kernel
    assert_array_equal(model.act(x), before)


@each_model("distiller")
def test_training_after_an_edit_moves_the_new_layer_and_undo_brings_every_bit_back(name, few):
    editor = opened(name, few)
    editor.fit(epochs=1, verbose=0)
    before = values_of(editor.model)
    path = [path for path in editor.layers if path.endswith(("/hidden", "actor/body"))][-1]
    editor.insert(layers.Dense(20, name="added"), after=path)
    editor.undo()
    assert_same_values(values_of(editor.model), before)
    editor.redo()
    (kernel,) = (each for each in editor.model.weights if each.path.endswith("added/kernel"))
    start = ops.convert_to_numpy(kernel).copy()
    editor.fit(epochs=1, verbose=0)
    assert not np.array_equal(ops.convert_to_numpy(kernel), start)


@pytest.mark.core
def test_a_part_is_refitted_on_what_the_step_gives_it(few):
    model = zoo.portable_vae()
    _, bias = model.encoder.get_layer("mean").weights
    bias.assign([6.0, -6.0, 6.0, -6.0])  # Far from any noise that one might guess.
    latents = run(model.encoder, few[0])
    errors = {}
    for repair in (True, False):
        editor = Editor(model, few[0], repair=repair, seed=0)
        report = editor.update("decoder/hidden", units=6)
        errors[repair] = np.square(run(editor.model.decoder, latents) - run(model.decoder, latents)).mean()
        assert ("decoder/out/kernel" in report.refitted) is repair
    assert errors[True] < errors[False] / 50


@on_tensorflow
def test_trying_the_step_disturbs_nothing(few):
    import tensorflow as tf

    class Counting(zoo.GAN):
        def train_step(self, real):
            self.steps.assign_add(1)
            self.generator.weights[-1].assign_add(tf.random.normal((64,)))
            return super().train_step(real)

    plain = zoo.gan()
    model = Counting(plain.discriminator, plain.generator, 4)
    model.steps = tf.Variable(0)
    model.compile(plain.d_optimizer, plain.g_optimizer, plain.loss_fn)
    editor = Editor(model, few[0], copy=False, seed=0)
    before = values_of(model)
    keras.utils.set_random_seed(5)
    expected = random.random(), np.random.rand(), float(tf.random.normal(()))
    keras.utils.set_random_seed(5)
    assert "d_loss" in editor.preview.update("generator/hidden", units=8).after
    report = editor.update("discriminator/hidden", units=8)
    assert "discriminator/out/kernel" in report.refitted
    assert (random.random(), np.random.rand(), float(tf.random.normal(()))) == expected
    assert_same_values(values_of(model), before)
    assert int(editor.model.steps) == int(editor.model.d_optimizer.iterations) == 0
    assert [float(each.result()) for each in editor.model.metrics] == [0, 0]


@on_tensorflow
@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda e: e.update("generator/out", units=32), r"GAN.train_step, line \d+ .*`both = ops.concatenate"),
        (lambda e: e.update("discriminator/out", units=2), r"`d_loss = self.loss_fn"),
        (lambda e: e.freeze("discriminator"), r"`self.d_optimizer.apply_gradients"),
        (lambda e: e.remove("generator"), r'part "generator" is needed by GAN.train_step, line \d+ .*`fake = '),
        (lambda e: e.insert(layers.ReLU(), after="generator"), 'inside the parts, as with after="discriminator/out"'),
        (lambda e: e.connect("discriminator", ["generator"]), "layers go inside the parts"),
    ],
)
def test_an_edit_that_the_step_cannot_take_is_refused_with_its_line(edit, words, few):
    editor = opened("gan", few)
    config = editor.config
    with pytest.raises(EditError, match=words):
        edit(editor)
    assert editor.config == config


def test_the_latent_size_changes_on_both_sides_in_one_batch(few):
    editor = opened("portable_vae", few)
    before = editor.predict(few[0])
    with pytest.raises(EditError, match=r"PortableVAE.call, line \d+.*in one editor.batch"):
        editor.update("encoder/mean", units=6)
    with editor.batch():
        for path in ("encoder/mean", "encoder/log_variance"):
            editor.update(path, units=6)
        editor.update("decoder/decoder_input", shape=(6,))
    assert editor.model.decoder.input_shape == (None, 6)
    assert_allclose(editor.predict(few[0]), before, atol=1e-6)


def test_by_mouse_the_latent_size_waits_in_a_draft_until_the_parts_agree(few, page_of):
    editor = opened("portable_vae", few)
    page = page_of(editor)
    for path in ("encoder/mean", "encoder/log_variance"):
        page.ask("update", name=path, settings={"units": 6})
        assert "PortableVAE.call, line" in page.problems[""]
    assert editor.model.encoder.output_shape == [(None, 4)] * 2
    page.ask("update", name="decoder_input", settings={"shape": [6]})
    assert page.problems is None
    assert editor.model.decoder.input_shape == (None, 6)


@on_tensorflow
def test_an_attribute_that_the_step_makes_inputs_by_follows_an_edit_and_its_undo(few):
    editor, noise = opened("gan", few), np.random.default_rng(0).normal(size=(5, 6)).astype("float32")
    before = run(editor.model.generator, noise[:, :4])
    report = editor.update("generator/generator_input", shape=(6,))
    assert 'The model\'s "latent_dim" follows, and is 6.' in report.notes
    assert editor.model.noise(5).shape == (5, 6)
    assert_allclose(run(editor.model.generator, noise), before, atol=1e-6)
    editor.undo()
    assert editor.model.latent_dim == 4


class Stepping(keras.Model):
    """An autoencoder with no `call`, and a step for each backend."""

    def __init__(self):
        super().__init__()
        self.encoder = chain("encoder", 64, layers.Dense(4, name="out"))
        self.decoder = chain("decoder", 4, layers.Dense(16, "relu", name="hidden"), layers.Dense(64, name="out"))

    def error(self, x):
        return ops.mean(ops.square(self.decoder(self.encoder(x)) - x))

    def train_step(self, *arguments):
        return getattr(self, f"step_on_{keras.backend.backend()}")(*arguments)

    def step_on_tensorflow(self, x):
        with zoo.tf.GradientTape() as tape:
            loss = self.error(x)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}

    def step_on_torch(self, x):
        self.zero_grad()
        (loss := self.error(x)).backward()
        self.optimizer.apply([each.value.grad for each in self.trainable_weights], self.trainable_weights)
        return {"loss": loss}

    def step_on_jax(self, state, x):
        import jax

        def error(values):
            with keras.StatelessScope(list(zip(self.trainable_variables, values, strict=True))):
                return self.error(x)

        trained, fixed, slots, totals = state
        loss, gradients = jax.value_and_grad(error)(trained)
        trained, slots = self.optimizer.stateless_apply(slots, gradients, trained)
        return {"loss": loss}, (trained, fixed, slots, totals)


@pytest.mark.core
def test_a_step_that_is_written_for_the_backend_is_tried_and_trains_the_edited_parts(few):
    (model := Stepping()).compile("adam")
    editor = Editor(model, few[0], seed=0)
    with pytest.raises(EditError, match=r"Stepping.error, line"):
        editor.update("encoder/out", units=5)
    assert "decoder/out/kernel" in editor.update("decoder/hidden", units=8).refitted
    before = values_of(editor.model)
    editor.fit(epochs=1, verbose=0)
    assert not any(map(np.array_equal, values_of(editor.model), before))


@on_tensorflow
def test_a_part_that_only_the_test_step_calls_is_refitted_and_previewed_on_batches_of_the_usual_size(few):
    class Averaged(Stepping):
        def __init__(self):
            super().__init__()
            self.average = keras.models.clone_model(self.decoder)

        def test_step(self, x):
            return {"loss": ops.mean(ops.square(self.average(self.encoder(x)) - ops.reshape(x, (32, 64))))}

    (model := Averaged()).compile("adam")
    report = Editor(model, few[0], seed=0).preview.update("average/hidden", units=8)
    assert "average/out/kernel" in report.refitted
    assert report.after["loss"] == pytest.approx(report.before["loss"], rel=0.2)


def test_with_no_data_other_shapes_are_noted_and_unbuilt_parts_are_refused():
    editor = Editor(zoo.distiller())
    assert any("was not tried" in note for note in editor.update("student/out", units=5).notes)
    unbuilt = zoo.Distiller(keras.Sequential([layers.Dense(10)], name="student"), editor.model.teacher)
    with pytest.raises(EditError, match=r'part "student" has not been built.*Give data'):
        Editor(unbuilt)


class Encoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden = layers.Dense(12, "relu", name="hidden")

    def call(self, x):
        return self.hidden(x)


class Twins(keras.Model):
    """Its parts have automatic names or the same one, three are unbuilt, and two hold one model."""

    def __init__(self):
        super().__init__()
        trunk = chain("trunk", 12, layers.Dense(8, "relu", name="dense"))
        self.encoder = Encoder()
        self.online, self.target = (keras.Sequential([trunk, layers.Dense(4, name="out")], name="net") for _ in "ab")
        self.head = layers.Dense(4)

    def call(self, x):
        return self.head(self.online(self.encoder(x)))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(y_pred - ops.stop_gradient(self.target(self.encoder(x)))))


def test_parts_of_every_kind_open_and_can_be_edited(few):
    model = Twins()
    model.compile("adam")
    editor = Editor(model, few[0], seed=0)
    assert not model.head.built
    assert {"encoder/hidden", "online/trunk/dense", "target/trunk/dense", "target/out", "head"} <= set(editor.layers)
    before = editor.predict(few[0])
    editor.update("online/trunk/dense", units=10)
    editor.insert(layers.Dense(10, name="added"), after="target/trunk/dense")
    editor.update("head", activation="tanh")
    online, target = (part.layers[0] for part in (editor.model.online, editor.model.target))
    assert [layer.units for layer in online.layers] == [10, 10]
    assert all(ours is theirs for ours, theirs in zip(online.weights, target.weights, strict=True))
    assert_allclose(editor.predict(few[0]), np.tanh(before), atol=1e-5)


def test_a_model_that_has_yet_to_make_a_part_is_refused(few):
    class Late(zoo.Distiller):
        def build(self, shape):
            self.projection = layers.Dense(3)

    plain = zoo.distiller()
    with pytest.raises(EditError, match=r"Late makes layers or weights in its build\(\). Call it once"):
        Editor(Late(plain.student, plain.teacher), few)


def test_a_part_can_be_replaced_and_a_frozen_one_stays_frozen(few):
    editor = opened("distiller", few)
    teacher = values_of(editor.model.teacher)
    editor.replace("student", chain("pupil", 64, layers.Dense(10, name="out")))
    assert editor.model.student.name == "pupil"
    assert [tuple(each.shape) for each in editor.model.trainable_weights] == [(64, 10), (10,)]
    assert_allclose(editor.predict(few[0]), run(editor.model.student, few[0]), atol=1e-5)
    assert_same_values(values_of(editor.model.teacher), teacher)


@on_tensorflow
def test_a_model_with_no_call_says_why_it_cannot_predict_or_evaluate(few):
    editor = opened("gan", few)
    with pytest.raises(EditError, match=r"GAN has no call\(\).*editor.model.discriminator.predict"):
        editor.predict(few[0])
    with pytest.raises(EditError, match=r"GAN has no test_step\(\)"):
        editor.evaluate(few[0])
    with pytest.raises(EditError, match=r"Cannot validate: the GAN has no test_step\(\)"):
        editor.fit(validation_split=0.5)


@on_tensorflow
def test_a_model_with_a_test_step_is_evaluated_and_previewed(few):
    model, data = zoo.siamese(), arrays_for("siamese", *few)
    editor = Editor(model, data, seed=0)
    expected = model.evaluate(*data, verbose=0)
    assert editor.evaluate(data)["loss"] == pytest.approx(expected, rel=1e-4)
    report = editor.preview.update("network/embedding/hidden", units=20)
    assert report.before["loss"] == pytest.approx(expected, rel=1e-4) == report.after["loss"]


@each_model("vae")
def test_checkpoints_forks_comparisons_and_the_config(name, few):
    editor = opened(name, few)
    editor.checkpoint("start")
    before, config = values_of(editor.model), editor.config
    path = [path for path in editor.layers if path.endswith(("/hidden", "actor/body"))][-1]
    fork = editor.fork()
    fork.update(path, units=20)
    assert type(fork.model) is type(editor.fork(reset=True).model) is type(editor.model)
    assert path in editor.compare(fork).changed
    editor.config = json.dumps(fork.config)
    assert editor.model.count_params() == fork.model.count_params()
    editor.rewind("start")
    assert editor.config == config
    assert_same_values(values_of(editor.model), before)


def test_a_fork_from_scratch_draws_the_models_own_weight_anew():
    class Tempered(zoo.Distiller):
        def __init__(self, student, teacher):
            super().__init__(student, teacher)
            self.scale = self.add_weight(shape=(2,), initializer="ones", name="scale")

    plain = zoo.distiller()
    editor = Editor(Tempered(plain.student, plain.teacher))
    editor.model.scale.assign([3.0, 4.0])
    assert_array_equal(ops.convert_to_numpy(editor.fork().model.scale), [3, 4])
    assert_array_equal(ops.convert_to_numpy(editor.fork(reset=True).model.scale), [1, 1])


@on_tensorflow
def test_a_part_is_edited_by_mouse_while_the_whole_trains(few, page_of, view_of, step):
    editor = opened("gan", few)
    step(editor)
    page_of(editor).ask("insert", class_name="Dense", settings={"units": 16}, after="generator/hidden", before=None)
    assert layers_on_screen(editor)["generator/dense"]["shapes"] == [[None, 16]]
    start = values_of(editor.model.generator.get_layer("dense"))[0]
    assert step(editor)["error"] is None
    assert not np.array_equal(values_of(editor.model.generator.get_layer("dense"))[0], start)
    assert "is needed by GAN.train_step" in page_of(editor).refusal("remove", names=["generator"])
    view, paths = view_of(editor), ["generator/hidden", "discriminator/hidden"]
    assert list(view.thumbnails(paths)) == list(view.activations(paths)) == paths
    assert all(0 <= each["dead_share"] < 1 for each in view.health(paths).values())
    assert "own code" in view.outcome()["reason"]
    editor.stop()


def test_a_keras_file_holds_the_edited_parts(few, tmp_path):
    editor = opened("portable_vae", few)
    editor.update("decoder/hidden", units=20)
    editor.export(tmp_path / "vae.keras")
    loaded = keras.saving.load_model(tmp_path / "vae.keras", custom_objects=zoo.CLASSES)
    assert_allclose(run(loaded, few[0]), editor.predict(few[0]), atol=1e-6)


def test_what_cannot_hold_the_whole_says_how_to_get_a_part_out(few, tmp_path):
    class Saveable(zoo.ActorCritic):
        def __init__(self, **kwargs):
            super().__init__(actions=10)
            for critic in self.critics:
                critic.build((None, 64))

    editor = Editor(Saveable())
    editor.export(tmp_path / "whole.keras")
    loaded = keras.saving.load_model(tmp_path / "whole.keras", custom_objects={"Saveable": Saveable})
    assert_same_values(values_of(loaded), values_of(editor.model))
    editor.insert(layers.ReLU(), after="actor/policy")
    for name in ("whole.keras", "whole.py"):
        with pytest.raises(FormatError, match=r"Editor\(editor.model.actor\).export"):
            editor.export(tmp_path / name)
    with pytest.raises(NotImplementedError, match='"actor"'):
        editor.model.save(tmp_path / "whole.keras")
    Editor(editor.model.actor).export(tmp_path / "actor.keras")
    assert_array_equal(run(keras.saving.load_model(tmp_path / "actor.keras"), few[0]), run(editor.model.actor, few[0]))
