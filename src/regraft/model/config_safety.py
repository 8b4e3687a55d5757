"""Vetting a config before Keras' deserializer sees it, so that no code from it is ever run.

Each class and function that it names must be one that the user has supplied, or a part of a model from Keras or
KerasHub.
"""

import types
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import keras

from regraft.errors import EditError, suggest
from regraft.graph.model_config import HEADER_KEYS
from regraft.graph.structure import Json, Node
from regraft.model.config_names import (
    NO_MODULE,
    find_stock,
    in_keras,
    is_model_part,
    lambda_key,
    live_objects,
    public_name,
)
from regraft.model.hub_names import HUB_PREFIXES, find_in_hub, named_file, only_computes
from regraft.model.internals import scoped_objects

LambdaKeys = dict[str, tuple["_ConfigPlace", object]]
"""For each key of `custom_objects` that has served a lambda: where that was, and its bytecode."""

_DATA = ("__keras_tensor__", "__tensor__", "__numpy__", "__bytes__", "__ellipsis__", "__slice__", "__tuple__")
_NESTS = (dict, list, tuple)
# Keras 2 says beside each of a Lambda's functions what kind it is, and from which module.
_KERAS_2_LAMBDA = {
    "function": ("function_type", "module"),
    "output_shape": ("output_shape_type", "output_shape_module"),
    "mask": ("mask_type", "mask_module"),
}


def safe_config(config: Any, custom_objects: Mapping[str, Any] | None) -> tuple[Any, dict[str, Any]]:
    """A copy of a serialized nest that is safe to deserialize, and the custom objects to do that with.

    The objects also serve as `Node.objects`. Objects in Keras' custom object scope or registry count as supplied.

    Raises:
        EditError: If the config holds bytecode, or names anything else.
    """
    vetter = _ConfigVetter(custom_objects or {}, {})
    safe = vetter.vet(config, _ConfigPlace())
    # The rest may be named in plain text, as in `"activation": "mine"`. Keras would also take a layer's name for one.
    rest = {key: each for key, each in (custom_objects or {}).items() if key not in vetter.claims}
    return safe, rest | vetter.objects


def safe_node(node: Node, path: str, claims: LambdaKeys) -> Node:
    """The node with a safe spec and the objects that it needs, so that it no longer depends on its name or a scope."""
    vetter = _ConfigVetter(node.objects, claims)
    named = {**node.spec, "name": node.name}
    spec = vetter.vet(named, _ConfigPlace(path.rpartition("/")[0], ("layers",)))
    del spec["name"]
    return replace(node, spec=spec, objects={**node.objects, **vetter.objects})


def find_class(entry: Mapping[str, Any]) -> Any | None:
    """The class that an entry names, if the user has supplied it or it is KerasHub's."""
    return _ConfigVetter({}, {}).supplied_class(entry)[1]


def safe_class(header: Mapping[str, Any]) -> Any:
    """The class that a config's `module`, `class_name` and `registered_name` stand for, if a config may name it."""
    entry, objects = safe_config({**{key: header[key] for key in HEADER_KEYS}, "config": {}}, None)
    found = objects.get(entry["registered_name"]) or find_stock(entry["module"], entry["class_name"], function=False)
    if not isinstance(found, type):
        raise EditError(f'"{header["class_name"]}" must be a class, but it is {found!r}.')
    return found


class _ConfigPlace(NamedTuple):
    """Where a part of a config is: the words for it in an error, and its key in `custom_objects`.

    `layer` is a path, and empty outside a layer. `keys` lead from there to the part.
    """

    layer: str = ""
    keys: tuple[str, ...] = ()

    def at(self, key: object) -> "_ConfigPlace":
        return _ConfigPlace(self.layer, (*self.keys, str(key)))

    def inside(self, name: str) -> "_ConfigPlace":
        return _ConfigPlace(f"{self.layer}/{name}" if self.layer else name)

    @property
    def key(self) -> str:
        """A Lambda's function goes by the layer's name alone."""
        keys = () if self.layer and self.keys == ("function",) else self.keys
        return ".".join(filter(None, (self.layer, *keys))) or "lambda"

    @property
    def short_key(self) -> str:
        """Without the models that the layer is nested in."""
        return _ConfigPlace(self.layer.rpartition("/")[2], self.keys).key

    @property
    def label(self) -> str:
        return f'"{self.layer or ".".join(self.keys)}"' if self.layer or self.keys else "the config"


