"""Translating a model layer by layer, with nested models opened up, and writing `model.json` and its shards."""

import inspect
import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.atomic_writing import replacing_in
from regraft.files.export.export_copy import PrivateCopy, private_copy
from regraft.files.export.export_result import bytes_in
from regraft.files.export.tfjs_layer_rules import LAYER_RULES, MASK_RULES, RECURRENT_RULES, refuse_mask
from regraft.files.export.tfjs_model import USE_GRAPH_MODEL, CallTranslation, LayersModel, TfjsRule, TfjsTensor
from regraft.files.export.tfjs_operation_rules import OPERATION_RULES
from regraft.files.read.stored_configs import json_in, unwrapped
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire, flatten
from regraft.graph.structure import Json
from regraft.model.config_names import is_stock
from regraft.model.forward_passes import makes_mask, masks_in
from regraft.model.remaking import arguments
from regraft.state.editor_state import EditorState

# Keras lets a mask change what these give, and TensorFlow.js does not.
_IGNORE_MASKS = ("Softmax", "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")

_INDEX = "model.json"
_SHARD_BYTES = 4 * 2**20  # Small enough for a browser to cache.
_DIALECT = "2.15.0"  # Other readers go by this to tell what the settings mean.


def write_tfjs(state: EditorState, folder: Path) -> int:
    """Returns the bytes that it has written."""
    context = state.context
    with context.local():
        config, weights = _translate(private_copy(state))
    data = memoryview(b"".join(value.astype("<f4").tobytes() for value in weights.values()))
    starts = range(0, len(data), _SHARD_BYTES)
    shards = {
        f"group1-shard{at + 1}of{len(starts)}.bin": data[start : start + _SHARD_BYTES]
        for at, start in enumerate(starts)
    }
    specs = [{"name": name, "shape": value.shape, "dtype": "float32"} for name, value in weights.items()]
    model = {
        "format": "layers-model",
        "generatedBy": f"keras v{keras.__version__}",
        "convertedBy": f"regraft v{version('regraft')}",
        "modelTopology": {"keras_version": _DIALECT, "backend": "tensorflow", "model_config": config},
        **({"weightsManifest": [{"paths": list(shards), "weights": specs}]} if weights else {}),
    }
    try:
        text = json.dumps(model, allow_nan=False)
    except ValueError:
        raise FormatError("a setting is NaN or infinite, which JSON cannot hold. Use a finite number.") from None
    with replacing_in(folder, _INDEX, _files_in) as draft:
        (draft / _INDEX).write_text(text, encoding="utf-8")
        for name, shard in shards.items():
            (draft / name).write_bytes(shard)
        return bytes_in(draft)


def _files_in(folder: Path) -> list[Path]:
    """Those of the layers model that is there. None, if its `model.json` is something else, such as a graph model."""
    try:
        model = json_in(folder / _INDEX)
        unwrapped(model["modelTopology"])
        named = {name for group in model.get("weightsManifest", ()) for name in group["paths"]}
    except (ValueError, TypeError, KeyError):
        return []
    return [each for each in folder.iterdir() if each.name in {_INDEX, *named} and each.is_file()]


def _translate(copy: PrivateCopy) -> tuple[Json, dict[str, Any]]:
    """The model's config, and its weights by name."""
    _refuse_subclasses(copy)
    flat = flatten(copy.checked)
    translation = _ModelTranslation(flat)
    for step in flat.steps.values():
        if step.key not in translation.mask_steps:
            translation.visit(step, copy.layers[step.node.identity])
    inputs, outputs = [translation.tensors[wire] for wire in flat.inputs], list[TfjsTensor]()
    for wire in flat.outputs:
        tensor = translation.tensors[wire]
        is_repeated = tensor in inputs + outputs  # It would come back as null.
        outputs.append(
            translation.calls[wire].extra("Activation", tensor, activation="linear") if is_repeated else tensor
        )
    return translation.model.config(copy.checked.graph.settings["name"], inputs, outputs), translation.model.weights()


