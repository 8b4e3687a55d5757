"""Replacing an operation that tf2onnx passes on although ONNX lacks it. TensorFlow's GELU is made of it."""

from pathlib import Path
from typing import Any


def replace_erfc(path: Path) -> None:
    """With `1 - erf(x)`, in float32, which is all that Keras promises of ONNX."""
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
