"""Subclassed models open as the graph of their `call`, or else as one block."""

import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose
from subclassed_models import (
    CUSTOM_OBJECTS,
    IMAGES,
    LABELS,
    NEED_TENSORFLOW,
    ROWS,
    TOKENS,
    UNWIRED,
    WIRED,
    Classifier,
    Encoding,
    Penalized,
    ResidualBlock,
    subclassed,
)

import regraft
from regraft import EditError, Editor, FormatError


def assert_same(ours, theirs, atol=1e-6):
    pairs = zip(*(keras.tree.flatten(each) for each in (ours, theirs)), strict=True)
    for one, other in pairs:
        assert_allclose(*map(keras.ops.convert_to_numpy, (one, other)), atol=atol)


def eager(name):
    """Steps that are not compiled are quicker for a few rows."""
    if name in NEED_TENSORFLOW and keras.backend.backend() != "tensorflow":
        pytest.skip("It uses TensorFlow.")
    model, data = subclassed(name)
    model.compile("sgd", model.loss, run_eagerly=True)
    return model, data


@pytest.mark.parametrize("name", [*WIRED, *UNWIRED])
def test_it_opens_with_its_class_and_trains_as_in_keras(name):
    model, (x, y) = eager(name)
    editor = Editor(model, (x, y))
    assert isinstance(editor.model, type(model))
    assert ("out" if name in WIRED else f"{model.name}/out") in editor.layers
    assert_same(editor.model(x), model(x))
    editor.fit(epochs=1, batch_size=16, shuffle=False, verbose=0)
    logs = model.fit(x, y, batch_size=16, shuffle=False, verbose=0).history
    assert_same(editor.model(x), model(x), atol=1e-5)
    assert editor.evaluate((x, y)).keys() == logs.keys()


def dense(layer, x):
    return x @ keras.ops.convert_to_numpy(layer.kernel) + keras.ops.convert_to_numpy(layer.bias)


def net(call, **methods):
    """A built model with this `call`, and a few layers for it to use."""

    def __init__(self):
        keras.Model.__init__(self, name="net")
        self.hidden, self.head = layers.Dense(6, "tanh", name="hidden"), layers.Dense(3, name="out")
        self.drop, self.norm = layers.Dropout(0.5, seed=1, name="drop"), layers.BatchNormalization(name="norm")
        self.gain, self.seeds = self.add_weight(shape=(), initializer="ones"), keras.random.SeedGenerator(1)
        self.scale, self.count = 2.0, 0

    model = type("Net", (keras.Model,), {"__init__": __init__, "call": call, **methods})()
    model(ROWS)
    return model


# Opening


def test_operations_and_nested_models_are_in_the_graph():
    assert list(Editor(subclassed("Stack")[0]).layers)[:6] == ["input", "stem", "block_0", "relu", "multiply", "add"]
    editor = Editor(subclassed("SmallResNet")[0])
    assert {"first/conv_a", "first/norm", "second/add"} <= set(editor.layers)
    assert isinstance(editor.model.first, ResidualBlock)


def test_a_nested_one_takes_new_arguments_for_its_constructor():
    class Gated(keras.Model):
        def __init__(self, ff_dim, depth=1):
            super().__init__(name="block")
            self.ff_dim = ff_dim
            self.up = layers.Dense(2 * ff_dim)
            self.rest = [layers.Dense(4) for _ in range(depth)]

        def call(self, x):
            h = self.up(x)
            h = h[:, : self.ff_dim] * ops.sigmoid(h[:, self.ff_dim :])
            for layer in self.rest:
                h = layer(h)
            return x + h

    model, x = keras.Sequential([keras.Input((4,)), Gated(3)]), np.eye(4, dtype="float32")
    editor = Editor(model)
    for width in (5, 6):
        assert not editor.update("block", ff_dim=width).new
        assert editor.model.layers[0].up.units == 2 * width
        assert_same(editor.model(x), model(x))
    assert 'update("block", ff_dim=6)' in editor.script()
    with pytest.raises(EditError, match='Did you mean "ff_dim"'):
        editor.update("block", ffdim=4)
    with pytest.raises(EditError, match="would make other layers than its graph has"):
        editor.update("block", depth=2)