class _ModelTranslation:
    def __init__(self, flat: FlatGraph) -> None:
        self.model = LayersModel([step.path.replace("/", "_") for step in flat.steps.values()])
        self.tensors: dict[Wire, TfjsTensor] = {}
        self.calls: dict[Wire, CallTranslation] = {}
        self._makers, self.mask_steps = _explicit_masks(flat)
        self._flat, self._masks = flat, masks_in(flat)
        self._origins: dict[Wire, tuple[TfjsTensor, int]] = {}
        # An Embedding's mask is left out unless something needs it.
        users = {flat.steps[key].node.class_name for key in self._masks.users}
        self._amid_masks = not users.isdisjoint([*RECURRENT_RULES, "GlobalAveragePooling1D"])
        self._amid_masks |= any(step.node.class_name == "Masking" for step in flat.steps.values())

    def visit(self, step: Step, layer: Any) -> None:
        first, result = (step.operands or step.outputs)[0], step.specs[0].shape
        given = step.kwargs.get("mask")
        maker = self._makers.get(given) if isinstance(given, Wire) else None
        call = CallTranslation(
            self.model,
            replace(step, kwargs={**step.kwargs, "mask": None}) if maker else step,
            self._flat.spec_of(first).shape,
            result,
            trainable=getattr(layer, "trainable", True),
            masked=maker is not None or not self._masks.wires.isdisjoint(step.operands),
            mask=self._origins.get(maker or first),
            amid_masks=self._amid_masks,
        )
        tensors = {wire: self.tensors[wire] for wire in step.inputs if wire not in self._makers}
        if maker and self.tensors[first].masked and self._origins.get(first) != call.mask:
            tensors[first] = call.unmasked(self.tensors[first])
        results = (
            _translate_input(call, self._flat)
            if step.node.is_input
            else _translate_call(call, layer, self._flat, tensors)
        )
        self.tensors.update(zip(step.outputs, [results] if isinstance(results, TfjsTensor) else results, strict=True))
        self.calls.update(dict.fromkeys(step.outputs, call))
        if makes_mask(step.node) and len(result) == 3:
            self._origins[step.outputs[0]] = self.tensors[step.outputs[0]], result[2] or 0
        elif call.mask and len(step.operands) == 1:
            self._origins.update(dict.fromkeys(self._masks.wires.intersection(step.outputs), call.mask))


def _translate_input(call: CallTranslation, flat: FlatGraph) -> TfjsTensor:
    spec, users = call.step.specs[0], flat.users[call.step.outputs[0]]
    if spec.dtype == "string" or spec.sparse or spec.ragged:
        call.refuse("it takes dense tensors of numbers only.", "Prepare the data outside the model.")
    is_index = "int" in spec.dtype and all(user.node.class_name == "Embedding" for user in users)
    return call.add("InputLayer", [], batch_input_shape=spec.shape, dtype="int32" if is_index else "float32")


def _translate_call(
    call: CallTranslation, layer: Any, flat: FlatGraph, tensors: dict[Wire, TfjsTensor]
) -> TfjsTensor | list[TfjsTensor]:
    step = call.step
    rule = _rule_for(call, layer)
    if not tensors.keys() >= set(step.inputs):
        refuse_mask(call)
    args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensors.__getitem__)
    kwargs = {key: value for key, value in kwargs.items() if not _is_unset(value)}
    parameters = inspect.signature(layer.call).parameters
    if "training" in parameters and parameters["training"].default is True:
        kwargs.pop("training", None)  # Keras 3.13 writes an image layer's default into its call.
    if not args:
        args = [kwargs.pop(next(iter(parameters)), None)]
    if len(args) > 1 and step.node.class_name in RECURRENT_RULES:
        args, kwargs = args[:1], {"initial_state": args[1], **kwargs, **({"mask": args[2]} if args[2:] else {})}
    if extra := [key for key in kwargs if key != "initial_state"]:
        call.refuse(f'it cannot be called with "{extra[0]}".')
    if not isinstance(layer, keras.Layer) and len({len(flat.spec_of(wire).shape) for wire in step.operands}) > 1:
        call.refuse("it takes tensors with the same number of axes only.")
    if any("float" not in spec.dtype for spec in step.specs):
        call.refuse("it computes with floats only.")
    try:
        inspect.signature(rule).bind(call, layer, *args, **kwargs)
    except TypeError:
        call.refuse("it cannot be called with these arguments.")
    return rule(call, layer, *args, **kwargs)


