"""Finding the arguments with which a model's class makes that very model, where its config is its constructor's.

Each guess is tried: the class makes a model with no values, whose outline must be the live one's.
"""

import inspect
import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import deepcopy
from itertools import islice
from typing import Any, NoReturn

import keras

from regraft.errors import EditError, cause_of, some
from regraft.graph.structure import Json, SettingPath, setting_at, with_setting
from regraft.model.class_source import argument_uses
from regraft.model.config_names import live_objects
from regraft.model.config_safety import safe_config
from regraft.model.copying import serialize
from regraft.model.hub_classes import is_hub_class, shared_preprocessor
from regraft.model.internals import Functional, layers_within, own_thread_state, scoped_objects, sublayers
from regraft.model.keras_context import custom_objects, default_policy, own_generators
from regraft.model.layer_attributes import all_attributes, attributes_in
from regraft.model.model_outlines import LayerOutline, ModelOutline, models_in, outline_of_part, outlines_of
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.variables import make_unallocated

Outlines = tuple[ModelOutline, ...]

_MOST_GUESSES, _MOST_KEPT = 60, 16
_COUNTS = re.compile(r"layers|blocks|depth|repeats")
_PLAIN = (bool, int, float, str)
_as_written: ContextVar[bool] = ContextVar("configs as written", default=False)
_found: dict[tuple[type, str, Outlines], Json | str] = {}
"""For the last few models, the arguments to change in the config, or why none will do."""


class NoClassConfig(EditError, NotImplementedError):
    """Keras takes a `NotImplementedError` to mean that there is no config."""

    __module__ = "regraft"


def class_config(model: Any) -> dict[str, Any]:
    """Its `get_config`. Raises `NoClassConfig` unless the class makes this model from it."""
    config = _written(model)
    if _as_written.get():
        return config
    with _apart():
        written = _for_trial(model, _written(model))
        key = (type(model), json.dumps([written, _plain_attributes(model)]), outlines_of(model))
        if (changes := _found.get(key)) is None:
            for oldest in list(_found)[:-_MOST_KEPT]:
                _found.pop(oldest, None)
            changes = _found[key] = _Search(model, key[2]).changes(written)
    if isinstance(changes, str):
        raise _no_config(model, changes)
    return config | deepcopy(changes)


def config_with_parts(model: Any) -> dict[str, Any]:
    """The `get_config` of a model with parts. Raises `NoClassConfig` unless its class makes those parts from it."""
    if _as_written.get():
        return dict(type(model).get_config(model))
    refusal = f"The {type(model).__name__} would not come back from its config, which must hold each edited part:"
    try:
        with _apart():
            made = _from_config(model, serialize(type(model).get_config(model)))
            make_unallocated(lambda: made.build_from_config(model.get_build_config() or {}))
            ours, theirs = (list(map(outline_of_part, sublayers(each))) for each in (model, made))
    except Exception as error:
        if out_of_memory_in(error):
            raise
        lacks_one = type(model).get_config is keras.Model.get_config
        raise NoClassConfig(f"{refusal} {'it has no get_config().' if lacks_one else cause_of(error)}") from error
    if odd := [part.name for part, outline in zip(sublayers(model), ours, strict=True) if outline not in theirs]:
        raise NoClassConfig(f"{refusal} it would not make {some(odd)}.")
    if len(made.weights) != len(model.weights):
        raise NoClassConfig(f"{refusal} it would make other weights, or share other ones between the parts.")
    return dict(type(model).get_config(model))


def refuse_a_config(model: Any) -> NoReturn:
    """The `get_config` of a subclassed model, whose class makes no graph to compare."""
    raise NoClassConfig(
        f"The config of a {type(model).__name__} is the arguments of its constructor, which would build it as it was "
        "before any edit. Use editor.save or editor.export, or save its weights alone."
    )


