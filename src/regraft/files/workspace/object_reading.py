"""Making the objects of `object_writing`'s records, which anyone may have written.

Every class and function goes through the vetting of configs. A model's constructor is never called.
"""

import inspect
import tempfile
import types
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from regraft.errors import EditError
from regraft.files.limits import check_cost
from regraft.files.workspace.stored_attributes import (
    COLLECTIONS,
    MAPPINGS,
    PLAIN_CLASSES,
    can_be_set,
    is_about_methods,
    is_kept_by_keras,
)
from regraft.files.workspace.stored_code import build_unallocated, has_assets, is_own_method, made_from
from regraft.files.workspace.workspace_members import TensorReader, damaged, json_field, typed
from regraft.files.zip_archives import stays_inside
from regraft.graph.nests import leaves
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Json, Reference
from regraft.model.config_names import is_stock
from regraft.model.config_safety import safe_class, safe_config
from regraft.model.copying import put_attributes
from regraft.model.internals import Functional, make_functional, scoped_objects, set_path, tracked_parts, tracker_of
from regraft.model.layer_attributes import ModelAttributes
from regraft.model.remaking import set_flags
from regraft.model.variables import make_unallocated, parts_of, placeholder_for, trainable_flags, variable_settings

_VARIABLE_ARGUMENTS = ("name", "trainable", "autocast", "aggregation", "synchronization")


