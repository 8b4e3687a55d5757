"""Edits as calls of the editor's methods."""

from collections.abc import Mapping
from contextlib import suppress

from regraft.graph import edits, rewiring
from regraft.graph.names import last_name, looks_automatic
from regraft.graph.structure import Node
from regraft.keras_bridge.remaking import lacking_in_config
from regraft.training.journal import Applied
from regraft.training.portraits import Given
from regraft.versions.script.configs import assignment
from regraft.versions.script.syntax import call, indented, keywords, literal, statement, text
from regraft.versions.script.values import Unwritable, Values


def undo_step(applied: tuple[Applied, ...], values: Values) -> list[str]:
    parts = [part for each in applied for part in _in_full(each)]
    lines = [line for part in parts for line in _edit(part, values)]
    return lines if len(parts) == 1 else ["with editor.batch():", *indented(lines)]


def _in_full(applied: Applied) -> list[Applied]:
    """`replace` takes a name such as "dense_3" only if Keras has not handed it out, which depends on the notebook."""
    edit = applied.edit
    if not isinstance(edit, edits.Replace) or edit.automatic_name or edit.node.name == last_name(edit.path):
        return [applied]
    if not looks_automatic(edit.node.name, edit.node.class_name):
        return [applied]
    keeping_the_name = edits.Replace(edit.path, edit.node, automatic_name=True)
    return [applied._replace(edit=keeping_the_name), Applied(edits.Rename(edit.path, edit.node.name))]


def _edit(applied: Applied, values: Values) -> list[str]:
    match edit := applied.edit:
        case edits.Insert():
            naming, layer = _layer(edit.node, applied.name, applied.brings_weights, values)
            places = {"after": edit.after, "before": edit.before, "inputs": list(edit.inputs) or None}
            places |= {"inputs": []} if edit.loose else {}
            given = keywords({key: literal(place) for key, place in places.items() if place is not None})
            return naming + statement("editor.insert", [layer, *given])
        case edits.Replace():
            name = last_name(edit.path) if edit.automatic_name else None
            naming, layer = _layer(edit.node, name, applied.brings_weights, values)
            return naming + statement("editor.replace", [text(edit.path), layer])
        case edits.Update():
            settings = {key: _setting(edit, key, values) for key in edit.settings}
            return statement("editor.update", [text(edit.path), *keywords(settings)])
        case edits.Remove():
            return statement("editor.remove", list(map(text, edit.paths)))
        case edits.Reset():
            return statement("editor.reset", list(map(text, edit.paths)))
        case edits.SetTrainable():
            return statement("editor.unfreeze" if edit.trainable else "editor.freeze", list(map(text, edit.paths)))
        case edits.Rename():
            return statement("editor.rename", [text(edit.path), text(edit.new)])
        case rewiring.Connect():
            return statement("editor.connect", [text(edit.path), literal(list(edit.inputs))])
        case rewiring.SetOutputs():
            paths = edit.paths if isinstance(edit.paths, Mapping) else list(edit.paths)
            return statement("editor.set_outputs", [literal(paths)])
        case edits.Assign(config=str(config)):
            return assignment(config, applied.base)
    return [f"raise NotImplementedError({text(f'Here you did this by hand: {edit.action}')})"]


def _setting(edit: edits.Update, key: str, values: Values) -> str:
    value, owner = edit.settings[key], text(edit.path)
    unknown = Given(key, f"the {key} that {owner} was updated with", id(edit))
    if edit.assigned.get(key) is not None:
        return values.names.of_given(unknown)
    if isinstance(value, str) and key.endswith("activation") and value in edit.objects:
        return values.names.of_object(edit.objects[value], owner)
    with suppress(Unwritable):
        return values.of_entry(value, edit.objects, owner)
    if not edit.objects:
        return literal(value)
    return values.names.of_given(unknown)


def _layer(node: Node, name: str | None, brings_weights: bool, values: Values) -> tuple[list[str], str]:
    """Statements to come first, and the layer. `name` is in place of one that Keras chose."""
    named = node if name is None else node.named(name)
    if not brings_weights:
        with suppress(Unwritable):
            return [], _constructor(named, values)
    weights = ", with the weights that it had then" * brings_weights
    given = Given(named.name, f"the {node.class_name} that became {text(named.name)}{weights}", node.identity)
    variable = values.names.of_given(given)
    return [] if name is None else [f"{variable}.name = {text(name)}"], variable


def _constructor(node: Node, values: Values) -> str:
    if node.flags or lacking_in_config(node, strict=True):
        raise Unwritable
    if (inner := node.inner) is None:
        entry = {**node.spec, "config": {**node.settings, "name": node.name}}
        return values.of_entry(entry, node.objects, text(node.name))
    first, *layers = inner.nodes.values()
    is_unbuilt = inner.is_sequential and first.settings.get("batch_shape") == []
    if not is_unbuilt or inner.model_class or inner.own or not inner.settings["trainable"]:
        raise Unwritable
    parts = ", ".join(_constructor(layer, values) for layer in layers)
    return call("keras.Sequential", [f"[{parts}]", f"name={text(node.name)}"])
