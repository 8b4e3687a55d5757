"""The names that a script uses but does not define: modules, the user's classes, and what the user must supply."""

import ast
import builtins
import itertools
import re
import sys
from collections.abc import Hashable, Mapping
from typing import Any

import keras
import numpy as np

from regraft.training.portraits import Given
from regraft.versions.script.syntax import comment, is_name

_IMPORTS = {"contextlib": "import contextlib", "keras": "import keras", "np": "import numpy as np"}
_TAKEN = {"editor", "config", "place", "name", "self", "epoch", "batch", "logs", "MidRun", *_IMPORTS, *vars(builtins)}


class Names:
    """`live` has what is at hand of each name, so that code can be tried out."""

    def __init__(self, imports: Mapping[str, str] | None = None, wanted: Mapping[str, str] | None = None) -> None:
        self.live: dict[str, Any] = {"keras": keras, "np": np}
        self._by_identity: dict[Hashable, str] = {}
        self._imports = {**_IMPORTS, **(imports or {})}
        self._wanted = dict(wanted or {})

    def of_given(self, given: Given) -> str:
        key = (given.name, given.identity)
        if key not in self._by_identity:
            stem = re.sub(r"\W", "_", given.name, flags=re.ASCII)
            self._by_identity[key] = name = self._free(f"given_{stem}")
            self._wanted[name] = given.meaning
        return self._by_identity[key]

    def of_object(self, thing: Any, owner: str) -> str:
        """A class or function of the user's."""
        if id(thing) in self._by_identity:
            return self._by_identity[id(thing)]
        own, module = thing.__name__, str(thing.__module__)
        if not is_name(own):
            name = self.of_given(Given("lambda", f"the lambda in {owner}", id(thing)))
        elif "<locals>" in thing.__qualname__:  # At the top of the notebook, its name may mean something else.
            name = self.of_given(Given(own, f"your {thing.__qualname__}, as it was for {owner}", id(thing)))
        else:
            name = self._free(own)
            importable = module != "__main__" and getattr(sys.modules.get(module), own, None) is thing
            if importable and all(map(is_name, module.split("."))):
                self._imports[name] = f"from {module} import {own}" + f" as {name}" * (name != own)
            else:
                kind = "class" if isinstance(thing, type) else "function"
                self._wanted[name] = f"your {kind}" if name == own else f"your {kind} {own}, as it was for {owner}"
        self._by_identity[id(thing)], self.live[name] = name, thing
        return name

    def preamble(self, body: str) -> list[str]:
        imports, wanted = self.used_in(body)
        asked = [comment(f"  {name}: {meaning}") for name, meaning in wanted.items()]
        return ["# Define these first:"] * bool(asked) + asked + list(imports.values())

    def used_in(self, body: str) -> tuple[dict[str, str], dict[str, str]]:
        """The imports and the wanted names that `body` has. Others come from code that was tried and dropped."""
        used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
        imports = {name: line for name, line in self._imports.items() if name in used}
        return imports, {name: meaning for name, meaning in self._wanted.items() if name in used}

    def _free(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        return next(name for name in names if name not in {*_TAKEN, *self._wanted, *self._imports})
