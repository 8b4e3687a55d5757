import inspect
import json
import random
import sys
import threading
import warnings

import keras
import numpy as np
import pytest
from internals import catalog_of, tensor_spec
from keras import layers
from models import mlp, same, values
from page import layers_on_screen

from regraft import EditError, Editor

VECTOR = tensor_spec((None, 64), "float32")
SEQUENCE = tensor_spec((None, 12, 32), "float32")
IMAGE = tensor_spec((None, 8, 8, 3), "float32")
TOKENS = tensor_spec((None, 12), "int32")
OTHER_FAMILIES = ("initializers", "regularizers", "constraints", "optimizers", "losses")


class Gain(layers.Layer):
    """Multiplies by a `constant`. Nothing is learned.

    Args:
        gain: Float. What to multiply by.
        limit: The largest output.
    """

    def __init__(self, gain: float, limit=float("inf"), **kwargs):
        super().__init__(**kwargs)
        self.gain, self.limit = gain, limit

    def call(self, x):
        return keras.ops.minimum(x * self.gain, self.limit)


class Gate(layers.Layer):
    def call(self, inputs):
        signal, gate = inputs
        return signal * gate


class Tanh(layers.Dense):
    def __init__(self, slope=1.0, **kwargs):
        super().__init__(activation="tanh", **kwargs)


def opened_on(spec):
    inputs = keras.Input(spec.shape[1:], dtype=spec.dtype, name="in")
    return Editor(keras.Model(inputs, layers.Identity(name="out")(inputs)))


def by_name(items):
    return {item["name"]: item for item in items}


def serialized(family, class_name, **config):
    return {"module": f"keras.{family}", "class_name": class_name, "config": config, "registered_name": None}


@pytest.fixture(scope="module")
def catalog():
    return catalog_of(opened_on(VECTOR))


@pytest.fixture(scope="module")
def stock(catalog):
    return by_name(entry for entry in catalog.entries() if entry["group"] != "Yours")


def test_every_public_layer_is_listed_once_with_the_most_used_first(stock):
    public = {cls for cls in vars(layers).values() if inspect.isclass(cls)}
    assert {getattr(layers, name) for name in stock} == public - {layers.Layer, layers.Wrapper, layers.InputSpec}
    assert len(stock) == len(public) - 3
    assert stock["Dense"] == {
        "name": "Dense",
        "group": "Core",
        "summary": "Just your regular densely-connected NN layer.",
        "merges": False,
    }
    firsts = {entry["group"]: name for name, entry in reversed(stock.items())}
    assert [firsts[group] for group in ("Core", "Convolutional", "Recurrent")] == ["Dense", "Conv2D", "LSTM"]
    assert all(stock[name]["merges"] for name in ("Add", "Concatenate", "Attention", "MultiHeadAttention"))


def test_every_entry_is_made_from_its_starts_or_is_left_to_python(catalog, stock):
    refused = {}
    for name in stock:
        starts = {field["name"]: field["start"] for field in catalog.fields("layers", name)}
        try:
            layer = catalog.make(name, json.loads(json.dumps(starts, allow_nan=False)), "new")
        except EditError as error:
            if keras.backend.backend() == "tensorflow" or "not installed" not in str(error):
                refused[name] = str(error)
        else:
            written = keras.saving.serialize_keras_object(layer)
            assert (written["class_name"], layer.name, layer.weights) == (name, "new", [])
    assert set(refused) == {"Lambda", "TorchModuleWrapper", "JaxLayer", "FlaxLayer", "TFSMLayer"}
    assert all("Insert it from Python" in message for message in refused.values())


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_keras_revives_each_class_of_the_other_families_from_its_starts(catalog, family):
    assert len(catalog.names(family)) >= 4
    for name in catalog.names(family):
        config = {field["name"]: field["start"] for field in catalog.fields(family, name)}
        entry = json.loads(json.dumps(serialized(family, name, **config), allow_nan=False))
        assert isinstance(keras.saving.deserialize_keras_object(entry), getattr(getattr(keras, family), name))