class _ConfigVetter:
    """Rewrites each entry so that Keras finds exactly what was allowed, and collects the `objects` for that."""

    def __init__(self, given: Mapping[str, Any], claims: LambdaKeys) -> None:
        registered = keras.saving.get_custom_objects().items()
        registry = {key: each for key, each in registered if not key.startswith(HUB_PREFIXES)}
        self._supplied = ChainMap[str, Any](dict(given), dict(scoped_objects()), registry)
        self.claims = claims
        self.objects: dict[str, Any] = {}

    def vet(self, nest: Any, place: _ConfigPlace) -> Any:
        try:
            return self._walk(nest, place)
        except RecursionError:
            raise EditError("the config is nested too deeply.") from None

    def _walk(self, nest: Any, place: _ConfigPlace) -> Any:
        if isinstance(nest, dict):
            # Keras makes something of an entry that lacks its "config", too.
            if "class_name" in nest and ("config" in nest or "module" in nest or nest["class_name"] == "function"):
                return self._entry(nest, place)
            return {key: self._walk(each, place.at(key)) if _may_name(each) else each for key, each in nest.items()}
        if isinstance(nest, list | tuple):
            items = [
                self._walk(each, place.at(index) if len(nest) > 1 else place) if _may_name(each) else each
                for index, each in enumerate(nest)
            ]
            return items if isinstance(nest, list) else tuple(items)
        if _may_name(nest) and nest not in self._supplied and isinstance(find_in_hub(None, nest), type):
            raise EditError(f'{place.label} has the class "{nest}" in the place of a function.', layer=place.layer)
        return nest

    def _entry(self, entry: Json, place: _ConfigPlace) -> Json:
        kind = entry["class_name"]
        if kind == "__lambda__":
            return self._lambda(entry, place)
        if kind == "function":
            return self._function(entry, place)
        if kind in _DATA:  # Keras would look for a kind that it does not know in the module.
            entry = {key: each for key, each in entry.items() if key not in ("module", "registered_name")}
        else:
            entry, place = self._class(entry, place)
        places = {"compile_config": _ConfigPlace()}
        walked = {
            key: self._walk(each, places.get(key, place)) for key, each in entry.items() if key not in HEADER_KEYS
        }
        return entry | walked

    def supplied_class(self, entry: Mapping[str, Any]) -> tuple[str | None, Any | None]:
        """The key of an entry's class and the class, unless it is to be one of Keras' own."""
        name, module = str(entry["class_name"]), entry.get("module", NO_MODULE)
        registered = entry.get("registered_name", name)
        is_keras = is_model_part(find_stock(module, name, function=False)) and not _is_foreign(registered, name)
        if name == "__typespec__":
            return None, None
        if (key := self._supplied_key([registered] if is_keras else [registered, name])) is not None:
            return key, self._supplied[key]
        found = find_in_hub(module, key := str(registered or name))
        return (key, found) if isinstance(found, type) else (None, None)

    def _class(self, entry: Json, place: _ConfigPlace) -> tuple[Json, _ConfigPlace]:
        name, module, settings = str(entry["class_name"]), entry.get("module", NO_MODULE), entry.get("config")
        registered = entry.get("registered_name", name)
        stock = find_stock(module, name, function=False)
        key, supplied = self.supplied_class(entry)
        cls = stock if key is None else supplied
        own = _enter(entry, cls, place)
        if key is not None:
            entry = {**entry, "module": cls.__module__ if only_computes(cls) else None, "registered_name": key}
            self.objects |= {key: cls, **({keras.saving.get_registered_name(cls): cls} if _is_named(cls) else {})}
        elif not (isinstance(stock, type) and is_model_part(stock)) or _is_foreign(registered, name):
            raise _refusal(own, str(registered or name), module, stock, "layer type" if not own.keys else "class")
        elif "module" in entry:
            entry = {**entry, **dict(zip(("module", "class_name"), public_name(stock), strict=True))}
            entry["registered_name"] = None
        if isinstance(settings, dict) and isinstance(cls, type):
            if issubclass(cls, keras.layers.Lambda):
                entry = {**entry, "config": _as_keras_3_lambda(settings)}
            if setting := named_file(cls, settings):
                raise EditError(
                    f'{own.label} would read its {setting} from the file "{settings[setting]}", and a config '
                    f"may not name files. Give the {setting} as a list.",
                    layer=own.layer,
                )
        return entry, own

    def _function(self, entry: Json, place: _ConfigPlace) -> Json:
        name, module = str(entry.get("config")), entry.get("module", NO_MODULE)
        if (key := self._supplied_key([name])) is not None:
            return self._refer_to(self._supplied[key], key)
        if isinstance(found := find_in_hub(module, name), types.FunctionType):
            return self._refer_to(found, name)
        stock = find_stock(module, name, function=True)
        if is_model_part(stock) and not isinstance(stock, type):
            module, name = public_name(stock)
            return {"module": module, "class_name": "function", "config": name, "registered_name": name}
        registered = [key for key in self._supplied if key.endswith(f">{name}")]
        if module == "builtins" and len(registered) == 1:  # Old files leave out the package.
            return self._refer_to(self._supplied[registered[0]], registered[0])
        # A function that was given for a lambda is written under its own name, and may be given as before.
        if (function := self._given_for(place, name)) is None:
            raise _refusal(place, name, module, stock, "function")
        return self._refer_to(function)

    def _lambda(self, entry: Json, place: _ConfigPlace) -> Json:
        code = lambda_key(entry) if isinstance(entry.get("config"), dict) and entry["config"] else None
        if code is not None and code in self._supplied:
            return self._refer_to(self._supplied[code], code)
        if (function := self._given_for(place, code)) is None:
            raise EditError(
                f"{place.label} holds a lambda as bytecode, which is never loaded. "
                f'Give the function itself: custom_objects={{"{place.key}": …}}.',
                layer=place.layer,
            )
        return self._refer_to(function)

    def _supplied_key(self, names: list[Any]) -> str | None:
        """What was registered as "package>Name" may be given as "Name"."""
        texts = [name for name in names if isinstance(name, str)]
        for name in (*texts, *(text.rpartition(">")[2] for text in texts)):
            if name in self._supplied:
                return name
        return None

    def _given_for(self, place: _ConfigPlace, code: str | None) -> Any | None:
        key = next((key for key in (place.key, place.short_key) if key in self._supplied), None)
        if key is None:
            return None
        function = self._supplied[key]
        if isinstance(function, type) or not callable(function):
            raise EditError(
                f'{place.label} needs a function, but custom_objects["{key}"] is {function!r}.', layer=place.layer
            )
        first, its_code = self.claims.setdefault(key, (place, code))
        if first != place and (code is None or code != its_code):
            raise EditError(
                f'{first.label} and {place.label} each hold a function, and "{key}" could mean either. '
                f'Give both: custom_objects={{"{first.key}": …, "{place.key}": …}}.',
                layer=place.layer,
            )
        return function

    def _refer_to(self, function: Any, key: str | None = None) -> Json:
        """An entry that finds the function in `objects`, also when a layer has written it into a config again."""
        names = live_objects([function])
        if any(self.objects.get(name, function) is not function for name in names) and _is_named(function):
            function = _renamed(function, f"{function.__name__}_{len(self.objects)}")  # Two from one factory.
            names, key = live_objects([function]), None
        key = key or next(iter(names), "")
        if not key or self.objects.get(key, function) is not function:
            key = f"<function {len(self.objects)}>"
        self.objects = {**names, **self.objects, key: function}
        return {"module": "builtins", "class_name": "function", "config": key, "registered_name": key}


