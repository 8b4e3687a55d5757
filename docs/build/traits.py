"""An extension for Griffe, which reads the API without running it, and so would take a trait for a method."""

import ast
from typing import Any

import griffe


class Traits(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, member in list(cls.members.items()):
            if isinstance(member, griffe.Function) and "Delegated" in (str(each.value) for each in member.decorators):
                cls.set_member(name, griffe.Attribute(name, annotation=member.returns))
                cls[name].docstring = member.docstring
            elif isinstance(member, griffe.Attribute) and str(member.value).startswith("traitlets.Bool("):
                (text,) = (each.value for each in member.value.arguments if getattr(each, "name", None) == "help")
                member.docstring = griffe.Docstring(ast.literal_eval(text), parent=member)
                member.annotation, member.value = "bool", None
