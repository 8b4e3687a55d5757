"""Keras' settings as they were when an editor opened. Keras keeps them per thread, and edits come from any thread."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
from keras.src.backend.common import global_state

from regraft.graph.names import looks_automatic
from regraft.keras_bridge.variables import device_of, on_device


class Context:
    def __init__(self, model: Any, objects: Mapping[str, Any] | None, seed: int | None) -> None:
        self._objects = {**_scoped_objects(), **(objects or {})}
        self._policy = keras.config.dtype_policy() if model is None else model.dtype_policy
        self._name_counts = dict(_name_counts())
        self._random = None if seed is None else random.Random(seed)
        variables = () if model is None else model.variables
        self.device = device_of(variables[0] if variables else keras.Variable(0.0))

    @contextmanager
    def active(self) -> Iterator[None]:
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self._policy)
        try:
            with custom_objects(self._objects):
                yield
        finally:
            keras.config.set_dtype_policy(policy)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        """New variables land on the model's device."""
        with self.active(), on_device(self.device):
            yield

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Layers made in here follow the editor's seed. Keras seeds its initializers from Python's generator."""
        if self._random is None:
            yield
            return
        state = random.getstate()
        random.seed(self._random.getrandbits(64))
        try:
            yield
        finally:
            random.setstate(state)

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back whatever is drawn from now on, so that the same is drawn again."""
        generator = self._random or random
        return partial(generator.setstate, generator.getstate())

    def named_by_keras(self, layer: Any) -> bool:
        """Whether Keras has handed out this layer's name since the editor opened, so the user did not choose it."""
        if isinstance(layer, keras.KerasTensor):
            layer = layer._keras_history[0]
        if not looks_automatic(layer.name, type(layer).__name__):
            return False
        stem, _, number = layer.name.rpartition("_")
        stem, index = (stem, int(number)) if number.isdigit() else (layer.name, 0)
        count, at_opening = _name_counts().get(stem, 0), self._name_counts.get(stem, 0)
        return (at_opening if at_opening <= count else 0) <= index < count


def custom_objects(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Adds to the custom objects in scope. Keras' own scope replaces them."""
    scope: AbstractContextManager[Any] = keras.saving.custom_object_scope({**_scoped_objects(), **objects})
    return scope


def _scoped_objects() -> Mapping[str, Any]:
    return global_state.get_global_attribute("custom_objects_scope_dict") or {}


def _name_counts() -> Mapping[str, int]:
    return global_state.get_global_attribute("object_name_uids") or {}
