"""All the optimizers of a model: the one that it is compiled with, those in its attributes, and a MultiOptimizer's."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import keras

from regraft.graph.nests import leaves, substitute
from regraft.model.internals import give_routes, set_path
from regraft.model.optimizer_attributes import MAIN, put_optimizers
from regraft.model.optimizer_routes import Routes
from regraft.model.optimizers import is_multi, optimizer_like, step_count, weight_like_slots
from regraft.weights.optimizer_slots import OptimizerState, Owners, slot_key

DEFAULT_RATE = 0.001


@dataclass(eq=False)
class OptimizerSet:
    """Each has a name, such as `"optimizer"`, `"d_optimizer"`, `"optimizers[0]"` or `"optimizer[head/.*]"`.

    Its methods are called within the editor's context.

    Attributes:
        states: By name. The dict is replaced and never changed, since the widget reads it without the lock.
        attributes: By the path of each attribute of the model, the name of what it holds, or a list or dict of names.
        is_main_idle: Whether the model's step leaves `model.optimizer` aside for the others.
        ratios: Each one's learning rate over the first one's, for when that is zero.
    """

    states: Mapping[str, OptimizerState] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_main_idle: bool = False
    ratios: Mapping[str, float] = field(default_factory=dict)
    _listeners: list[Callable[[Any], None]] = field(default_factory=list, init=False)

    def __iter__(self) -> Iterator[OptimizerState]:
        return iter(self.states.values())

    def copy(self, *, from_step_zero: bool = False) -> "OptimizerSet":
        return replace(self, states={each.name: each.copy(from_step_zero=from_step_zero) for each in self})

    def main(self) -> OptimizerState:
        """That of `model.optimizer`, which is Adam unless one has been chosen."""
        if MAIN not in self.states:
            self.attributes = {MAIN: MAIN, **self.attributes}
            self.states = {MAIN: OptimizerState(keras.optimizers.Adam(DEFAULT_RATE)), **self.states}
        return self.states[MAIN]

    @property
    def at_work(self) -> list[OptimizerState]:
        """Those that update weights. The first one's learning rate is the editor's."""
        return [each for each in self if not each.routes and not (each.name == MAIN and self.is_main_idle)]

    @property
    def is_plain(self) -> bool:
        """Whether there is none but `model.optimizer`."""
        return {*self.states, *self.attributes} <= {MAIN}

    @property
    def has_others(self) -> bool:
        """Whether an attribute holds one besides the main one, and none holds that under another name."""
        names = list(leaves({path: each for path, each in self.attributes.items() if path != MAIN}, str))
        return bool(names) and MAIN not in names

    @property
    def step_count(self) -> int:
        """Of all that the model holds, together."""
        return sum(step_count(self.states[name].optimizer) for name in set(leaves(dict(self.attributes), str)))

    @property
    def weight_like_slots(self) -> set[str]:
        """The keys of those that hold a version of the weight itself."""
        return {slot_key(each.name, kind) for each in self for kind in weight_like_slots(each.optimizer)}

    def held(self) -> dict[str, Any]:
        """What the model's attributes are to hold, by path."""
        return dict(substitute(dict(self.attributes), _is_name, lambda name: self.states[name].optimizer))

    def holding(
        self, held: Mapping[str, Any], weights: Owners, make: Callable[[Any, str], OptimizerState]
    ) -> "OptimizerSet":
        """The set for a model whose attributes hold these. One that is in its place stays; `make` takes others."""
        states: dict[str, OptimizerState] = {}
        names: dict[int, str] = {}

        def keep(name: str) -> None:
            states[name] = self.states[name]
            for inner in routes.names if (routes := states[name].routes) else ():
                names[id(self.states[inner].optimizer)] = inner
                keep(inner)

        def named(value: Any, name: str) -> Any:
            if isinstance(value, dict):
                return {key: named(each, f"{name}[{key}]") for key, each in value.items()}
            if isinstance(value, list | tuple):
                return [named(each, f"{name}[{at}]") for at, each in enumerate(value)]
            if id(value) in names:
                return names[id(value)]
            names[id(value)] = name
            if name in self.states and self.states[name].optimizer is value:
                keep(name)
                return name
            state = states[name] = make(value, name)
            if is_multi(value):
                paths = [
                    (variable, weight.variable.path) for variable, weight in weights if weight.variable is not None
                ]
                state.routes = Routes.of(value, paths, lambda inner, label: str(named(inner, f"{name}[{label}]")))
            return name

        attributes = {path: named(held[path], path) for path in sorted(held, key=lambda path: path != MAIN)}
        return OptimizerSet(states, attributes, self.is_main_idle)

    def gather(self, weights: Owners) -> None:
        """Hands each weight its slots."""
        for each in self:
            each.gather(weights)
        if self.is_main_idle and MAIN in self.states and step_count(self.main().optimizer):
            self.is_main_idle = False

    def renew(self) -> None:
        for each in self:
            each.renew()

    def give_to(self, model: Any, weights: Owners, starts: Mapping[str, str] | None = None) -> None:
        """Puts them in the model's attributes, apart from the main one, and has each go on from its slots.

        `starts` is for a copy that goes into a file, as `starts_in_file` gives it. Its weights may get other paths.
        """
        if self.is_plain:
            return
        variables = [variable for variable, _ in weights]
        for each in self:
            if each.routes and not each.optimizer.built:
                each.routes.learn(variables, partial(self._add, each.name))
                by_name = {one.name: one.optimizer for one in self}
                give_routes(each.optimizer, each.routes.as_map([one.path for one in variables], by_name, starts or {}))
        put_optimizers(model, {path: value for path, value in self.held().items() if path != MAIN})
        trainable = {variable.path: variable for variable in model.trainable_variables}
        routed = {name for each in self if each.routes for name in each.routes.names}
        others = [each for each in self if each.name != MAIN or self.is_main_idle]
        for variable, weight in weights if any(each.typical for each in others) else ():
            weight.guessed_moments |= variable.path in trainable and not weight.slots
        for each in others:
            if not each.routes and each.name not in routed:
                each.build([trainable[path] for path in each.trained if path in trainable], weights)
            each.build_when_used(weights, self._listeners)
        for variable in variables if routed and starts else ():
            if not variable.path.startswith(start := (starts or {}).get(variable.path, "")):
                set_path(variable, start + variable.path)

    @contextmanager
    def watched(self, listener: Callable[[Any], None], *, built_too: bool = True) -> Iterator[None]:
        """Tells `listener` of each optimizer that builds itself in here, before its update, and of built ones."""
        for each in self if built_too else ():
            if each.optimizer.built:
                listener(each.optimizer)
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def staying_from(self, earlier: "OptimizerSet") -> frozenset[str]:
        """The names of those that are the same in both."""
        return frozenset(each.name for each in self if earlier.states.get(each.name) is each)

    def _add(self, multi: str, optimizer: Any, label: str) -> str:
        """For one that a MultiOptimizer's function gives for the first time."""
        name, new = f"{multi}[{label}]", optimizer_like(optimizer, share=False, from_step_zero=True)
        self.states = {**self.states, name: OptimizerState(new, name)}
        return name


def _is_name(part: Any) -> bool:
    return isinstance(part, str)
