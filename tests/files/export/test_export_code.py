"""Exported code and `.keras` files, run where regraft cannot be imported."""

import ast
import json
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import zoo
from keras import layers, ops
from models import mlp, nested, same, two_heads, values
from numpy.testing import assert_allclose
from zoo import SEQUENCE, chain

from regraft import Editor

HOSTILE = 'a"\'\\\n""" + 1 #{x}\u202e'
WITHOUT_REGRAFT = """
import pathlib, runpy, sys
sys.modules["regraft"] = None
try:
    import regraft
except ImportError:
    import keras, numpy as np
for folder in pathlib.Path(sys.argv[1]).iterdir():
    code = runpy.run_path(str(folder / "m.py"))["load_model"]()
    for kind, model in {"py": code, "keras": keras.saving.load_model(folder / "m.keras")}.items():
        x = list(np.load(folder / "x.npz").values())
        x = x[0] if len(x) == 1 else keras.tree.pack_sequence_as(model.input, x)
        y = [keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(model(x))]
        np.save(folder / f"{kind}.npy", np.concatenate([each.reshape(len(each), -1) for each in y], axis=1))
"""


def dicts():
    inputs = {"right": keras.Input((3,), name="b"), "left": keras.Input((2,), dtype="int32", name="a")}
    words = layers.Flatten()(layers.Embedding(9, 2)(inputs["left"]))
    pair = keras.Input((3,))
    split = keras.Model(pair, {"z": layers.Dense(1)(pair), "y": layers.Dense(2)(pair)}, name="split")
    parts = split(inputs["right"])
    return zoo.scrambled(keras.Model(inputs, {"both": layers.Concatenate()([words, parts["y"]]), "one": parts["z"]}))


def given_mask(x):
    return layers.LSTM(3)(x, mask=ops.any(ops.greater(x, 1), axis=-1))


def many_operations(x):
    y = keras.activations.relu(x, 0.1) * np.arange(5, dtype="float32") + ops.ones((5,))
    _, y = ops.split(ops.einsum("abc,abd->acd", y, x), [2], axis=1)
    return 1 - ops.where(y > 0, y, -1.0)[..., ::2] / 3


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.random.default_rng(0).normal(3, 2, (20, 3)))
    return chain((3,), layer)


def clashing():
    """A new process names its first Square operation "square"."""
    ops.square(keras.Input((1,)))
    return chain((3,), layers.Dense(3, name="square"), ops.square)


MODELS = {
    "two heads": lambda: zoo.scrambled(two_heads()),
    "nested": lambda: zoo.scrambled(nested()),
    "resnet": zoo.resnet,
    "transformer": zoo.transformer,
    "siamese": zoo.siamese,
    "shared with nested": zoo.shared_with_nested,
    "dicts": dicts,
    "states": lambda: chain(SEQUENCE, zoo.encoder_decoder),
    "masks": lambda: chain((6,), layers.Embedding(9, 3, mask_zero=True), layers.Bidirectional(layers.GRU(2))),
    "given mask": lambda: chain(SEQUENCE, given_mask),
    "operations": lambda: chain(SEQUENCE, many_operations, lambda x: layers.Dense(5)(x)),
    "more operations": lambda: chain(SEQUENCE, zoo.operations),
    "clashing": clashing,
    "adapted": adapted,
    "python words": lambda: chain((3,), *(layers.Dense(3, name=n) for n in ("keras", "class", "1_a", "model", "1-a"))),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory, few):
    keras.utils.set_random_seed(0)
    root, trained = tmp_path_factory.mktemp("exports"), Editor(mlp(), data=few)
    trained.fit(verbose=0)
    trained.learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 100)
    wanted = {}
    for name, editor in {"trained": trained, **{name: Editor(make()) for name, make in MODELS.items()}}.items():
        editor.export(root / name / "m.py")
        editor.export(root / name / "m.keras")
        x = zoo.inputs_for(editor.model)
        np.savez(root / name / "x.npz", *keras.tree.flatten(x))
        wanted[name] = zoo.outputs(editor.model, x)
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_REGRAFT, root], capture_output=True, encoding="utf-8", errors="replace"
    )
    assert done.returncode == 0, done.stderr
    return root, wanted


@pytest.mark.parametrize("kind", ["py", "keras"])
@pytest.mark.parametrize("name", ["trained", *MODELS])
def test_it_predicts_the_same_without_regraft(name, kind, exported):
    root, wanted = exported
    assert_allclose(np.load(root / name / f"{kind}.npy"), wanted[name], atol=1e-6)


def test_operations_are_written_as_people_write_them(exported):
    code = "".join((exported[0] / name / "m.py").read_text("utf-8") for name in ("operations", "more operations"))
    assert "deserialize" not in code
    for part in ("x * 2", "[:, -1]", "[..., ::2]", "keras.ops.mean(x, axis=2)", 'keras.ops.einsum("abc,abd->acd"'):
        assert part in code


