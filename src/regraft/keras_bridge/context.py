"""Keras' settings as they were when an editor opened. Keras keeps them per thread, and edits come from any thread."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras

from regraft.backend import backend
from regraft.backend.strategies import has_several_workers
from regraft.graph.names import looks_automatic
from regraft.keras_bridge.internals import name_counts, operation_of, own_name_counts, scoped_objects
from regraft.keras_bridge.placement import Placement
from regraft.keras_bridge.randomness import following_generator, own_generators


class Context:
    def __init__(self, model: Any, objects: Mapping[str, Any] | None, seed: int | None, policy: Any = None) -> None:
        """`policy` is the dtype policy where there is no model, and by default the present one."""
        self._objects = {**scoped_objects(), **(objects or {})}
        self._policy = (policy or keras.config.dtype_policy()) if model is None else model.dtype_policy
        self._name_counts = dict(name_counts())
        self.seed = seed
        self._random = None if seed is None else random.Random(seed)
        self.placement = Placement.of(model)
        self.device, self.strategy = self.placement.device, self.placement.strategy
        self.has_several_workers = has_several_workers(self.strategy)

    def forked(self) -> "Context":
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

    def training(self, batch: int) -> AbstractContextManager[None]:
        """For one step. On PyTorch, a Dropout with no seed draws from PyTorch's generator, and not from its own."""
        return nullcontext() if self.seed is None else backend.seeded(self.device, hash((self.seed, batch)) % 2**63)

    @contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """For objects that are made only to be looked at. They use up no random numbers and no automatic names."""
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy("float32")
        try:
            with own_name_counts(), own_generators(), custom_objects(self._objects), self.placement.local():
                yield
        finally:
            keras.config.set_dtype_policy(policy)

    @property
    def is_float32(self) -> bool:
        """Whether a layer that is given no dtype is float32, here and where the editor opened."""
        return bool(self._policy.name == keras.config.dtype_policy().name == "float32")

    def draws_restorer(self) -> Callable[[], None]:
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
        count, at_opening = name_counts().get(stem, 0), self._name_counts.get(stem, 0)
        return (at_opening if at_opening <= count else 0) <= index < count


def custom_objects(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Adds to the custom objects in scope. Keras' own scope replaces them."""
    scope: AbstractContextManager[Any] = keras.saving.custom_object_scope({**scoped_objects(), **objects})
    return scope