@pytest.mark.parametrize(
    ("class_name", "name", "expected"),
    [
        ("Dense", "units", {"control": "integer", "required": True, "help": "Dimensionality of the output space."}),
        ("Dense", "activation", {"control": "choice", "start": "relu", "common": True}),
        ("Dense", "use_bias", {"control": "boolean", "start": True, "common": False, "nullable": False}),
        ("Dense", "bias_initializer", {"family": "initializers", "start": serialized("initializers", "Zeros")}),
        ("Conv2D", "kernel_size", {"control": "tuple", "length": 2, "start": [3, 3]}),
        ("Conv1D", "padding", {"control": "choice", "choices": ["valid", "same", "causal"], "start": "same"}),
        ("MaxPooling3D", "strides", {"control": "tuple", "length": 3, "start": None, "nullable": True}),
        ("Dropout", "rate", {"control": "number", "help": "Fraction of the input units to drop."}),
        ("Dropout", "activity_regularizer", {"control": "object", "family": "regularizers", "nullable": True}),
        ("Dropout", "dtype", {"control": "choice", "start": None}),
        ("Bidirectional", "layer", {"control": "object", "family": "layers", "required": True}),
        ("InputLayer", "shape", {"control": "tuple", "length": None, "required": True}),
        ("ZeroPadding2D", "padding", {"control": "value"}),
        ("EinsumDense", "equation", {"control": "text"}),
        # Keras indents the docstrings of these unevenly.
        ("RandomFlip", "mode", {"control": "choice", "choices": ["horizontal", "vertical", "horizontal_and_vertical"]}),
        ("JaxLayer", "params", {"help": "A PyTree containing all the model trainable parameters."}),
    ],
)
def test_a_setting_gets_the_control_that_fits(catalog, class_name, name, expected):
    field = by_name(catalog.fields("layers", class_name))[name]
    assert {key: field[key] for key in expected} == expected


def test_common_settings_come_first_and_nearly_all_have_help(catalog, stock):
    names = [field["name"] for field in catalog.fields("layers", "Conv2D")]
    assert names[:5] == ["filters", "kernel_size", "strides", "padding", "activation"]
    fields = [field for name in stock for field in catalog.fields("layers", name)]
    assert not {"name", "trainable", "kwargs"} & {field["name"] for field in fields}
    assert np.mean([bool(field["help"]) for field in fields]) > 0.95
    assert catalog.fields("layers", "GetItem") == []


@pytest.mark.parametrize("class_name", ["InputLayer", "Conv1D", "LSTM", "BatchNormalization"])
def test_update_takes_every_field(catalog, class_name):
    editor, starts = opened_on(SEQUENCE), {each["name"]: each["start"] for each in catalog.fields("layers", class_name)}
    if class_name == "InputLayer":
        editor.update("in", **starts)
    else:
        editor.insert(catalog.make(class_name, {}, "new"), after="in")
        editor.update("new", **starts)
    expected = {"InputLayer": (None, 16), "Conv1D": (None, 12, 16), "LSTM": (None, 12, 64)}
    assert editor.model.output_shape == expected.get(class_name, SEQUENCE.shape)


def test_make_overlays_settings_and_revives_objects_at_any_depth(catalog):
    initializer = serialized("initializers", "Identity")
    inner = serialized("layers", "GRU", units=5, recurrent_initializer=initializer)
    layer = catalog.make("Bidirectional", {"layer": inner, "merge_mode": "sum", "dtype": "float64"}, "both")
    assert isinstance(layer.forward_layer.recurrent_initializer, keras.initializers.Identity)
    assert (layer.forward_layer.units, layer.merge_mode, layer.dtype) == (5, "sum", "float64")