class ObjectReader:
    """The user's custom objects are in scope.

    Args:
        model_class: That of the model whose attributes the first record has, or None if it is a layer's.
        read_reference: For a layer or weight of the graph.
        resolve: Gives the layer that a reference stands for, which a second model on the same layers must call.

    Attributes:
        outside: What each layer from `resolve` stands for, by id.
    """

    def __init__(
        self,
        records: list[Json],
        model_class: type | None,
        tensors: TensorReader,
        read_reference: Callable[[Any], Reference],
        resolve: Callable[[Reference], Any],
    ) -> None:
        self.outside: dict[int, Reference] = {}
        self._records, self._model_class, self._tensors = records, model_class, tensors
        self._read_reference, self._resolve = read_reference, resolve
        self._made: dict[int, list[Any]] = {}
        self._symbolic: dict[int, Any] = {}
        check_cost([record.get("config") for record in records])

    def root(self) -> Any:
        if not isinstance(layer := self._object(0, 0), keras.Layer):
            raise damaged('the first of the "objects" is no layer')
        return layer

    def value(self, written: Any) -> Any:
        if isinstance(written, list):
            return list(map(self.value, written))
        if not isinstance(written, dict):
            return written
        ((kind, content),) = written.items()
        if kind in COLLECTIONS:
            return COLLECTIONS[kind](self.value(typed(content, list, kind)))
        if kind in MAPPINGS:
            return MAPPINGS[kind](self.value(typed(content, list, kind)))
        match kind:
            case "float":
                return float(content)
            case "object":
                return self._object(*content)
            case "layer":
                return self._read_reference(content)
            case "symbolic":
                return self._symbolic[content]
            case "spec":
                shape, dtype, sparse, ragged = content
                sizes = tuple(None if size is None else typed(size, int, "shape") for size in shape)
                return TensorSpec(sizes, keras.backend.standardize_dtype(dtype), bool(sparse), bool(ragged))
            case "slice":
                return slice(*self.value(content))
            case "signature":
                return inspect.Signature([self._parameter(*each) for each in content])
            case "named":
                return tuple.__new__(safe_class(content[0]), self.value(content[1]))
            case "array" | "scalar" | "bytes" | "tensor":
                return self._numbers(kind, content)
        return self._code(kind, content)

    def _parameter(self, name: str, kind: Any, *default: Any) -> inspect.Parameter:
        return inspect.Parameter(name, kind, default=self.value(default[0]) if default else inspect.Parameter.empty)

    def _numbers(self, kind: str, reference: Any) -> Any:
        array = self._tensors.value_of(reference, {}).array().copy()
        if kind == "tensor":
            return keras.ops.convert_to_tensor(array)
        return array.tobytes() if kind == "bytes" else array[()] if kind == "scalar" else array

    def _code(self, kind: str, content: Any) -> Any:
        match kind:
            case "class":
                return safe_class(content)
            case "function":
                module, name = content
                entry = {"module": module, "class_name": "function", "config": name, "registered_name": name}
                return keras.saving.deserialize_keras_object(*safe_config(entry, None))
            case "method":
                header, name, holder = content
                if not is_own_method(function := inspect.getattr_static(safe_class(header), name, None)):
                    raise damaged(f'"{name!s:.40}" is not a method that your own class defines')
                return types.MethodType(function, self.value(holder))
            case "given":
                if content not in (given := scoped_objects()):
                    raise EditError(
                        f'"{content}" could not be stored. Give the object itself: custom_objects={{"{content}": …}}.'
                    )
                return given[content]
        raise damaged(f'"{kind:.40}" is no kind of value')

    # Objects

    def _object(self, number: int, part: int) -> Any:
        if min(typed(number, int, "object"), typed(part, int, "object")) < 0:
            raise damaged('an "object" is out of range')
        if number not in self._made:
            self._make(self._records[number], self._made.setdefault(number, []), is_first=number == 0)
        return self._made[number][part]

    def _make(self, record: Json, made: list[Any], *, is_first: bool) -> None:
        """The object goes into `made` before it is filled, since what it holds may point back at it."""
        if is_first and self._model_class:
            holder: Any = ModelAttributes(name="model")
            made.append(holder)
            vars(holder).update(attributes=self._attributes(self._model_class, record, of_model=True), built=True)
            self._track(holder, record)
        elif "variable" in record:
            made.append(variable := self._variable(record))
            known = variable_settings(variable)
            for name, value in json_field(record, "settings", dict).items():
                _check_name(name, name in known or (name[0] != "_" and not hasattr(variable, name)))
                setattr(variable, name, self.value(value))
        elif "generator" in record:
            made += _generator(record)
        elif "chain" in record or "calls" in record:
            self._model(record, made)
        elif "trainable" in record:
            made += _as_built(record)
        else:
            made.append(thing := made_from(record["config"], {}) if "config" in record else _empty(record))
            if "assets" in record:
                self._load_assets(thing, json_field(record, "assets", dict))
            if "attributes" in record:
                self._fill(thing, record)

    def _variable(self, record: Json) -> Any:
        arguments = {key: record["variable"][key] for key in _VARIABLE_ARGUMENTS}
        path, shape = json_field(record["variable"], "path", str), json_field(record, "shape", list)
        if record["value"] is not None:
            value = self._tensors.value_of(record["value"], {})
            return replace(value, arguments=arguments | {"path": path}).to_variable()
        variable = make_unallocated(lambda: keras.Variable("zeros", shape, record["dtype"], **arguments))[0]
        set_path(variable, path)
        return placeholder_for(variable)

    def _model(self, record: Json, made: list[Any]) -> None:
        """Keras' own constructor wires it, and then it gets its class."""
        stock, cls = keras.Sequential if "chain" in record else Functional, safe_class(record["class"])
        made.append(model := stock.__new__(stock))
        if "chain" in record:
            make_unallocated(lambda: stock.__init__(model, list(map(self._layer, record["chain"]))))
        else:
            for operation, args, kwargs, numbers in record["calls"]:
                layer, arguments = self._layer(operation), (self.value(args), self.value(kwargs))
                tensors = keras.tree.flatten(_outputs_of(layer, *arguments))
                self._symbolic.update(zip(numbers, tensors, strict=True))
            stock.__init__(model, *self.value(record["ends"]))
        if not issubclass(cls, keras.Model):
            raise damaged(f'a "{cls.__name__}" is no model')
        if not is_stock(cls):
            make_functional(cls)
            object.__setattr__(model, "__class__", cls)
        self._fill(model, record)

    def _layer(self, written: Any) -> Any:
        if type(layer := self.value(written)) is Reference:
            self.outside[id(resolved := self._resolve(layer))] = layer
            return resolved
        return typed(layer, keras.Operation, "layer")

    def _attributes(self, cls: type, record: Json, *, of_model: bool = False) -> dict[str, Any]:
        attributes = json_field(record, "attributes", dict)
        for name in attributes:
            is_free = not is_kept_by_keras(cls, name) or (of_model and is_about_methods(name))
            _check_name(name, is_free and can_be_set(cls, name))
        return {name: self.value(value) for name, value in attributes.items()}

    def _fill(self, thing: Any, record: Json) -> None:
        attributes = self._attributes(type(thing), record)
        if not isinstance(thing, keras.Layer | keras.Metric):
            return put_attributes(thing, attributes)
        tracker_of(thing).unlock()
        base = keras.Layer if isinstance(thing, keras.Layer) else keras.Metric
        for name, value in attributes.items():
            base.__setattr__(thing, name, value)  # So that the backend knows of its sublayers.
        return self._track(thing, record)

    def _track(self, thing: Any, record: Json) -> None:
        """Gives it its weights, sublayers, metrics and seed generators, in the order that they had."""
        tracker, stores = tracker_of(thing), tracked_parts(thing)
        for kind, written in json_field(record, "tracked", dict).items():
            parts = self.value(typed(written, list, kind))
            if not isinstance(thing, keras.Sequential | Functional):
                list.clear(stores[kind])
                tracker.stored_ids[kind].clear()
            for part in parts:
                if not tracker.is_in_store(kind, part) and not (self.outside and type(part) is Reference):
                    tracker.add_to_store(kind, part)
            _sort_like(stores[kind], parts)
        if json_field(record, "locked", bool):
            tracker.lock("A layer that is built takes no new weights or sublayers.")

    def _load_assets(self, layer: Any, files: Mapping[str, Any]) -> None:
        if not has_assets(layer) or not all(map(stays_inside, files)):
            raise damaged('the "assets" of a layer are not those that it saves')
        with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
            for name, content in files.items():
                (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.value(content))
            layer.load_assets(folder)


