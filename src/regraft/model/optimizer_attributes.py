"""The optimizers that a model and its parts hold as attributes. They belong to its training, and not to its graph."""

import dis
import functools
import inspect
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from regraft.backend import backend
from regraft.graph.nests import substitute
from regraft.model.class_source import code_within
from regraft.model.config_names import is_stock
from regraft.model.internals import holds_optimizers, without_updates

MAIN = "optimizer"
"""The attribute that Keras' `compile` sets."""


def optimizers_in(model: Any) -> dict[str, Any]:
    """By the path of each attribute, such as `"d_optimizer"` or `"actor.optimizer"`.

    What a part was compiled with counts only if the model's class uses it. A distiller leaves its teacher's alone.
    """
    of_parts = any(owner != "self" for owner, name in _attributes_read(model.__class__) if name == MAIN)
    return {
        prefix + name: value
        for prefix, part in _holders_in(model).items()
        for name, value in vars(part).items()
        if holds_optimizers(value) and not name.startswith(backend.own_prefixes)
        if name != MAIN or part is model or of_parts or not isinstance(part, keras.Model)
    }


def put_optimizers(model: Any, optimizers: Mapping[str, Any]) -> None:
    """The reverse of `optimizers_in`. Those of a part that has been removed are left out."""
    parts = _holders_in(model)
    for path, value in optimizers.items():
        if (prefix := path[: path.rfind(".") + 1]) in parts:
            setattr(parts[prefix], path.removeprefix(prefix), value)


def put_inert_optimizers(model: Any, optimizers: Mapping[str, Any]) -> None:
    """In the places of these, optimizers that update nothing: for a training step that is run only for its losses."""
    put_optimizers(model, substitute(dict(optimizers), lambda part: isinstance(part, keras.Optimizer), without_updates))


def steps_with_main(model: Any) -> bool:
    """Whether its training step may use `model.optimizer`, which `compile` makes even if it is given none."""
    if "train_step" in vars(model):
        return True
    read = _attributes_read(model.__class__)
    return _has_keras_step(model) or ("self", MAIN) in read or any(name == "train_step" for _, name in read)


def _has_keras_step(model: Any) -> bool:
    return getattr(model.train_step, "__func__", None) is keras.Model.train_step


def _holders_in(model: Any) -> dict[str, Any]:
    """The model and its parts, at any depth, each by what the paths of its attributes begin with.

    Keras' own step uses the optimizer of no layer, and a large model has many to look through.
    """
    kind = keras.Model if _has_keras_step(model) else keras.Layer
    found, seen = [("", model)], {id(model)}
    for prefix, holder in found:
        for name, value in _items_of(holder):
            if isinstance(value, (kind, list, tuple, dict)) and id(value) not in seen:
                seen.add(id(value))
                found.append((f"{prefix}{name}.", value))
    return {prefix: each for prefix, each in found if isinstance(each, kind)}


def _items_of(holder: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, keras.Layer):
        attributes = {**vars(holder), **vars(holder).get(backend.sublayers_attribute, {})}
        return ((name, value) for name, value in attributes.items() if name[0] != "_")
    items = holder.items() if isinstance(holder, dict) else enumerate(holder)
    return itertools.takewhile(lambda item: not isinstance(item[1], str | int | float), items)  # Such as a vocabulary.


@functools.lru_cache(maxsize=64)
def _attributes_read(cls: Any) -> frozenset[tuple[str, str]]:
    """In the methods that Keras did not write: the name before each dot, and the name after it."""
    methods = (
        each
        for base in cls.__mro__
        if not is_stock(base) and base not in keras.Model.__mro__
        for each in vars(base).values()
        if callable(each)
    )
    codes = [each.__code__ for each in map(inspect.unwrap, methods) if isinstance(each, types.FunctionType)]
    found = set()
    for code in itertools.chain.from_iterable(map(code_within, codes)):
        for before, read in itertools.pairwise(dis.get_instructions(code)):
            if read.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                # Python 3.13 loads two locals with one instruction.
                owner = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
                found.add((str(owner), read.argval))
    return frozenset(found)
