"""Finding layers by path, naming new ones, and following paths across an edit."""

import itertools
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from regraft.errors import EditError, suggest
from regraft.graph.structure import Graph, Node

_VALID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


class Located(NamedTuple):
    """A node with its path, and the path of a sublayer within it, which is "" for the node's own layer."""

    path: str
    node: Node
    sublayer: str


def locate(graph: Graph, path: object) -> Located:
    """Finds a layer or a sublayer."""
    if not isinstance(path, str):
        raise EditError(f"a layer is given by its name, as text, but this is a {type(path).__name__}.")
    if (found := located(graph, path)) is None:
        raise EditError(f'there is no layer "{path}". {suggest(path, listed_paths(graph))}')
    return found


def located(graph: Graph, path: str) -> Located | None:
    name, slash, rest = path.partition("/")
    if (node := graph.nodes.get(name)) is None:
        return None
    if node.inner and slash:
        found = located(node.inner, rest)
        return found and found._replace(path=f"{name}/{found.path}")
    return Located(name, node, rest) if not slash or rest in node.parts.sublayers else None


def find(graph: Graph, path: object) -> Node:
    """Refuses a sublayer, which has no node of its own."""
    holder, node, sublayer = locate(graph, path)
    if sublayer:
        rest = f". {node.unfollowed}" if node.unfollowed else ", or replace that."
        raise EditError(
            f'"{path}" is a sublayer, which the code of "{holder}" ({node.class_name}) makes and calls. It can be '
            f'frozen, unfrozen and reset. For anything else, update a setting of "{holder}"{rest}'
        )
    return node


def listed_paths(graph: Graph) -> list[str]:
    """Those of all nodes, each followed by those of its sublayers."""
    return [
        whole
        for path, node in graph.walk()
        for whole in (path, *(f"{path}/{each}" for each in node.parts.sublayers if node.parts.are_listed))
    ]


def holder_of(graph: Graph, path: str) -> Graph:
    """The model, nested or not, that holds the layer at `path`."""
    parent = path.rpartition("/")[0]
    return (find(graph, parent).inner if parent else None) or graph


def last_name(path: str) -> str:
    return path.rpartition("/")[2]


def as_names(given: Any) -> tuple[Any, ...]:
    """None, one name or several, as a tuple. `find` refuses whatever in it is not a name."""
    if given is None:
        return ()
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def within(graph: Graph, path: str, change: Callable[[Graph, str], Graph]) -> Graph:
    """Applies `change` to the model, nested or not, that holds the layer at `path`."""
    find(graph, path)
    name, _, rest = path.partition("/")
    if not rest:
        return change(graph, name)
    node = graph.nodes[name]
    assert node.inner is not None
    return graph.with_node(replace(node, inner=within(node.inner, rest, change)))


def relative(paths: Sequence[str], beside: str) -> list[str]:
    """Paths as the model that holds the layer `beside` knows them."""
    prefix = beside[: beside.rfind("/") + 1]
    for path in paths:
        if not path.startswith(prefix):
            raise EditError(f'"{path}" is outside the model "{prefix[:-1]}", which takes only its own inputs.')
    return [path.removeprefix(prefix) for path in paths]


def check_new_name(name: object, taken: Container[str]) -> None:
    if not isinstance(name, str) or not _VALID.fullmatch(name):
        raise EditError(
            f'"{name}" cannot be a layer\'s name. Start with a letter or digit, '
            'and go on with letters, digits, "_", "." and "-".'
        )
    if name in taken:
        raise EditError(f'there is already a layer "{name}". Choose another name.')


def stem_of(class_name: str) -> str:
    """The start of Keras' automatic names for a class: `conv2d` for `Conv2D`."""
    spaced = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", class_name))
    return spaced.lower()


def looks_automatic(name: str, class_name: str) -> bool:
    return re.fullmatch(rf"{re.escape(stem_of(class_name))}(_\d+)?", name) is not None


def free_name(stem: str, taken: Container[str]) -> str:
    return FreeNames().next(stem, taken)


class FreeNames:
    """Hands out many names in linear time: the numbers of each stem go on from where they were."""

    def __init__(self) -> None:
        self._numbers: dict[str, Iterator[int]] = {}

    def next(self, stem: str, *taken: Container[str]) -> str:
        numbers = self._numbers.setdefault(stem, itertools.count())
        names = (f"{stem}_{number}" if number else stem for number in numbers)
        return next(name for name in names if not any(name in each for each in taken))


class Selection(NamedTuple):
    """The selected layers' paths, with the graph that they were chosen in, so that no edit can outdate them."""

    names: tuple[str, ...]
    graph: Graph

    @staticmethod
    def of(names: tuple[str, ...], graph: Graph) -> "Selection":
        for name in names:
            locate(graph, name)
        return Selection(names, graph)

    def moved_to(self, graph: Graph) -> "Selection":
        """Where the layers are after an edit. Those that are gone are left out."""
        if graph is self.graph:
            return self
        if not self.names:
            return Selection((), graph)
        places = ((name, locate(self.graph, name)) for name in self.names)
        moved = (graph.paths.get(node.identity, path) + name.removeprefix(path) for name, (path, node, _) in places)
        return Selection(tuple(path for path in dict.fromkeys(moved) if located(graph, path)), graph)
