"""The whole script: what it needs, then each entry of the journal."""

import re
from functools import partial

from regraft.graph.names import stem_of
from regraft.keras_bridge.context import Context
from regraft.training.editor_state import EditorState
from regraft.training.journal import Called, Edited, Entry, Fit, Prologue, Setting, Unwritten
from regraft.versions.script.edits import undo_step
from regraft.versions.script.names import Names
from regraft.versions.script.runs import run
from regraft.versions.script.syntax import comment, keywords, literal, statement
from regraft.versions.script.values import Values

_BUILD = "editor.optimizer  # Reading it makes its moments, which the next edit carries over."
_LOGGED = "# NOT REPEATED: the training that these scores come from. Run your own loop in their place."


def script_of(state: EditorState) -> str:
    if not state.run.is_running:  # Otherwise it would wait for a step.
        state.catch_up()
    context = state.context
    whole = written(state.journal.prologue, state.journal.entries(), context)
    lines, names = list(whole.lines), Names(whole.imports, whole.wanted)
    if logged := next((line for line in lines if line.lstrip().startswith("editor.log(")), None):
        lines.insert(lines.index(logged), logged.partition("editor")[0] + _LOGGED)
    body = "\n".join(_numbering(whole, "\n".join(lines)) + lines).strip("\n")
    head = [_opening(context.seed)]
    if any(line.lstrip().startswith("# NOT ") for line in lines):
        head.append("# This gives another model unless you see to the comments that begin with NOT.")
    return "\n".join([*head, *names.preamble(body), "", body]).rstrip("\n") + "\n"


def written(prologue: Prologue, entries: list[Entry | Fit], context: Context) -> Prologue:
    """The prologue, followed by the entries."""
    names = Names(prologue.imports, prologue.wanted)
    values = Values(context, names)
    write = partial(_change, values=values)
    lines = list(prologue.lines)
    for entry in entries:
        lines += run(entry, values, write) if isinstance(entry, Fit) else write(entry)
    return Prologue(prologue.numbered, lines, *names.used_in("\n".join(lines)))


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


def _change(change: Entry, values: Values) -> list[str]:
    match change:
        case Edited(edits, after_build):
            lines = [f"editor.{edits}()"] if isinstance(edits, str) else undo_step(edits, values)
            return [_BUILD] * after_build + lines
        case Setting(name, value):
            return [f"editor.{name} = {values.of_portrait(value)}"]
        case Called(method, arguments, positional):
            named = {key: values.of_portrait(value) for key, value in arguments.items()}
            return statement(f"editor.{method}", [*map(values.of_portrait, positional), *keywords(named)])
        case Unwritten(what):
            return [comment(f"NOT REPEATED: {what}")]
