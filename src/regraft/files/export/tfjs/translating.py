"""From a Keras model to the layers of TensorFlow.js that compute the same. Nested models are opened up."""

import inspect
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.export.copies import PrivateCopy
from regraft.files.export.tfjs import activations, basic, masking, operations, recurrent, spatial
from regraft.files.export.tfjs.given_masks import given_masks
from regraft.files.export.tfjs.site import ELSEWHERE, Rule, Site
from regraft.files.export.tfjs.topology import Port, Topology
from regraft.graph.flat import Flat, Step, Wire, flatten
from regraft.graph.structure import Json
from regraft.keras_bridge.instantiate import arguments
from regraft.keras_bridge.masks import makes_mask, masks_in
from regraft.keras_bridge.stock import is_stock

# Keras lets a mask change what these give, and TensorFlow.js does not.
_IGNORE_MASKS = ("Softmax", "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")


def translate(copy: PrivateCopy) -> tuple[Json, dict[str, Any]]:
    """The model's config, and its weights by name."""
    _refuse_subclasses(copy)
    flat = flatten(copy.checked)
    walk = _Walk(flat)
    for step in flat.steps.values():
        if step.key not in walk.spelling:
            walk.visit(step, copy.layers[step.node.identity])
    inputs, outputs = [walk.ports[wire] for wire in flat.inputs], list[Port]()
    for wire in flat.outputs:
        port = walk.ports[wire]
        is_repeated = port in inputs + outputs  # It would come back as null.
        outputs.append(walk.sites[wire].aid("Activation", port, activation="linear") if is_repeated else port)
    return walk.topology.config(copy.checked.graph.settings["name"], inputs, outputs), walk.topology.weights()


class _Walk:
    def __init__(self, flat: Flat) -> None:
        self.topology = Topology([step.path.replace("/", "_") for step in flat.steps.values()])
        self.ports: dict[Wire, Port] = {}
        self.sites: dict[Wire, Site] = {}
        self._makers, self.spelling = given_masks(flat)
        self._flat, self._masks = flat, masks_in(flat)
        self._origins: dict[Wire, tuple[Port, int]] = {}
        # An Embedding's mask is left out unless something needs it.
        users = {flat.steps[key].node.class_name for key in self._masks.users}
        self._amid_masks = not users.isdisjoint([*recurrent.RULES, "GlobalAveragePooling1D"])
        self._amid_masks |= any(step.node.class_name == "Masking" for step in flat.steps.values())

    def visit(self, step: Step, layer: Any) -> None:
        first, result = (step.operands or step.outputs)[0], step.specs[0].shape
        given = step.kwargs.get("mask")
        maker = self._makers.get(given) if isinstance(given, Wire) else None
        site = Site(
            self.topology,
            replace(step, kwargs={**step.kwargs, "mask": None}) if maker else step,
            self._flat.spec_of(first).shape,
            result,
            trainable=getattr(layer, "trainable", True),
            masked=maker is not None or not self._masks.wires.isdisjoint(step.operands),
            mask=self._origins.get(maker or first),
            amid_masks=self._amid_masks,
        )
        ports = {wire: self.ports[wire] for wire in step.inputs if wire not in self._makers}
        if maker and self.ports[first].masked and self._origins.get(first) != site.mask:
            ports[first] = site.unmasked(self.ports[first])
        results = _input(site, self._flat) if step.node.is_input else _call(site, layer, self._flat, ports)
        self.ports.update(zip(step.outputs, [results] if isinstance(results, Port) else results, strict=True))
        self.sites.update(dict.fromkeys(step.outputs, site))
        if makes_mask(step.node) and len(result) == 3:
            self._origins[step.outputs[0]] = self.ports[step.outputs[0]], result[2] or 0
        elif site.mask and len(step.operands) == 1:
            self._origins.update(dict.fromkeys(self._masks.wires.intersection(step.outputs), site.mask))


def _input(site: Site, flat: Flat) -> Port:
    spec, users = site.step.specs[0], flat.users[site.step.outputs[0]]
    if spec.dtype == "string" or spec.sparse or spec.ragged:
        site.refuse("it takes dense tensors of numbers only.", "Prepare the data outside the model.")
    is_index = "int" in spec.dtype and all(user.node.class_name == "Embedding" for user in users)
    return site.add("InputLayer", [], batch_input_shape=spec.shape, dtype="int32" if is_index else "float32")


def _call(site: Site, layer: Any, flat: Flat, ports: dict[Wire, Port]) -> Port | list[Port]:
    step = site.step
    rule = _rule_for(site, layer)
    if not ports.keys() >= set(step.inputs):
        masking.refuse_mask(site)
    args, kwargs = arguments(step.args, dict(step.kwargs), Wire, ports.__getitem__)
    kwargs = {key: value for key, value in kwargs.items() if not _is_unset(value)}
    parameters = inspect.signature(layer.call).parameters
    if "training" in parameters and parameters["training"].default is True:
        kwargs.pop("training", None)  # Keras 3.13 writes an image layer's default into its call.
    if not args:
        args = [kwargs.pop(next(iter(parameters)), None)]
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


def _refuse_subclasses(copy: PrivateCopy) -> None:
    graph = copy.checked.graph
    for each in (graph, *(node.inner for _, node in graph.walk() if node.inner)):
        own: Any = each.model_class
        if own and not is_stock(own.call):
            name = each.settings["name"]
            raise FormatError(f'TensorFlow.js cannot run "{name}": it has a `call` of its own. {ELSEWHERE}')


_LAYERS: dict[str, Rule] = {**activations.RULES, **basic.RULES, **spatial.RULES, **masking.RULES, **recurrent.RULES}
_LAYERS["TimeDistributed"] = _time_distributed
