"""Loading an exported file in the runtime that it is for, as a function from arrays to arrays."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from regraft.files.export.export_sample import Arrays, ExportSample

Run = Callable[[Arrays], Arrays]


@dataclass(frozen=True)
class Runtime:
    """`load` takes the file, the sample, and the keys of the model's outputs if they are a dict."""

    name: str
    package: str
    load: Callable[[Path, ExportSample, Sequence[str]], Run]


def _in_order(found: Iterable[str], ours: Sequence[str]) -> list[str]:
    """A file's names for its inputs or outputs, in the model's order. If they are not ours, they are numbered."""
    by_name = {_plain(name): name for name in found}
    if by_name.keys() == set(map(_plain, ours)):
        return [by_name[_plain(name)] for name in ours]
    return sorted(by_name.values(), key=lambda name: [int(each) for each in re.findall(r"\d+", name)])


def _plain(name: str) -> str:
    """Exporters differ in which letters they keep."""
    return re.sub(r"\W", "_", name)


def _load_litert(path: Path, sample: ExportSample, keys: Sequence[str]) -> Run:
    from ai_edge_litert.interpreter import Interpreter

    # Given a path it maps the file, which Windows then refuses to move.
    runner = Interpreter(model_content=path.read_bytes(), num_threads=1).get_signature_runner()
    inputs, outputs = runner.get_input_details(), runner.get_output_details()
    input_names, output_names = _in_order(inputs, sample.names), _in_order(outputs, keys)

    def run(arrays: Arrays) -> Arrays:
        given = {name: _quantized(array, inputs[name]) for name, array in zip(input_names, arrays, strict=True)}
        results = runner(**given)
        return [_dequantized(results[name], outputs[name]) for name in output_names]

    return run


def _quantized(array: Any, details: Any) -> Any:
    """For a file with an `inference_input_type`."""
    scale, zero = details["quantization"]
    if not scale:
        return array.astype(bytes) if array.dtype == object else array
    limits = np.iinfo(details["dtype"])
    return np.clip(np.rint(array / scale + zero), limits.min, limits.max).astype(details["dtype"])


def _dequantized(array: Any, details: Any) -> Any:
    scale, zero = details["quantization"]
    return (array.astype(np.float32) - zero) * scale if scale else array


def _load_onnx(path: Path, sample: ExportSample, keys: Sequence[str]) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It reports each session to its makers, unless told not to.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4  # What goes wrong is raised too.
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    inputs, outputs = ([each.name for each in ports] for ports in (session.get_inputs(), session.get_outputs()))
    # PyTorch leaves out an input that nothing uses.
    places = {name: sample.names.index(name) if name in sample.names else at for at, name in enumerate(inputs)}
    outputs = list(keys) if set(keys) == set(outputs) else outputs
    return lambda arrays: session.run(outputs, {name: arrays[place] for name, place in places.items()})


def _load_openvino(path: Path, sample: ExportSample, keys: Sequence[str]) -> Run:
    import openvino

    core = openvino.Core()
    core.set_property({"ENABLE_MMAP": False})
    # Left to itself, it computes in bfloat16 on a processor that has that.
    compiled = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1})
    # It sorts what comes from TensorFlow by name, and an output has the names of all the operations fused into it.
    ours = {*keys, *(f"Identity{f'_{place}' * bool(place)}:0" for place in range(len(compiled.outputs)))}
    named = {name: port for port in compiled.outputs for name in port.names & ours}
    is_named = len(named) == len(compiled.outputs)
    outputs = [named[name] for name in _in_order(named, keys)] if is_named else compiled.outputs
    inputs = sorted(sample.signature[0]) if isinstance(sample.signature[0], dict) else sample.names
    by_name = set(inputs) <= {name for port in compiled.inputs for name in port.names}

    def run(arrays: Arrays) -> Arrays:
        results = compiled(dict(zip(inputs, arrays, strict=True)) if by_name else arrays)
        return [results[port] for port in outputs]

    return run


def _load_saved_model(path: Path, sample: ExportSample, keys: Sequence[str]) -> Run:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    return lambda arrays: [each.numpy() for each in keras.tree.flatten(loaded.serve(*sample.arguments(arrays)))]


def _load_torch(path: Path, sample: ExportSample, keys: Sequence[str]) -> Run:
    import torch

    module = torch.export.load(path).module()

    def run(arrays: Arrays) -> Arrays:
        with torch.no_grad():
            results = module(*sample.arguments(list(map(keras.ops.convert_to_tensor, arrays))))
        return list(map(keras.ops.convert_to_numpy, keras.tree.flatten(results)))

    return run


RUNTIMES = {
    "litert": Runtime("LiteRT", "ai-edge-litert", _load_litert),
    "onnx": Runtime("ONNX Runtime", "onnxruntime", _load_onnx),
    "openvino": Runtime("OpenVINO", "openvino", _load_openvino),
    "tf_saved_model": Runtime("TensorFlow", "tensorflow", _load_saved_model),
    "torch": Runtime("PyTorch", "torch", _load_torch),
}
"""By format."""
