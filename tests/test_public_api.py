"""public_api.txt is all that is public. Nothing that a release had in it may be changed or taken out.

After an addition, `PYTHONPATH=tests/support python tests/test_public_api.py` writes it again.
"""

import argparse
import dataclasses
import inspect
import re
import tempfile
from pathlib import Path

import anywidget
import internals
import keras
import traitlets
from manual_pages import read

import regraft

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(function):
    return [each for name, each in inspect.signature(function).parameters.items() if name != "self"]


def signature(function):
    """Without annotations, which are written differently by each Python."""
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters(function)]))


def public(thing, inherited=object):
    return [name for name in dir(thing) if not name.startswith("_") and name not in dir(inherited)]


def member(thing, name):
    found = inspect.getattr_static(type(thing), name, None)
    if inspect.isfunction(found):
        return name + signature(found)
    if isinstance(found, traitlets.TraitType):
        return f"{name}: trait" + ", read-only" * (getattr(found, "_setter", True) is None)
    if isinstance(found, property):
        return f"{name}: property" + ", read-only" * (found.fset is None)
    return name


def returned_by(editor):
    with editor.batch() as result:
        pass
    with tempfile.TemporaryDirectory() as folder:
        exported = editor.export(Path(folder, "model.json"))
    return {
        "editor.batch() as result": result,
        "editor.compare(…)": editor.compare(editor.checkpoint()),
        "editor.export(…)": exported,
        "editor.memory()": editor.memory(),
        "editor.preview": editor.preview,
        "editor.profile()": editor.profile(),
        "regraft.transfer(…)": regraft.transfer(editor, editor.fork()),
    }


def commands(parser):
    parts, below = [], []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            below += [line for each in action.choices.values() for line in commands(each)]
        elif action.option_strings:
            parts.append(f"[{'|'.join(action.option_strings)}{' VALUE' * (action.nargs != 0)}]")
        else:
            parts.append(f"[{action.metavar}]" if action.nargs in ("?", "*") else action.metavar)
    return [" ".join([parser.prog, *parts]), *below]


def small_editor():
    return regraft.Editor(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))


def described():
    def exported(name):
        thing = getattr(regraft, name)
        if thing is regraft.Report or (inspect.isclass(thing) and issubclass(thing, Exception)):
            return f"class {name}({thing.__base__.__name__})"
        return "class " * inspect.isclass(thing) + name + signature(thing.__init__ if name == "Editor" else thing)

    with small_editor() as editor:
        fresh = anywidget.AnyWidget()
        fresh.close()
        things = {
            "Editor, beyond traitlets.HasTraits": (editor, traitlets.HasTraits),
            "editor.widget, beyond anywidget.AnyWidget": (editor.widget, fresh),
            "Report": (editor.freeze(), object),
            **{title: (thing, object) for title, thing in returned_by(editor).items()},
        }
        sections = {"regraft": list(map(exported, dir(regraft)))}
        sections |= {title: [member(each[0], name) for name in public(*each)] for title, each in things.items()}
    sections["The command line"] = commands(internals.command_line_parser())
    return "\n".join(f"{title}\n" + "".join(f"  {line}\n" for line in lines) for title, lines in sections.items())


def test_it_is_as_pinned():
    assert described() == PINNED.read_text(encoding="utf-8")
    assert sorted(regraft.__all__) == dir(regraft)


def test_the_manual_lists_each_public_name():
    page = read("docs/api.md")
    with small_editor() as editor:
        members = re.findall(r"\w+", re.search(r" members: \[(.*?)\]", page, re.DOTALL)[1])
        assert sorted(members) == public(editor, traitlets.HasTraits)
        classes = {f"{type(each).__module__}.{type(each).__name__}" for each in returned_by(editor).values()}
    assert set(re.findall(r"::: (\S+)", page)) == classes | {f"regraft.{name}" for name in regraft.__all__}


def test_help_describes_each_argument_result_and_attribute():
    with small_editor() as editor:
        things = [getattr(regraft, name) for name in regraft.__all__]
        things += [getattr(regraft.Editor, name) for name in public(editor, traitlets.HasTraits)]
        things += map(type, returned_by(editor).values())
    for thing in things:
        assert (text := thing.help if isinstance(thing, traitlets.TraitType) else thing.__doc__), thing
        names = []
        if dataclasses.is_dataclass(thing):
            names = [name for name in inspect.get_annotations(thing) if not name.startswith("_")]
        elif inspect.isfunction(thing) or thing is regraft.Editor:
            function = thing.__init__ if thing is regraft.Editor else thing
            names = [each.name for each in parameters(function)]
            assert ("Returns:" in text) == (function.__annotations__["return"] not in (None, "None")), thing
        assert [name for name in names if not re.search(rf"^ +\**{name}( \(.*\))?: ", text, re.MULTILINE)] == [], thing


if __name__ == "__main__":
    PINNED.write_text(described(), encoding="utf-8", newline="\n")
