"""A snapshot in a workspace, with its compile settings, optimizer and history, and the script."""

import ast
import json
import random
from dataclasses import replace
from typing import Any

from regraft.backend import backend
from regraft.data.labels import ArrayKey, LabelChoices
from regraft.data.ports import Port, Ports
from regraft.errors import FormatError
from regraft.files.limits import check_declared, check_within_limits
from regraft.files.workspace.stored_graph import (
    read_ends,
    read_graph,
    read_objects,
    write_ends,
    write_graph,
    write_objects,
)
from regraft.files.workspace.stored_layers import LayerReader, LayerWriter
from regraft.files.workspace.stored_optimizers import read_optimizers, read_skips_decay, read_slot, write_optimizers
from regraft.files.workspace.stored_paths import from_stored, to_stored, with_flags_in_place
from regraft.files.workspace.workspace_members import (
    FileIdentities,
    TensorReader,
    damaged,
    finite,
    json_count,
    json_field,
    number_for_json,
    typed,
)
from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Json, Node, Ref
from regraft.graph.wiring import pruned
from regraft.model.build import draw_variables, with_own_attributes
from regraft.model.variables import SnapshotValue, arguments_of, nbytes, variables_of
from regraft.state.checkpoints import Snapshot
from regraft.state.compile_settings import CompileSettings, compile_keywords
from regraft.state.history import History, LossCurve, Mark
from regraft.state.journal import Prologue
from regraft.state.training_state import TrainingState
from regraft.weights.revision import Key, places_of
from regraft.weights.weight_cache import SnapshotWeight

# Of a history with no metrics, as from a step that returns none. Otherwise the file's size bounds them.
_MOST_EPOCHS = 10**7


def write_snapshot(snapshot: Snapshot, layers: LayerWriter) -> Json:
    identities, tensors, training, weights = layers.identities, layers.tensors, snapshot.training, {}
    checked = snapshot.checked
    paths = {
        (node.identity, name): prefix + stored
        for prefix, node in checked.graph.layers()
        for stored, name in to_stored(node, {name: name for name in checked.variables_of(node)}).items()
    }
    for place in places_of(checked):
        weight = snapshot.weights[place.key]
        weights[paths[place.key]] = {
            **tensors.refer_to(weight.value),
            "path": weight.value.arguments["path"],
            "slots": {key: tensors.refer_to(slot) for key, slot in weight.slots.items()},
            "of_model": not place.node.calls,
            "random_state": not place.spec.is_weight,
            "skips_decay": sorted(weight.skips_decay),
            "guessed_moments": weight.guessed_moments,
        }
    return {
        **write_graph(snapshot.checked, layers),
        "weights": weights,
        "compile": _write_compile_settings(training.compile_settings, identities),
        **write_optimizers(training.optimizers, tensors),
        "history": _write_history(training.history),
        "generator": snapshot.draws and snapshot.draws[1],
    }


