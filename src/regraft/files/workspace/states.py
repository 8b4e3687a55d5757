"""A snapshot as JSON that refers to tensors: the editor's own state, or a checkpoint's."""

import json
import random
from collections.abc import Mapping
from typing import Any

from regraft.errors import FormatError
from regraft.files.limits import check_declared, check_within_limits
from regraft.files.workspace.fields import damaged, field, typed
from regraft.files.workspace.graphs import Numbering, read_graph, write_graph
from regraft.files.workspace.optimizers import read_optimizer, read_slot, write_optimizer
from regraft.files.workspace.recipes import read_recipe, write_recipe
from regraft.files.workspace.records import read_history, write_history
from regraft.files.workspace.tensors import TensorReader, TensorWriter
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Json, Node
from regraft.graph.wiring import settled
from regraft.keras_bridge.build import draw_variables
from regraft.keras_bridge.frozen import Frozen
from regraft.keras_bridge.subclasses import draw_own_variables, with_own_attributes
from regraft.keras_bridge.variables import nbytes, traits_of, variables_of
from regraft.training.course import Course
from regraft.training.recipe import Recipe
from regraft.training.snapshot import Snapshot
from regraft.weights.cache import FrozenWeight
from regraft.weights.revision import Key, places_of


def write_state(snapshot: Snapshot, numbering: Numbering, tensors: TensorWriter) -> Json:
    course, weights = snapshot.course, {}
    for place in places_of(snapshot.checked):
        weight = snapshot.weights[place.key]
        weights[place.path] = {
            **tensors.refer_to(weight.value),
            "path": weight.value.arguments["path"],
            "slots": {key: tensors.refer_to(slot) for key, slot in weight.slots.items()},
            "of_model": not place.node.calls,
            "random_state": not place.spec.is_weight,
            "skips_decay": weight.skips_decay,
            "guessed_moments": weight.guessed_moments,
        }
    return {
        **write_graph(snapshot.checked, numbering),
        "weights": weights,
        "compile": write_recipe(course.recipe, numbering),
        "optimizer": course.optimizer and write_optimizer(course.optimizer, tensors),
        "history": write_history(course.history),
        "just_edited": course.just_edited,
        "generator": snapshot.draws and snapshot.draws[1],
    }


class StateReader:
    """Reads the states of one file, within the editor's context. Their values stay on the host."""

    def __init__(self, tensors: TensorReader, objects: Mapping[str, Any]) -> None:
        self._tensors, self._objects = tensors, objects
        self._numbering = Numbering()
        self._graphs: dict[str, CheckedGraph] = {}

    def model(self, state: Json) -> Snapshot:
        """With none of its training."""
        text, stored = json.dumps([state["config"], state["graph"]]), self._tensors.stored_bytes
        if text not in self._graphs:
            graph = settled(read_graph(state, self._numbering, self._objects))
            self._graphs[text] = with_own_attributes(check_within_limits(graph, stored))
        checked = self._graphs[text]
        snapshot = Snapshot(self._weights(field(state, "weights", dict), checked), Course(Recipe.of(checked)))
        check_declared(sum(map(nbytes, snapshot.parts())), stored, "the optimizer")
        return snapshot

    def whole(self, state: Json, model: Snapshot | None = None) -> Snapshot:
        model, draws = model or self.model(state), None
        recipe = read_recipe(field(state, "compile", dict), model.checked, self._numbering)
        optimizer = None if state["optimizer"] is None else read_optimizer(state["optimizer"], self._tensors)
        if state["generator"] is not None:
            draws = random.Random.VERSION, tuple(state["generator"]), None
            random.Random().setstate(draws)  # Refused now, if at all, and not in a later rewind.
        history = read_history(field(state, "history", dict))
        just_edited = typed(state.get("just_edited", False), bool, "just_edited")
        return Snapshot(model.weights, Course(recipe, optimizer, history, just_edited), draws)

    def _weights(self, written: Json, checked: CheckedGraph) -> dict[Key, FrozenWeight]:
        by_layer: dict[str, Json] = {}
        nodes = dict(checked.graph.layers())
        models = {"", *(f"{path}/" for path, node in checked.graph.walk() if node.inner)}
        for path, entry in written.items():
            prefixes = (path[: at + 1] for at in reversed(range(-1, len(path))) if at < 0 or path[at] == "/")
            prefix = next(each for each in prefixes if each in nodes or each in models)
            if prefix in nodes:
                by_layer.setdefault(prefix, {})[path[len(prefix) :]] = entry
            elif not entry.get("of_model"):  # With keras.Model given for its class, a model does without its own.
                raise damaged(f'the weight "{path}" belongs to no layer')
        weights, shared = {}, dict[Frozen, FrozenWeight]()
        for prefix, node in nodes.items():
            for name, weight in self._of_layer(
                node, prefix[:-1] or node.name, by_layer.get(prefix, {}), checked
            ).items():
                weights[node.identity, name] = shared.setdefault(weight.value, weight)
        return weights

    def _of_layer(self, node: Node, path: str, written: Json, checked: CheckedGraph) -> dict[str, FrozenWeight]:
        specs = checked.variables_of(node)
        needed = [name for name, spec in specs.items() if spec.is_weight]
        stored = [name for name, entry in written.items() if not entry["random_state"]]
        if set(needed) != set(stored) and len(needed) == len(stored):  # A class has renamed its variables since.
            written = written | {name: written[old] for name, old in zip(needed, stored, strict=True)}
        elif len(needed) != len(stored) and (node.calls or stored):
            raise FormatError(
                f'"{path}" has {len(needed)} weights here, but {len(stored)} were saved. Its class must be as it was.'
            )
        if not specs:
            return {}
        assert node.original is not None
        placeholders, draw = variables_of(node.original.layer), draw_variables if node.calls else draw_own_variables
        weights = {}
        for name, spec in specs.items():
            if (entry := written.get(name)) is None:
                # Releases of Keras keep random state in different places, and a file may lack a model's own weights.
                weights[name] = FrozenWeight(Frozen.of(draw(checked, node, [name])[name]), {})
                continue
            traits = traits_of(placeholders[name]) | {"path": typed(entry.get("path", f"{path}/{name}"), str, "path")}
            value = self._tensors.frozen(entry, traits, spec.dtype)
            if value.shape != spec.shape:
                raise FormatError(
                    f'"{path}/{name}" has shape {spec.shape} here, but was saved with shape {value.shape}. '
                    "The file is damaged, or the layer's class is not as it was."
                )
            slots = {key: read_slot(each, key, self._tensors) for key, each in field(entry, "slots", dict).items()}
            flags = field(entry, "skips_decay", bool), field(entry, "guessed_moments", bool)
            weights[name] = FrozenWeight(value, slots, *flags)
        return weights