def test_dropout_that_is_called_only_in_training_is_in_the_graph():
    class Guarded(keras.Model):
        def __init__(self):
            super().__init__()
            self.dropout, self.out = layers.Dropout(0.5, name="dropout"), layers.Dense(3, name="out")

        def call(self, x, training=False):
            if training:
                x = self.dropout(x, training=training)
            return self.out(x)

    model, x = Guarded(), np.ones((8, 4), "float32")
    model(x)
    editor = Editor(model)
    assert list(editor.layers) == ["input", "dropout", "out"]
    for training in (False, True):
        assert_same(editor.model(x, training=training), model(x, training=training))


def test_the_users_model_is_left_as_it_was():
    model = subclassed("Classifier")[0]
    attributes, values = set(vars(model)), [keras.ops.convert_to_numpy(each) for each in model.variables]
    Editor(model, copy=False).insert(layers.Dense(5), after="hidden")
    assert type(model) is Classifier and set(vars(model)) == attributes and model.layers[0].name == "hidden"
    assert_same(model.variables, values, atol=0)
    assert not hasattr(model.dense1, "output")  # It is in no graph.


@pytest.mark.parametrize("name", ["Tickets", "Penalized"])
def test_one_that_was_never_called_takes_its_inputs_from_the_data(name):
    model, (x, y) = subclassed(name, built=False)
    with pytest.raises(EditError, match=rf"\({name}\) has never been called.*give data="):
        Editor(model)
    editor = Editor(model, (x, y))
    assert not model.built
    assert_same(editor.model(x), model(x))  # Each initializer has its seed already.


def test_a_length_in_which_the_data_differs_is_left_open():
    model, (x, y) = subclassed("Tickets")
    editor = Editor(model, ({**x, "words": TOKENS[:, :4]}, y))
    assert_same(editor.model(x), model(x))


def test_a_layer_that_is_kept_out_of_training_stays_so_and_the_next_does_not():
    def call(self, x, training=False):
        return self.head(self.drop(self.norm(x, training=False), training=training))

    editor = Editor(model := net(call))
    assert "drop" in editor.layers or keras.__version__.startswith("3.13")
    assert_same(editor.model(ROWS, training=True), model(ROWS, training=True))
    assert_same(editor.model.norm.moving_mean, np.zeros(6))


def test_fit_leaves_training_off_only_where_the_class_has_layers_that_would_notice():
    def loss_in_training(model):
        editor = Editor(model, (ROWS, ROWS[:, :3]))
        editor.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
        notes = editor.insert(layers.Dropout(0.9), after="hidden").notes
        losses = editor.fit(batch_size=16, verbose=0)["loss"][-1], editor.evaluate(editor.data)["loss"]
        return losses[0] != pytest.approx(losses[1]), any("has no `training`" in each for each in notes)

    assert loss_in_training(net(lambda self, x: self.head(self.hidden(x)))) == (True, False)
    assert loss_in_training(net(lambda self, x: self.head(self.drop(self.hidden(x))))) == (False, True)


# What a graph cannot hold


def branches(self, x, training=False):
    x = self.drop(x, training=training)
    return self.head(x * 2 if training else x)


def inverts(self, x, training=False):
    return self.head(self.drop(x, training=not training))


def adds_a_loss(self, x):
    self.add_loss(ops.mean(x))
    return self.head(x)


def uses_a_weight(self, x):
    return self.head(x) * self.gain


def computes_with_a_weight(self, x):
    gain = ops.exp(self.gain)
    return self.head(x) * gain


def draws(self, x):
    noise = keras.random.normal((6,), seed=self.seeds)
    return self.head(x + noise)


def draws_in_python(self, x):
    return self.head(self.hidden(x) if np.random.rand() < 1 else x)


def counts(self, x):
    self.count += 1
    return self.head(x)


def uses_the_mask(self, x, mask=None):
    x = x if mask is None else x * mask
    return self.head(x)


def asks_for_rows(self, x):
    rows = ops.shape(x)[0] or 1
    return self.head(x) / rows


def takes_more(self, x, features=False):
    return x if features else self.head(x)


def drops_a_result(self, x, training=False):
    self.norm(x, training=training)
    return self.head(x)