class SnapshotReader:
    """Reads the states of one file, within the editor's context. Their values stay on the host."""

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors, self._identities = tensors, FileIdentities()
        self._layers = LayerReader(self._identities, tensors)
        self._graphs: dict[str, CheckedGraph] = {}

    def model(self, state: Json) -> Snapshot:
        """With none of its training."""
        text, stored = json.dumps([state["config"], state["graph"]]), self._tensors.stored_bytes
        if text not in self._graphs:
            graph = pruned(read_graph(state, self._layers))
            checked = self._layers.with_own(with_flags_in_place(check_within_limits(graph, stored)), state["graph"])
            self._graphs[text] = with_own_attributes(checked)  # In format 1, a model's constructor gives them.
        checked = self._graphs[text]
        weights = self._weights(json_field(state, "weights", dict), checked)
        snapshot = Snapshot(weights, TrainingState(CompileSettings.of(checked)))
        check_declared(sum(map(nbytes, snapshot.parts())), stored, "the optimizer")
        return snapshot

    def whole(self, state: Json, model: Snapshot | None = None) -> Snapshot:
        model, draws = model or self.model(state), None
        compile_settings = _read_compile_settings(json_field(state, "compile", dict), model.checked, self._identities)
        optimizers = read_optimizers(state, self._tensors)
        if state["generator"] is not None:
            draws = random.Random.VERSION, tuple(state["generator"]), None
            random.Random().setstate(draws)  # Refused now, if at all, and not in a later rewind.
        history = _read_history(json_field(state, "history", dict))
        return Snapshot(model.weights, TrainingState(compile_settings, optimizers, history), draws)

    def _weights(self, written: Json, checked: CheckedGraph) -> dict[Key, SnapshotWeight]:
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
        weights, shared = {}, dict[SnapshotValue, SnapshotWeight]()
        for prefix, node in nodes.items():
            own = self._of_layer(node, prefix[:-1] or node.name, from_stored(node, by_layer.get(prefix, {})), checked)
            for name, weight in own.items():
                weights[node.identity, name] = shared.setdefault(weight.value, weight)
        return weights

    def _of_layer(self, node: Node, path: str, written: Json, checked: CheckedGraph) -> dict[str, SnapshotWeight]:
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
        placeholders = variables_of(node.original.layer)
        weights = {}
        for name, spec in specs.items():
            if (entry := written.get(name)) is None:
                # Releases of Keras keep random state in different places, and a file may lack a model's own weights.
                weights[name] = SnapshotWeight(SnapshotValue.of(draw_variables(checked, node, [name])[name]), {})
                continue
            stored_path = typed(entry.get("path", f"{path}/{name}"), str, "path")
            value = self._tensors.value_of(entry, {**arguments_of(placeholders[name]), "path": stored_path}, spec.dtype)
            if value.shape != spec.shape:
                raise FormatError(
                    f'"{path}/{name}" has shape {spec.shape} here, but was saved with shape {value.shape}. '
                    "The file is damaged, or the layer's class is not as it was."
                )
            slots = {key: read_slot(each, key, self._tensors) for key, each in json_field(entry, "slots", dict).items()}
            flags = read_skips_decay(entry), json_field(entry, "guessed_moments", bool)
            weights[name] = SnapshotWeight(value, slots, *flags)
        return weights


def _write_compile_settings(compile_settings: CompileSettings, identities: FileIdentities) -> Json:
    def write(ports: Ports) -> Json:
        each = [{"id": identities.in_file(port.number), "names": port.names} for port in ports.each]
        return {"ends": write_ends(ports.structure), "each": each, "earlier": list(map(write, ports.earlier))}

    return {
        "backend": backend.name,
        "arguments": {key: write_objects(value, key) for key, value in compile_settings.given.items()},
        "given_for": compile_settings.given_for and write(compile_settings.given_for),
        "columns": [[identities.in_file(number), names] for number, names in compile_settings.columns.items()],
        "lost_loss": compile_settings.lost_loss,
        "from_model": compile_settings.is_from_model,
        "labels": _write_choices(compile_settings.choices, identities),
        "keeps_auto": True,
        "inputs": write(compile_settings.inputs),
        "outputs": write(compile_settings.outputs),
    }


def _read_compile_settings(written: Json, checked: CheckedGraph, identities: FileIdentities) -> CompileSettings:
    def read(ports: Json, present: Ports | None = None) -> Ports:
        structure, listed = read_ends(ports["ends"]), json_field(ports, "each", list)
        if len(listed) != len(list(leaves(structure, Ref))) or (present and structure != present.structure):
            raise damaged('"compile" and "config" disagree')
        each = []
        for place, port in enumerate(listed):
            names, number = [typed(name, str, "names") for name in port["names"]], identities.here(port["id"])
            if present:
                now = present.each[place]
                each.append(Port(number, now.source, tuple(dict.fromkeys([*now.names, *names]))))
            else:
                each.append(Port(number, number, (names[0], *names[1:])))
        return Ports(structure, tuple(each), tuple(map(read, ports["earlier"])))

    given = {key: read_objects(value, key) for key, value in json_field(written, "arguments", dict).items()}
    if written["backend"] != backend.name or _may_hold_answer_of_auto(written, given):
        given.pop("jit_compile", None)  # It means something else on each backend.
    plain = CompileSettings.of(checked)
    return replace(
        plain,
        inputs=read(written["inputs"], plain.inputs),
        outputs=read(written["outputs"], plain.outputs),
        columns={
            identities.here(number): tuple(typed(name, str, "columns") for name in names)
            for number, names in written.get("columns", ())
        },
        lost_loss=typed(written.get("lost_loss", ""), str, "lost_loss"),
        is_from_model=typed(written.get("from_model", False), bool, "from_model"),
        choices=_read_choices(written["labels"], identities) if "labels" in written else LabelChoices(),
        given=compile_keywords((), given),
        given_for=written["given_for"] and read(written["given_for"]),
    )


