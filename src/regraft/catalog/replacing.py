"""The settings that a new layer takes over from the one that it replaces."""

from collections.abc import Sequence

from regraft.catalog.fields import Field
from regraft.graph.structure import Json


def inherited(settings: Json, old: Sequence[Field], new: Sequence[Field]) -> Json:
    """Of the old layer's `settings`, those that both types have in the same form.

    One that the form does not show at first is taken only if it was changed, since two types may differ in their
    defaults. Another type may need another dtype, and a wrapper makes its backward layer from the forward one.
    """
    before, taken = {field["name"]: field for field in old}, {}
    for field in new:
        name = field["name"]
        if name not in settings or name == "backward_layer" or (name == "dtype" and old != new):
            continue
        value, was = settings[name], before.get(name, field)
        alike = all(field.get(key) == was.get(key) for key in ("control", "length", "family"))
        if isinstance(value, str) and value in was.get("choices", ()):
            alike = value in field.get("choices", ())
        elif value is None:
            alike &= field["nullable"]
        if alike and (field["common"] or value != was["start"]):
            taken[name] = value
    return taken