def _check_name(name: str, is_allowed: bool) -> None:
    if not is_allowed:
        raise damaged(f'the attribute "{name:.40}" would take the place of a method, or of something of Keras\' own')


def _sort_like(store: list[Any], parts: list[Any]) -> None:
    places = {id(part): place for place, part in enumerate(parts)}
    list.sort(store, key=lambda part: places.get(id(part), -1))


def _outputs_of(layer: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(layer, keras.layers.InputLayer):
        return layer.output
    return make_unallocated(lambda: layer(*args, **kwargs))[0]


def _generator(record: Json) -> list[Any]:
    def make() -> Any:
        return keras.random.SeedGenerator(record["generator"], name=json_field(record, "name", str))

    if record["state"] is None:
        generator = make_unallocated(make)[0]
    else:
        generator = make()
        generator.state.assign(np.array(record["state"]).astype(generator.state.dtype))
    return [generator, generator.state]


def _as_built(record: Json) -> list[Any]:
    """A layer that is all in its config, and then its sublayers and variables."""
    layer = made_from(record["config"], {})
    check_cost(record["config"], leaves(record["build_config"], int))
    build_unallocated(layer, record["build_config"])
    paths, flags = trainable_flags(layer), [typed(flag, bool, "trainable") for flag in record["trainable"]]
    if len(paths) != len(flags):
        raise EditError(f'"{layer.name}" has other weights or sublayers than were saved. Its class must be as it was.')
    set_flags(layer, dict(zip(paths, flags, strict=True)))
    return list(parts_of(layer).values())


def _empty(record: Json) -> Any:
    """An object of the record's class that holds only what Keras gives each of its kind."""
    cls = PLAIN_CLASSES[name] if isinstance(name := record["class"], str) else safe_class(name)
    if cls in PLAIN_CLASSES.values():
        return cls()
    base = next((each for each in (keras.Model, keras.Layer, keras.Metric) if issubclass(cls, each)), None)
    thing = keras.Layer.__new__(cls) if issubclass(cls, keras.Layer) else object.__new__(cls)
    if base:
        base.__init__(thing, name="empty")
    return thing
