"""The device, random generators and Keras settings under which an editor works, on whatever thread."""

import copy
import math
import random
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.backend.strategies import first_device, has_several_workers, strategy_of
from regraft.backend.tf_objects import latest_seeding
from regraft.graph.layer_paths import looks_automatic
from regraft.graph.structure import Node
from regraft.model.internals import (
    has_value,
    name_counts,
    operation_of,
    own_name_counts,
    own_seed_generator,
    own_thread_state,
    scoped_objects,
    strategy_of_model,
)

_lock = threading.RLock()  # Python's generator and NumPy's are one for all threads.
_unseeded = random.Random(0)
_unseeded_from: tuple[object, object] | None = None


@dataclass(frozen=True)
class Placement:
    """Where an editor's variables live: on one device, or on those of a `tf.distribute` strategy.

    Both are scopes that belong to a thread, so they are captured once and entered for each piece of work. With a
    `strategy`, `device` is that of this worker's first replica.
    """

    device: str
    strategy: Any = None

    @staticmethod
    def of(model: Any | None) -> "Placement":
        """Where the model is. With no model, where one would be made now. It allocates nothing."""
        variables = [] if model is None else [each for each in model.variables if has_value(each)]
        strategy = backend.scoped_strategy() if model is None else _strategy_of(model, variables)
        if strategy is not None:
            return Placement(first_device(strategy), strategy)
        # TensorFlow keeps text and some counters on the host, wherever the rest is.
        largest = max(variables, key=lambda each: (each.dtype != "string", math.prod(each.shape)), default=None)
        return Placement(backend.default_device() if largest is None else backend.device_of(largest.value))

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as scopes:
            if backend.scoped_strategy() is not self.strategy:
                scopes.enter_context(backend.outside_strategy())
                scopes.enter_context(self.strategy.scope() if self.strategy else nullcontext())
            scopes.enter_context(backend.on_device(self.device))
            yield

    def local(self) -> AbstractContextManager[None]:
        """The device alone. Making a distributed variable waits for all workers, and making a plain one for none."""
        return Placement(self.device).entered()


def is_in_place(variable: Any) -> bool:
    """Whether a variable is where a new one would be."""
    if (strategy := backend.scoped_strategy()) is not strategy_of(variable):
        return False
    return strategy is not None or backend.device_of(variable.value) == backend.default_device()


def _strategy_of(model: Any, variables: list[Any]) -> Any | None:
    """A model that was put together outside the scope may have layers that were built inside it."""
    return next(filter(None, map(strategy_of, variables)), strategy_of_model(model))


class KerasContext:
    """Keras' settings as they were when an editor opened. Keras keeps them per thread, and edits come from any."""

    def __init__(self, model: Any, objects: Mapping[str, Any] | None, seed: int | None, policy: Any = None) -> None:
        """`policy` is the dtype policy where there is no model, and by default the present one."""
        self.custom_objects = {**scoped_objects(), **(objects or {})}
        self._policy = (policy or keras.config.dtype_policy()) if model is None else model.dtype_policy
        self._name_counts = dict(name_counts())
        self.seed = seed
        self._random = None if seed is None else random.Random(seed)
        backend.allow_threads()
        self.placement = Placement.of(model)
        self.device, self.strategy = self.placement.device, self.placement.strategy
        self.has_several_workers = has_several_workers(self.strategy)

    def forked(self, seed: int | None) -> "KerasContext":
        """A context with a generator of its own, which starts from `seed`, or else goes on from the same state."""
        twin = copy.copy(self)
        twin.seed, twin._random = (self.seed, copy.copy(self._random)) if seed is None else (seed, random.Random(seed))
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
        """As `active`, but under no strategy. For pictures and copies, which one worker may take without the others."""
        return self._within(self.placement.local())

    @contextmanager
    def _within(self, place: AbstractContextManager[None]) -> Iterator[None]:
        with default_policy(self._policy), custom_objects(self.custom_objects), place:
            yield

    def seeded(self) -> AbstractContextManager[None]:
        """Layers made in here follow the editor's seed. Keras seeds its initializers from Python's generator."""
        return own_generators((self._random or _unseeded_generator()).getrandbits(64))

    def training(self, batch: int) -> AbstractContextManager[None]:
        """For one step. On PyTorch, a Dropout with no seed draws from PyTorch's generator, and not from its own."""
        return nullcontext() if self.seed is None else backend.seeded(self.device, hash((self.seed, batch)) % 2**63)

    @contextmanager
    def without_side_effects(self) -> Iterator[None]:
        """For objects that are made only to be looked at. They use up no random numbers and no automatic names."""
        local, objects = self.placement.local(), custom_objects(self.custom_objects)
        with default_policy("float32"), own_name_counts(), own_generators(), objects, local:
            yield

    @property
    def is_float32(self) -> bool:
        """Whether a layer that is given no dtype is float32, here and where the editor opened."""
        return bool(self._policy.name == keras.config.dtype_policy().name == "float32")

    def draws_restorer(self) -> Callable[[], None]:
        """A function that takes back whatever is drawn from now on, so that the same is drawn again."""
        generator = self._random or _unseeded_generator()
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


@contextmanager
def default_policy(policy: Any) -> Iterator[None]:
    """A scope in which a layer that is given no dtype gets this policy."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def custom_objects(objects: Mapping[str, Any]) -> AbstractContextManager[Any]:
    """Adds to the custom objects in scope. Keras' own scope replaces them."""
    scope: AbstractContextManager[Any] = keras.saving.custom_object_scope({**scoped_objects(), **objects})
    return scope


@contextmanager
def own_generators(seed: int | str = "") -> Iterator[None]:
    """For making layers, which draws seeds, and for running the user's code, which may draw anything.

    In here the global generators follow from `seed`: a number alone, or text and the state that Python's was in.
    Afterwards they are as they were. What another thread draws meanwhile comes from these, so none is drawn twice.
    """
    with _lock:
        python, numpy = random.getstate(), np.random.get_state()
        try:
            random.seed(f"{hash(python[1])}{seed}" if isinstance(seed, str) else seed)
            np.random.seed(hash(random.getstate()[1]) % 2**32)
            with own_seed_generator(), backend.generators_kept():
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def own_generators_for(nodes: Iterable[Node]) -> AbstractContextManager[None]:
    """For running these layers. Of Keras' own, only a Dropout that is called with `training=True` draws."""
    draws = (node.objects or any(call.kwargs.get("training") for call in node.calls) for node in nodes)
    return own_generators() if any(draws) else nullcontext()


def _unseeded_generator() -> random.Random:
    """The generator of editors with no seed. It starts anew from Python's whenever that has been used or seeded."""
    global _unseeded_from
    with _lock:
        if _unseeded_from != (now := (state := random.getstate(), latest_seeding())):
            _unseeded_from = now
            _unseeded.seed(hash(state[1]))
    return _unseeded


@contextmanager
def throwaway_objects(context: KerasContext, seed: str = "") -> Iterator[None]:
    """A scope for Keras objects that leave no trace: no automatic name or random number is used up, nothing warns.

    The editor's dtype policy and custom objects hold, and Keras' default seeds follow from `seed`.
    """
    filters: Any = warnings.filters
    silence = ("ignore", _ThisThread(), Warning, None, 0)
    try:
        filters.insert(0, silence)
        with own_thread_state(), own_generators(zlib.crc32(seed.encode())), context.local():
            yield
    finally:
        with suppress(ValueError):
            filters.remove(silence)


class _ThisThread:
    """The pattern of a warning filter. The filters belong to all threads, and the others' warnings are to be seen."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self._thread
