"""What lies outside a config goes through opening, edits and undo, and a file that would lose it is refused."""

import dataclasses
import functools
import json
import weakref

import keras
import numpy as np
import pytest
from blocks import Transposed
from keras import layers, ops
from models import array, keras_config
from numpy.testing import assert_allclose, assert_array_equal

import regraft
from regraft import EditError, Editor, FormatError

X = np.random.default_rng(1).normal(size=(48, 5)).astype("float32")
Y = X[:, :1] - 3 * X[:, 2:3]


class Temperature(layers.Layer):
    def __init__(self, degrees=1.0, **kwargs):
        super().__init__(**kwargs)
        self.degrees = degrees

    def call(self, x):
        return x / self.degrees


class Tutorial(layers.Layer):
    """Its constructor takes no `**kwargs`."""

    def __init__(self, units=3):
        super().__init__()
        self.units, self.gain = units, 1.0

    def build(self, shape):
        self.w = self.add_weight(shape=(shape[-1], self.units), name="w")

    def call(self, x):
        return ops.matmul(x, self.w) * self.gain


class Around(layers.Layer):
    """No config makes it, since it is given a layer."""

    def __init__(self, inner, **kwargs):
        super().__init__(**kwargs)
        self.inner = inner

    def call(self, x):
        return self.inner(x) * 2


class Within(keras.constraints.Constraint):
    def __init__(self, limit=100.0):
        self.limit = limit

    def __call__(self, w):
        return ops.clip(w, -self.limit, self.limit)


class WithinGiven(Within):
    def __init__(self, limit):
        super().__init__(limit)


