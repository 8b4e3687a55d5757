"""Writing a layer that its config would not bring back, or what a model holds besides its graph, as plain data.

The result is a list of records, one for each object. A layer is its config if that is all of it. Any other object is
its class or config, and the attributes that differ from what this gives. Code is written only by name.
"""

import inspect
import json
import math
import tempfile
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import astuple
from enum import Enum
from pathlib import Path
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, cause_of
from regraft.files.workspace.stored_attributes import (
    COLLECTIONS,
    MAPPINGS,
    PLAIN_CLASSES,
    can_be_set,
    stored_attributes,
)
from regraft.files.workspace.stored_code import (
    build_unallocated,
    has_assets,
    is_own_method,
    made_from,
    with_code_by_name,
)
from regraft.files.workspace.workspace_members import TensorWriter
from regraft.graph.nests import as_json
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Json, Reference
from regraft.model.config_names import is_model_part, is_stock, live_objects, public_name
from regraft.model.constructor_arguments import is_plain
from regraft.model.copying import header_of, instance_attributes, is_users, reached_from
from regraft.model.describe import describe_layer, describe_settings
from regraft.model.hub_classes import in_hub
from regraft.model.hub_names import only_computes
from regraft.model.internals import (
    TRACKED_CONTAINERS,
    Functional,
    calls_in_order,
    has_value,
    layers_within,
    sublayers,
    tracked_parts,
    tracker_of,
)
from regraft.model.layer_attributes import ABSENT, ModelAttributes, differences, lacking_in, same
from regraft.model.variables import (
    SnapshotValue,
    arguments_of,
    parts_of,
    trainable_flags,
    variable_settings,
    variables_of,
)

_STATEFUL = (keras.Layer, keras.Variable, keras.Metric, keras.random.SeedGenerator)