@pytest.mark.parametrize(
    ("class_name", "settings", "message"),
    [
        ("Dence", {}, 'there is no layer type "Dence". Did you mean "Dense"'),
        ("Dense", {"unit": 3}, 'it has no setting "unit". Did you mean "units"'),
        ("Dropout", {"rate": 7}, "it cannot have these settings.*rate"),
        ("Dense", {"activation": {"module": "this", "class_name": "function", "config": "s"}}, "cannot be made here"),
        ("Dense", {"bias_initializer": {"module": "this", "class_name": "Zen", "config": {}}}, "cannot be made here"),
        ("Dense", {"activation": {"class_name": "__lambda__", "config": {"value": ["", None, None]}}}, "made here"),
        ("TimeDistributed", {"layer": serialized("layers", "Lambda", function="abs")}, "Insert it from Python"),
    ],
)
def test_make_says_why_it_refuses(catalog, class_name, settings, message):
    with pytest.raises(EditError, match=message):
        catalog.make(class_name, settings, "new")
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("specs", "fit", "unfit"),
    [
        ([VECTOR], {"Dense": [None, 64], "Concatenate": [None, 128]}, "Conv1D LSTM LSTMCell RandomFlip Embedding"),
        ([VECTOR], {"Dropout": [None, 64]}, "Attention IntegerLookup Hashing MelSpectrogram InputLayer Lambda"),
        ([SEQUENCE], {"Bidirectional": [None, 12, 128], "MultiHeadAttention": [None, 12, 32]}, "Conv2D Resizing"),
        ([IMAGE], {"MaxPooling2D": [None, 4, 4, 3], "RandomHue": [None, 8, 8, 3]}, "Conv1D RNN GroupNormalization"),
        ([tensor_spec((None, 8, 8, 1), "float32")], {"RandomFlip": [None, 8, 8, 1]}, "RandomHue"),
        ([TOKENS], {"Embedding": [None, 12, 32]}, "Dense BatchNormalization StringLookup"),
        ([VECTOR, tensor_spec((None, 3), "float32")], {"Concatenate": [None, 67]}, "Add Dense"),
        ([], {"InputLayer": [None, 16]}, "Dense Add"),
    ],
)
def test_fitting_names_what_makes_sense_with_its_shape(catalog, specs, fit, unfit):
    found = catalog.fitting(specs)
    assert {name: found.get(name) for name in fit} == fit
    assert not set(unfit.split()) & set(found)


def test_whatever_fits_can_be_inserted_and_gives_that_shape(catalog, stock):
    tried = set()
    for spec in (VECTOR, SEQUENCE, IMAGE, TOKENS):
        editor, shapes = opened_on(spec), catalog.fitting([spec])
        names = [name for name in shapes if name in stock and name not in tried]
        with editor.batch():
            for name in names:
                editor.insert(catalog.make(name, {}, name), inputs=["in"] * (1 + stock[name]["merges"]))
        shown = layers_on_screen(editor)
        for name in names:
            assert shown[name]["shapes"][0] == shapes[name]
        tried.update(names)
    assert len(tried) > 80


def test_fitting_allocates_no_weights(catalog):
    too_wide_for_any_machine = tensor_spec((None, 2**44), "float32")
    assert {"Dense", "BatchNormalization", "PReLU"} <= set(catalog.fitting([too_wide_for_any_machine]))


def test_the_users_classes_come_first_from_wherever_they_are(monkeypatch):
    editor = Editor(keras.Sequential([keras.Input((4,)), Gain(2.0, name="gain"), layers.Dense(2)]))
    catalog = catalog_of(editor)
    editor.remove("gain")
    monkeypatch.setattr(sys.modules["__main__"], "Gate", Gate, raising=False)
    monkeypatch.setitem(keras.saving.get_custom_objects(), "Mine>Tanh", Tanh)
    entries = catalog.entries()
    yours = by_name(entries[: [entry["group"] for entry in entries].index("Core")])
    assert yours["Gain"] == {"name": "Gain", "group": "Yours", "summary": "Multiplies by a constant.", "merges": False}
    assert yours["Gate"]["merges"]
    assert {"Gain", "Gate", "Tanh"} <= set(catalog.fitting([VECTOR]))