class Scaled(keras.Model):
    def __init__(self, *args, factor=1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.factor = factor
        self.offset = self.add_weight(shape=(), initializer="zeros", name="offset")

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return self.factor * ops.mean(ops.square(y - y_pred - self.offset))


class Close(keras.metrics.Mean):
    def __init__(self, margin=0.0, name="close", **kwargs):
        super().__init__(name=name, **kwargs)
        self.margin = margin

    def update_state(self, y, predicted, sample_weight=None):
        return super().update_state(ops.cast(ops.abs(y - predicted) <= self.margin, "float32"))


def chain(*middle, **first):
    ends = layers.Dense(4, name="first", **first), layers.Dense(1, name="last")
    return keras.Sequential([keras.Input((5,), name="x"), ends[0], *middle, ends[1]], name="net")


def ends(*middle):
    h = x = keras.Input((5,), name="x")
    for layer in (layers.Dense(4, name="first"), *middle, layers.Dense(1, name="last")):
        h = layer(h)
    return x, h


def named(layer, name="middle"):
    layer.name = name
    return layer


def squared_error(editor):
    return float(np.mean((editor.predict(X) - Y) ** 2))


EDITS = {
    "none": lambda editor: None,
    "rename": lambda editor: (editor.rename("middle", "other"), editor.rename("other", "middle")),
    "freeze": lambda editor: (editor.freeze(), editor.unfreeze()),
    "widen before": lambda editor: editor.update("first", units=7),
    "remove and undo": lambda editor: (editor.remove("middle"), editor.undo()),
    "assign": lambda editor: editor.set_trait("config", json.dumps(editor.config).replace('"last"', '"end"')),
    "rewind": lambda editor: (editor.checkpoint("a"), editor.remove("middle"), editor.rewind("a")),
    "reset": lambda editor: editor.reset("middle"),
}


@pytest.mark.core
@pytest.mark.parametrize("edit", EDITS)
def test_an_attribute_set_on_a_layer_stays(edit):
    model = chain(Temperature(2.0, name="middle"))
    model.get_layer("middle").degrees = 0.25
    editor = Editor(model)
    EDITS[edit](editor)
    first, middle, _ = editor.fork().model.layers
    assert_allclose(array(middle(first(X))), array(first(X)) * 4, rtol=1e-6)


def test_a_setting_that_is_given_takes_the_place_of_one_set_by_hand():
    model = chain(Temperature(2.0, name="middle"))
    model.get_layer("middle").degrees = 0.25
    editor = Editor(model)
    editor.update("middle", degrees=2.0)
    assert editor.model.get_layer("middle").degrees == 2.0 and model.get_layer("middle").degrees == 0.25


@pytest.mark.core
@pytest.mark.parametrize("make", [lambda: Tutorial(6), lambda: Around(layers.Dense(6))])
def test_a_layer_that_keras_could_not_load_opens_and_follows_a_width(make):
    model = chain(named(make()))
    model.get_layer("middle").gain = 3.0
    editor = Editor(model, (X, Y))
    assert_array_equal(editor.predict(X), model.predict(X, verbose=0))
    editor.update("first", units=9)
    editor.reset("middle")
    middle = editor.model.get_layer("middle")
    assert middle.gain == 3.0 and tuple(middle.weights[0].shape) == (9, 6)
    assert len(middle.weights) == len(model.get_layer("middle").weights)
    before = squared_error(editor)
    editor.fit(epochs=3, verbose=0)
    assert squared_error(editor) < before


def test_a_tutorial_layer_takes_other_settings_and_goes_through_a_workspace(tmp_path):
    editor = Editor(chain(named(Tutorial(6))))
    editor.update("middle", units=2)
    editor.freeze("middle")
    editor.save(tmp_path / "a.regraft")
    loaded = regraft.load(tmp_path / "a.regraft", custom_objects={"Tutorial": Tutorial})
    assert_array_equal(loaded.predict(X), editor.predict(X))
    assert not loaded.model.get_layer("middle").trainable_weights
    with pytest.raises(FormatError, match=r'"middle" \(Tutorial\) cannot be made again.*\*\*kwargs'):
        editor.export(tmp_path / "a.keras")


def test_other_settings_for_a_layer_that_no_config_makes_are_refused():
    class Listed(Around):
        def __init__(self, steps, **kwargs):
            super().__init__(steps[0], **kwargs)

    editor = Editor(chain(Listed([layers.Dense(6)], name="middle")))
    with pytest.raises(EditError, match=r'"middle" \(Listed\) must be made anew.*get_config'):
        editor.update("middle", dtype="float64")


def test_random_values_that_are_no_weights_stay():
    class Projection(layers.Layer):
        def __init__(self, shift=0.0, **kwargs):
            super().__init__(**kwargs)
            self.shift, self.signs = shift, np.sign(np.random.normal(size=64)).astype("float32")

        def call(self, x):
            return x * self.signs[: x.shape[-1]] + self.shift

    model = chain(Projection(name="middle"))
    editor = Editor(model)
    editor.update("first", units=6)
    editor.update("middle", shift=1.0)
    assert_array_equal(editor.model.get_layer("middle").signs, model.get_layer("middle").signs)


@pytest.mark.parametrize("kind", [Within, WithinGiven])
@pytest.mark.parametrize("how", ["opened", "updated", "inserted"])
def test_a_constraint_keeps_its_argument(how, kind):
    editor = Editor(chain(kernel_constraint=kind(0.02) if how == "opened" else None), (X, Y))
    if how == "updated":
        editor.update("first", kernel_constraint=kind(0.02))
    elif how == "inserted":
        editor.replace("first", layers.Dense(4, kernel_constraint=kind(0.02)))
    for units in (6, 8):
        editor.update("first", units=units)
        editor.fit(verbose=0)
        assert np.abs(array(editor.model.get_layer("first").kernel)).max() == np.float32(0.02)
    assert f"{kind.__name__}(" not in editor.script()


def test_what_is_set_on_a_variable_stays_when_it_is_resized():
    model = chain()
    model.get_layer("last").kernel.regularizer = keras.regularizers.L1(0.5)
    model.compile("sgd", "mse")
    editor = Editor(model)
    editor.update("first", units=9)
    penalty = 0.5 * np.abs(array(model.get_layer("last").kernel)).sum()
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(squared_error(editor) + penalty, rel=1e-5)


@pytest.mark.core
def test_a_subclass_keeps_its_arguments_and_trains_its_own_weight(tmp_path):
    model = Scaled(*ends(), factor=0.125)
    model.compile("adam")
    model.offset.assign(1.5)
    editor = Editor(model, (X, Y))
    assert editor.config == keras_config(model)
    assert "offset" in editor.update("first", units=6).kept
    expected = 0.125 * np.mean((Y - editor.predict(X) - 1.5) ** 2)
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(expected, rel=1e-5)
    editor.fit(verbose=0)
    trained = float(array(editor.model.offset))
    assert type(editor.model) is Scaled and trained != 1.5 == float(array(model.offset))
    assert float(array(editor.fork(reset=True).model.offset)) == 0

    editor.save(tmp_path / "a.regraft")
    editor.export(tmp_path / "a.keras")
    objects = {"Scaled": Scaled}
    for again in (
        regraft.load(tmp_path / "a.regraft", custom_objects=objects).model,
        keras.saving.load_model(tmp_path / "a.keras", objects),
    ):
        assert (again.factor, float(array(again.offset))) == (0.125, trained)
    assert Editor(editor.config, custom_objects=objects).model.factor == 0.125


def test_a_subclass_with_a_constructor_of_its_own_opens(tmp_path):
    class Net(keras.Model):
        def __init__(self, factor):
            super().__init__(*ends())
            self.factor = factor

        def get_config(self):
            return {"factor": self.factor}

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return self.factor * ops.mean(ops.square(y - y_pred))

    model = Net(0.5)
    model.compile("sgd")
    editor = Editor(model)
    editor.update("first", units=3)
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(0.5 * squared_error(editor), rel=1e-5)
    editor.save(tmp_path / "a.regraft")
    loaded = regraft.load(tmp_path / "a.regraft", custom_objects={"Net": Net})
    assert loaded.evaluate((X, Y)) == editor.evaluate((X, Y))
    editor.model.save(tmp_path / "a.keras")
    plain = keras.saving.load_model(tmp_path / "a.keras")
    assert not plain.compiled  # It would train with another loss.
    assert_allclose(array(plain(X)), editor.predict(X), atol=1e-6)


def test_what_a_subclass_was_compiled_with_is_not_set_back():
    class Blend(keras.Model):
        def compile(self, share=1.0, **kwargs):
            super().compile(**kwargs)
            self.share = share

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return self.share * ops.mean(ops.square(y - y_pred))

    model = Blend(*ends())
    model.compile(share=0.25, optimizer="sgd")
    editor = Editor(model)
    editor.rename("first", "other")
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(0.25 * squared_error(editor), rel=1e-5)


def test_a_sequential_subclass_does_not_lose_its_methods_to_a_skip_connection():
    class Own(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.abs(y - y_pred))

    editor = Editor(Own([keras.Input((5,), name="x"), layers.Dense(5, name="first"), layers.Dense(1)]))
    with pytest.raises(EditError, match='would lose its "compute_loss"'):
        editor.insert(layers.Add(), after="first", inputs=["first", "x"])


def penalised(model, x, y, y_pred, sample_weight=None, training=True):
    return ops.mean(ops.square(y - y_pred)) + ops.sum(ops.abs(model.get_layer("first").kernel))


def by_global(model):
    scope = {"model": model, "penalised": penalised}
    exec("def compute_loss(*args, **kwargs):\n    return penalised(model, *args, **kwargs)", scope)
    return scope["compute_loss"]


@pytest.mark.core
@pytest.mark.parametrize(
    "bind",
    [
        lambda model: lambda *args, **kwargs: penalised(model, *args, **kwargs),
        lambda model: functools.partial(penalised, model),
        penalised.__get__,
        by_global,
    ],
    ids=["closure", "partial", "method", "global"],
)
def test_a_method_set_on_the_model_uses_the_edited_model(bind, tmp_path):
    model = keras.Model(*ends())
    model.compute_loss = bind(model)
    model.compile("sgd")
    editor = Editor(model)
    editor.update("first", units=9)
    penalty = np.abs(array(editor.model.get_layer("first").kernel)).sum()
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(squared_error(editor) + penalty, rel=1e-5)
    with pytest.raises(FormatError, match='compute_loss" takes the place of a method'):
        editor.save(tmp_path / "a.regraft")


def test_a_loss_that_closes_over_a_layer_follows_it_and_keeps_it_from_going():
    model = chain(spare := layers.Dense(4, name="middle"))
    model.compile("sgd", lambda y, predicted: ops.square(y - predicted) + ops.sum(ops.abs(spare.kernel)))
    editor = Editor(model)
    editor.update("middle", units=7)
    editor.reset("middle")
    penalty = np.abs(array(editor.model.get_layer("middle").kernel)).sum()
    assert editor.evaluate((X, Y))["loss"] == pytest.approx(squared_error(editor) + penalty, rel=1e-5)
    with pytest.raises(EditError, match="a loss or metric uses a layer or weight that would be gone"):
        editor.remove("middle")


@pytest.mark.core
def test_a_lambda_that_ties_weights_uses_the_trained_ones():
    x, encoder = keras.Input((5,)), layers.Dense(3, use_bias=False, name="encoder")
    decoded = layers.Lambda(lambda h: ops.matmul(h, ops.transpose(encoder.kernel)), output_shape=(5,))(encoder(x))
    editor = Editor(keras.Model(x, decoded), (X, X))
    editor.update("encoder", units=4)
    editor.fit(verbose=0)
    kernel = array(editor.model.get_layer("encoder").kernel)
    assert_allclose(editor.predict(X), X @ kernel @ kernel.T, atol=1e-5)


def test_a_layer_s_closure_over_its_sublayer_uses_the_copy():
    class Indirect(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(4)
            self.steps = [lambda x: self.dense(x), self.double]

        def double(self, x):
            return 2 * self.dense(x)

        def build(self, shape):
            self.dense.build(shape)

        def call(self, x):
            return self.steps[0](x) + self.steps[1](x)

    editor = Editor(chain(Indirect(name="middle")))
    editor.reset("middle")
    first, middle, _ = editor.model.layers
    assert_allclose(array(middle(first(X))), 3 * array(first(X)) @ array(middle.dense.kernel), atol=1e-5)


@dataclasses.dataclass(frozen=True, slots=True)
class Holder:
    held: object

    def __call__(self):
        return self.held


@pytest.mark.parametrize("hold", [Holder, weakref.ref])
@pytest.mark.parametrize("of_its_own", [True, False])
def test_a_layer_that_is_held_in_a_slot_or_weakly_is_the_one_that_trains(hold, of_its_own):
    class Indirect(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(4)
            self.finder = hold(self.dense)

        def call(self, x):
            return self.finder()(x)

    model = chain(Indirect(name="middle"))
    if not of_its_own:
        model.get_layer("middle").other = hold(model.get_layer("first"))
    before = model.get_weights()
    editor = Editor(model, (X, Y))
    editor.insert(layers.Identity(), after="middle")
    editor.fit(verbose=0)
    middle = editor.model.get_layer("middle")
    assert middle.finder() is middle.dense
    assert of_its_own or middle.other() is editor.model.get_layer("first")
    assert not np.array_equal(array(middle.dense.kernel), array(model.get_layer("middle").dense.kernel))
    for now, then in zip(model.get_weights(), before, strict=True):
        assert_array_equal(now, then)


def test_what_is_in_slots_stays_and_only_a_workspace_holds_it(tmp_path):
    class Slotted(layers.Layer):
        __slots__ = ("gain",)

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.gain, self.options = 1.0, Holder(0.0)

        def call(self, x):
            return x * self.gain + self.options.held

    middle = Slotted(name="middle")
    middle.gain, middle.options = 3.0, Holder(2.0)
    editor = Editor(model := chain(middle))
    editor.update("first", units=9)
    assert_allclose(editor.predict(X), array(model(X)), atol=1e-5)
    with pytest.raises(FormatError, match=r'"options".*"gain"'):
        editor.export(tmp_path / "a.keras")
    editor.save(tmp_path / "a.regraft")
    loaded = regraft.load(tmp_path / "a.regraft", custom_objects={"Slotted": Slotted, "Holder": Holder})
    assert_array_equal(loaded.predict(X), editor.predict(X))


def test_a_model_s_attributes_are_its_present_layers():
    x, y = ends(middle := layers.Dense(4, name="middle"))
    model = keras.Model(x, y)
    model.favourite, model.encoder = middle, keras.Model(x, middle.output)
    editor = Editor(model)
    editor.update("middle", units=6)
    edited = editor.model
    assert edited.favourite is edited.get_layer("middle") and len(edited.weights) == 6
    assert_array_equal(array(edited.encoder(X)), array(edited.favourite(edited.get_layer("first")(X))))


@pytest.mark.core
def test_a_metric_keeps_its_argument_and_not_its_totals():
    model = chain()
    model.compile("sgd", "mse", metrics=[Close(margin=2.0)])
    model.evaluate(X, Y + 100, verbose=0)
    editor = Editor(model)
    editor.update("first", units=6)
    assert editor.evaluate((X, Y))["close"] == pytest.approx(np.mean(np.abs(editor.predict(X) - Y) <= 2))


def test_a_metric_that_was_built_for_the_old_classes_follows_a_new_head():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(2, "softmax", name="out")])
    model.compile("sgd", "categorical_crossentropy", metrics=[keras.metrics.F1Score()])
    model.evaluate(X, np.eye(2)[np.arange(48) % 2], verbose=0)
    editor = Editor(model)
    editor.update("out", units=3)
    assert len(editor.evaluate((X, np.eye(3)[np.arange(48) % 3]))["f1_score"]) == 3


def test_a_nested_model_keeps_its_dtype_policy():
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4)], name="middle")
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        model = chain(inner)
    finally:
        keras.config.set_dtype_policy("float32")
    editor = Editor(model)
    assert editor.model.get_layer("middle").dtype_policy.name == "float32"
    assert editor.model.dtype_policy.name == "mixed_bfloat16"