def test_the_code_has_only_what_differs_from_the_defaults(tmp_path):
    editor = Editor(mlp())
    editor.freeze("hidden_1")
    editor.remove("hidden_3")
    editor.export(tmp_path / "m.py")
    assert f"""
def build_model():
    pixels = keras.Input(shape=(64,), name="pixels")
    x = keras.layers.Dense(16, trainable=False, activation="relu", name="hidden_1")(pixels)
    x = keras.layers.Dense(16, activation="relu", name="hidden_2")(x)
    out = keras.layers.Dense(10, activation="softmax", name="out")(x)
    return keras.Model(pixels, out, name="{editor.model.name}")
""" in (tmp_path / "m.py").read_text(encoding="utf-8")


def loaded(editor, folder, **supplied):
    editor.export(folder / "m.py")
    return runpy.run_path(str(folder / "m.py"), supplied)["load_model"]()


def test_the_code_runs_in_a_cell_with_its_weights_or_says_where_they_belong(tmp_path, monkeypatch, capsys):
    editor = Editor(zoo.scrambled(mlp()))
    editor.export(tmp_path / "out" / "m.py")
    code = (tmp_path / "out" / "m.py").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec(code, cell := {"__name__": "__main__"})
    assert f"The trained weights are not at {tmp_path / 'm.weights.h5'}." in capsys.readouterr().out
    with pytest.raises(FileNotFoundError, match="give its path to load_model"):
        cell["load_model"]()
    assert same(values(cell["load_model"]("out/m.weights.h5")), values(editor.model))
    monkeypatch.chdir(tmp_path / "out")
    exec(code, cell := {"__name__": "__main__"})
    assert "hidden_1" in capsys.readouterr().out and same(values(cell["load_model"]()), values(editor.model))


def test_what_is_frozen_stays_frozen(tmp_path):
    inner = keras.Sequential([keras.Input((3,)), zoo.dense(3, "a"), zoo.dense(3, "b")], name="inner")
    model = chain(SEQUENCE, layers.LSTM(3, name="lstm"), inner, zoo.dense(3, "half"))
    model.get_layer("half").bias.trainable = False
    editor = Editor(model)
    editor.freeze("lstm", "inner")
    editor.unfreeze("inner/b")
    flags = [weight.trainable for weight in loaded(editor, tmp_path).weights]
    assert flags == [False] * 5 + [True, True, True, False, True, True]


def test_a_layer_shared_with_a_nested_model_is_made_once(tmp_path):
    model = loaded(Editor(zoo.shared_with_nested()), tmp_path)
    assert model.get_layer("a") is model.get_layer("inner").get_layer("a")


class Scaled(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return {"scaled": x * self.factor}


def test_own_classes_are_imported_and_lambdas_are_asked_for(tmp_path):
    model = chain((3,), lambda x: Scaled()(x)["scaled"], layers.Lambda(lambda x: x * 3, name="triple"))
    again = loaded(Editor(model), tmp_path, given_lambda=lambda x: x * 3)
    code = (tmp_path / "m.py").read_text(encoding="utf-8")
    assert "from test_export_code import Scaled" in code
    assert '# Define these first:\n#   given_lambda: the lambda in "triple"' in code
    x = zoo.inputs_for(model)
    assert_allclose(zoo.outputs(again, x), zoo.outputs(model, x), atol=1e-6)


def test_text_stays_text(tmp_path):
    config = json.loads(
        chain((3,), layers.Activation("relu", name="NAME")).to_json().replace('"NAME"', json.dumps(HOSTILE))
    )
    editor = Editor(config)
    editor.export(tmp_path / "it's {a}.py")
    tree = ast.parse((tmp_path / "it's {a}.py").read_text(encoding="utf-8"))
    texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert {HOSTILE, "it's {a}.weights.h5"} <= texts


def test_the_weights_beside_the_code_overwrite_only_their_own_earlier_self(editor, tmp_path):
    editor.export(tmp_path / "m.weights.h5")
    mine = (tmp_path / "m.weights.h5").read_bytes()
    editor.export(tmp_path / "m.py")
    editor.remove("hidden_2")
    assert same(values(loaded(editor, tmp_path)), values(editor.model))
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m-2.weights.h5", "m.py", "m.weights.h5"]
    assert (tmp_path / "m.weights.h5").read_bytes() == mine


def test_a_long_call_gets_a_line_for_each_setting(tmp_path):
    penalty = keras.regularizers.L2(0.5)
    long = layers.Dense(3, "relu", kernel_regularizer=penalty, bias_regularizer=penalty, name="größe, (x)")
    editor = Editor(chain((3,), long))
    assert same(values(loaded(editor, tmp_path)), values(editor.model))
    assert """ = keras.layers.Dense(
        3,
        activation="relu",
        kernel_regularizer=keras.regularizers.L2(l2=0.5),
        bias_regularizer=keras.regularizers.L2(l2=0.5),
        name="größe, (x)",
    )(""" in (tmp_path / "m.py").read_text(encoding="utf-8")
