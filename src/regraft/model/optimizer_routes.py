"""Which of a `MultiOptimizer`'s optimizers trains each weight."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras

from regraft.errors import EditError, cause_of
from regraft.graph.structure import Graph
from regraft.model.internals import inner_optimizer, optimized_weights, routes_of

NameOf = Callable[[Any, str], str]
"""Takes one of the user's optimizers and a label for it, and gives its name in the editor."""


@dataclass
class Routes:
    """A weight stays with its optimizer: its path outlasts a new name or shape. A new one goes as Keras would send it.

    Attributes:
        names: Those of all its optimizers. The first takes the weights that no pattern matches.
        patterns: Those of an `OptimizerMap`, each with its optimizer's name.
        function: The user's, in the place of patterns.
        by_path: The name of the optimizer of each weight that is known.
        answers: The optimizers that `function` has given, with their names.
    """

    names: list[str] = field(default_factory=list)
    patterns: dict[str, str] = field(default_factory=dict)
    function: Any = None
    by_path: dict[str, str] = field(default_factory=dict)
    answers: dict[Any, str] = field(default_factory=dict)

    @staticmethod
    def of(multi: Any, paths: Sequence[tuple[Any, str]], name_of: NameOf) -> "Routes":
        """`paths` has each variable that `multi` was meant for, and the path of the editor's variable for it."""
        given, routes = routes_of(multi), Routes()
        if type(given) is keras.optimizers.OptimizerMap:
            routes.names.append(name_of(given.default_optimizer, "default"))
            routes.patterns = {pattern: name_of(optimizer, pattern) for pattern, optimizer in given.items()}
        else:
            routes.function = given
        serving = {id(each): inner for inner in inner_optimizer(multi).optimizers for each in optimized_weights(inner)}
        for variable, path in paths:
            if (optimizer := serving.get(id(variable)) or _answer(given, variable)) is not None:
                routes.by_path[path] = name_of(optimizer, str(len(routes.answers)))
                if routes.function:
                    routes.answers[optimizer] = routes.by_path[path]
        routes.names = list(dict.fromkeys([*routes.names, *routes.patterns.values(), *routes.answers.values()]))
        if not routes.names:
            raise EditError("the MultiOptimizer's function gives no optimizer for any weight.")
        return routes

    def all_names(self) -> set[str]:
        """Those that it mentions anywhere."""
        return {*self.names, *self.patterns.values(), *self.by_path.values()}

    def copy(self) -> "Routes":
        return replace(self, names=list(self.names), by_path=dict(self.by_path), answers=dict(self.answers))

    def learn(self, variables: Sequence[Any], name_of: NameOf) -> None:
        """Asks the function about the weights that are new."""
        known = [each for each in variables if each.path in self.by_path]
        for variable in (each for each in variables if self.function and each.trainable):
            if variable.path not in self.by_path:
                if (answer := _answer(self.function, variable)) not in self.answers:
                    # A function that came with a workspace has optimizers of its own, which stand for those there.
                    alike = (self.by_path[each.path] for each in known if _answer(self.function, each) is answer)
                    self.answers[answer] = next(alike, None) or name_of(answer, str(len(self.names)))
                self.by_path[variable.path] = self.answers[answer]
        self.names = list(dict.fromkeys([*self.names, *self.answers.values()]))

    def as_map(self, paths: Sequence[str], optimizers: Mapping[str, Any], starts: Mapping[str, str]) -> Any:
        """An `OptimizerMap` for these weights, with the user's patterns if those will do.

        `starts` is for a model that goes into a file, as `starts_in_file` gives it.
        """

        def pattern(path: str) -> str:
            if path not in starts:
                return re.escape(path)
            *model, layer = map(re.escape, starts[path].split("/")[:-1])
            scope = "".join(f"({name}/)?" for name in model)  # Keras 3.15 loads a Sequential's weights without it.
            return f"{scope}{layer}/(.*/)?{re.escape(path.rpartition('/')[2])}"

        default, patterns = self.names[0], self.patterns
        matches = {
            path: [name for key, name in patterns.items() if re.fullmatch(key, path)] or [default] for path in paths
        }
        chosen = {path: self.by_path.get(path, found[0]) for path, found in matches.items()}
        if any(matches[path] != [chosen[path]] or not path.startswith(starts.get(path, "")) for path in paths):
            groups = {name: [pattern(path) for path in paths if chosen[path] == name] for name in self.names[1:]}
            patterns = {"|".join(group): name for name, group in groups.items() if group}
        return keras.optimizers.OptimizerMap(optimizers[default], {key: optimizers[n] for key, n in patterns.items()})


def starts_in_file(graph: Graph, variables: Mapping[tuple[int, str], Any]) -> dict[str, str]:
    """By each weight's path, what that begins with once Keras has loaded the model: the present names."""
    starts = {
        node.identity: f"{each.settings['name']}/{node.name}/" if each.is_sequential else f"{node.name}/"
        for *_, each in graph.models()
        for node in each.nodes.values()
    }
    return {each.path: starts[identity] for (identity, _), each in variables.items() if identity in starts}


def _answer(routes: Callable[[Any], Any], variable: Any) -> Any | None:
    """None for a weight that does not train, of which it need not know."""
    try:
        if not isinstance(answer := routes(variable), keras.Optimizer):
            raise TypeError(f"It gives {answer!r}.")
    except Exception as error:  # Whatever the user's function raises.
        if variable.trainable:
            raise EditError(
                f'the MultiOptimizer has no one optimizer for "{variable.path}". {cause_of(error)}'
            ) from error
        return None
    return answer