def hands_on_a_function(self, x):
    x = ops.cond(ops.max(x) > 0, lambda: x, lambda: -x)
    return self.head(x)


@pytest.mark.parametrize(
    ("call", "line"),
    [
        (branches, "x * 2 if training"),
        (inverts, "not training"),
        (adds_a_loss, "self.add_loss("),
        (uses_a_weight, "* self.gain"),
        (computes_with_a_weight, "ops.exp(self.gain)"),
        (draws, "keras.random.normal"),
        (draws_in_python, "np.random.rand()"),
        (counts, "self.count += 1"),
        (uses_the_mask, "mask is None"),
        (asks_for_rows, "ops.shape(x)"),
        (takes_more, "features=False"),
        (drops_a_result, "self.norm(x"),
        (hands_on_a_function, "ops.cond("),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_it_is_one_block_and_a_refusal_names_the_line(call, line):
    editor = Editor(net(call))
    assert "net/out" in editor.layers and "out" not in editor.layers
    for edit in (lambda: editor.insert(layers.ReLU()), lambda: editor.remove("net/out")):
        with pytest.raises(
            EditError, match=rf"{call.__name__}, line \d+ of test_subclassed_models.py: `.*{re.escape(line)}"
        ):
            edit()


def test_an_attribute_that_call_reads_cannot_change_unnoticed():
    def call(self, x):
        return self.head(x) * self.scale

    def cool(self):
        self.scale /= 2

    editor = Editor(net(call))
    editor.model.count = 1
    with pytest.raises(EditError, match=r'Cannot set "scale".*\* self.scale'):
        editor.model.scale = 3.0
    editor = Editor(model := net(call, cool=cool))
    editor.model.cool()
    editor.freeze("net/hidden")
    assert_same(editor.model(ROWS), model(ROWS) / 2)


def test_a_block_is_frozen_reset_and_resized(tmp_path):
    model, (x, y) = eager("Branching")
    editor = Editor(model, (x, y))
    editor.freeze(f"{model.name}/hidden")
    editor.reset(f"{model.name}/out")
    assert [each.path.split("/")[-2] for each in editor.model.trainable_weights] == ["out", "out"]
    assert_same(editor.model.hidden.weights, model.hidden.weights, atol=0)
    assert not np.allclose(editor.predict(x), model(x))
    editor.update(model.name, width=12)
    assert type(editor.model) is type(model) and editor.model.hidden.units == 12
    with pytest.raises(FormatError, match=r"would come back with no weights.*Give it a build\(\)"):
        editor.export(tmp_path / "block.keras")
    with pytest.raises(EditError, match=r"is the whole model.*if ops.max\(x\) > 1.0"):
        editor.replace(model.name, layers.Dense(3))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="One backend's way to fail is enough.")
def test_a_block_that_needs_values_to_tell_its_shapes_is_reset():
    editor = Editor(model := net(lambda self, x: self.head(x if ops.max(x) > 0 else -x)))
    editor.reset("net")
    assert editor.model(ROWS).shape == (16, 3) and not np.allclose(editor.model(ROWS), model(ROWS))


# Edits


@pytest.mark.core
def test_the_edited_graph_is_what_runs_and_undo_brings_the_old_one_back():
    model, (x, y) = eager("Classifier")
    editor = Editor(model, (x, y))
    editor.update("hidden", units=12)
    assert_same(editor.model(x), model(x))
    editor.remove("drop")
    editor.insert(layers.Rescaling(0.0), after="hidden")
    assert_same(editor.model(x), editor.model(x[::-1]))  # No row matters any more.
    assert isinstance(editor.model, Classifier) and editor.model.dense1.units == 12
    assert_same(editor.model.classes_of(x), ops.argmax(editor.model(x), axis=-1))
    for _ in range(3):
        editor.undo()
    assert_same(editor.model(x), model(x), atol=0)


def test_its_own_weight_and_loss_train_on_after_an_edit():
    model, data = eager("OwnLoss")
    editor = Editor(model, data)
    editor.insert(layers.Dense(8), after="hidden")
    assert "size" in editor.fit(verbose=0)
    assert float(editor.model.log_scale.numpy()) != 1 == float(model.log_scale.numpy())


def test_a_layer_that_only_the_loss_uses_is_trained():
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(self.head(y_pred) - y))

    model = net(lambda self, x: self.hidden(x), compute_loss=compute_loss)
    model.head.build((None, 6))
    model.compile("sgd", run_eagerly=True)
    editor = Editor(model, (ROWS, ROWS[:, :3]))
    editor.insert(layers.Dense(6))
    editor.fit(verbose=0)
    assert len(editor.model.trainable_weights) == len(model.trainable_weights) + 2
    assert not np.allclose(editor.model.head.kernel.numpy(), model.head.kernel.numpy())