@pytest.mark.core
def test_variables_keep_their_paths(tmp_path):
    model = chain(keras.Sequential([layers.Dense(4, name="inner")], name="middle"))
    paths, editor = [each.path for each in model.weights], Editor(model)
    editor.update("first", units=6)
    editor.reset("last")
    editor.rename("first", "other")
    editor.save(tmp_path / "a.regraft")
    for each in (editor, editor.fork(), editor.fork(reset=True), regraft.load(tmp_path / "a.regraft")):
        assert [weight.path for weight in each.model.weights] == paths
    editor.insert(layers.Dense(2, name="new"))
    editor.rename("new", "newer")
    editor.insert(layers.Dense(2, name="new"))
    assert len({weight.path for weight in editor.model.weights}) == 10


def test_an_optimizer_goes_on_excluding_by_path():
    class Sparing(keras.optimizers.SGD):
        def __init__(self, spared=(), **kwargs):
            super().__init__(**kwargs)
            self.spared = list(spared)

        def update_step(self, gradient, variable, learning_rate):
            super().update_step(
                gradient * (self.paths[self._get_variable_index(variable)] not in self.spared), variable, learning_rate
            )

        def build(self, variables):
            self.paths = [each.path for each in variables]
            super().build(variables)

    model = chain()
    model.compile(Sparing(["net/last/bias"]), "mse")
    editor = Editor(model, (X, Y + 5))
    editor.update("first", units=6)
    editor.fit(verbose=0)
    assert not array(editor.model.get_layer("last").bias).any() and array(editor.model.get_layer("first").bias).any()


