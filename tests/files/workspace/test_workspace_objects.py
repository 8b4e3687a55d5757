"""What no config holds comes back from a workspace as data: attributes, and the layers that no config makes."""

import collections
import dataclasses
import functools
import json
import types
import zipfile

import keras
import numpy as np
import pytest
from blocks import Transposed
from keras import layers, ops
from models import array, same, values
from numpy.testing import assert_array_equal

import regraft
from regraft import Editor, FormatError

X = np.random.default_rng(2).normal(size=(16, 3, 4)).astype("float32")
Y = X[..., :1] * 2
Span = collections.namedtuple("Span", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    width: int
    gain: float


class Configured(layers.Layer):
    """No config makes it, since it is given an object."""

    def __init__(self, options):
        super().__init__(name="middle")
        self.options, self.loss = options, 0.5
        self.stack = keras.Sequential([layers.Dense(options.width, "relu"), layers.Dropout(0.5), layers.Dense(4)])
        self.heads = {"a": [layers.Dense(4), layers.Dense(4)]}
        self.finish = self.scaled

    def build(self, shape):
        for part in (self.stack, *self.heads["a"]):
            part.build(shape)
        self.shift = self.add_weight(shape=(4,), regularizer="l2", name="shift")

    def scaled(self, x):
        return x * self.options.gain * self.loss

    def compute_output_shape(self, shape):
        return shape

    def call(self, x, training=None):
        return self.finish(sum(head(self.stack(x, training=training)) for head in self.heads["a"]) + self.shift)


class Gated(layers.Layer):
    """Its constructor makes a closure, and it has no `build`."""

    def __init__(self, gain=1.0, **kwargs):
        super().__init__(**kwargs)
        self.gain, self.dense = gain, layers.Dense(4)
        self.gate = lambda x: ops.sigmoid(self.dense(x))

    def call(self, x):
        return x * self.gate(x) * self.gain


class Attending(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention = layers.MultiHeadAttention(2, 3)

    def call(self, x):
        return self.attention(x, x)


class Borrowing(layers.Layer):
    """It uses a layer that it does not track."""

    def call(self, x):
        return ops.matmul(x, self.borrowed.layer.kernel)


class Within(keras.constraints.Constraint):
    def __init__(self, limit):
        self.limit = limit

    def __call__(self, w):
        return ops.clip(w, -self.limit, self.limit)


class Close(keras.metrics.Mean):
    def __init__(self, margin):
        super().__init__(name="close")
        self.margin = margin


class Holding(keras.Model):
    """A Functional model with a constructor of its own, which no config has."""

    def __init__(self, source):
        x = keras.Input((3, 4), name="x")
        blocks = [layers.Dense(4, name=f"block_{number}") for number in range(3)]
        hidden = functools.reduce(lambda tensor, block: block(tensor), blocks, x)
        super().__init__(x, layers.Dense(1, name="last")(hidden), name="net")
        self.blocks, self.by_role = blocks, {"first": blocks[0]}
        self.encoder = keras.Model(x, layers.Dense(2, name="code")(blocks[0].output) * 2, name="encoder")
        self.probe = layers.Dense(2, name="probe")
        self.probe.build((None, 1))
        self.offset = self.add_weight(shape=(), initializer="ones", name="offset")
        self.generator = keras.random.SeedGenerator(3)
        self.scorer, self.tracker = keras.losses.Huber(delta=0.3), Close(2.0)
        self.plain = source

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        self.tracker.update_state(self.tracker.margin)
        noise = keras.random.uniform((), seed=self.generator)
        return self.scorer(y, y_pred + self.offset * noise) + ops.mean(self.probe(y_pred)) + ops.mean(self.encoder(x))


CLASSES = (Span, Options, Configured, Gated, Attending, Transposed, Borrowing, Within, Close, Holding)
OBJECTS = {cls.__name__: cls for cls in CLASSES}
PLAIN = {
    "numbers": [1, 2.5, float("inf"), True, None, np.float32(0.1), np.arange(3.0)],
    "nests": (b"\x00\xff", {3: "three", (1, 2): {"class_name": "Lambda", "config": {}}}, {"b", "a"}, slice(1, None)),
    "objects": [Span(0, 1), Options(2, 0.5), types.SimpleNamespace(a=1), ops.relu, layers.Dense],
}


def around(middle, first=None):
    x = keras.Input((3, 4), name="x")
    hidden = (first or layers.Dense(4, name="first"))(x)
    return keras.Model(x, layers.Dense(1, name="last")(middle(hidden)), name="net")


def set_by_hand():
    model = around(Gated(name="middle"))
    model.get_layer("middle").gain = 3.0
    model.get_layer("last").kernel.regularizer = keras.regularizers.L1(0.5)
    return model


def with_lora():
    model = around(Attending(name="middle"))
    model.get_layer("middle").attention.query_dense.enable_lora(2)
    return model


def tied():
    first = layers.Dense(6, name="first")
    return around(Transposed(first, name="middle"), first)


def borrowing():
    first, middle = layers.Dense(4, name="first"), Borrowing(name="middle")
    middle.borrowed = types.SimpleNamespace(layer=first)
    return around(middle, first)


MAKERS = {
    "no config": lambda: around(Configured(Options(5, 2.0))),
    "set by hand": set_by_hand,
    "lora": with_lora,
    "tied": tied,
    "borrowing": borrowing,
    "constraint": lambda: around(layers.Dense(4, kernel_constraint=Within(0.05), name="middle")),
    "wrapped": lambda: around(layers.TimeDistributed(Configured(Options(5, 2.0)), name="wrapper")),
    "model": lambda: Holding(PLAIN),
}


def opened(name):
    keras.utils.set_random_seed(0)
    model = MAKERS[name]()
    model.compile("adam", "mse", run_eagerly=True)
    return Editor(model, (X, Y), seed=0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.regraft"


MARKS = dict.fromkeys(("no config", "model"), pytest.mark.core) | dict.fromkeys(
    ("lora", "wrapped"), pytest.mark.thorough
)


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in MAKERS])
def test_it_comes_back_and_goes_on_as_if_there_had_been_no_break(name, path):
    editor = opened(name)
    editor.fit(verbose=0)
    editor.checkpoint("kept")
    editor.rename("last", "out")
    editor.save(path)
    saved, loaded = path.read_bytes(), regraft.load(path, (X, Y), custom_objects=OBJECTS)
    assert (loaded.config, loaded.layers) == (editor.config, editor.layers)
    assert [each.trainable for each in loaded.model.weights] == [each.trainable for each in editor.model.weights]
    loaded.save(path)
    assert path.read_bytes() == saved
    for each in (editor, loaded):
        each.insert(layers.Activation("tanh", name="squash"), before="out")
        each.fit(verbose=0)
    assert loaded.history == editor.history and same(values(loaded.model), values(editor.model))


def test_a_layer_that_came_back_takes_a_new_width_and_keeps_its_constraint(path):
    (editor := opened("constraint")).save(path)
    loaded = regraft.load(path, (X, Y), custom_objects=OBJECTS)
    for each in (editor, loaded):
        each.update("middle", units=6)
        each.fit(verbose=0)
    assert np.abs(array(loaded.model.get_layer("middle").kernel)).max() == np.float32(0.05)
    assert same(values(loaded.model), values(editor.model))


def test_a_model_comes_back_with_its_edited_attributes_and_no_constructor_runs(path):
    editor = opened("model")
    editor.remove("block_1")
    editor.save(path)

    class Holding(keras.Model):
        def __init__(self):
            raise AssertionError

    model = regraft.load(path, custom_objects=OBJECTS | {"Holding": Holding}).model
    assert type(model) is Holding and repr(model.plain["numbers"]) == repr(PLAIN["numbers"])
    assert (model.plain["nests"], model.plain["objects"]) == (PLAIN["nests"], PLAIN["objects"])
    assert model.blocks == [model.get_layer("block_0"), model.get_layer("block_2")]
    assert model.by_role["first"] is model.blocks[0] is model.encoder.get_layer("block_0")
    assert_array_equal(array(model.encoder(X)), array(editor.model.encoder(X)))
    assert_array_equal(array(model(X)), editor.predict(X))


@pytest.mark.parametrize("thing", [lambda x: x, functools.partial(ops.clip, x_min=0), np.random.default_rng(0)])
def test_what_is_no_data_is_asked_for_by_name(thing, path):
    editor = Editor(Holding({"extra": [thing]}))
    with pytest.warns(UserWarning, match=r'custom_objects={"net\.plain\.extra\.0"'):
        editor.save(path)
    with pytest.raises(FormatError, match=r'Give the object itself: custom_objects={"net\.plain\.extra\.0"'):
        regraft.load(path, custom_objects=OBJECTS)
    loaded = regraft.load(path, custom_objects=OBJECTS | {"net.plain.extra.0": thing})
    assert loaded.model.plain["extra"][0] is thing


def test_a_lambda_that_uses_another_layer_is_refused(path):
    first = layers.Dense(4, name="first")
    editor = Editor(around(layers.Lambda(lambda x: ops.matmul(x, first.kernel), (3, 4), name="middle"), first))
    with pytest.raises(FormatError, match=r'"middle\.function" is a function that uses the model\'s layers'):
        editor.save(path)
    assert not path.exists()


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    model = Holding(1)
    model.middle = around(Configured(Options(5, 2.0))).get_layer("middle")
    Editor(model).save(path := tmp_path_factory.mktemp("saved") / "good.regraft")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def header(module, name):
    return {"module": module, "class_name": name, "registered_name": name}


@pytest.mark.parametrize(
    ("attribute", "value", "says"),
    [
        ("train_step", {"function": ["keras.ops", "relu"]}, '"train_step" would take the place of a method'),
        ("trainable", False, '"trainable" would take the place'),
        ("predict_function", None, '"predict_function" would take the place'),
        ("__class__", None, '"__class__" would take the place'),
        ("plain", {"function": ["this", "s"]}, '"this" is never imported'),
        ("plain", {"function": ["keras.utils", "get_file"]}, "not a plain part"),
        ("plain", {"class": header("keras.layers", "TFSMLayer")}, "not a plain part"),
        ("plain", {"named": [header("pathlib", "Path"), []]}, '"pathlib" is never imported'),
        ("plain", {"method": [header(None, "Holding"), "load_weights", None]}, "not a method that your own class"),
        ("plain", {"pickle": ""}, '"pickle" is no kind of value'),
        ("plain", {"object": [10**6, 0]}, "damaged"),
        ("plain", {"object": [-1, 0]}, "out of range"),
        ("plain", {"layer": [10**6, ""]}, 'attribute of "net" uses a layer'),
        ("plain", {"array": {"member": "../x", "dtype": "float32"}}, 'no "../x"'),
    ],
)
def test_a_damaged_attribute_is_named(members, attribute, value, says, path):
    state = json.loads(members["states/0.json"])
    state["graph"]["own"]["objects"][0]["attributes"][attribute] = value
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"states/0.json": json.dumps(state)}).items():
            archive.writestr(name, content)
    with pytest.raises(FormatError, match=says):
        regraft.load(path, custom_objects=OBJECTS)
