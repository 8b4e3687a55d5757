"""A model config of Keras 2 as one of Keras 3."""

from dataclasses import dataclass
from typing import Any

from regraft.errors import FormatError
from regraft.files.read.keras2.layer_conversion import (
    MODEL_CLASSES,
    ConfigOrigin,
    LayerConverter,
    is_keras_2_model,
    plain_name,
)
from regraft.files.read.keras2.operation_conversion import OPERATION_WRAPPERS, converted_operation
from regraft.files.read.stored_configs import dicts_in, layer_entry, settings_of
from regraft.files.read.weight_pairing import StoredOrder
from regraft.graph.layer_paths import FreeNames, stem_of
from regraft.graph.nests import leaves, substitute
from regraft.graph.structure import Call, Json, Ref, map_refs
from regraft.model.internals import FUNCTIONAL_MODULE

_CONSTANT = "_CONSTANT_VALUE"

_RECURRENT = ("RNN", "LSTM", "GRU", "LSTM1D", "LSTM2D", "LSTM3D", "Bidirectional")
_KERAS_1_KEYS = {"W_regularizer", "b_regularizer", "nb_filter", "inner_activation"}


class ModelConversion:
    """One config of Keras 2, which is converted when this is made.

    Attributes:
        config: The result.
        order: The layers as the file has them.
        left_out: The old names of layers that lead to no output.
        added_losses: Those of them that stand for a call of `add_loss`.
        output_names: For outputs that are now those of another layer, its name by the old one.
        masked_recurrent: The names of the recurrent layers that are given a mask.
    """

    def __init__(self, config: Json, origin: ConfigOrigin) -> None:
        if origin.version.startswith(("0.", "1.")) or (
            not origin.version and any(_KERAS_1_KEYS & set(each) and "init" in each for each in dicts_in(config))
        ):
            raise FormatError(
                f"it was written by Keras {origin.version or 1}, whose layers and weights are laid out differently, "
                "and regraft reads Keras 2 and 3. Keras 2.2 can still load it: save it again from there."
            )
        config = without_wrappings(config)
        self.origin = origin
        self.layers = LayerConverter(origin, self._model)
        self.order = StoredOrder()
        self.left_out: list[str] = []
        self.added_losses: list[str] = []
        self.output_names: dict[str, str] = {}
        self.masked_recurrent: set[str] = set()
        self._taken = {each["name"] for each in dicts_in(config) if isinstance(each.get("name"), str)}
        self._new_names: dict[str, str] = {}
        self._free_names = FreeNames()
        self.config = self._model(config)
        self._freeze_within(self.config, frozen=False)

    def new_name(self, old: str) -> str:
        if old not in self._new_names:
            self._new_names[old] = old if plain_name(old) == old else self._fresh(plain_name(old))
            self.order.old_names[self._new_names[old]] = old
        return self._new_names[old]

    def _fresh(self, stem: str) -> str:
        self._taken.add(name := self._free_names.next(stem, self._taken))
        return name

    def _freeze_within(self, entry: Json, *, frozen: bool) -> None:
        """Keras 3 goes by each layer's own flag."""
        settings = settings_of(entry)
        if frozen and settings.get("trainable") is True:
            settings["trainable"] = False
            self.order.held_frozen.add(str(settings.get("name")))
        inside = [settings["layer"]] if entry.get("class_name") == "TimeDistributed" else []
        for each in settings["layers"] if "layers" in settings and is_keras_2_model(entry) else inside:
            self._freeze_within(each, frozen=frozen or settings.get("trainable") is False)

    def _model(self, entry: Json) -> Json:
        config = _model_settings(entry)
        if not is_keras_2_model(entry) and "layers" not in config:  # A subclass, which only its own code can rebuild.
            return dict(self.layers.value(entry))
        _check_entries(config.get("layers"))
        entries: dict[str, Json] = {}
        for each in config["layers"]:
            old = each.get("name") or settings_of(each).get("name") or self._fresh(stem_of(each["class_name"]))
            if entries.setdefault(old, each) is not each:
                raise FormatError(f'two layers are named "{old}". Give one of them another name.')
        name = self.new_name(config.get("name") or self._fresh("sequential"))
        self.order.places |= {(name, self.new_name(old)): place for place, old in enumerate(entries)}
        settings = {"name": name, "trainable": config.get("trainable", True)}
        if "input_layers" in config:
            header = {"module": FUNCTIONAL_MODULE, "class_name": "Functional"}
            settings |= self._functional(config, entries)
        else:
            header = {"module": "keras", "class_name": "Sequential"}
            settings["layers"] = self._sequential(entry, entries)
        self.order.classes |= {(name, self.new_name(old)): each["class_name"] for old, each in entries.items()}
        if entry["class_name"] not in MODEL_CLASSES:  # A subclass, whose code may change what the layers compute.
            own = entry.get("registered_name") or entry["class_name"]
            return {"module": None, "class_name": entry["class_name"], "config": settings, "registered_name": own}
        return {**header, "config": settings, "registered_name": None}

    def _sequential(self, model: Json, entries: dict[str, Json]) -> list[Json]:
        layers = []
        for old, entry in entries.items():
            if entry["class_name"] != "InputLayer":
                layers += self._chain(entry, old)
            elif not layers:
                layers.append(self._input(settings_of(entry), old))
        if layers and layers[0]["class_name"] != "InputLayer":
            old, first = next(iter(entries.items()))
            built = settings_of(model).get("build_input_shape") or (model.get("build_config") or {}).get("input_shape")
            given = _input_of(first) or ({"batch_input_shape": built} if built else None)
            if given:  # Else the model that it is nested in, or the data, gives the shape.
                layers.insert(0, self._input(given, self._fresh(f"{self.new_name(old)}_input")))
        return layers

    def _functional(self, config: Json, entries: dict[str, Json]) -> Json:
        wiring = _wiring_of(config, entries)
        self.left_out += wiring.unused
        self.added_losses += [name for name in wiring.unused if entries[name]["class_name"] == "AddLoss"]

        def renamed(ref: Ref) -> Ref:
            return Ref(self.new_name(ref.layer), ref.call, ref.output)

        def port(ref: Ref) -> list[Any]:  # In its ports, Keras 3 counts a nested Functional's calls from one.
            offset = "input_layers" in settings_of(entries[ref.layer])
            return [self.new_name(ref.layer), ref.call + offset, ref.output]

        layers = []
        for old, calls in wiring.calls.items():
            entry, name = entries[old], self.new_name(old)
            calls = [_in_new_terms(call.rewired(renamed), entry) for call in calls]
            if entry["class_name"] == "InputLayer":
                chain = [self._input(settings_of(entry), old)]
            elif entry["class_name"] in OPERATION_WRAPPERS:
                own, calls = converted_operation(entry, name, calls, self.origin)
                chain = [own]
            else:
                chain = self._chain(entry, old)
            for step in chain:
                own_name = step["config"].get("name", name)
                layers.append({**step, "name": own_name, "inbound_nodes": [_written(call) for call in calls]})
                calls = [Call.on(Ref(own_name, index)) for index in range(len(calls))]
        inputs, outputs = map_refs([wiring.inputs, wiring.outputs], port)
        return {"layers": layers, "input_layers": inputs, "output_layers": outputs}

    def _chain(self, entry: Json, old: str) -> list[Json]:
        name = self.new_name(old)
        if is_keras_2_model(entry):
            return [self._model({**entry, "config": {**_model_settings(entry), "name": old}})]
        chain = self.layers.chain(entry, name)
        for step in chain[:-1]:
            step["config"]["name"] = self._fresh(f"{name}_{stem_of(step['class_name'])}")
        return chain

    def _input(self, settings: Json, old: str) -> Json:
        if settings.get("batch_input_shape") is None:
            raise FormatError(f'its input "{old}" has no shape. Save a model that was made with keras.Input(shape).')
        kinds = {key: True for key in ("sparse", "ragged") if settings.get(key)}
        dtype = settings["dtype"] if isinstance(settings.get("dtype"), str) else "float32"
        shape = settings["batch_input_shape"]
        return layer_entry("InputLayer", batch_shape=shape, dtype=dtype, name=self.new_name(old), **kinds)