def _no_config(model: Any, reason: str) -> NoClassConfig:
    return NoClassConfig(
        f'The config of "{model.name}" ({type(model).__name__}) is the arguments of its constructor, and none would '
        f"build it as it is: {reason} Use editor.export or its own save, which write a .keras file of its layers."
    )


def outlines_by_class(model: Any) -> Outlines:
    """Of the model that its class makes from its attributes as they are. Empty if it makes none."""
    try:
        with _apart(), configs_as_written():
            config = _for_trial(model, model.get_config())
            return outlines_of(_constructed(model, config | _kept_arguments(model, config)))
    except Exception as error:
        if out_of_memory_in(error):
            raise
        return ()


@contextmanager
def configs_as_written() -> Iterator[None]:
    """A scope in which a built model's `get_config` is that of its class, right or not."""
    token = _as_written.set(True)
    try:
        yield
    finally:
        _as_written.reset(token)


@contextmanager
def _apart() -> Iterator[None]:
    """While it saves, Keras notes each object that it has written. A trial uses up no names or random numbers."""
    objects = scoped_objects()
    with own_thread_state(), own_generators(), custom_objects(objects), warnings.catch_warnings(action="ignore"):
        yield


def _written(model: Any) -> dict[str, Any]:
    try:
        return dict(type(model).get_config(model))
    except NoClassConfig:
        raise
    except Exception as error:
        raise _no_config(model, f"its get_config() fails. {cause_of(error)}") from error


def _for_trial(model: Any, config: Mapping[str, Any]) -> Json:
    """As a file holds it. A preprocessor plays no part in the graph."""
    has_preprocessor = "preprocessor" in config and shared_preprocessor(model) is not None
    return dict(serialize({**config, **({"preprocessor": None} if has_preprocessor else {})}))


def _kept_arguments(model: Any, config: Json) -> Json:
    """Those that its attributes hold, and that the config lacks or has as they first were."""
    kept, parameters = _plain_attributes(model), inspect.signature(type(model).__init__).parameters
    return {
        name: kept[name]
        for name, parameter in parameters.items()
        if name in kept and kept[name] != config.get(name, parameter.default)
    }


def _plain_attributes(model: Any) -> Json:
    return {name: each for name, each in attributes_in(model).items() if name[0] != "_" and type(each) in _PLAIN}


def _constructed(model: Any, config: Json) -> Any:
    if not isinstance(made := _from_config(model, config), Functional):
        raise TypeError("It makes a model with no graph.")
    return made


def _from_config(model: Any, config: Json) -> Any:
    cls, parts = type(model), layers_within(model)
    safe, objects = safe_config(config, live_objects([*parts, *(v for p in parts for v in all_attributes(p).values())]))
    if is_hub_class(cls) and hasattr(cls, "preprocessor"):  # An optimizer cannot be made with no values.
        safe["compile"] = False
    with custom_objects(objects), default_policy(model.dtype_policy):
        return make_unallocated(lambda: cls.from_config(json.loads(json.dumps(safe))))[0]


