"""Running a subclassed model's `call` on symbolic tensors, and finding the line that a graph could not hold."""

import dis
import inspect
import random
import re
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from regraft.errors import cause_of
from regraft.graph.layer_paths import stem_of
from regraft.graph.nests import leaves, substitute
from regraft.model.class_source import SourceLine, code_within, methods_from, methods_of
from regraft.model.copying import serialize
from regraft.model.internals import layers_within, origin_of, own_name_counts
from regraft.model.layer_attributes import attributes_in
from regraft.model.traced_models import call_parameters_of, users_class
from regraft.model.trial_runs import is_symbolic, trying


class CannotFollow(Exception):
    """`reason` says what the line does, to follow "It"."""

    def __init__(self, line: SourceLine, reason: str) -> None:
        super().__init__(f"Its call cannot be followed as a graph, since it {reason}. See {line}.")


def run_call(model: Any, inputs: Any, **mode: bool) -> Any:
    """The user's `call`, without any `tf.function` around it, which takes no symbolic tensors."""
    call, parameters = users_class(type(model)).call, call_parameters_of(type(model))
    takes_mode = "training" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return inspect.unwrap(call, stop=inspect.isfunction)(model, inputs, **(mode if takes_mode else {}))


def traced_outputs(model: Any, inputs: Any, **mode: bool) -> Any:
    """Raises `CannotFollow` if the call fails, or does anything besides making nodes."""
    cls, before = users_class(type(model)), _contents(model)
    with trying(), own_name_counts(), _VariableWatcher(model) as watcher:
        draws = _draws()
        try:
            outputs = run_call(model, inputs, **mode)
        except Exception as error:
            line = _innermost(model, traceback.walk_tb(error.__traceback__))
            cause = cause_of(error).partition(". ")[0].removesuffix(".")
            raise CannotFollow(line, f"fails on symbolic tensors ({cause})") from None
        has_drawn = _draws() != draws
    if watcher.line:
        raise CannotFollow(watcher.line, "uses a variable or adds a loss outside any layer of the graph")
    after = _contents(model)
    if name := next((name for name, held in after.items() if not _are_same(held, before.get(name, []))), None):
        raise CannotFollow(line_naming(cls, name), f'changes the attribute "{name}"')
    if has_drawn:
        raise CannotFollow(line_naming(cls, "random", "Dropout"), "draws random numbers in Python")
    if not all(map(is_symbolic, keras.tree.flatten(outputs))):
        raise CannotFollow(line_naming(cls, "return"), "returns something that no layer or operation gives")
    return outputs


def nodes_before(outputs: Any, starts: Iterable[Any] = ()) -> list[Any]:
    """Keras' nodes that lead to these tensors from `starts`, each after those that feed it."""
    found: dict[Any, None] = {}
    given, begun = set(map(id, starts)), set()
    pending = [origin_of(each)[1] for each in reversed(keras.tree.flatten(outputs)) if id(each) not in given]
    while pending:
        begun.add(pending[-1])  # An operation that returns its very input seems to feed itself.
        feeders = (origin_of(each)[1] for each in pending[-1].input_tensors if id(each) not in given)
        if feeder := next((each for each in feeders if each not in begun), None):
            pending.append(feeder)
        else:
            found[pending.pop()] = None
    return list(found)


def check_arguments(model: Any, nodes: Iterable[Any]) -> None:
    """Refuses the nodes that a graph cannot hold. `model` has been traced."""
    cls, held = type(model), set(map(id, layers_within(model)))
    for node in nodes:
        stem, arguments = stem_of(type(node.operation).__name__), [node.arguments.args, node.arguments.kwargs]
        if (variable := next(leaves(arguments, keras.Variable), None)) is not None:
            names = [name for name, value in attributes_in(model).items() if value is variable]
            raise CannotFollow(line_naming(cls, *names, variable.name), "uses a variable outside any layer")
        settings = [] if isinstance(node.operation, keras.Layer) else list(vars(node.operation).values())
        if any(
            inspect.isroutine(each) or isinstance(each, keras.Layer)
            for each in keras.tree.flatten([arguments, settings])
        ):
            raise CannotFollow(line_naming(cls, stem), f"hands a function to {type(node.operation).__name__}")
        if id(node.operation) not in held and getattr(node.operation, "variables", None):
            line = line_naming(cls, type(node.operation).__name__, node.operation.name)
            raise CannotFollow(line, "calls a layer with variables that the model does not hold")


def form_of(node: Any) -> str:
    """What a node is apart from its tensors and `training`, for comparing two traces."""
    operation, kwargs = node.operation, {k: v for k, v in node.arguments.kwargs.items() if k != "training"}
    settings = {} if isinstance(operation, keras.Layer) else {**operation.get_config(), "name": None}
    arguments = substitute([list(node.arguments.args), kwargs], is_symbolic, lambda _: "tensor")
    return repr([type(operation).__name__, serialize(settings), serialize(arguments)])


class _VariableWatcher(keras.StatelessScope):
    """Notes the first line that reads or writes a variable. Keras traces a layer in a scope of its own."""

    def __init__(self, model: Any) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self._model = model
        self.line: SourceLine | None = None

    def get_current_value(self, variable: Any) -> None:
        self.line = self.line or _innermost(self._model, reversed(list(traceback.walk_stack(None))))

    add_update = add_loss = get_current_value


def _draws() -> object:
    return random.getstate(), np.random.get_state()[1].tobytes(), np.random.get_state()[2:]  # type: ignore[index]


def _contents(model: Any) -> dict[str, list[Any]]:
    return {
        name: [each, *(keras.tree.flatten(each) if isinstance(each, list | dict) else ())]
        for name, each in attributes_in(model).items()
    }


def _are_same(ours: list[Any], theirs: list[Any]) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))


# Lines


def _innermost(model: Any, frames: Iterable[tuple[types.FrameType, int]]) -> SourceLine:
    """Of the frames that are in a method of the user's, in the model or a model in it. Outer frames come first."""
    classes = {users_class(type(each)) for each in layers_within(model) if isinstance(each, keras.Model)}
    functions = (function for cls in classes for each in methods_of(cls).values() for function in each)
    codes = {code for function in functions for code in code_within(function.__code__)}
    found = [SourceLine(frame.f_code, line) for frame, line in frames if frame.f_code in codes]
    return found[-1] if found else line_naming(type(model))


def line_naming(cls: type, *words: str) -> SourceLine:
    """The first line in `call` and the methods that it uses that matches one of these. If none does, its first."""
    lines = list(_lines_of(users_class(cls)))
    found = (line for word in words for line in lines if re.search(rf"\b{word}\b", line.text.partition("#")[0]))
    first = inspect.unwrap(users_class(cls).call).__code__
    return next(found, SourceLine(first, first.co_firstlineno))


def _lines_of(cls: type) -> Iterator[SourceLine]:
    for function in methods_from(cls, ["call"]):
        for code in code_within(function.__code__):
            numbers = {line for _, line in dis.findlinestarts(code) if line} - {function.__code__.co_firstlineno}
            yield from (SourceLine(code, number) for number in sorted(numbers))
