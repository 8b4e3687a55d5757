"""Exports in the runtimes that they are for. Each file is run here too, apart from `export`'s own check."""

import importlib
import os
import sys
from importlib.util import find_spec

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import array
from numpy.testing import assert_allclose

from regraft import Editor, FormatError
from regraft.cli.commands import main

BACKEND = keras.backend.backend()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def needs(package):
    if find_spec(package) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is not installed.")
    return importlib.import_module(package)


@pytest.fixture
def litert():
    if BACKEND != "tensorflow":
        pytest.skip("needs the TensorFlow backend")
    needs("ai_edge_litert")
    return importlib.import_module("ai_edge_litert.interpreter").Interpreter


@pytest.fixture
def onnx():
    if BACKEND == "jax":  # It brings thirty packages, and CI goes without.
        pytest.importorskip("jax2onnx")
    needs("tf2onnx" if BACKEND == "tensorflow" else "onnx")
    return needs("onnxruntime").InferenceSession


def run_litert(interpreter, path, x):
    return interpreter(str(path)).get_signature_runner()(x=x)["output_0"]


def chain(shape, *parts, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *parts])


def cnn():
    x = keras.Input((8, 8, 1), name="x")
    wide = layers.Conv2D(8, 3, padding="same", activation="relu")(layers.RandomFlip()(x))
    main = layers.BatchNormalization(momentum=0.5)(layers.Conv2D(8, 3, 2, padding="same")(wide))
    both = layers.Add()([main, layers.Conv2D(8, 1, 2)(wide)])
    return keras.Model(x, layers.Dense(10, "softmax")(layers.Dropout(0.2)(layers.Flatten()(both))))


def lstm():
    # jax2onnx cannot convert the masks that Keras draws for an RNN's dropout, even in inference.
    return chain((8, 8), layers.LSTM(8, dropout=0.2 * (BACKEND != "jax")), layers.Dense(10))


def transformer():
    x = keras.Input((64,), dtype="int32", name="x")
    stream = layers.Embedding(17, 8)(x)
    norm = layers.LayerNormalization(gamma_initializer="random_normal", beta_initializer="random_normal")
    stream = norm(stream + layers.MultiHeadAttention(2, 4)(stream, stream))
    stream = stream + layers.Dense(8)(layers.Dense(16, "gelu")(stream))
    return keras.Model(x, layers.Dense(10)(layers.GlobalAveragePooling1D()(stream)))


def masked():
    return chain((4,), layers.Embedding(17, 3, mask_zero=True), layers.GRU(3), dtype="int32")


def small():
    return chain((64,), layers.Dense(32, "relu"), layers.Dense(10))


def rows_for(model, pixels):
    [given] = model.inputs
    return (pixels * (16 if given.dtype == "int32" else 1)).reshape(-1, *given.shape[1:]).astype(given.dtype)


@pytest.mark.parametrize("make", [cnn, lstm, transformer])
def test_litert_gives_the_models_outputs_for_any_number_of_rows(make, litert, few, tmp_path):
    x = rows_for(model := make(), few[0])
    result = Editor(model, data=(x, few[1])).export(path := tmp_path / "m.tflite")
    for rows in (x[:1], x[:21]):
        assert_allclose(run_litert(litert, path, rows), array(model(rows, training=False)), atol=1e-5)
    assert (result.path, result.size, result.runtime, result.note) == (path, path.stat().st_size, "LiteRT", "")
    assert result.largest_difference < 1e-5
    assert result.milliseconds_per_row > 0
    assert "ms per row in LiteRT, largest difference" in repr(result)


