"""A Keras and a TensorFlow with other private names. Their source is rewritten as it is imported, so they still work.

`pytest -p moving` runs any tests on them. REGRAFT_MOVED holds the names, as `test_moved_keras.py` makes them.
"""

import importlib.machinery
import json
import os
import re
import sys

MOVED = json.loads(os.environ["REGRAFT_MOVED"])
"""The words to rename in each package, and under "modules" the modules to move."""


def moved(name):
    return f"{name}_moved"


def rewritten(source, package):
    for path in MOVED["modules"]:
        parent, _, leaf = path.rpartition(".")
        if leaf in source:
            source = re.sub(rf"(?m)^(\s*from {path})(?=[. ])", moved(r"\1"), source)
            source = re.sub(rf"(from {parent} import \(?\s*){leaf}(?= as )", rf"\1{moved(leaf)}", source)
            source = re.sub(rf"(from {parent} import \(?\s*){leaf}\b", rf"\1{moved(leaf)} as {leaf}", source)
    if words := [word for word in MOVED[package] if word in source]:
        source = re.sub(rf"\b({'|'.join(words)})\b", lambda word: moved(word[0]), source)
    return source


class Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        source = self.get_source(name)
        changed = rewritten(source, name.partition(".")[0])
        return super().get_code(name) if changed == source else compile(changed, self.path, "exec", dont_inherit=True)


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        package = name.partition(".")[0]
        if package != "keras" and not (package == "tensorflow" and MOVED[package]):
            return None
        if name in MOVED["modules"]:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        spec = importlib.machinery.PathFinder.find_spec(name.removesuffix(moved("")), path)
        if spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.name, spec.loader = name, Loader(name, spec.origin)
        return spec


assert "keras" not in sys.modules
sys.meta_path.insert(0, Finder)