class ObjectWriter:
    """Writes one layer, or one model's `ModelAttributes`, and all that it holds.

    Args:
        owner: The layer's path or the model's name, for errors and for the keys of `custom_objects`.
        model_class: That of the model whose attributes these are.
        write_reference: For a layer or weight of the graph.
    """

    def __init__(
        self,
        root: Any,
        owner: str,
        model_class: type,
        tensors: TensorWriter,
        write_reference: Callable[[Reference], Any],
    ) -> None:
        self.records: list[Json] = []
        self._root, self._owner, self._model_class = root, owner, model_class
        self._tensors, self._write_reference = tensors, write_reference
        self._parts = set(map(id, parts_of(root).values()))
        self._places: dict[int, list[int]] = {}
        self._symbolic: dict[int, int] = {}
        self.value(root, "")

    def value(self, thing: Any, where: str) -> Any:
        """As JSON. A dict has one key, which says what kind of value it is. `where` leads to it from the root."""
        kind = type(thing)
        if thing is None or kind in (bool, int, str):
            return thing
        if kind is float:
            return thing if math.isfinite(thing) else {"float": str(thing)}
        if id(thing) in self._places:
            return {"object": self._places[id(thing)]}
        if kind is Reference:
            return {"layer": self._write_reference(thing)}
        if kind is TensorSpec:
            return {"spec": as_json(astuple(thing))}
        if kind is slice:
            return {"slice": self._items((thing.start, thing.stop, thing.step), where)}
        if kind is inspect.Signature:
            return {"signature": [self._parameter(each, where) for each in thing.parameters.values()]}
        if kind is bytes:
            return {"bytes": self._tensors.refer_to_array(np.frombuffer(thing, "uint8"))}
        if isinstance(thing, np.ndarray | np.generic) and (thing.dtype.kind in "biufc" or thing.dtype == "bfloat16"):
            reference = self._tensors.refer_to_array(np.asarray(thing))
            return {"array" if isinstance(thing, np.ndarray) else "scalar": reference}
        if isinstance(thing, keras.KerasTensor):
            return self._symbolic_tensor(thing, where)
        if keras.ops.is_tensor(thing) and not isinstance(thing, keras.Variable):
            return self._tensor(thing, where)
        if isinstance(thing, list | tuple | dict | set | frozenset):
            return self._container(thing, where)
        if isinstance(thing, type | types.FunctionType | types.MethodType):
            return self._code(thing, where)
        return self._object(thing, where) if _is_made_of_attributes(thing) else self._given(thing, where)

    def _refusal(self, where: str, problem: str) -> EditError:
        return EditError(f'"{self._key(where)}" {problem}', layer=self._owner)

    def _key(self, where: str) -> str:
        return f"{self._owner}{where}"

    # Values

    def _items(self, items: Iterable[Any], where: str) -> list[Any]:
        return [self.value(each, f"{where}.{at}") for at, each in enumerate(items)]

    def _container(self, thing: Any, where: str) -> Any:
        plain = type(getattr(thing, "__wrapped__", thing))
        if plain in (*TRACKED_CONTAINERS, *backend.container_wrappers):
            plain = next(base for base in plain.__mro__ if base in (list, set, *MAPPINGS.values()))
        if plain is list:
            return self._items(thing, where)
        for name, kind in COLLECTIONS.items():
            if plain is kind:
                items = self._items(thing, where)
                return {name: items if kind is tuple else sorted(items, key=json.dumps)}
        for name, kind in MAPPINGS.items():
            if plain is kind:
                return {name: [[self.value(k, where), self.value(v, f"{where}.{k}")] for k, v in thing.items()]}
        if issubclass(plain, tuple) and hasattr(plain, "_fields") and not getattr(thing, "__dict__", None):
            return {"named": [header_of(plain), self._items(thing, where)]}
        return self._given(thing, where)

    def _parameter(self, parameter: inspect.Parameter, where: str) -> list[Any]:
        default = [] if parameter.default is parameter.empty else [self.value(parameter.default, where)]
        return [parameter.name, int(parameter.kind), *default]

    def _tensor(self, tensor: Any, where: str) -> Any:
        try:
            array = np.asarray(keras.ops.convert_to_numpy(tensor))
        except Exception:  # A call has left it there while it was traced, so it has no value.
            return None
        return (
            self._given(tensor, where) if array.dtype.kind in "OSU" else {"tensor": self._tensors.refer_to_array(array)}
        )

    def _symbolic_tensor(self, tensor: Any, where: str) -> Any:
        if id(tensor) in self._symbolic:
            return {"symbolic": self._symbolic[id(tensor)]}
        if isinstance(self._root, ModelAttributes):
            raise self._refusal(where, "is a symbolic tensor, which no file holds. Delete that attribute.")
        return None  # A call has left it there.

    # Code

    def _code(self, code: Any, where: str) -> Any:
        if isinstance(code, types.MethodType):
            name, cls = code.__name__, self._model_class if type(code.__self__) is Reference else type(code.__self__)
            if getattr(cls, name, None) is code.__func__ and is_own_method(code.__func__):
                return {"method": [header_of(cls), name, self.value(code.__self__, where)]}
        elif "<" not in code.__qualname__ and not self._uses_the_model(code):
            if isinstance(code, types.FunctionType):
                module, name = public_name(code) if is_model_part(code) else (code.__module__, code.__name__)
                return {"function": [module, name if is_stock(code) else keras.saving.get_registered_name(code)]}
            if is_model_part(code) or only_computes(code) or issubclass(code, keras.Layer):
                return {"class": header_of(code)}
        return self._given(code, where)

    def _uses_the_model(self, thing: Any) -> bool:
        return any(type(each) is Reference or id(each) in self._parts for each in reached_from(thing))

    def _given(self, thing: Any, where: str) -> Json:
        if self._uses_the_model(thing):
            raise self._refusal(
                where,
                f"is a {type(thing).__name__} that uses the model's layers or weights, so no file can hold it. "
                "Make it a method of the class.",
            )
        warnings.warn(
            f'"{self._key(where)}" is a {type(thing).__name__}, so the workspace holds only its name. '
            f'Load it with custom_objects={{"{self._key(where)}": the object itself}}.',
            stacklevel=2,
        )
        return {"given": self._key(where)}

    # Objects

    def _object(self, thing: Any, where: str) -> Json:
        self._places[id(thing)] = place = [len(self.records), 0]
        record: Json = {}
        self.records.append(record)
        if isinstance(thing, keras.Variable):
            record |= self._variable(thing, where)
        elif isinstance(thing, keras.random.SeedGenerator):
            self._places[id(thing.state)] = [place[0], 1]
            state = keras.ops.convert_to_numpy(thing.state).tolist() if has_value(thing.state) else None
            record |= {"generator": thing.get_config()["seed"], "name": thing.name, "state": state}
        elif isinstance(thing, ModelAttributes):
            record |= self._attributes(self._model_class, thing.attributes, where) | self._stores(thing, where)
        elif isinstance(thing, keras.Sequential | Functional):
            record |= {"class": header_of(type(thing)), **self._wiring(thing, where)}
            record |= self._attributes(type(thing), stored_attributes(thing), where) | self._stores(thing, where)
        else:
            record |= self._from_its_config(thing, where)
        return {"object": place}

    def _variable(self, variable: Any, where: str) -> Json:
        """One that has a value is no weight of any layer, so the record holds that too."""
        settings = {key: self.value(each, f"{where}.{key}") for key, each in variable_settings(variable).items()}
        value = self._tensors.refer_to_array(SnapshotValue.of(variable).array()) if has_value(variable) else None
        form = {"shape": list(variable.shape), "dtype": variable.dtype}
        return {"variable": arguments_of(variable), **form, "settings": settings, "value": value}

    def _wiring(self, model: Any, where: str) -> Json:
        if isinstance(model, keras.Sequential):
            return {"chain": self._items(sublayers(model), f"{where}.layers")}
        calls = []
        for at, call in enumerate(calls_in_order(model)):
            made = self._items([call.operation, call.arguments.args, call.arguments.kwargs], f"{where}.layers.{at}")
            for tensor in call.outputs:
                self._symbolic[id(tensor)] = len(self._symbolic)
            calls.append([*made, [self._symbolic[id(tensor)] for tensor in call.outputs]])
        return {"calls": calls, "ends": self._items([model.input, model.output], where)}

    def _from_its_config(self, thing: Any, where: str) -> Json:
        cls, attributes = type(thing), stored_attributes(thing)
        plain = next((name for name, kind in PLAIN_CLASSES.items() if cls is kind), None)
        entry, objects, build_config = self._config_of(thing)
        record: Json = {"class": plain or header_of(cls)}
        if (made := _attempt(lambda: made_from(entry, objects)) if entry else None) is not None:
            record["config"] = with_code_by_name(entry, objects)
            if isinstance(thing, keras.Layer) and self._is_as_built(thing, made_from(entry, objects), build_config):
                for at, part in enumerate(parts_of(thing).values()):
                    self._places[id(part)] = [self._places[id(thing)][0], at]
                return record | {"build_config": build_config, "trainable": list(trainable_flags(thing).values())}
            if _is_its_config(thing):
                return record
            if has_assets(thing):
                record["assets"] = self._assets(thing, made, where)
            theirs = stored_attributes(made)
            attributes = {
                name: value
                for name, value in attributes.items()
                if not self._comes_with(value, thing, theirs.get(name, ABSENT), made)
                if "assets" not in record or is_plain(value)  # The rest are its tables.
            }
        record |= self._attributes(cls, attributes, where)
        return record | (self._stores(thing, where) if isinstance(thing, keras.Layer | keras.Metric) else {})

    def _config_of(self, thing: Any) -> tuple[Json, Mapping[str, Any], Json | None]:
        """Its entry, the classes and functions in that, and how it was built. The entry is empty if there is none."""
        with suppress(Exception):  # Whatever its get_config raises.
            if isinstance(thing, keras.Layer):
                node = describe_layer(thing)[0]
                assert node.original is not None
                entry, objects = {**node.spec, "name": thing.name}, node.objects
                build_config = node.original.build_config
            else:
                entry, build_config = describe_settings({"it": thing})[0]["it"], None
                objects = live_objects([thing, *instance_attributes(thing).values()])
            # Asked for by name, such a function would go on using the layers of the model that was saved.
            uses = (each for part in layers_within(thing) or [thing] for each in stored_attributes(part).values())
            tied = {each.__code__ for each in uses if inspect.isfunction(each) and self._uses_the_model(each)}
            return entry, {k: v for k, v in objects.items() if getattr(v, "__code__", None) not in tied}, build_config
        return {}, {}, None

    def _is_as_built(self, layer: Any, made: Any, build_config: Json | None) -> bool:
        """Whether its config and shapes give all of it, and nothing that has been written holds a part of it."""
        _, *parts = parts_of(layer).values()
        if any(id(part) in self._places for part in parts) or any(map(has_assets, layers_within(layer))):
            return False
        if any(map(has_value, variables_of(layer).values())):
            return False

        def compare() -> bool:
            build_unallocated(made, build_config)
            return _built_parts(layer) == _built_parts(made) and not differences(layer, made)

        return bool(_attempt(compare))

    def _comes_with(self, value: Any, holder: Any, theirs: Any, made: Any) -> bool:
        """Whether `made`, from the config of `holder`, has this attribute already. Weights and layers never are."""
        places = {id(each): "live" for each in reached_from(value) if isinstance(each, _STATEFUL)}
        places |= {id(holder): "", id(made): ""}
        return type(value) is type(theirs) and bool(_attempt(lambda: same(value, theirs, places)))

    def _attributes(self, cls: type, attributes: Mapping[str, Any], where: str) -> Json:
        if taken := next((name for name in attributes if not can_be_set(cls, name)), None):
            raise self._refusal(
                f"{where}.{taken}", "takes the place of a method, which no file may do. Define it in a subclass."
            )
        return {"attributes": {name: self.value(value, f"{where}.{name}") for name, value in attributes.items()}}

    def _stores(self, thing: Any, where: str) -> Json:
        # A Sequential's layers are its chain. Its tracker also has the model that it makes of them.
        held = {**tracked_parts(thing), "layers": []} if isinstance(thing, keras.Sequential) else tracked_parts(thing)
        stores = {kind: self._items(parts, f"{where}.{kind}") for kind, parts in held.items()}
        return {"tracked": stores, "locked": tracker_of(thing).locked}

    def _assets(self, layer: Any, made: Any, where: str) -> Json:
        """The files in which it saves its vocabulary or the like. `made` gets them too."""
        with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
            try:
                layer.save_assets(folder)
                made.load_assets(folder)
            except Exception as error:
                raise self._refusal(where, f"cannot save and load its assets. {cause_of(error)}") from error
            files = sorted(each for each in Path(folder).rglob("*") if each.is_file())
            return {each.relative_to(folder).as_posix(): self.value(each.read_bytes(), where) for each in files}


