"""Recurrent layers on a machine with a GPU. Keras is made to see one, so that any use of cuDNN fails here."""

import runpy

import keras
import numpy as np
import pytest
from keras import layers
from numpy.testing import assert_allclose
from old_models import scramble

import regraft
from regraft import Editor, read_model

if keras.backend.backend() != "tensorflow":
    pytest.skip("Only TensorFlow's graphs name cuDNN.", allow_module_level=True)

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = np.int32([[0, 0, 1, 2], [0, 3, 4, 1], [2, 1, 0, 0]])


@pytest.fixture
def attach_gpu(monkeypatch):
    return lambda: monkeypatch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)


def recurrent(**settings):
    ids = keras.Input((4,), dtype="int32")
    inner = keras.Sequential([layers.Bidirectional(layers.GRU(2, return_sequences=True, **settings))])
    x = inner(layers.Embedding(5, 3)(ids))
    return keras.Model(ids, layers.LSTM(2, **settings)(x))


def uses_of_cudnn(model):
    import tensorflow as tf

    graph = tf.function(model).get_concrete_function(IDS).graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return sum(node.op.startswith("CudnnRNN") for node in nodes)


@pytest.mark.parametrize(
    ("format", "suffix", "runtime"),
    [("tf_saved_model", "", "tensorflow"), ("onnx", ".onnx", "onnxruntime"), ("litert", ".tflite", "ai_edge_litert")],
)
def test_an_export_runs_on_a_cpu_and_the_editor_keeps_cudnn(format, suffix, runtime, attach_gpu, tmp_path):
    pytest.importorskip(runtime)
    attach_gpu()
    editor = Editor(recurrent(), (IDS, np.zeros((3, 2), "float32")))
    result = editor.export(tmp_path / f"model{suffix}", format)
    assert result.largest_difference < 1e-5
    assert uses_of_cudnn(editor.model) == 3


@pytest.mark.parametrize("use_cudnn", [True, False])
def test_files_of_layers_keep_a_no_to_cudnn_and_never_demand_it(use_cudnn, attach_gpu, monkeypatch, tmp_path):
    attach_gpu()
    editor = Editor(recurrent(use_cudnn=use_cudnn))
    for name in ("model.keras", "model.json", "model.py"):
        editor.export(tmp_path / name)
    assert "deserialize" not in (tmp_path / "model.py").read_text("utf-8")
    editor.save(tmp_path / "run.regraft")

    def opened():
        yield keras.saving.load_model(tmp_path / "model.keras")
        yield keras.models.model_from_json((tmp_path / "model.json").read_text("utf-8"))
        yield runpy.run_path(str(tmp_path / "model.py"))["build_model"]()
        yield regraft.load(tmp_path / "run.regraft").model

    if use_cudnn:
        monkeypatch.undo()
    assert list(map(uses_of_cudnn, opened())) == [0] * 4


def test_keras_2_layers_take_left_padding_and_those_with_no_mask_keep_cudnn(attach_gpu, tmp_path):
    k = pytest.importorskip("tf_keras")
    L, ids = k.layers, k.Input((4,), dtype="int32")
    inner = k.Sequential([L.Bidirectional(L.GRU(2, return_sequences=True))])
    old = scramble(k.Model(ids, L.LSTM(2, name="last")(inner(L.Embedding(5, 3, mask_zero=True)(ids)))))
    old.save(tmp_path / "masked.h5")
    k.Sequential([L.Embedding(5, 3, input_length=4), L.LSTM(2)]).save(tmp_path / "plain.h5")
    attach_gpu()
    assert uses_of_cudnn(read_model(tmp_path / "plain.h5")) == 1
    model = read_model(tmp_path / "masked.h5")
    assert_allclose(model.predict(IDS, verbose=0), old(IDS), atol=1e-5)
    model.save(tmp_path / "own.keras")
    editor = Editor(tmp_path / "masked.h5")
    editor.update("last", units=3)
    editor.export(tmp_path / "edited.keras")
    later = [editor.model, *(keras.saving.load_model(tmp_path / name) for name in ("own.keras", "edited.keras"))]
    assert list(map(uses_of_cudnn, later)) == [0] * 3
    editor.update("last", use_cudnn="auto")
    assert uses_of_cudnn(editor.model) == 1