def _write_choices(choices: LabelChoices, identities: FileIdentities) -> Json:
    def write(key: ArrayKey | None) -> Any:
        return key and [key.name, None if key.port is None else identities.in_file(key.port)]

    return {
        "chosen": [[identities.in_file(number), write(key)] for number, key in choices.chosen.items()],
        "offered": choices.offered and list(map(write, choices.offered)),
        "holders": list(map(identities.in_file, choices.holders)),
    }


def _read_choices(written: Json, identities: FileIdentities) -> LabelChoices:
    def read(key: Any) -> ArrayKey:
        name, port = key
        return ArrayKey(typed(name, str, "labels"), None if port is None else identities.here(port))

    chosen = json_field(written, "chosen", list)
    return LabelChoices(
        {identities.here(number): None if key is None else read(key) for number, key in chosen},
        None if written["offered"] is None else tuple(map(read, written["offered"])),
        tuple(map(identities.here, json_field(written, "holders", list))),
    )


def _may_hold_answer_of_auto(written: Json, given: Json) -> bool:
    """Earlier releases stored what Keras had put in the place of `jit_compile="auto"`.

    That was in the arguments of a compiled model, which are complete. On TensorFlow it went by the machine.
    """
    if written.get("keeps_auto") or not {"run_eagerly", "steps_per_execution"} <= given.keys():
        return False
    answers = {"jax": (True,), "torch": (False,)}.get(written["backend"], (True, False))
    return given.get("jit_compile") in answers


def _write_history(history: History) -> Json:
    curves = {name: _write_curve(curve) for name, curve in {"loss": LossCurve(), **history.curves()}.items()}
    return {
        "epochs": history.epochs,
        "batches": history.batches_done,
        "reached": history.reached,
        "metrics": {name: list(map(number_for_json, column)) for name, column in history.columns().items()},
        "batch_loss": curves.pop("loss"),
        "other_losses": curves,
        "marks": [mark._asdict() for mark in history.marks],
    }


def _write_curve(curve: LossCurve) -> Json:
    return {"width": curve.width, "points": [[float(x), number_for_json(y), n] for x, y, n in curve]}


def _read_curve(written: Json) -> LossCurve:
    return LossCurve([(finite(x), float(y), max(1, int(n))) for x, y, n in written["points"]], finite(written["width"]))


def _read_report(mark: Json) -> tuple[tuple[str, str], ...]:
    rows = typed(mark.get("report", []), list, "report")
    return tuple((typed(label, str, "report"), typed(text, str, "report")) for label, text in rows)


def _read_history(written: Json) -> History:
    columns = {name: list(map(float, column)) for name, column in json_field(written, "metrics", dict).items()}
    epochs = json_count(written, "epochs")
    if {len(column) for column in columns.values()} not in ({epochs}, set()) or (not columns and epochs > _MOST_EPOCHS):
        raise damaged('the "metrics" do not have a value for each epoch')
    losses = {
        "loss": json_field(written, "batch_loss", dict),
        **typed(written.get("other_losses", {}), dict, "other_losses"),
    }
    curves = {name: curve for name, each in losses.items() if list(curve := _read_curve(each))}
    marks = [
        Mark(json_count(mark, "epochs_before"), json_field(mark, "title", str), finite(mark["at"]), _read_report(mark))
        for mark in written["marks"]
    ]
    reached, batches = finite(written["reached"]), json_count(written, "batches")
    return History(columns, epochs, reached, batches, curves, marks)


def write_script(script: Prologue) -> Json:
    return {
        "lines": list(script.lines),
        "imports": dict(script.imports),
        "wanted": dict(script.wanted),
        "numbered": [[place, *layer] for place, layer in script.numbered.items()],
    }


def read_script(written: Json) -> Prologue:
    lines = [typed(line, str, "lines") for line in json_field(written, "lines", list)]
    imports, wanted = (
        {name: typed(text, str, key) for name, text in json_field(written, key, dict).items()}
        for key in ("imports", "wanted")
    )
    try:
        for part in ("\n".join(lines), *imports.values()):
            ast.parse(part)
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        raise damaged("its script is not Python") from error
    numbered = {int(place): (str(name), str(kind)) for place, name, kind in written["numbered"]}
    return Prologue(numbered, lines, imports, wanted)