def hand_set():
    model = chain(Temperature(2.0, name="middle"))
    model.get_layer("middle").degrees = 0.25
    return model


def on_a_variable():
    model = chain()
    model.get_layer("last").kernel.regularizer = keras.regularizers.L1(0.5)
    return model


def with_metric():
    model = chain()
    model.compile("sgd", "mse", metrics=[Close(margin=2.0)])
    return model


def on_the_model():
    model = Scaled(*ends(), name="net")
    model.warmth = 3
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (hand_set, r'"middle" \(Temperature\).*lacks "degrees"'),
        (lambda: chain(kernel_constraint=Within(0.5)), r'"first" \(Dense\).*lacks "kernel_constraint"'),
        (on_a_variable, r'"last" \(Dense\).*lacks "kernel/regularizer"'),
        (with_metric, r'"Close".*lacks "margin"'),
        (on_the_model, r'"net" \(Scaled\).*lacks "warmth"'),
        (lambda: chain(Around(layers.Dense(2), name="middle")), r'"middle" \(Around\) cannot be made again'),
    ],
)
def test_a_keras_file_that_would_lose_state_is_refused(make, named, tmp_path):
    editor = Editor(make())
    with pytest.raises(FormatError, match=named):
        editor.export(tmp_path / "a.keras")
    assert not list(tmp_path.iterdir())
    editor.export(tmp_path / "a.weights.h5")