def test_a_users_class_has_its_own_settings_and_those_that_it_hands_on():
    editor = Editor(mlp(optimizer=None), custom_objects={"Gain": Gain, "Tanh": Tanh})
    catalog = catalog_of(editor)
    gain, limit = catalog.fields("layers", "Gain")[:2]
    assert (gain["control"], gain["help"], gain["common"], limit["start"]) == (
        "number",
        "What to multiply by.",
        True,
        None,
    )
    names = set(by_name(catalog.fields("layers", "Tanh")))
    assert {"slope", "units", "use_bias"} <= names
    assert "activation" not in names

    x = np.ones((1, 64), "float32")
    before = editor.predict(x)
    editor.insert(catalog.make("Gain", {"gain": 3.0, "limit": None}, "gain"))
    np.testing.assert_allclose(editor.predict(x), 3 * before, rtol=1e-6)


@pytest.mark.parametrize(
    "arguments",
    [
        "Args:\n    gain: What to\n        multiply by.",
        "Args:\n    gain: What to\n    multiply by.",
        "Arguments:\n  limit: Any.\n  gain (float): What to\n    multiply by.\n\nReturns:\n  gain: Not this.",
        "Parameters:\n    limit, gain: What to multiply by.",
    ],
)
def test_help_is_found_in_a_docstring_of_any_usual_form(arguments):
    mine = type("Mine", (layers.Layer,), {"__doc__": f"Mine.\n\n{arguments}", "call": Gain.call})
    mine.__init__ = lambda self, gain=1.0: None
    [gain] = catalog_of(Editor(mlp(optimizer=None), custom_objects={"Mine": mine})).fields("layers", "Mine")
    assert gain["help"] == "What to multiply by."


def test_a_users_class_does_not_hide_keras_class_of_that_name():
    mine = type("Dense", (Gain,), {})
    catalog = catalog_of(Editor(mlp(optimizer=None), custom_objects={"Mine": mine}))
    assert type(catalog.make("Dense (yours)", {}, "new")) is mine
    assert type(catalog.make("Dense", {}, "new")) is layers.Dense


def test_asking_leaves_a_seeded_run_as_it_was(capsys):
    def run(ask):
        keras.backend.clear_session(free_memory=False)
        editor = Editor(mlp(optimizer=None), seed=1)
        ask(catalog_of(editor))
        editor.insert(layers.Dense(16), after="hidden_1")
        noise = keras.ops.convert_to_numpy(keras.random.normal((3,)))
        return editor.layers, layers.LSTM(2).name, random.random(), list(noise), values(editor.model)

    def ask(catalog):
        catalog.fitting([SEQUENCE])
        catalog.fields("layers", "LSTM")
        catalog.make("Bidirectional", {}, "both")

    asked, unasked = run(ask), run(lambda catalog: None)
    assert asked[:-1] == unasked[:-1]
    assert same(asked[-1], unasked[-1])
    assert capsys.readouterr().out == ""


def test_another_thread_warns_as_usual_meanwhile_and_draws_no_number_twice():
    drawn = []

    def meanwhile():
        drawn.append(keras.initializers.HeNormal().seed)
        warnings.warn("from the other thread", stacklevel=1)

    class Waits(Gain):
        def build(self, shape):
            warnings.warn("from the trial", stacklevel=1)
            thread = threading.Thread(target=meanwhile)
            thread.start()
            thread.join()

    catalog = catalog_of(Editor(mlp(optimizer=None), custom_objects={"Waits": Waits}))
    random.seed(5)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        catalog.fitting([VECTOR])
    drawn.append(keras.initializers.HeNormal().seed)
    random.seed(5)
    assert drawn[0] != drawn[1] == keras.initializers.HeNormal().seed
    assert [str(each.message) for each in seen] == ["from the other thread"]
