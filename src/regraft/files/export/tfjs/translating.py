"""From a Keras model to the layers of TensorFlow.js that compute the same. Nested models are opened up."""

import inspect
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.export.snapshot import Snapshot
from regraft.files.export.tfjs import activations, basic, masking, operations, recurrent, spatial
from regraft.files.export.tfjs.site import ELSEWHERE, Rule, Site
from regraft.files.export.tfjs.topology import Port, Topology
from regraft.graph.flat import Flat, Wire, flatten
from regraft.graph.structure import Json
from regraft.keras_bridge.describe import is_stock
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.masks import makes_mask, masks_in

# Keras lets a mask change what these give, and TensorFlow.js does not.
_IGNORE_MASKS = ("Softmax", "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")


def translate(copy: Snapshot) -> tuple[Json, dict[str, Any]]:
    """The model's config, and its weights by name."""
    _refuse_subclasses(copy)
    flat = flatten(copy.checked)
    masks = masks_in(flat)
    # An Embedding's mask is left out unless something needs it.
    users = {flat.steps[key].node.class_name for key in masks.users}
    amid_masks = not users.isdisjoint([*recurrent.RULES, "GlobalAveragePooling1D"])
    amid_masks |= any(step.node.class_name == "Masking" for step in flat.steps.values())
    topology = Topology([step.path.replace("/", "_") for step in flat.steps.values()])
    ports: dict[Wire, Port] = {}
    sites: dict[Wire, Site] = {}
    origins: dict[Wire, tuple[Port, int]] = {}
    for step in flat.steps.values():
        layer, first, result = copy.layers[step.node.identity], (step.operands or step.outputs)[0], step.specs[0].shape
        site = Site(
            topology,
            step,
            flat.spec_of(first).shape,
            result,
            trainable=getattr(layer, "trainable", True),
            masked=not masks.wires.isdisjoint(step.operands),
            mask=origins.get(first),
            amid_masks=amid_masks,
        )
        results = _input(site, flat) if step.node.is_input else _call(site, layer, flat, ports)
        ports.update(zip(step.outputs, [results] if isinstance(results, Port) else results, strict=True))
        sites.update(dict.fromkeys(step.outputs, site))
        if makes_mask(step.node) and len(result) == 3:
            origins[step.outputs[0]] = ports[step.outputs[0]], result[2] or 0
        elif site.mask and len(step.operands) == 1:
            origins.update(dict.fromkeys(masks.wires.intersection(step.outputs), site.mask))
    inputs, outputs = [ports[wire] for wire in flat.inputs], list[Port]()
    for wire in flat.outputs:
        is_repeated = ports[wire] in inputs + outputs  # It would come back as null.
        outputs.append(sites[wire].aid("Activation", ports[wire], activation="linear") if is_repeated else ports[wire])
    return topology.config(copy.checked.graph.settings["name"], inputs, outputs), topology.weights()


def _input(site: Site, flat: Flat) -> Port:
    spec, users = site.step.specs[0], flat.users[site.step.outputs[0]]
    if spec.dtype == "string" or spec.sparse or spec.ragged:
        site.refuse("it takes dense tensors of numbers only.", "Prepare the data outside the model.")
    is_index = "int" in spec.dtype and all(user.node.class_name == "Embedding" for user in users)
    return site.add("InputLayer", [], batch_input_shape=spec.shape, dtype="int32" if is_index else "float32")


def _call(site: Site, layer: Any, flat: Flat, ports: dict[Wire, Port]) -> Port | list[Port]:
    step = site.step
    rule = _rule_for(site, layer)
    args, kwargs = arguments(step.args, dict(step.kwargs), Wire, ports.__getitem__)
    kwargs = {key: value for key, value in kwargs.items() if not _is_unset(value)}
    if not args:
        args = [kwargs.pop(next(iter(inspect.signature(layer.call).parameters)), None)]
    if len(args) > 1 and step.node.class_name in recurrent.RULES:
        args, kwargs = args[:1], {"initial_state": args[1], **kwargs, **({"mask": args[2]} if args[2:] else {})}
    if extra := [key for key in kwargs if key != "initial_state"]:
        site.refuse(f'it cannot be called with "{extra[0]}".')
    if not isinstance(layer, keras.Layer) and len({len(flat.spec_of(wire).shape) for wire in step.operands}) > 1:
        site.refuse("it takes tensors with the same number of axes only.")
    if any("float" not in spec.dtype for spec in step.specs):
        site.refuse("it computes with floats only.")
    try:
        inspect.signature(rule).bind(site, layer, *args, **kwargs)
    except TypeError:
        site.refuse("it cannot be called with these arguments.")
    return rule(site, layer, *args, **kwargs)


def _is_unset(argument: Any) -> bool:
    return all(each is None or each is False for each in keras.tree.flatten(argument))


def _rule_for(site: Site, layer: Any) -> Rule:
    kind = type(layer).__name__
    rule = (_LAYERS if isinstance(layer, keras.Layer) else operations.RULES).get(kind)
    if kind == "Lambda" or not is_stock(type(layer)):
        site.refuse("it is Python code.")
    if rule is None:
        site.refuse(f"it has no {kind}.")
    if getattr(layer, "quantization_mode", None):
        site.refuse("its weights are quantised.", "Export the model from before `quantize`.")
    if site.masked and kind in _IGNORE_MASKS and isinstance(layer, keras.Layer):
        masking.refuse_mask(site)
    return rule


def _time_distributed(site: Site, wrapper: Any, x: Port) -> Port:
    shape = (site.shape[0], *site.shape[2:])
    for layer in wrapper.layer.layers if type(wrapper.layer) is keras.Sequential else [wrapper.layer]:
        inner = replace(site, shape=shape, steps=site.steps + 1, mask=None)
        if type(layer).__name__ in (*masking.RULES, *recurrent.RULES):
            site.refuse("it cannot be relied on with embeddings, masks or recurrent layers inside.")
        rule = _rule_for(inner, layer)
        shape = tuple(layer.compute_output_shape(shape))
        result = rule(replace(inner, result=shape), layer, x)
        assert isinstance(result, Port)
        x = result
    return x


def _refuse_subclasses(copy: Snapshot) -> None:
    graph = copy.checked.graph
    for each in (graph, *(node.inner for _, node in graph.walk() if node.inner)):
        own: Any = each.model_class
        if own and not is_stock(own.call):
            name = each.settings["name"]
            raise FormatError(f'TensorFlow.js cannot run "{name}": it has a `call` of its own. {ELSEWHERE}')


_LAYERS: dict[str, Rule] = {**activations.RULES, **basic.RULES, **spatial.RULES, **masking.RULES, **recurrent.RULES}
_LAYERS["TimeDistributed"] = _time_distributed