class _Search:
    """Goes from the config as it is written, one argument at a time, to whatever brings the layers closest."""

    def __init__(self, model: Any, wanted: Outlines) -> None:
        self._model, self._wanted = model, wanted
        self._layers = Counter(_layers_in(wanted))

    def changes(self, written: Json) -> Json | str:
        config, left = written | _kept_arguments(self._model, written), _MOST_GUESSES
        # What an attribute holds may be no argument any more, so the config as it is comes first.
        for start in (written, config) if config != written else (written,):
            try:
                made = _constructed(self._model, start)
            except Exception as error:
                if out_of_memory_in(error):
                    raise
                if start is written and config != written:
                    continue
                return f"it cannot be made from that config. {cause_of(error)}"
            if (outlines := outlines_of(made)) == self._wanted:
                config = start
                break
        while outlines != self._wanted and self._distance(outlines):
            best = self._distance(outlines), config, made, outlines
            for guess in islice(self._guesses(config, outlines), left):
                left -= 1
                with suppress(Exception):  # The constructor refuses it.
                    theirs = outlines_of(other := _constructed(self._model, guess))
                    if theirs == self._wanted or self._distance(theirs) < best[0]:
                        best = self._distance(theirs), guess, other, theirs
                    if theirs == self._wanted:
                        break
            if best[1] is config:
                break
            _, config, made, outlines = best
        if outlines != self._wanted:
            return self._difference(outlines)
        if not is_hub_class(type(self._model)):
            ours, given = _plain_attributes(self._model), _plain_attributes(made)
            if lacking := [name for name in ours if name not in config and ours[name] != given.get(name)]:
                return f"its get_config() lacks {some(lacking)}."
        return {name: value for name, value in config.items() if name not in written or value != written[name]}

    def _distance(self, outlines: Outlines) -> int:
        theirs = Counter(_layers_in(outlines))
        return ((theirs - self._layers) + (self._layers - theirs)).total()

    def _guesses(self, config: Json, outlines: Outlines) -> Iterator[Json]:
        theirs, values = Counter(_layers_in(outlines)), dict(_values_in(config))
        if step := (self._layers.total() > theirs.total()) - (self._layers.total() < theirs.total()):
            counts = argument_uses(self._model.__class__).counts
            for path, value in values.items():
                if type(value) is int and (path[0] in counts or _COUNTS.search(str(path[0]))):
                    yield from _with_count(config, path, value + step)
            return
        for old, new in _other_settings(theirs - self._layers, self._layers - theirs):
            paths = [path for path, value in values.items() if type(value) is type(old) and value == old]
            for name in dict.fromkeys(path[0] for path in paths):
                together, guess = [path for path in paths if path[0] == name], config
                for path in together:
                    guess = with_setting(guess, path, new)
                yield guess
                yield from (with_setting(config, path, new) for path in together if len(together) > 1)

    def _difference(self, outlines: Outlines) -> str:
        theirs = Counter(_layers_in(outlines))
        layers = (each for model in models_in(self._model) for each in model.operations)
        names = (each.name for each in layers if not isinstance(each, Functional))
        pairs = zip(names, _layers_in(self._wanted), strict=True)
        if odd := [name for name, each in pairs if not theirs[each]]:
            return f"it would not make {some(odd, 3)}."
        return "it would make other layers, or connect them in another way."


def _layers_in(outlines: Outlines) -> list[LayerOutline]:
    return [layer for outline in outlines for layer in outline.layers]


def _values_in(nest: Any, path: SettingPath = ()) -> Iterator[tuple[SettingPath, Any]]:
    """Those of the arguments, also within lists."""
    if isinstance(nest, list) or not path:
        for key, value in enumerate(nest) if path else nest.items():
            yield from _values_in(value, (*path, key)) if key != "name" else ()
    elif not isinstance(nest, dict):
        yield path, nest


def _other_settings(made: Counter[LayerOutline], wanted: Counter[LayerOutline]) -> list[tuple[Any, Any]]:
    """Each value of a layer that the class makes, with the one that a live layer of that class has instead."""
    found: list[tuple[Any, Any]] = []
    for layer in made:
        then = json.loads(layer.settings)
        for now in (json.loads(each.settings) for each in wanted if each.class_name == layer.class_name):
            for key, value in then.items():
                if value != now.get(key, value) and (value, now[key]) not in found:
                    found.append((value, now[key]))
    return found


def _with_count(config: Json, path: SettingPath, count: int) -> Iterator[Json]:
    """Lists that have an entry for each block lose one, or repeat one, at each place in turn."""
    was, guess = setting_at(config, path), with_setting(config, path, count)
    places = ((name, *path[1:]) for name in config)
    lists = {at: each for at in places if isinstance(each := setting_at(config, at), list) and len(each) == was}
    for place in range(was) if lists else ():
        other = guess
        for at, each in lists.items():
            other = with_setting(other, at, each[: place + (count > was)] + each[place + (count < was) :])
        yield other
    yield guess
