"""Keras' settings as they were when an editor opened. Keras keeps them per thread, and edits come from any thread."""

import copy
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras

from regraft.graph.names import looks_automatic
from regraft.keras_bridge.placement import Placement
from regraft.keras_bridge.privates import global_state
from regraft.keras_bridge.randomness import following_generator, own_generators
from regraft.keras_bridge.symbols import operation_of
from regraft.keras_bridge.workers import has_several_workers


class Context:
    def __init__(self, model: Any, objects: Mapping[str, Any] | None, seed: int | None, policy: Any = None) -> None:
        """`policy` is the dtype policy where there is no model, and by default the present one."""
        self._objects = {**scoped_objects(), **(objects or {})}
        self._policy = (policy or keras.config.dtype_policy()) if model is None else model.dtype_policy
        self._name_counts = dict(_name_counts())
        self.seed = seed
        self._random = None if seed is None else random.Random(seed)
        self.placement = Placement.of(model)
        self.device, self.strategy = self.placement.device, self.placement.strategy
        self.has_several_workers = has_several_workers(self.strategy)

    def twin(self) -> "Context":
        """One with a generator of its own, which goes on from the same state."""
        twin = copy.copy(self)
        twin._random = copy.copy(self._random)
        return twin

    @property
    def draws(self) -> Any:
        """The state of the editor's own generator, or None if it has no seed."""
        return None if self._random is None else self._random.getstate()

    @draws.setter
    def draws(self, state: Any) -> None:
        if self._random is not None and state is not None:
            self._random.setstate(state)

    def active(self) -> AbstractContextManager[None]:
        """Operations run, and new variables land, on the model's device or under its strategy."""
        return self._within(self.placement.entered())

    def local(self) -> AbstractContextManager[None]:
        """As `active`, but under no strategy. For looks and copies, which one worker may take without the others."""
        return self._within(self.placement.local())

    @contextmanager
    def _within(self, place: AbstractContextManager[None]) -> Iterator[None]:
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(self._policy)
        try:
            with custom_objects(self._objects), place:
                yield
        finally:
            keras.config.set_dtype_policy(policy)

    def seeded(self) -> AbstractContextManager[None]:
        """Layers made in here follow the editor's seed. Keras seeds its initializers from Python's generator."""
        return own_generators((self._random or following_generator()).getrandbits(64))

    @contextmanager
    def training(self, batch: int) -> Iterator[None]:
        """For one step. On PyTorch, a Dropout with no seed draws from PyTorch's generator, and not from its own."""
        if self.seed is None or keras.backend.backend() != "torch":
            yield
            return
        torch = sys.modules["torch"]
        kind, _, index = self.device.partition(":")
        generator = torch.cuda.default_generators[int(index)] if kind == "gpu" else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(hash((self.seed, batch)) % 2**63)
        try:
            yield
        finally:
            generator.set_state(state)

    @contextmanager
    def trying_out(self) -> Iterator[None]:
        """For objects that are made only to be looked at. They use up no random numbers and no automatic names."""
        counts, policy = _name_counts(), keras.config.dtype_policy()
        _set_name_counts(None)
        keras.config.set_dtype_policy("float32")
        try:
            with own_generators(), custom_objects(self._objects), self.placement.local():
                yield
        finally:
            keras.config.set_dtype_policy(policy)
            _set_name_counts(counts or None)

    @property
    def is_float32(self) -> bool:
        """Whether a layer that is given no dtype is float32, here and where the editor opened."""
        return bool(self._policy.name == keras.config.dtype_policy().name == "float32")

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back whatever is drawn from now on, so that the same is drawn again."""
        generator = self._random or following_generator()
        return partial(generator.setstate, generator.getstate())

    def named_by_keras(self, layer: Any) -> bool:
        """Whether Keras has handed out this layer's name since the editor opened, so the user did not choose it."""
        if isinstance(layer, keras.KerasTensor):
            layer = operation_of(layer)
        if not looks_automatic(layer.name, type(layer).__name__):
            return False
        stem, _, number = layer.name.rpartition("_")
        stem, index = (stem, int(number)) if number.isdigit() else (layer.name, 0)
        count, at_opening = _name_counts().get(stem, 0), self._name_counts.get(stem, 0)
        return (at_opening if at_opening <= count else 0) <= index < count


def custom_objects(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Adds to the custom objects in scope. Keras' own scope replaces them."""
    scope: AbstractContextManager[Any] = keras.saving.custom_object_scope({**scoped_objects(), **objects})
    return scope


def scoped_objects() -> Mapping[str, Any]:
    return global_state.get_global_attribute("custom_objects_scope_dict") or {}


def _name_counts() -> Mapping[str, int]:
    return (global_state.get_global_attribute("object_name_uids")) or {}


def _set_name_counts(counts: Mapping[str, int] | None) -> None:
    global_state.set_global_attribute("object_name_uids", counts)