def test_a_method_that_call_uses_follows_an_edit():
    model, (x, y) = eager("Encoding")
    editor = Editor(model, (x, y))
    editor.insert(layers.Dense(5, "tanh", name="new"), after="hidden")
    hidden, new, code = map(editor.model.get_layer, ("hidden", "new", "code"))
    wanted = dense(code, np.tanh(dense(new, np.maximum(dense(hidden, x), 0))))
    assert_same(editor.model.encode(x), wanted, atol=1e-5)
    entropy = ops.mean(keras.losses.sparse_categorical_crossentropy(y, editor.model(x)))
    assert_same(editor.evaluate((x, y))["loss"], entropy + np.mean(wanted**2), atol=1e-5)


def test_a_step_that_calls_the_layers_itself_refuses_what_it_would_pass_by():
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return ops.mean(ops.square(self.head(self.hidden(x)) - y))

    def features(self, x):
        return self.norm(self.head(x))

    def call(self, x):
        return self.head(self.hidden(x))

    editor = Editor(net(call, compute_loss=compute_loss))
    editor.update("hidden", units=7)
    for place in ("input", "hidden", "out"):
        with pytest.raises(
            EditError, match=r"own step calls .* itself .*compute_loss, line \d+.*self.head\(self.hidden"
        ):
            editor.insert(layers.ReLU(), after=place)
    editor = Editor(net(call, features=features))
    editor.insert(layers.ReLU(), after="input")
    assert editor.model.features(ROWS).shape == (16, 3)
    editor.insert(layers.ReLU(), after="hidden")
    with pytest.raises(EditError, match=r"as they were wired before an edit.*features, line"):
        editor.model.features(ROWS)


def test_one_in_a_functional_model_or_inserted_unfolds():
    images = keras.Input((6, 6, 2))
    model = keras.Model(images, ResidualBlock(2, name="old")(images))
    editor = Editor(model)
    editor.update("old/conv_a", filters=3)
    assert_same(editor.model(IMAGES), model(IMAGES), atol=1e-5)
    editor.insert(new := ResidualBlock(2, name="new"))
    editor.remove("new/norm")
    assert not new.built and "new/conv_b" in editor.layers and isinstance(editor.model.get_layer("new"), ResidualBlock)
    assert editor.model(IMAGES).shape == IMAGES.shape


# Versions and files


@pytest.mark.parametrize("name", ["Stack", "OwnLoss", "Penalized"])
def test_checkpoints_forks_previews_and_transfer(name):
    model, (x, y) = eager(name)
    editor = Editor(model, (x, y), validation_data=(x, y))
    editor.checkpoint("start")
    layer = "out" if name in WIRED else f"{model.name}/out"
    assert editor.preview.reset(layer).after["loss"] != editor.evaluate()["loss"]
    editor.reset(layer)
    fork, fresh = editor.fork(), editor.fork(reset=True)
    assert isinstance(fork.model, type(model)) and isinstance(fresh.model, type(model))
    assert_same(fork.model(x), editor.model(x), atol=0)
    assert f"{layer.partition('/')[0]}: weights" in str(editor.compare("start"))
    editor.rewind("start")
    assert_same(editor.model(x), model(x), atol=0)
    regraft.transfer(model, fresh)
    assert_same(fresh.model(x), model(x), atol=0)


@pytest.mark.parametrize("name", ["SmallResNet", "OwnLoss", "Penalized"])
def test_weights_go_between_the_editor_the_users_class_and_their_files(name, tmp_path):
    def changed():
        model = subclassed(name)[0]
        model.set_weights([each + np.random.rand() for each in model.get_weights()])
        return model

    editor = Editor(changed())
    (source := changed()).save_weights(path := tmp_path / "users.weights.h5")
    regraft.transfer(path, editor)
    regraft.transfer(editor, target := changed())
    assert_same(target.weights, source.weights, atol=0)
    editor.model.save_weights(path)
    (target := changed()).load_weights(path)
    assert_same(target.weights, source.weights, atol=0)


