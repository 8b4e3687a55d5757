"""The `.py` file, and the weights beside it.

The weights are saved from a model that this very code has built. So the code is known to run, and they to fit it.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

from regraft.backend import backend
from regraft.errors import FormatError, cause_of
from regraft.files.atomic import replacing
from regraft.files.export.code.functions import Program
from regraft.files.export.code.naming import layer_names
from regraft.files.export.occupants import sealed
from regraft.files.export.twins import first_twins
from regraft.graph.structure import Graph, Node
from regraft.keras_bridge.variables import variables_of
from regraft.training.editor_state import EditorState
from regraft.versions.script.names import Names
from regraft.versions.script.syntax import indented, text
from regraft.versions.script.values import Values
from regraft.weights.revision import Revision

_OWNER = "written_for"  # An attribute of the weights file: the name of the code that it belongs to.
_DOCSTRING = '"""A Keras model. `build_model()` makes it with new weights, and `load_model()` with the trained ones."""'
_LOADER = ["def load_model():", *indented(["model = build_model()", "model.load_weights(WEIGHTS)", "return model"])]
_MAIN = ['if __name__ == "__main__":', *indented(["load_model().summary()"])]


def write_code(state: EditorState, path: Path) -> None:
    path, context, names = Path(os.path.realpath(path)), state.context, Names()
    values = Values(context, names)
    with state.locked(), context.without_side_effects(), context.local():
        revision = state.revision
        program = Program(revision.checked, values, first_twins(revision))
        model = _built(program, names)
        _fill(model, revision)
        frozen = list(_freezing(model, revision))
    weights = _weights_path(path)
    body = _joined([*_functions(program, frozen), _LOADER, _MAIN])
    head = [_DOCSTRING, "", "from pathlib import Path", "", *names.preamble(body), ""]
    head.append(f"WEIGHTS = Path(__file__).with_name({text(weights.name)})")
    with replacing(path) as code_draft, replacing(weights) as weights_draft:
        code_draft.write_text(sealed(_joined([head, [body]]) + "\n\n"), encoding="utf-8")
        named = weights_draft.with_name("draft.weights.h5")
        with context.local():
            model.save_weights(named)
        with h5py.File(named, "r+") as file:
            file.attrs[_OWNER] = ascii(path.name)
        named.replace(weights_draft)


def _functions(program: Program, frozen: list[str]) -> list[list[str]]:
    first, *rest = program.result
    ending = [f"model = {first}", *rest, *frozen, "return model"] if frozen else [f"return {first}", *rest]
    return [*program.functions, ["def build_model():", *indented([*program.body, *ending])]]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n\n".join("\n".join(block) for block in blocks)


def _built(program: Program, names: Names) -> Any:
    scope = dict(names.live)
    try:
        exec(_joined(_functions(program, [])), scope)  # Written here, with all text in literals.
        return scope["build_model"]()
    except Exception as error:
        raise FormatError(f"its code does not build the model. {cause_of(error)} Export a .keras file.") from error


def _layers(model: Any, graph: Graph, code: str = "model") -> Iterator[tuple[Node, Any, str]]:
    """Each node with its layer, and the code that gets that. A nested model comes before its layers."""
    by_name = {layer.name: layer for layer in model.layers}
    for name, written in layer_names(graph).items():
        node = graph.nodes[name]
        if written in by_name and not node.is_input:
            yield node, by_name[written], (getter := f"{code}.get_layer({text(written)})")
            if node.inner:
                yield from _layers(by_name[written], node.inner, getter)


def _fill(model: Any, revision: Revision) -> None:
    left = {id(variable): variable for variable in model.weights}
    for node, layer, _ in _layers(model, revision.checked.graph):
        for name, variable in {} if node.inner else variables_of(layer).items():
            if (node.identity, name) in revision.weights:
                variable.assign(backend.read(revision.weights[node.identity, name].variable))
                left.pop(id(variable), None)
    if left:
        path = next(iter(left.values())).path
        raise FormatError(f'its code makes a weight "{path}" that the model does not have. Export a .keras file.')


def _freezing(model: Any, revision: Revision) -> Iterator[str]:
    """Statements for what a constructor's `trainable` does not reach: models, and the parts of a layer."""
    graph = revision.checked.graph
    if not graph.settings["trainable"]:
        model.trainable = False
        yield "model.trainable = False"
    for node, layer, getter in _layers(model, graph):
        wanted = node.trainable
        own = {} if node.inner else variables_of(layer)
        specs = revision.checked.variables_of(node)
        if layer.trainable != wanted or (not wanted and any(each.trainable for each in own.values())):
            layer.trainable = wanted
            yield f"{getter}.trainable = {wanted}"
        for name, variable in own.items():
            if name in specs and specs[name].is_weight and variable.trainable != specs[name].trainable:
                variable.trainable = specs[name].trainable
                place = [id(each) for each in layer.weights].index(id(variable))
                yield f"{getter}.weights[{place}].trainable = {variable.trainable}"


def _weights_path(code: Path) -> Path:
    """The first name that is free, or that holds the weights of the code that is being replaced."""
    stems = itertools.chain([code.stem], (f"{code.stem}-{number}" for number in itertools.count(2)))
    paths = (code.with_name(f"{stem}.weights.h5") for stem in stems)
    # Code that was moved away still loads the weights that it was written with.
    owner = ascii(code.name) if code.exists() else ""
    return next(path for path in paths if not os.path.lexists(path) or _owner_of(path) == owner)


def _owner_of(path: Path) -> object:
    with suppress(OSError), h5py.File(path, "r") as file:
        return file.attrs.get(_OWNER)
    return None