def _attempt(make: Callable[[], Any]) -> Any:
    """None if the user's constructor or `build` fails. The object is then written without their help."""
    with suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return make()
    return None


def _is_made_of_attributes(thing: Any) -> bool:
    """Whether an empty object of its class, given its attributes, is the same."""
    cls = type(thing)
    if isinstance(thing, keras.Optimizer):
        return False
    if isinstance(thing, keras.Operation | keras.Variable) or cls in PLAIN_CLASSES.values() or is_model_part(cls):
        return True
    is_known = only_computes(cls) or (is_users(thing) and not in_hub(cls.__module__))
    return is_known and _attempt(lambda: object.__new__(cls)) is not None and not isinstance(thing, Enum)


def _built_parts(layer: Any) -> list[tuple[str, bool]]:
    """Adapting builds a lookup, though it needs nothing but its vocabulary."""
    parts = parts_of(layer).items()
    return [(path, getattr(part, "built", False) or hasattr(part, "get_vocabulary")) for path, part in parts]


def _is_its_config(thing: Any) -> bool:
    """Of anything but a layer. A metric's totals start again, and a random generator does not."""
    draws = any(isinstance(each, keras.random.SeedGenerator) for each in instance_attributes(thing).values())
    return not isinstance(thing, keras.Layer) and not draws and lacking_in(thing) is None