def _is_unset(argument: Any) -> bool:
    return all(each is None or each is False for each in keras.tree.flatten(argument))


def _rule_for(call: CallTranslation, layer: Any) -> TfjsRule:
    kind = type(layer).__name__
    rule = (_LAYERS if isinstance(layer, keras.Layer) else OPERATION_RULES).get(kind)
    if kind == "Lambda" or not is_stock(type(layer)):
        call.refuse("it is Python code.")
    if rule is None:
        call.refuse(f"it has no {kind}.")
    if getattr(layer, "quantization_mode", None):
        call.refuse("its weights are quantised.", "Export the model from before `quantize`.")
    if call.masked and kind in _IGNORE_MASKS and isinstance(layer, keras.Layer):
        refuse_mask(call)
    return rule


def _time_distributed(call: CallTranslation, wrapper: Any, x: TfjsTensor) -> TfjsTensor:
    shape = (call.shape[0], *call.shape[2:])
    for layer in wrapper.layer.layers if type(wrapper.layer) is keras.Sequential else [wrapper.layer]:
        inner = replace(call, shape=shape, steps=call.steps + 1, mask=None)
        if type(layer).__name__ in (*MASK_RULES, *RECURRENT_RULES):
            call.refuse("it cannot be relied on with embeddings, masks or recurrent layers inside.")
        rule = _rule_for(inner, layer)
        shape = tuple(layer.compute_output_shape(shape))
        result = rule(replace(inner, result=shape), layer, x)
        assert isinstance(result, TfjsTensor)
        x = result
    return x


def _refuse_subclasses(copy: PrivateCopy) -> None:
    graph = copy.checked.graph
    for *_, each in graph.models():
        own: Any = each.model_class
        if own and not is_stock(own.call):
            name = each.settings["name"]
            raise FormatError(f'TensorFlow.js cannot run "{name}": it has a `call` of its own. {USE_GRAPH_MODEL}')


def _explicit_masks(flat: FlatGraph) -> tuple[dict[Wire, Wire], set[StepKey]]:
    """Some releases of Keras spell an Embedding's or a Masking's mask out as operations.

    For each such mask, the output of the layer that makes the same one. And the steps that only spell them out.
    """
    makers: dict[Wire, Wire] = {}
    mask_steps: set[StepKey] = set()
    for step in flat.steps.values():
        settings = step.node.settings
        if step.node.class_name == "Embedding" and settings.get("mask_zero"):
            chains = [[each] for each in _comparisons(flat, step, 0)]
        elif step.node.class_name == "Masking":
            chains = [[each, *flat.users[each.outputs[0]]] for each in _comparisons(flat, step, settings["mask_value"])]
            chains = [chain for chain in chains if len(chain) == 2 and _is_any_of_last_axis(chain[1])]
        else:
            continue
        for chain in chains:
            mask = chain[-1].outputs[0]
            is_only_mask = all(mask not in user.operands for user in flat.users[mask])
            if is_only_mask and not any(each.outputs[0] in flat.outputs for each in chain):
                makers[mask] = step.outputs[0]
                mask_steps.update(each.key for each in chain)
    return makers, mask_steps


def _comparisons(flat: FlatGraph, maker: Step, value: Any) -> list[Step]:
    source = maker.operands[0]
    users = (user for user in flat.users[source] if user.node.is_operation and user.node.class_name == "NotEqual")
    return [user for user in users if list(user.args) == [source, value]]


def _is_any_of_last_axis(step: Step) -> bool:
    settings = step.node.settings
    return step.node.class_name == "Any" and settings.get("axis") in (-1, [-1]) and not settings.get("keepdims")


_LAYERS: dict[str, TfjsRule] = {**LAYER_RULES, "TimeDistributed": _time_distributed}