@pytest.mark.core
@pytest.mark.parametrize("make", [cnn, lstm, transformer])
def test_onnx_gives_the_models_outputs_for_any_number_of_rows(make, onnx, few, tmp_path):
    x = rows_for(model := make(), few[0])
    result = Editor(model, data=(x, few[1])).export(path := tmp_path / "m.onnx", opset_version=18)
    for rows in (x[:1], x[:21]):
        assert_allclose(onnx(str(path)).run(None, {"x": rows})[0], array(model(rows, training=False)), atol=1e-5)
    assert (result.size, result.runtime, result.note) == (path.stat().st_size, "ONNX Runtime", "")
    assert result.largest_difference < 1e-5
    file = needs("onnx").load(path)
    assert {each.domain: each.version for each in file.opset_import}[""] == 18
    strides = [list(each.ints) for node in file.graph.node for each in node.attribute if each.name == "strides"]
    if BACKEND != "torch":  # There Keras 3.16 itself makes a slice and a product of a 1x1 convolution.
        assert strides.count([2, 2]) == 2 * (make is cnn)  # The shortcut is one convolution, as the user wrote it.


@pytest.mark.core
@pytest.mark.skipif(BACKEND != "torch", reason="needs the PyTorch backend")
@pytest.mark.parametrize("make", [cnn, masked])
def test_a_pytorch_program_takes_any_number_of_rows(make, few, tmp_path):
    import torch

    x = rows_for(model := make(), few[0])
    assert Editor(model).export(tmp_path / "m.pt2").runtime == "PyTorch"
    program = torch.export.load(tmp_path / "m.pt2").module()
    for rows in (x[:1], x[:21]):
        assert_allclose(array(program(torch.from_numpy(rows))), array(model(rows, training=False)), atol=1e-5)


def test_recurrent_layers_keep_masks_and_directions_at_any_length_in_litert(litert, tmp_path):
    parts = (
        layers.Embedding(4, 3, mask_zero=True),
        layers.Bidirectional(layers.GRU(3, return_sequences=True)),
        layers.RNN([layers.SimpleRNNCell(3), layers.LSTMCell(2)], return_sequences=True),
    )
    model = chain((None,), *parts, dtype="int32")
    Editor(model).export(tmp_path / "m.tflite")
    for shape in ((1, 3), (5, 11)):
        x = np.random.default_rng(0).integers(0, 4, shape, "int32")
        assert_allclose(run_litert(litert, tmp_path / "m.tflite", x), array(model(x)), atol=1e-6)


def test_named_inputs_and_outputs_are_told_apart(litert, onnx, few, tmp_path):
    inputs = {name: keras.Input((64,), name=name) for name in ("Z-2", "a.1")}
    joined = layers.Concatenate()(list(inputs.values()))
    model = keras.Model(inputs, {"second": layers.Dense(2)(joined), "first": layers.Dense(2)(joined)})
    editor = Editor(model, data=({"Z-2": few[0], "a.1": 9 * few[0][::-1]},))
    assert editor.export(tmp_path / "m.onnx").largest_difference < 1e-4
    assert 0 < editor.export(tmp_path / "m.tflite", quantize="int8").largest_difference < 1


def test_inputs_with_no_names_are_calibrated_each_on_its_own_rows(litert, few, tmp_path):
    inputs = [keras.Input((64,), name=name) for name in "zam"]
    model = keras.Model(inputs, [layers.Dense(2)(each) for each in inputs])
    editor = Editor(model, data=([few[0], 100 * few[0], few[0] / 100],))
    signature = [[keras.InputSpec("float32", (None, 64)) for _ in inputs]]
    assert editor.export(tmp_path / "m.tflite", input_signature=signature).largest_difference < 1e-3
    editor.export(tmp_path / "m.tflite", quantize="int8", input_signature=signature)
    scales = [each["quantization"][0] for each in litert(str(tmp_path / "m.tflite")).get_tensor_details()]
    assert all(pytest.approx(span / 255) in scales for span in (1, 100, 0.01))


