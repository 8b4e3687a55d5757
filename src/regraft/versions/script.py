"""The journal as a Python script: what it needs, then each edit, setting and run."""

import difflib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from regraft.editing.resize_edit import Resize
from regraft.graph import edits
from regraft.graph.layer_paths import last_name, looks_automatic, stem_of
from regraft.graph.model_config import unchecked_config_text
from regraft.graph.structure import Graph, Node
from regraft.model.check import installed_format
from regraft.model.keras_context import KerasContext
from regraft.model.remaking import lacking_in_config, untaken_settings
from regraft.state.editor_state import EditorState
from regraft.state.journal import (
    AppliedEdit,
    Called,
    Edited,
    FitRecord,
    JournalEntry,
    Moment,
    Prologue,
    SettingChanged,
    Unwritten,
    UserObject,
)
from regraft.training.rollback import SECONDS_BETWEEN_SNAPSHOTS
from regraft.versions.python_source import (
    SourceNames,
    SourceWriter,
    Unwritable,
    call,
    comment,
    indented,
    keywords,
    literal,
    statement,
    text_literal,
)

_LAYERS = 'config["config"]["layers"]'


def _assignment(text: str, base: Graph | None) -> list[str]:
    """Without a `base`, or if that is shorter, the whole config is written out."""
    new = _without_shapes(json.loads(text.lstrip("\ufeff")))
    whole = _whole(new)
    if base is None or not base.nodes:
        return whole
    old = _without_shapes(json.loads(unchecked_config_text(base, installed_format())))
    changes = list(_changes("config", old, new))
    lines = ["config = editor.config", *changes, "editor.config = config"]
    return min(lines, whole, key=lambda each: sum(map(len, each)))


def _whole(config: dict[str, Any]) -> list[str]:
    layers = indented(f"{literal(layer)}," for layer in config["config"]["layers"])
    rest = literal({**config, "config": {**config["config"], "layers": []}})
    return [f"config = {rest}", f"{_LAYERS} = [", *layers, "]", "editor.config = config"]


