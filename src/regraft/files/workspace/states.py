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
from regraft.keras_bridge.check import build_alone
from regraft.keras_bridge.frozen import Frozen, traits_of
from regraft.keras_bridge.variables import nbytes, variables_of
from regraft.training.course import Course
from regraft.training.recipe import Recipe
from regraft.versions.snapshot import Snapshot
from regraft.weights.freezing import FrozenWeight
from regraft.weights.revision import Key, places_of


def write_state(snapshot: Snapshot, numbering: Numbering, tensors: TensorWriter) -> Json:
    course, weights = snapshot.course, {}
    for place in places_of(snapshot.checked):
        weight = snapshot.weights[place.key]
        weights[place.path] = {
            **tensors.refer_to(weight.value),
            "slots": {key: tensors.refer_to(slot) for key, slot in weight.slots.items()},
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
            self._graphs[text] = check_within_limits(graph, stored)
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
        nodes = dict(checked.graph.walk())
        for path, entry in written.items():
            layer = path
            while layer not in nodes and "/" in layer:
                layer = layer.rpartition("/")[0]
            if layer not in nodes or nodes[layer].inner:
                raise damaged(f'the weight "{path}" belongs to no layer')
            by_layer.setdefault(layer, {})[path[len(layer) + 1 :]] = entry
        weights, shared = {}, dict[Frozen, FrozenWeight]()
        for path, node in nodes.items():
            for name, weight in self._of_layer(node, path, by_layer.get(path, {}), checked).items():
                weights[node.identity, name] = shared.setdefault(weight.value, weight)
        return weights

    def _of_layer(self, node: Node, path: str, written: Json, checked: CheckedGraph) -> dict[str, FrozenWeight]:
        specs = checked.variables_of(node)
        needed = [name for name, spec in specs.items() if spec.is_weight]
        stored = [name for name, entry in written.items() if not entry["random_state"]]
        if set(needed) != set(stored) and len(needed) == len(stored):  # A class has renamed its variables since.
            written = written | {name: written[old] for name, old in zip(needed, stored, strict=True)}
        elif len(needed) != len(stored):
            raise FormatError(
                f'"{path}" has {len(needed)} weights here, but {len(stored)} were saved. Its class must be as it was.'
            )
        if not specs:
            return {}
        facts = checked.facts[node.identity]
        placeholders = variables_of(facts.template or build_alone(node, facts.first_call)[0])
        weights = {}
        for name, spec in specs.items():
            if (entry := written.get(name)) is None:  # Random state, which releases of Keras keep in different places.
                weights[name] = FrozenWeight(Frozen.of(draw_variables(node, facts, [name])[name]), {})
                continue
            value = self._tensors.frozen(entry, traits_of(placeholders[name]), spec.dtype)
            if value.shape != spec.shape:
                raise FormatError(
                    f'"{path}/{name}" has shape {spec.shape} here, but was saved with shape {value.shape}. '
                    "The file is damaged, or the layer's class is not as it was."
                )
            slots = {key: read_slot(each, key, self._tensors) for key, each in field(entry, "slots", dict).items()}
            flags = field(entry, "skips_decay", bool), field(entry, "guessed_moments", bool)
            weights[name] = FrozenWeight(value, slots, *flags)
        return weights