def test_int8_is_calibrated_on_the_training_rows_alone(litert, digits, tmp_path):
    (x, y), (held_out, _) = digits
    x = np.concatenate([x, 100 * x[:350]])  # What `fit` sets aside.
    editor = Editor(small(), data=(x, np.concatenate([y, y[:350]])))
    editor.learning_rate = 0.02
    editor.fit(epochs=2, validation_split=0.2, verbose=0)
    editor.validation_data = (100 * held_out, digits[1][1])
    result = editor.export(
        path := tmp_path / "m.tflite", quantize="int8", inference_input_type=needs("tensorflow").int8
    )
    interpreter = litert(str(path))
    scale, zero = interpreter.get_input_details()[0]["quantization"]
    assert (scale, zero) == (pytest.approx(1 / 255), -128)  # The training pixels span 0 to 1.
    kernel = next(each for each in interpreter.get_tensor_details() if list(each["shape"]) == [32, 64])
    assert kernel["dtype"] == np.int8
    got, want = run_litert(litert, path, np.rint(x[:1400] / scale + zero).astype("int8")), editor.predict(x[:1400])
    assert np.mean(got.argmax(1) == want.argmax(1)) > 0.97
    by_row = abs(got - want).max(1)
    assert np.median(by_row) < result.largest_difference < by_row.max() + 1e-3


def test_int8_that_loses_the_outputs_is_refused_and_the_old_file_stays(litert, few, tmp_path):
    model = chain((64,), layers.Dense(1))
    editor, x = Editor(model, data=(few[0],)), few[0].copy()
    editor.export(path := tmp_path / "m.tflite")
    before = path.read_bytes()
    # One column spans 0 to 10,000, and the model reads only the others, which one scale rounds to nothing.
    x[:, 0] = np.linspace(0, 1e4, len(x))
    kernel, bias = editor.model.get_weights()
    kernel[0] = 0
    editor.model.set_weights([kernel, bias])
    editor.data = (x,)
    with pytest.raises(
        FormatError, match=r"gives other outputs than the model: they typically differ.*float16 weights"
    ):
        editor.export(path, quantize="int8")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], before)
    tf = needs("tensorflow")
    halved = editor.export(
        path, optimizations=[tf.lite.Optimize.DEFAULT], target_spec={"supported_types": [tf.float16]}
    )
    assert 0 < halved.largest_difference < 0.01


def test_int8_is_refused_with_no_training_data_or_with_state(litert, few, tmp_path):
    with pytest.raises(FormatError, match=r"Set editor\.data"):
        Editor(small(), validation_data=few).export(tmp_path / "m.tflite", quantize="int8")
    model = keras.Sequential([keras.Input((8, 8), 4), layers.SimpleRNN(2, stateful=True)])
    editor = Editor(model, data=(few[0].reshape(-1, 8, 8),))
    with pytest.raises(FormatError, match="keeps state"):
        editor.export(tmp_path / "m.tflite", quantize="int8")
    result = editor.export(tmp_path / "m.tflite")
    assert (result.rows, result.largest_difference < 1e-5) == (4, True)


class CountsRows(layers.Layer):
    """Wrong once it is traced, where the number of rows is None."""

    def call(self, x):
        return x + (x.shape[0] or 0)


@pytest.mark.parametrize(("name", "format"), [("m.tflite", None), ("m.onnx", None), ("m", "tf_saved_model")])
def test_a_file_that_gives_other_outputs_is_refused(name, format, litert, onnx, tmp_path):
    editor = Editor(chain((3,), layers.Dense(2), CountsRows()))
    with pytest.raises(FormatError, match="gives other outputs than the model: they differ by up to 8"):
        editor.export(tmp_path / name, format)
    assert not list(tmp_path.iterdir())