def test_a_workspace_refuses_a_metric_that_its_config_would_not_bring_back(tmp_path):
    with pytest.raises(FormatError, match=r'"Close".*lacks "margin"'):
        Editor(with_metric()).save(tmp_path / "a.regraft")
    assert not list(tmp_path.iterdir())


def test_what_a_layer_notes_of_its_calls_is_no_obstacle_and_no_change(tmp_path):
    class Noting(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.calls, self.latest = 0, None

        def call(self, x):
            self.calls, self.latest = self.calls + 1, x
            return x

    model = chain(Noting(name="middle"))
    model(X)
    editor = Editor(model, (X, Y))
    editor.fit(verbose=0)
    step = editor.model.train_function
    editor.save(tmp_path / "a.regraft")
    assert editor.model.train_function is step


@pytest.mark.skipif(keras.backend.backend() == "jax", reason="on JAX, Keras itself keeps no state between batches")
def test_a_stateful_rnn_goes_on_from_its_state_and_shares_it_with_nothing(tmp_path):
    x = X[:6].reshape(2, 3, 5)
    model = keras.Sequential(
        [keras.Input((3, 5), batch_size=2), layers.GRU(4, stateful=True), layers.Dense(1, name="out")]
    )
    model.predict(x, verbose=0)
    editor = Editor(model, (x, Y[:2]), batch_size=2)
    editor.preview.rename("out", "other")
    editor.checkpoint("second")
    editor.save(tmp_path / "a.regraft")
    found = [editor.predict(x)]
    editor.rename("out", "other")
    found.append(editor.predict(x))
    expected = [model.predict(x, verbose=0) for _ in range(2)]
    assert_allclose(found, expected, atol=1e-6)
    editor.rewind("second")
    for each in (editor, regraft.load(tmp_path / "a.regraft")):
        assert_allclose(each.predict(x), expected[0], atol=1e-6)


def test_layers_that_share_a_weight_do_not_come_apart():
    x, encoder = keras.Input((5,)), layers.Dense(3, name="encoder")
    editor = Editor(keras.Model(x, Transposed(encoder, name="decoder")(encoder(x))), (X, X))
    editor.fit(verbose=0)
    kernel, bias = map(array, editor.model.get_layer("encoder").weights)
    assert_allclose(editor.predict(X), (X @ kernel + bias) @ kernel.T, atol=1e-5)
    with pytest.raises(EditError, match='"decoder'):
        editor.update("encoder", units=4)
    with pytest.raises(EditError, match="are one weight"):
        editor.update("encoder", dtype="float64")