@dataclass
class _Keras2Wiring:
    """The calls that lead to the outputs, by layer, and the layers that have none."""

    calls: dict[str, list[Call]]
    inputs: Any
    outputs: Any
    unused: list[str]


def _wiring_of(config: Json, entries: dict[str, Json]) -> _Keras2Wiring:
    calls = {name: [_call(node) for node in entry.get("inbound_nodes") or ()] for name, entry in entries.items()}
    inputs, outputs = _alone(_refs(config["input_layers"])), _alone(_refs(config["output_layers"]))
    # A nested model may count its own graph as call 0. Which do so has changed between releases, but only calls that
    # are used were written, so the lowest number in use tells.
    first: dict[str, int] = {}
    for ref in leaves([outputs, [list(call.refs) for each in calls.values() for call in each]], Ref):
        first[ref.layer] = min(ref.call, first.get(ref.layer, 1))
    used: dict[str, set[int]] = {}
    waiting = list(leaves(outputs, Ref))
    while waiting:
        ref = waiting.pop()
        if ref.layer not in entries:
            raise FormatError(f'its config uses a layer "{ref.layer}" that it does not have, so it is damaged.')
        if calls[ref.layer] and ref.call - first[ref.layer] >= len(calls[ref.layer]):
            raise FormatError(f'its config uses call {ref.call} of "{ref.layer}", which is not called that often.')
        if ref.call not in used.setdefault(ref.layer, set()):
            used[ref.layer].add(ref.call)
            waiting += calls[ref.layer][ref.call - first[ref.layer]].refs if calls[ref.layer] else ()
    numbers = {name: {old: new for new, old in enumerate(sorted(each))} for name, each in used.items()}

    def renumbered(ref: Ref) -> Ref:
        return Ref(ref.layer, numbers[ref.layer][ref.call], ref.output)

    if not all(ref.layer in used for ref in leaves(inputs, Ref)):
        inputs = _alone([ref for ref in leaves(inputs, Ref) if ref.layer in used])
    if not inputs:
        raise FormatError("no path leads from its inputs to its outputs, so its config is damaged.")
    kept = {
        name: [calls[name][old - first[name]].rewired(renumbered) for old in numbers[name] if calls[name]]
        for name in entries
        if name in used
    }
    return _Keras2Wiring(kept, inputs, map_refs(outputs, renumbered), [name for name in entries if name not in used])