def test_a_file_that_would_not_load_is_refused_unless_its_operations_were_asked_for(litert, onnx, tmp_path):
    import tensorflow as tf

    editor = Editor(chain((2, 2), layers.Lambda(ops.det, ())))
    with pytest.raises(FormatError, match="lacks the operations MatrixDeterminant"):
        editor.export(tmp_path / "m.tflite")
    with pytest.raises(FormatError, match=r"ONNX Runtime cannot load the file.*Digamma"):
        Editor(chain((2,), layers.Lambda(tf.math.digamma))).export(tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    flex = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]}
    result = editor.export(tmp_path / "m.tflite", target_spec=flex)
    assert (result.largest_difference, result.note[:8]) == (None, "Not run:")
    assert b"FlexMatrixDeterminant" in result.path.read_bytes()


def test_mixed_precision_and_a_signature_reach_litert(litert, tmp_path):
    model = chain((None, 3), layers.Dense(4, dtype="mixed_float16"), layers.Dense(2))
    editor = Editor(model)
    result = editor.export(tmp_path / "m.tflite", input_signature=[keras.InputSpec("float32", (3, 5, 3))])
    assert list(litert(str(result.path)).get_input_details()[0]["shape_signature"]) == [3, 5, 3]
    assert result.largest_difference < 0.01
    assert "made up" in result.note
    assert editor.model.layers[0].compute_dtype == "float16"


@pytest.mark.skipif(BACKEND != "tensorflow", reason="needs the TensorFlow backend")
def test_random_outputs_are_not_held_against_a_file(tmp_path):
    x = keras.Input((9,))
    model = keras.Model(x, [layers.Dense(2)(x), layers.Dropout(0.5)(x, training=True)])
    result = Editor(model).export(tmp_path, "tf_saved_model")
    assert result.largest_difference < 1e-6
    assert "random were not compared" in result.note
    assert result.size == sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())


def test_with_no_runtime_the_result_says_that_the_file_was_not_run(litert, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    result = Editor(small()).export(tmp_path / "m.tflite")
    assert (result.runtime, result.largest_difference, result.milliseconds_per_row) == (None, None, None)
    assert repr(result).endswith(" KiB. Not run: that needs `pip install ai-edge-litert`.")


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.json", "m.py", "m.svg", "web"])
def test_the_size_is_that_of_all_that_was_written(name, editor, tmp_path):
    result = editor.export(tmp_path / name, "tfjs" if name == "web" else None)
    assert result.size == sum(each.stat().st_size for each in tmp_path.rglob("*") if each.is_file())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("m.tflite", {"quantize": True}, 'quantize is "int8" or None, but it is True'),
        ("m.onnx", {"quantize": "int8"}, "is for LiteRT"),
        ("m.onnx", {"quantise": "int8"}, 'no option "quantise". It takes .*"opset_version"'),
        ("m.keras", {"verbose": True}, "It takes none"),
        ("m.tflite", {"quantise": "int8"}, "quantise"),
        ("m.tflite", {"input_signature": (None, 64)}, "input_signature takes specs"),
    ],
)
def test_a_bad_option_is_refused(name, options, message, litert, editor, tmp_path):
    with pytest.raises(FormatError, match=message):
        editor.export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.core
def test_onnx_names_the_package_that_this_backend_needs(editor, tmp_path, monkeypatch):
    package = {"tensorflow": "tf2onnx", "jax": "jax2onnx", "torch": "onnx"}[BACKEND]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(FormatError, match=f"Run `pip install {package}`"):
        editor.export(tmp_path / "m.onnx")


def test_the_page_and_the_command_line_show_the_result(litert, page, editor, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    offered = {each["label"]: each for each in page.ask("formats")["formats"]}["LiteRT in int8 (.tflite)"]
    assert offered["obstacle"] is None
    small = page.written(page.ask("export", format=offered["name"], name="small"))["result"]
    assert "ms per row in LiteRT" in small["summary"]
    editor.export("m.keras")
    assert main(["convert", "m.keras", "m.tflite"]) == 0
    assert "ms per row in LiteRT, largest difference" in capsys.readouterr().out
    assert small["size"] < 0.6 * (tmp_path / "m.tflite").stat().st_size