def test_a_weights_file_keeps_layers_apart_that_are_called_in_another_order_than_they_were_made(tmp_path):
    class Backwards(keras.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.second, self.third = layers.Dense(6), layers.Dense(6)

        def call(self, x):
            return self.second(self.third(x))

    editor, other = Editor(Backwards(), (ROWS, ROWS)), Backwards()
    other(ROWS)
    editor.model.save_weights(path := tmp_path / "edited.weights.h5")
    other.load_weights(path)
    assert_same(other(ROWS), editor.model(ROWS))


def test_a_block_is_exported_as_its_class(tmp_path):
    """It was made with another width than the default, which is all that Keras records."""
    model, x = Penalized(width=4), ROWS
    editor = Editor(model, (x, LABELS))
    editor.update(model.name, width=5)
    assert_same(editor.model(x), model(x))
    assert editor.model.get_config()["width"] == editor.model.hidden.units == 5
    editor.export(path := tmp_path / "block.keras")
    assert_same(keras.saving.load_model(path, CUSTOM_OBJECTS)(x), editor.model(x))


@pytest.mark.parametrize("name", ["Classifier", "SmallResNet", "Tickets"])
def test_export_writes_the_edited_graph_and_so_does_save(name, tmp_path):
    model, (x, y) = subclassed(name)
    editor = Editor(model, (x, y))
    editor.insert(layers.Rescaling(0.5), before="out")
    editor.export(path := tmp_path / "edited.keras")
    assert_same(keras.saving.load_model(path)(x), editor.model(x))
    editor.model.save(path := tmp_path / "saved.keras")
    assert_same(keras.saving.load_model(path)(x), editor.model(x))


# Other kinds of model


def test_one_in_mixed_precision_gives_the_very_same_outputs():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = net(lambda self, x: self.head(self.hidden(x) + x))
    finally:
        keras.config.set_dtype_policy("float32")
    editor = Editor(model)
    assert "add" in editor.layers
    assert_same(editor.model(ROWS), model(ROWS), atol=0)


def test_one_that_leaves_an_input_unused_opens():
    model, (x, y) = subclassed("Tickets", built=False)
    assert_same(Editor(model, (x := x | {"id": LABELS}, y)).model(x), model(x))


def test_a_part_that_is_subclassed_unfolds():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.student, self.encoder = Classifier(), Encoding(name="encoder")

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.square(y_pred - self.encoder(x))) + ops.mean(self.encoder.first(x))

    (model := Pair()).compile("sgd", run_eagerly=True)
    editor = Editor(model, (ROWS, LABELS))
    editor.insert(layers.Dense(4), after="student/hidden")
    editor.update("encoder/hidden", units=9)
    assert np.isfinite(editor.fit(verbose=0)["loss"][0]) and isinstance(editor.model.student, Classifier)
    with pytest.raises(EditError, match=r'own step calls "first" itself .*self.encoder.first\(x\)'):
        editor.insert(layers.ReLU(), before="encoder/hidden")


def test_a_workspace_keeps_the_class_its_methods_and_the_line_to_blame(tmp_path):
    def reopened(editor):
        editor.save(path := tmp_path / "work.regraft")
        return Editor(path, custom_objects=CUSTOM_OBJECTS)

    editor = Editor(subclassed("Encoding")[0])
    editor.insert(layers.Dense(5, "tanh"), after="hidden")
    assert_same(reopened(editor).model.encode(ROWS), editor.model.encode(ROWS), atol=0)
    with pytest.raises(EditError, match="`if training:`"):
        reopened(Editor(subclassed("NoisyInTraining")[0])).insert(layers.ReLU())


def test_export_says_which_weights_a_plain_model_has_no_place_for(tmp_path):
    with pytest.warns(UserWarning, match='does not use: "log_scale"'):
        Editor(subclassed("OwnLoss")[0]).export(tmp_path / "plain.keras")
