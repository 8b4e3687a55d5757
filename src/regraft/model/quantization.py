"""A quantised kernel as floats, and back. Keras packs and scales it in a way of its own for each mode."""

import math
from collections.abc import Mapping
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.shapes import VariableSpec
from regraft.model.internals import dequantized_kernel, own_variables, sublayers
from regraft.model.variables import make_unallocated, parts_of

KERNELS = ("kernel", "embeddings")
_AS_THEY_ARE = ("bias", "lora_")


def quantized_parts(layer: Any) -> dict[str, Any]:
    """The layer or its sublayers, by what their variables' paths begin with."""
    parts = ((path, part) for path, part in parts_of(layer).items() if isinstance(part, keras.Layer))
    return {
        f"{path}/" if path else "": part
        for path, part in parts
        if part.quantization_mode and _kernel_of(part) is not None and not sublayers(part)
    }


def unquantized_specs(layer: Any, specs: Mapping[str, VariableSpec]) -> dict[str, VariableSpec] | None:
    """The layer's variables as they would be with nothing quantised. None if nothing is."""
    if not (parts := quantized_parts(layer)):
        return None
    found = dict(specs)
    for prefix, part in parts.items():
        for each in own_variables(part):
            if not each.name.startswith(_AS_THEY_ARE):
                found.pop(prefix + each.name, None)
        kernel = _kernel_of(make_unallocated(lambda: _unquantized(part))[0])  # noqa: B023
        shape = tuple(kernel.shape)
        found[prefix + kernel.name] = VariableSpec(shape, "float32", 4 * math.prod(shape), False, True)
    return found


def dequantized(part: Any) -> Any:
    """The kernel of a quantised layer that has its variables."""
    kernel = _kernel_of(part)
    if "float" in kernel.dtype:
        return kernel.value
    if (floats := dequantized_kernel(part)) is not None:
        return floats
    if part.quantization_mode != "int8" or isinstance(part, keras.layers.EinsumDense):
        raise EditError(f'this Keras cannot turn the kernel of "{part.name}" back into floats. Upgrade Keras.')
    scale = part.kernel_scale if kernel.name == "kernel" else keras.ops.expand_dims(part.embeddings_scale, -1)
    return keras.ops.cast(kernel, "float32") / scale


def quantized(part: Any, kernel: Any | None = None) -> dict[str, Any]:
    """Values for the variables of a quantised layer that stand for `kernel`, or for a newly drawn one, by name."""
    twin = _unquantized(part)
    if kernel is not None:
        _kernel_of(twin).assign(kernel)
    config = getattr(part, "quantization_config", None)
    try:
        twin.quantize(part.quantization_mode, **({"config": config} if config else {}))
    except Exception as error:
        raise EditError(f'"{part.name}" cannot be quantised to {part.quantization_mode} again.') from error
    return {each.name: each.value for each in own_variables(twin) if not each.name.startswith(_AS_THEY_ARE)}


def _kernel_of(part: Any) -> Any:
    return next((each for each in own_variables(part) if each.name in KERNELS), None)


def _unquantized(part: Any) -> Any:
    config = {key: each for key, each in part.get_config().items() if not key.startswith(("lora_", "quantization_"))}
    config = {key: None if key.endswith(("_regularizer", "_constraint")) else each for key, each in config.items()}
    twin = type(part).from_config(config | {"dtype": part.compute_dtype})
    twin.build_from_config(part.get_build_config() or {"input_shape": None})
    return twin
