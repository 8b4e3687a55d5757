"""Two operations of any transformer that do not reach ONNX by themselves."""

from functools import partial
from pathlib import Path
from typing import Any

import keras
from keras import ops


def spell_out_normalization(layer: Any) -> None:
    """PyTorch's exporter takes a LayerNormalization only if it knows the width, which attention hides."""
    stock = keras.layers.LayerNormalization
    if isinstance(layer, stock) and type(layer).call is stock.call and not layer.rms_scaling:
        vars(layer)["call"] = partial(_normalize, layer)


def _normalize(layer: Any, inputs: Any) -> Any:
    axes = [axis % inputs.ndim for axis in keras.tree.flatten(layer.axis)]
    shape = [size if axis in axes else 1 for axis, size in enumerate(inputs.shape)]
    centred = inputs - ops.mean(inputs, axes, keepdims=True)
    outputs = centred * ops.rsqrt(ops.mean(centred * centred, axes, keepdims=True) + layer.epsilon)
    outputs = outputs if layer.gamma is None else outputs * ops.reshape(layer.gamma, shape)
    return outputs if layer.beta is None else outputs + ops.reshape(layer.beta, shape)


def replace_erfc(path: Path) -> None:
    """TensorFlow's GELU is made of Erfc, which tf2onnx passes on although ONNX lacks it. It becomes 1 - Erf."""
    import onnx

    model = onnx.load(path)
    if _replaced_in(model.graph):
        onnx.save(model, path)


def _replaced_in(graph: Any) -> int:
    from onnx import TensorProto, helper

    count = 0
    for place, node in reversed(list(enumerate(graph.node))):
        count += sum(_replaced_in(each.g) for each in node.attribute if each.HasField("g"))  # A loop's body.
        if node.op_type == "Erfc":
            erf, one = (f"{node.output[0]}/{name}" for name in ("erf", "one"))
            before = [
                helper.make_node("Erf", node.input, [erf]),
                helper.make_node("Constant", [], [one], value=helper.make_tensor(one, TensorProto.FLOAT, (), [1])),
            ]
            node.op_type, node.input[:] = "Sub", [one, erf]
            for each in reversed(before):
                graph.node.insert(place, each)
            count += 1
    return count
