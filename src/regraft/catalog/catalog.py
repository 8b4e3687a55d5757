"""What the page can insert and set. Any thread may ask at any time, and a seeded run goes on as if it had not."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

from regraft.catalog.classes import BASES, YOURS, Family, stock_classes, user_classes
from regraft.catalog.entries import Entry, entry_of, stock_entries
from regraft.catalog.fields import Field, fields_of
from regraft.catalog.fitting import output_shape
from regraft.catalog.making import can_make, make_layer
from regraft.catalog.replacing import inherited
from regraft.catalog.starts import unknowns_of
from regraft.errors import EditError, suggest
from regraft.graph.shapes import Shape, TensorSpec
from regraft.graph.structure import Json, Node
from regraft.keras_bridge.scratch import custom_objects_of, scratch
from regraft.keras_bridge.stock import is_stock
from regraft.training.editor_state import EditorState

_REMEMBERED_SPOTS = 128


class Catalog:
    def __init__(self, state: EditorState) -> None:
        self._known_objects = state.known_objects
        self._context = state.context
        self._seen = dict.fromkeys(each for each in custom_objects_of(self._context) if isinstance(each, type))
        self._shapes: dict[tuple[TensorSpec, ...], dict[type, Shape | None]] = {}

    def entries(self) -> list[Entry]:
        """Every layer, by group: the user's first, then Keras' with the most used first."""
        yours = [entry_of(name, cls) for name, cls in self._yours("layers").items()]
        return [*yours, *(entry.copy() for entry in stock_entries())]

    def names(self, family: Family) -> list[str]:
        """The classes of a family, without those of Keras that only Python can make or that wrap an optimizer."""
        classes = self._classes(family).items()
        made = (name for name, cls in classes if not (is_stock(cls) and unknowns_of(cls)))
        return [name for name in made if name != "LossScaleOptimizer"]

    def class_of(self, family: Family, name: Any) -> type:
        if name not in self.names(family):
            raise EditError(f"it is not among the {family}. {suggest(name, self.names(family))}")
        return self._classes(family)[name]

    def fields(self, family: Family, class_name: str) -> list[Field]:
        """A class's settings, common ones first. An unknown class has none."""
        cls = self._classes(family).get(class_name)
        with scratch(self._context):
            return deepcopy(fields_of(cls)) if cls else []

    def layer_fields(self, module: str, class_name: str) -> list[Field]:
        """The settings of a layer in the model. One of the user's may have the name of one of Keras'."""
        yours = [] if module.partition(".")[0] == "keras" else self.fields("layers", class_name + YOURS)
        return yours or self.fields("layers", class_name)

    def inherited(self, class_name: str, old: Node, activation: str) -> Json:
        """The settings with which a layer starts in the place of `old`, whose output has that activation."""
        new, settings = self.fields("layers", class_name), dict(old.settings)
        if any(field["name"] == "activation" and activation in field.get("choices", ()) for field in new):
            settings.setdefault("activation", activation)
        taken = inherited(settings, self.layer_fields(str(old.spec.get("module")), old.class_name), new)
        # An array or a function cannot be made here. One in sight, such as the activation, stays and is refused.
        common = {field["name"] for field in new if field["common"]}
        with scratch(self._context):
            return {key: value for key, value in taken.items() if key in common or can_make(value, self._classes)}

    def make(self, class_name: str, settings: Mapping[str, Any], name: str) -> Any:
        """An unbuilt layer, from the starting values overlaid with `settings`."""
        layers = self._classes("layers")
        if class_name not in layers:
            raise EditError(f'there is no layer type "{class_name}". {suggest(class_name, layers)}')
        starts = {field["name"]: field["start"] for field in self.fields("layers", class_name)}
        changed = {key: value for key, value in settings.items() if key not in starts or value != starts[key]}
        with scratch(self._context, seed=name):
            return make_layer(layers[class_name], changed, name, cache(self._classes))

    def fitting(self, specs: Sequence[TensorSpec]) -> dict[str, list[int | None]]:
        """The layers that make sense on these inputs with their starting values, and the shape that each gives."""
        spot, classes = tuple(specs), cache(self._classes)
        if len(self._shapes) >= _REMEMBERED_SPOTS:
            self._shapes = {}
        shapes = self._shapes.setdefault(spot, {})
        with scratch(self._context):
            for name, cls in classes("layers").items():
                if cls not in shapes:
                    shapes[cls] = output_shape(name, cls, spot, partial(make_layer, cls, {}, "trial", classes))
        return {name: list(shape) for name, cls in classes("layers").items() if (shape := shapes[cls]) is not None}

    def _classes(self, family: Family) -> dict[str, type]:
        return {**self._yours(family), **stock_classes(family)} if family in BASES else {}

    def _yours(self, family: Family) -> dict[str, type]:
        # The editor forgets a class once another layer of the user's takes the name of the last that had it.
        objects = [each for node in list(self._known_objects.values()) for each in node.objects.values()]
        self._seen = seen = self._seen | dict.fromkeys(each for each in objects if isinstance(each, type))
        return user_classes(family, seen)
