"""No code from a config is run. The canaries are harmless: each would only create a marker file."""

import copy
import json
import sys
import warnings

import keras
import numpy as np
import pytest
from internals import safe_config
from keras import layers
from keras.src.backend.common import global_state
from keras.src.utils.python_utils import func_dump
from models import array, keras_config, mlp

from regraft import EditError, Editor, FormatError

X = np.array([[1.0, -2.0]], "float32")
needs_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Lookups need TensorFlow")


@pytest.fixture
def marker(tmp_path, monkeypatch):
    """With Keras' own guard off, and a module `canary` that records its import."""
    marker = tmp_path / "marker"
    source = f"open({str(marker)!r}, 'w').close()\ndef act(x): return x\n"
    (tmp_path / "canary.py").write_text(source, encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    keras.config.enable_unsafe_deserialization()
    yield marker
    global_state.set_global_attribute("safe_mode_saving", None)
    sys.modules.pop("canary", None)


def bytecode(marker):
    return list(func_dump(eval(f"lambda x: (open({str(marker)!r}, 'w').close(), x)[1]")))


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


def entry(class_name, module="keras.layers", **settings):
    return {"module": module, "class_name": class_name, "config": {"name": "odd", **settings}, "registered_name": None}


def lambda_entry(marker):
    dump = dict(zip(("code", "defaults", "closure"), bytecode(marker), strict=True))
    return entry("Lambda", function={"class_name": "__lambda__", "config": dump})


def chain(*entries):
    first = {"class_name": "InputLayer", "module": "keras.layers", "config": {"name": "x", "batch_shape": [None, 2]}}
    config = {"name": "chain", "layers": [first, *entries]}
    return {"module": "keras", "class_name": "Sequential", "config": config, "build_config": {"input_shape": [None, 2]}}


def written(thing):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return json.loads(json.dumps(keras.saving.serialize_keras_object(thing)))


def loaded(config, custom_objects):
    config, objects = safe_config(config, custom_objects)
    return keras.saving.deserialize_keras_object(config, custom_objects=objects)


KERAS_2_FUNCTION = {"name": "odd", "function": "act", "function_type": "function", "module": "canary"}
REFUSED = {
    'bytecode.*{"odd": ': lambda_entry,
    'bytecode.*{"odd.activation": ': lambda marker: entry(
        "Dense", units=2, activation={"class_name": "__lambda__", "config": {"value": bytecode(marker)}}
    ),
    '"odd" holds a lambda': lambda marker: entry("Lambda", function=bytecode(marker), function_type="lambda"),
    '{"odd.output_shape": ': lambda marker: entry(
        "Lambda",
        function=function("keras.activations", "relu"),
        output_shape={"class_name": "__lambda__", "config": {}},
    ),
    'module "canary" is never imported.*{"act": ': lambda _: entry("Activation", activation=function("canary", "act")),
    'no function "act"': lambda _: {"class_name": "Lambda", "config": KERAS_2_FUNCTION},
    'no layer type "Thing".*"odd".*{"Thing": ': lambda _: entry("Thing", module="canary"),
    'no class "Thing"': lambda _: entry("Dense", units=2, kernel_initializer=entry("Thing", module="canary")),
    'no function "eval"': lambda _: entry("Lambda", function=function("builtins", "eval")),
    'no function "gelu"': lambda _: entry("Lambda", function=function(None, "gelu")),  # The notebook's, not Keras'.
    '"save_img", which is not': lambda _: entry("Lambda", function=function("keras.utils", "save_img")),
    '"deserialize", which is not': lambda _: entry("Lambda", function=function("keras.layers", "deserialize")),
    '"enable_unsafe_deserialization"': lambda _: entry("enable_unsafe_deserialization", module="keras.config"),
    '"get_file"': lambda _: entry("Activation", activation=function("keras.utils", "get_file")),
    '"TFSMLayer", which is not': lambda marker: entry("TFSMLayer", filepath=str(marker)),
    '"TorchModuleWrapper", which is not': lambda _: {"class_name": "TorchModuleWrapper", "config": {"name": "odd"}},
    '"FlaxLayer", which is not': lambda _: entry("TimeDistributed", layer=entry("FlaxLayer")),
    '"odd" would read its vocabulary': lambda marker: entry("StringLookup", vocabulary=str(marker)),
    '"__typespec__"': lambda _: entry(
        "Lambda",
        function=function("keras.activations", "relu"),
        arguments={"a": {**entry("__typespec__", module="canary"), "spec_name": "act"}},
    ),
}


def test_the_canaries_sing_when_they_are_run(marker):
    keras.saving.deserialize_keras_object(lambda_entry(marker))(X)
    marker.unlink()
    __import__("canary")
    assert marker.exists()


@pytest.mark.parametrize("words", REFUSED)
def test_code_is_refused_on_every_way_in(words, marker):
    bad = REFUSED[words](marker)
    editor = Editor(chain(entry("Identity", name="same")))
    before = editor.config
    for attempt in (
        lambda: safe_config(chain(bad), None),
        lambda: Editor(chain(bad)),
        lambda: setattr(editor, "config", chain(bad)),
    ):
        with pytest.raises(EditError, match=words):
            attempt()
    assert editor.config == before
    assert not marker.exists()
    assert "canary" not in sys.modules


def test_settings_and_call_arguments_are_vetted_too(marker):
    editor = Editor(mlp())
    x = keras.Input((2,))
    config = keras_config(keras.Model(x, layers.Dropout(0.5, name="drop")(x)))
    for bad in (function("canary", "act"), {"class_name": "__lambda__", "config": {"value": bytecode(marker)}}):
        with pytest.raises(EditError, match=r"hidden_1.*custom_objects"):
            editor.update("hidden_1", activation=bad)
        config["config"]["layers"][1]["inbound_nodes"][0]["kwargs"]["training"] = bad
        with pytest.raises(EditError, match=r'"drop".*never'):
            Editor(config)
    assert not marker.exists()


def test_plain_data_cannot_name_a_module():
    data = {"class_name": "__tuple__", "config": {"value": [1]}}
    assert safe_config({**data, "module": "canary", "registered_name": "act"}, None)[0] == data


def test_the_page_cannot_bring_code(page, editor, marker):
    before = editor.config
    settings = {"activation": function("canary", "act")}
    assert "never imported" in page.refusal("update", name="hidden_1", settings=settings)
    error = page.refusal("insert", class_name="Dense", settings=settings, after="hidden_1", before=None)
    assert "cannot be made here" in error
    assert editor.config == before
    assert not marker.exists()


def test_a_supplied_object_is_used_and_its_module_is_not_imported(marker):
    class Thing(keras.Layer):
        def call(self, x):
            return x + 1

    config = chain(
        entry("Thing", module="canary", name="thing"), entry("Activation", activation=function("canary", "act"))
    )
    original, objects = copy.deepcopy(config), {"Thing": Thing, "act": lambda x: x * 3}
    assert array(loaded(config, objects)(X)).tolist() == [[6, -3]]
    assert Editor(config, custom_objects=objects).predict(X).tolist() == [[6, -3]]
    with keras.saving.custom_object_scope(objects):
        assert array(loaded(config, None)(X)).tolist() == [[6, -3]]
    assert config == original
    assert not marker.exists()


def test_a_registered_class_needs_no_custom_objects(marker, monkeypatch):
    class Dense(keras.Layer):
        def call(self, x):
            return -x

    config = chain({**entry("Dense", module="canary"), "registered_name": "mine>Dense"})
    with pytest.raises(EditError, match=r'{"mine>Dense": '):
        safe_config(config, None)
    monkeypatch.setitem(keras.saving.get_custom_objects(), "mine>Dense", Dense)
    assert array(loaded(config, None)(X)).tolist() == [[-1, 2]]
    assert not marker.exists()


def triple(x):
    return x * 3


NO_SOURCE = eval("lambda x: x * 3")


def test_a_lambda_that_has_no_source_works_in_a_lambda_layer_and_is_named_where_keras_cannot_write_it(tmp_path):
    editor = Editor(keras.Sequential([keras.Input((2,)), layers.Lambda(NO_SOURCE, name="odd")]))
    editor.insert(layers.Activation("relu", name="last"))
    assert editor.predict(X).tolist() == [[3, 0]]
    with pytest.raises(EditError, match=r"lambda that has no source.*with def"):
        editor.update("last", activation=NO_SOURCE)
    editor.compile(loss=eval("lambda truth, guess: truth - guess"))
    with pytest.raises(FormatError, match=r"lambda that has no source.*with def"):
        editor.export(tmp_path / "model.keras")


@pytest.mark.parametrize("given", [lambda x: x * 3, triple, NO_SOURCE])
def test_a_lambda_is_supplied_under_its_layers_name_and_survives_edits(given, marker):
    config = chain(lambda_entry(marker))
    assert array(loaded(config, {"odd": given})(X)).tolist() == [[3, -6]]
    editor = Editor(config, custom_objects={"odd": given})
    assert Editor(editor.config, custom_objects={"odd": given}).predict(X).tolist() == [[3, -6]]
    editor.rename("odd", "even")
    editor.insert(layers.ReLU(), before="even")
    editor.config = editor.config
    assert editor.predict(X).tolist() == [[3, 0]]
    assert not marker.exists()


def test_two_functions_of_one_name_are_kept_apart():
    def times(factor):
        def scale(x):
            return x * factor

        return scale

    empty = {"class_name": "__lambda__", "config": {}}
    config = chain(entry("Lambda", name="a", function=empty), entry("Lambda", name="b", function=empty))
    objects = {"a": times(2), "b": times(5)}
    assert Editor(loaded(config, objects)).predict(X).tolist() == [[10, -20]]
    assert Editor(config, custom_objects=objects).predict(X).tolist() == [[10, -20]]


def test_lambdas_of_one_name_in_two_models_go_by_their_paths():
    def block(name, function):
        return keras.Sequential([keras.Input((2,)), layers.Lambda(function, name="f")], name=name)

    config = written(keras.Sequential([keras.Input((2,)), block("a", lambda x: x + 1), block("b", lambda x: x * 2)]))
    for open_it in (lambda objects: loaded(config, objects), lambda given: Editor(config, custom_objects=given).model):
        with pytest.raises(EditError, match=r'"a/f": .*"b/f": '):
            open_it({"f": triple})
        assert array(open_it({"a/f": lambda x: x + 1, "b/f": lambda x: x * 2})(X)).tolist() == [[4, -2]]


def test_a_compile_config_passes_and_its_lambda_goes_by_its_key():
    rate = keras.optimizers.schedules.CosineDecay(0.5, 10)
    config = written(
        {
            "optimizer": keras.optimizers.AdamW(rate),
            "loss": lambda truth, guess: truth,
            "metrics": [keras.metrics.AUC(), "accuracy", keras.metrics.mean_absolute_error],
        }
    )
    with pytest.raises(EditError, match=r'{"loss": '):
        safe_config(config, None)
    given = loaded(config, {"loss": triple})
    assert given["loss"] is triple
    assert given["optimizer"].get_config()["learning_rate"]["config"]["decay_steps"] == 10
    assert given["metrics"][1:] == ["accuracy", keras.metrics.mean_absolute_error]


def test_every_part_of_a_model_in_keras_is_allowed():
    refused = set()
    for family in ("layers", "initializers", "regularizers", "constraints", "losses", "metrics", "optimizers"):
        for name, cls in vars(getattr(keras, family)).items():
            if isinstance(cls, type) and hasattr(cls, "from_config"):
                try:
                    safe_config(entry(name, module=f"keras.{family}"), None)
                except EditError:
                    refused.add(name)
    assert refused - {"InputSpec"} == {"TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}


def test_a_live_lambda_may_hold_any_function_of_keras():
    parts = [layers.Lambda(keras.ops.square), layers.Lambda(keras.utils.normalize, arguments={"order": 1})]
    editor = Editor(keras.Sequential([keras.Input((2,)), *parts]))
    np.testing.assert_allclose(editor.predict(X), [[0.2, 0.8]], rtol=1e-5)


@needs_tensorflow
def test_a_live_lookup_keeps_the_vocabulary_from_its_file(tmp_path):
    (tmp_path / "words.txt").write_text("7\n9\n", encoding="utf-8")
    lookup = layers.StringLookup(vocabulary=str(tmp_path / "words.txt"))
    editor = Editor(keras.Sequential([keras.Input((2,), dtype="string"), lookup]))
    assert array(editor.model(keras.ops.convert_to_tensor([["9", "7"]]))).tolist() == [[2, 1]]


def test_a_config_that_is_nested_without_end_is_refused():
    nest = []
    for _ in range(5000):
        nest = [nest]
    with pytest.raises(EditError, match="nested too deeply"):
        safe_config(nest, None)


def test_a_class_of_kerashub_asks_for_the_extra_where_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    block = entry("TransformerEncoder", "keras_hub.src.layers.modeling.transformer_encoder")
    with pytest.raises(EditError, match=r'"TransformerEncoder" is from KerasHub.*regraft\[hub\]'):
        Editor(chain(block | {"registered_name": "keras_hub>TransformerEncoder"}))