def _call(node: Any) -> Call:
    """Each tensor of the first argument repeats the other arguments."""
    kwargs: Json = {}

    def operand(part: list[Any]) -> Any:
        kwargs.update(_refs(part[3]) if len(part) > 3 and part[3] else {})
        return part[2] if part[0] == _CONSTANT else Ref(*part[:3])

    first = substitute(node, _is_operand, operand)
    return Call([_alone(first)], kwargs)


def _refs(nest: Any) -> Any:
    return substitute(nest, _is_operand, lambda part: Ref(*part[:3]))


def _alone(nest: Any) -> Any:
    return nest[0] if isinstance(nest, list) and len(nest) == 1 else nest


def _is_operand(part: Any) -> bool:
    if not (isinstance(part, list) and len(part) in (3, 4) and isinstance(part[0], str)):
        return False
    return part[0] == _CONSTANT or all(isinstance(number, int) and number >= 0 for number in part[1:3])


def _check_entries(entries: Any) -> None:
    """Those of a model's layers, and of the layers that they wrap."""
    for entry in entries if isinstance(entries, list) else [None]:
        kind = entry.get("class_name") if isinstance(entry, dict) else None
        if not (isinstance(entry, dict) and isinstance(kind, str) and isinstance(entry.get("config"), dict | list)):
            raise FormatError('one of its layers lacks a "class_name" or a "config", so it is damaged.')
        if not all(isinstance(each.get("name") or "", str) for each in (entry, settings_of(entry))):
            raise FormatError(f"the name of a {kind} is not text, so it is damaged.")
        if kind in ("TimeDistributed", "Bidirectional"):
            _check_entries([settings_of(entry).get("layer")])


def without_wrappings(nest: Any) -> Any:
    """Without the wrappings that tf.keras put around tuples and shapes."""

    def is_wrapped(part: Any) -> bool:
        return isinstance(part, dict) and part.get("class_name") in ("__tuple__", "TensorShape")

    def items(part: Json) -> Any:
        inside = part.get("items", part.get("config"))
        return without_wrappings(inside["value"] if isinstance(inside, dict) else inside)

    return substitute(nest, is_wrapped, items)


def _input_of(entry: Json) -> Json | None:
    """The settings that give the input's shape, for a first layer. That may be a model."""
    settings = settings_of(entry)
    if settings.get("batch_input_shape"):
        return settings
    layers = _model_settings(entry)["layers"] if is_keras_2_model(entry) else None
    return _input_of(layers[0]) if layers else None


def _model_settings(entry: Json) -> Json:
    """Until Keras 2.2.3, the config of a Sequential was the list of its layers."""
    return {"layers": entry["config"]} if isinstance(entry["config"], list) else dict(entry["config"])


def _in_new_terms(call: Call, entry: Json) -> Call:
    first = call.args[0]
    if entry["class_name"].endswith(_RECURRENT) and isinstance(first, list) and not is_keras_2_model(entry):
        given = {key: each for key, each in call.kwargs.items() if each is not None}
        return Call([first[0]], {**given, "initial_state": first[1:]})
    if entry["class_name"] in ("Attention", "AdditiveAttention") and settings_of(entry).get("causal"):
        return Call(call.args, {**call.kwargs, "use_causal_mask": True})
    return call


def _written(call: Call) -> Json:
    def tensor(ref: Ref) -> Json:  # Keras asks for a shape and a type, and uses neither.
        config = {"shape": [None], "dtype": "float32", "keras_history": [ref.layer, ref.call, ref.output]}
        return {"class_name": "__keras_tensor__", "config": config}

    return dict(map_refs({"args": list(call.args), "kwargs": dict(call.kwargs)}, tensor))