def _may_name(part: Any) -> bool:
    """Keras looks plain text up in its registry, where it expects a function."""
    return isinstance(part, _NESTS) or (isinstance(part, str) and part.startswith(HUB_PREFIXES))


def _enter(entry: Json, cls: Any, place: _ConfigPlace) -> _ConfigPlace:
    """The place of an entry's settings. The outermost model is no part of a path."""
    settings = entry.get("config")
    settings = settings if isinstance(settings, dict) else {}
    name = settings.get("name", entry.get("name"))
    if place == _ConfigPlace() and "layers" in settings:
        return place
    is_layer = issubclass(cls, keras.Operation) if isinstance(cls, type) else place.keys[:1] in ((), ("layers",))
    return place.inside(name) if is_layer and isinstance(name, str) else place


def _is_foreign(registered: object, name: str) -> bool:
    """Whether it is the user's registered class, whatever its name and module."""
    return isinstance(registered, str) and ">" in registered and registered != name


def _is_named(thing: Any) -> bool:
    return isinstance(thing, type | types.FunctionType) and thing.__name__ != "<lambda>"


def _renamed(function: Any, name: str) -> Any:
    copy = types.FunctionType(
        function.__code__, function.__globals__, name, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _as_keras_3_lambda(settings: Json) -> Json:
    settings = dict(settings)
    for key, (kind_key, module_key) in _KERAS_2_LAMBDA.items():
        kind, module = settings.pop(kind_key, None), settings.pop(module_key, None)
        if kind == "lambda" or (key == "function" and isinstance(settings.get(key), list | tuple)):
            settings[key] = {"class_name": "__lambda__", "config": {"value": settings.get(key)}}
        elif kind == "function":
            home = "builtins" if in_keras(module) else module
            settings[key] = {"module": home, "class_name": "function", "config": settings.get(key)}
    return settings


def _refusal(place: _ConfigPlace, name: str, module: object, stock: Any, kind: str) -> EditError:
    remedy = f'custom_objects={{"{name}": …}}'
    if stock is not None and ">" not in name:
        return EditError(
            f'{place.label} names Keras\' "{name}", which is not a plain part of a model and could read files or run '
            f"code. If you trust the source, give it yourself: {remedy}.",
            layer=place.layer,
        )
    known = [each for each in dir(keras.layers) if each[0].isupper()]
    hint = f" {suggest(name, known)}" if kind == "layer type" and (in_keras(module) or module == NO_MODULE) else ""
    foreign = module and not in_keras(module) and module not in ("builtins", "__main__")
    origin = f' in Keras, and the module "{module}" is never imported' if foreign else ""
    hint = hint if "Did you mean" in hint else ""
    return EditError(
        f'there is no {kind} "{name}"{origin}.{hint} If {place.label} uses one of your own, give it: {remedy}.'
    )