def _changes(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class_name") == new.get("class_name"):
        yield from (f"del {path}[{literal(key)}]" for key in old if key not in new)
        for key, value in new.items():
            place = f"{path}[{literal(key)}]"
            if key == "layers" and _are_entries(old.get(key)) and _are_entries(value):
                yield from _layer_changes(place, old[key], value)
            else:
                yield from _changes(place, old[key], value) if key in old else [f"{place} = {literal(value)}"]
    elif _are_entries(old) and _are_entries(new) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(f"{path}[{index}]", *pair)
    elif json.dumps(old) != json.dumps(new):
        yield f"{path} = {literal(new)}"


def _layer_changes(path: str, old: list[Any], new: list[Any]) -> Iterator[str]:
    names = [[literal(_name_of(entry)) for entry in entries] for entries in (old, new)]
    for verb, start, stop, at, until in difflib.SequenceMatcher(None, names[0], names[1], autojunk=False).get_opcodes():
        if verb == "equal":
            for index in range(at, until):
                changes = _changes(f"{path}[{index}]", old[start + index - at], new[index])
                yield from (line if "  # " in line else f"{line}  # {names[1][index]}" for line in changes)
        else:
            yield from (f"del {path}[{at}]  # {name}" for name in names[0][start:stop])
            yield from (f"{path}.insert({index}, {literal(new[index])})" for index in range(at, until))


def _name_of(entry: dict[str, Any]) -> Any:
    return entry["config"].get("name") if isinstance(entry.get("config"), dict) else None


def _are_entries(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _without_shapes(part: Any) -> Any:
    """Reading a config ignores them."""
    if isinstance(part, list):
        return [_without_shapes(item) for item in part]
    if not isinstance(part, dict):
        return part
    if part.get("class_name") == "__keras_tensor__":
        return {**part, "config": {"keras_history": part["config"]["keras_history"]}}
    ignored = ("build_config", "compile_config") if "class_name" in part else ()
    return {key: _without_shapes(item) for key, item in part.items() if key not in ignored}


def _edit_lines(applied: tuple[AppliedEdit, ...], values: SourceWriter) -> list[str]:
    parts = [part for each in applied for part in _in_full(each)]
    lines = [line for part in parts for line in _edit(part, values)]
    return lines if len(parts) == 1 else ["with editor.batch():", *indented(lines)]


def _in_full(applied: AppliedEdit) -> list[AppliedEdit]:
    """`replace` takes a name such as "dense_3" only if Keras has not handed it out, which depends on the notebook."""
    edit = applied.edit
    if not isinstance(edit, edits.Replace) or edit.automatic_name or edit.node.name == last_name(edit.path):
        return [applied]
    if not looks_automatic(edit.node.name, edit.node.class_name):
        return [applied]
    keeping_the_name = edits.Replace(edit.path, edit.node, automatic_name=True)
    return [applied._replace(edit=keeping_the_name), AppliedEdit(edits.Rename(edit.path, edit.node.name))]


def _edit(applied: AppliedEdit, values: SourceWriter) -> list[str]:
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
            return naming + statement("editor.replace", [text_literal(edit.path), layer])
        case edits.Update():
            settings = {key: _setting(edit, key, values) for key in edit.settings}
            return statement("editor.update", [text_literal(edit.path), *keywords(settings)])
        case edits.Remove():
            return statement("editor.remove", list(map(text_literal, edit.paths)))
        case edits.Reset():
            return statement("editor.reset", list(map(text_literal, edit.paths)))
        case edits.SetTrainable():
            return statement(
                "editor.unfreeze" if edit.trainable else "editor.freeze", list(map(text_literal, edit.paths))
            )
        case edits.Rename():
            return statement("editor.rename", [text_literal(edit.path), text_literal(edit.new)])
        case edits.Connect():
            return statement("editor.connect", [text_literal(edit.path), literal(list(edit.inputs))])
        case edits.SetOutputs():
            paths = edit.paths if isinstance(edit.paths, Mapping) else list(edit.paths)
            return statement("editor.set_outputs", [literal(paths)])
        case Resize():
            settings = {key: literal(each) for key, each in edit.arguments.items() if each is not None}
            return statement(f"editor.{edit.method}", [*map(literal, edit.positional), *keywords(settings)])
        case edits.Assign(config=str(config)):
            return _assignment(config, applied.base)
    return [f"raise NotImplementedError({text_literal(f'Here you did this by hand: {edit.action}')})"]


def _setting(edit: edits.Update, key: str, values: SourceWriter) -> str:
    value, owner = edit.settings[key], text_literal(edit.path)
    unknown = UserObject(key, f"the {key} that {owner} was updated with", id(edit))
    if edit.assigned.get(key) is not None:
        return values.names.of_given(unknown)
    if isinstance(value, str) and key.endswith("activation") and value in edit.objects:
        return values.names.of_object(edit.objects[value], owner)
    with suppress(Unwritable):
        return values.of_entry(value, edit.objects, owner)
    if not edit.objects:
        return literal(value)
    return values.names.of_given(unknown)


def _layer(node: Node, name: str | None, brings_weights: bool, values: SourceWriter) -> tuple[list[str], str]:
    """Statements to come first, and the layer. `name` is in place of one that Keras chose."""
    named = node if name is None else node.named(name)
    if not brings_weights:
        with suppress(Unwritable):
            return [], _constructor(named, values)
        with suppress(Unwritable):
            return [
                f"layer = {_nameless_constructor(named, values)}",
                f"layer.name = {text_literal(named.name)}",
            ], "layer"
    weights = ", with the weights that it had then" * brings_weights
    given = UserObject(
        named.name, f"the {node.class_name} that became {text_literal(named.name)}{weights}", node.identity
    )
    variable = values.names.of_given(given)
    return [] if name is None else [f"{variable}.name = {text_literal(name)}"], variable


def _constructor(node: Node, values: SourceWriter) -> str:
    if node.flags or lacking_in_config(node, strict=True):
        raise Unwritable
    if (inner := node.inner) is None:
        entry = {**node.spec, "config": {**node.settings, "name": node.name}}
        return values.of_entry(entry, node.objects, text_literal(node.name))
    first, *layers = inner.nodes.values()
    is_unbuilt = inner.is_sequential and first.settings.get("batch_shape") == []
    if not is_unbuilt or inner.model_class or inner.own or not inner.settings["trainable"]:
        raise Unwritable
    parts = ", ".join(_constructor(layer, values) for layer in layers)
    return call("keras.Sequential", [f"[{parts}]", f"name={text_literal(node.name)}"])


def _nameless_constructor(node: Node, values: SourceWriter) -> str:
    """For a class whose `__init__` takes no `**kwargs`, and so gives the layer the editor's dtype policy."""
    untaken = untaken_settings(node.objects.get(node.spec.get("registered_name", "")), node.settings)
    is_plain = node.trainable and not node.flags and values.is_default_dtype(untaken.get("dtype"))
    if node.inner or not is_plain or lacking_in_config(node, strict=False):
        raise Unwritable
    config = {key: value for key, value in node.settings.items() if key not in untaken and key != "name"}
    return values.of_entry({**node.spec, "config": config}, node.objects, text_literal(node.name))


_STOP = "editor.stop()"
_CUT_SHORT = 'raise InterruptedError("The script cuts this run short, as it was then.")'


def _fit_lines(fit: FitRecord, values: SourceWriter, write: Callable[[JournalEntry], list[str]]) -> list[str]:
    moment, blew_up = fit.moment, fit.error is FloatingPointError
    finished = moment.epoch - fit.epochs.start + moment.ended
    # Callbacks and a moving average act when a run ends, so for them it matters how and when.
    end_matters = "callbacks" in fit.arguments or fit.averages or blew_up
    changes, afterwards, ending = dict(fit.changes), [], None
    if not end_matters and finished and (moment.ended or not moment.batch):
        epochs, last = finished, fit.epochs.start + finished - 1
        afterwards = [
            change for at in fit.changes if (at.epoch, at.ended) >= (last, True) for change in changes.pop(at)
        ]
    else:
        epochs = len(fit.epochs) if end_matters else finished + 1
        ending = _ending(fit, end_matters)
    hooks = {at: [line for change in some for line in write(change)] for at, some in changes.items()}
    if ending:
        hooks.setdefault(moment, []).append(ending)
    arguments = {key: values.of_recorded(value) for key, value in fit.arguments.items() if key != "callbacks"}
    callbacks = [*map(values.of_recorded, fit.arguments.get("callbacks", ())), *["MidRun()"] * bool(hooks)]
    arguments |= {"callbacks": f"[{', '.join(callbacks)}]"} if callbacks else {}
    lines = statement("editor.fit", [f"epochs={epochs}", *keywords(arguments)])
    if blew_up or ending == _CUT_SHORT:
        lines = [
            f"with contextlib.suppress({'FloatingPointError' if blew_up else 'InterruptedError'}):",
            *indented(lines),
        ]
    return [*_callback(hooks), *_remarks(fit), *lines, *(line for change in afterwards for line in write(change))]


def _ending(fit: FitRecord, end_matters: bool) -> str | None:
    if fit.stopped:
        return _STOP
    if fit.wound_up or fit.error is FloatingPointError:
        return None
    # After an epoch's last batch, a stop may come too late to keep the epoch out of the history.
    may_be_last = not fit.validates and fit.moment.batch and fit.length in (None, fit.moment.batch)
    return _CUT_SHORT if end_matters or may_be_last else _STOP


def _remarks(fit: FitRecord) -> list[str]:
    if fit.error is FloatingPointError and fit.seconds >= SECONDS_BETWEEN_SNAPSHOTS:
        return ["# NOT EXACT: this run blew up, and how far it is wound back depends on the clock."]
    if fit.error is not None and fit.error not in (KeyboardInterrupt, InterruptedError):
        return [comment(f"This run ended with {fit.error.__name__}.")]
    return []


def _callback(hooks: dict[Moment, list[str]]) -> list[str]:
    if not hooks:
        return []
    begun, trained, ended = [], [], []
    for (epoch, batch, has_ended), lines in hooks.items():
        lines = [*lines, "pass"] if all(line.startswith("#") for line in lines) else lines
        if has_ended:
            ended += [f"if epoch + 1 == {epoch + 1}:", *indented(lines)]
        elif batch:
            trained += [f"if (self.epoch + 1, batch + 1) == ({epoch + 1}, {batch}):", *indented(lines)]
        else:
            begun += [f"if epoch + 1 == {epoch + 1}:", *indented(lines)]
    methods = {
        "on_epoch_begin(self, epoch, logs=None)": ["self.epoch = epoch"] * bool(trained) + begun,
        "on_train_batch_end(self, batch, logs=None)": trained,
        "on_epoch_end(self, epoch, logs=None)": ended,
    }
    body = ['written_by = "regraft"  # So the next script has these changes too.']
    for signature, lines in methods.items():
        body += ["", f"def {signature}:", *indented(lines)] * bool(lines)
    return ["", "class MidRun(keras.callbacks.Callback):", *indented(body), ""]


_BUILD = "editor.optimizer  # Reading it makes its moments, which the next edit carries over."
_LOGGED = "# NOT REPEATED: the training that these scores come from. Run your own loop in their place."


def script_of(state: EditorState) -> str:
    if not state.run.is_running:  # Otherwise it would wait for a step.
        state.catch_up()
    return JournalWriter(state.journal.prologue, state.context).script(state.journal.entries())


def _script(whole: Prologue, seed: int | None) -> str:
    lines, names = list(whole.lines), SourceNames(whole.imports, whole.wanted)
    if logged := next((line for line in lines if line.lstrip().startswith("editor.log(")), None):
        lines.insert(lines.index(logged), logged.partition("editor")[0] + _LOGGED)
    body = "\n".join(_numbering(whole, "\n".join(lines)) + lines).strip("\n")
    head = [_opening(seed)]
    if any(line.lstrip().startswith("# NOT ") for line in lines):
        head.append("# This gives another model unless you see to the comments that begin with NOT.")
    return "\n".join([*head, *names.preamble(body), "", body]).rstrip("\n") + "\n"


def written(prologue: Prologue, entries: list[JournalEntry | FitRecord], context: KerasContext) -> Prologue:
    """The prologue, followed by the entries."""
    return JournalWriter(prologue, context).written(entries)


class JournalWriter:
    """Writes each entry only once, however often it is given the growing journal."""

    def __init__(self, prologue: Prologue, context: KerasContext) -> None:
        self._prologue, self._seed = prologue, context.seed
        self._values = SourceWriter(context, SourceNames(prologue.imports, prologue.wanted))
        self._lines: dict[int, tuple[JournalEntry, list[str]]] = {}

    def script(self, entries: list[JournalEntry | FitRecord]) -> str:
        return _script(self.written(entries), self._seed)

    def written(self, entries: list[JournalEntry | FitRecord]) -> Prologue:
        values, lines = self._values, list(self._prologue.lines)
        for entry in entries:
            lines += _fit_lines(entry, values, self._write) if isinstance(entry, FitRecord) else self._write(entry)
        return Prologue(self._prologue.numbered, lines, *values.names.used_in("\n".join(lines)))

    def _write(self, entry: JournalEntry) -> list[str]:
        if id(entry) not in self._lines:
            self._lines[id(entry)] = entry, _change(entry, self._values)
        return self._lines[id(entry)][1]


def _opening(seed: int | None) -> str:
    if seed is None:
        return "# The editor had no seed, so new weights and the order of batches will differ. Use Editor(..., seed=0)."
    return f"# Run this on an editor that is opened the same way, with seed={seed}."


def _numbering(prologue: Prologue, body: str) -> list[str]:
    """Keras numbers layers as they are made, so a cell that has run twice gives other names than after a restart."""
    automatic = prologue.numbered
    if not any(re.search(rf'["/]{stem_of(kind)}(_\d+)?["/]', body) for _, kind in automatic.values()):
        return []
    return [
        "# Keras numbers unnamed layers anew each time that they are made. These are the names that they had.",
        f"for place, name in {literal({place: name for place, (name, _) in automatic.items()})}.items():",
        '    if editor.layers[place].split("/")[-1] != name:',
        "        editor.rename(editor.layers[place], name)",
        "",
    ]


def _change(change: JournalEntry, values: SourceWriter) -> list[str]:
    match change:
        case Edited(edits, after_build):
            lines = [f"editor.{edits}()"] if isinstance(edits, str) else _edit_lines(edits, values)
            return [_BUILD] * after_build + lines
        case SettingChanged(name, value):
            return [f"editor.{name} = {values.of_recorded(value)}"]
        case Called(method, arguments, positional):
            named = {key: values.of_recorded(value) for key, value in arguments.items()}
            return statement(f"editor.{method}", [*map(values.of_recorded, positional), *keywords(named)])
        case Unwritten(what):
            return [comment(f"NOT REPEATED: {what}")]
