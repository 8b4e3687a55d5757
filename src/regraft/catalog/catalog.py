"""What the page can insert and set. Any thread may ask at any time, and a seeded run goes on as if it had not."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import Any

import keras

from regraft.catalog.constructors import (
    BASES,
    YOURS,
    ClassFamily,
    arguments_without_value,
    constructor_parameters,
    starting_values,
    stock_classes,
    takes_name,
    user_classes,
)
from regraft.catalog.palette import PaletteEntry, palette_entry, stock_entries, trial_output_shape
from regraft.catalog.setting_fields import SettingField, fields_of, inherited_settings
from regraft.errors import EditError, cause_of, quoted, suggest
from regraft.graph.nests import substitute
from regraft.graph.shapes import Shape, TensorSpec
from regraft.graph.structure import Json, Node
from regraft.model.config_names import is_stock
from regraft.model.keras_context import throwaway_objects
from regraft.state.editor_state import EditorState

Classes = Callable[[ClassFamily], Mapping[str, type]]

_REMEMBERED_INPUTS = 128


class Catalog:
    def __init__(self, state: EditorState) -> None:
        self._known_objects = state.known_objects
        self._context = state.context
        self._seen = dict.fromkeys(each for each in self._context.custom_objects.values() if isinstance(each, type))
        self._shapes: dict[tuple[TensorSpec, ...], dict[type, Shape | None]] = {}

    def entries(self) -> list[PaletteEntry]:
        """Every layer, by group: the user's first, then Keras' with the most used first."""
        yours = [palette_entry(name, cls) for name, cls in self._yours("layers").items()]
        return [*yours, *(entry.copy() for entry in stock_entries())]

    def names(self, family: ClassFamily) -> list[str]:
        """The classes of a family, without those of Keras that only Python can make or that wrap an optimizer."""
        classes = self._classes(family).items()
        made = (name for name, cls in classes if not (is_stock(cls) and arguments_without_value(cls)))
        return [name for name in made if name != "LossScaleOptimizer"]

    def class_of(self, family: ClassFamily, name: Any) -> type:
        if name not in self.names(family):
            raise EditError(f"it is not among the {family}. {suggest(name, self.names(family))}")
        return self._classes(family)[name]

    def fields(self, family: ClassFamily, class_name: str) -> list[SettingField]:
        """A class's settings, common ones first. An unknown class has none."""
        cls = self._classes(family).get(class_name)
        with throwaway_objects(self._context):
            return deepcopy(fields_of(cls)) if cls else []

    def layer_fields(self, module: str, class_name: str) -> list[SettingField]:
        """The settings of a layer in the model. One of the user's may have the name of one of Keras'."""
        yours = [] if module.partition(".")[0] == "keras" else self.fields("layers", class_name + YOURS)
        return yours or self.fields("layers", class_name)

    def inherited(self, class_name: str, old: Node, activation: str) -> Json:
        """The settings with which a layer starts in the place of `old`, whose output has that activation."""
        new, settings = self.fields("layers", class_name), dict(old.settings)
        if any(field["name"] == "activation" and activation in field.get("choices", ()) for field in new):
            settings.setdefault("activation", activation)
        taken = inherited_settings(settings, self.layer_fields(str(old.spec.get("module")), old.class_name), new)
        # An array or a function cannot be made here. One in sight, such as the activation, stays and is refused.
        common = {field["name"] for field in new if field["common"]}
        with throwaway_objects(self._context):
            return {key: value for key, value in taken.items() if key in common or _can_make(value, self._classes)}

    def make(self, class_name: str, settings: Mapping[str, Any], name: str) -> Any:
        """An unbuilt layer, from the starting values overlaid with `settings`."""
        layers = self._classes("layers")
        if class_name not in layers:
            raise EditError(f'there is no layer type "{class_name}". {suggest(class_name, layers)}')
        starts = {field["name"]: field["start"] for field in self.fields("layers", class_name)}
        changed = {key: value for key, value in settings.items() if key not in starts or value != starts[key]}
        with throwaway_objects(self._context, seed=name):
            return _make_layer(layers[class_name], changed, name, cache(self._classes))

    def fitting(self, specs: Sequence[TensorSpec]) -> dict[str, list[int | None]]:
        """The layers that make sense on these inputs with their starting values, and the shape that each gives."""
        inputs, classes = tuple(specs), cache(self._classes)
        if len(self._shapes) >= _REMEMBERED_INPUTS:
            self._shapes = {}
        shapes = self._shapes.setdefault(inputs, {})
        with throwaway_objects(self._context):
            for name, cls in classes("layers").items():
                if cls not in shapes:
                    shapes[cls] = trial_output_shape(name, cls, inputs, partial(_make_layer, cls, {}, "trial", classes))
        return {name: list(shape) for name, cls in classes("layers").items() if (shape := shapes[cls]) is not None}

    def _classes(self, family: ClassFamily) -> dict[str, type]:
        return {**self._yours(family), **stock_classes(family)} if family in BASES else {}

    def _yours(self, family: ClassFamily) -> dict[str, type]:
        # The editor forgets a class once another layer of the user's takes the name of the last that had it.
        objects = [each for node in list(self._known_objects.values()) for each in node.objects.values()]
        self._seen = seen = self._seen | dict.fromkeys(each for each in objects if isinstance(each, type))
        return user_classes(family, seen)


def _make_layer(cls: type, settings: Json, name: str, classes: Classes) -> Any:
    """An unbuilt layer, from the starting values overlaid with `settings`."""
    known = [*constructor_parameters(cls), "trainable"]
    if unknown := next((key for key in settings if key not in known), None):
        raise EditError(f'it has no setting "{unknown}". {suggest(unknown, known)}')
    layer = _construct(cls, {**settings, "name": name} if takes_name(cls) else settings, classes)
    layer.name = name
    return layer


def _can_make(setting: Any, classes: Classes) -> bool:
    try:
        _deserialized(setting, classes)
    except EditError:
        return False
    return True


def _construct(cls: type, settings: Json, classes: Classes) -> Any:
    unknowns = arguments_without_value(cls)
    if unknowns and is_stock(cls):
        raise EditError(
            f"its {quoted(unknowns)} cannot be given here. Insert it from Python: "
            f"editor.insert(keras.layers.{cls.__name__}(…), after=…)."
        )
    if missing := [name for name in unknowns if name not in settings]:
        raise EditError(f"it needs a value for {quoted(missing)}. Give one, or insert it from Python.")
    arguments = {key: _deserialized(value, classes) for key, value in {**starting_values(cls), **settings}.items()}
    try:
        return cls(**arguments)
    except ImportError as error:
        raise EditError(f"it needs a package that is not installed. {cause_of(error)}") from error
    except Exception as error:
        raise EditError(f"it cannot have these settings. {cause_of(error)}") from error


def _deserialized(value: Any, classes: Classes) -> Any:
    """A setting with live objects in it. Keras' own deserializer would import any module that is named."""

    def make(entry: Json) -> Any:
        name, config = entry["class_name"], entry.get("config", {})
        if isinstance(config, dict):
            if name in ("DTypePolicy", "FloatDTypePolicy"):
                return _deserialized(config.get("name"), classes)
            if name == "__tuple__":
                return _deserialized(config.get("value"), classes)
            if cls := _class_of(str(entry.get("module") or ""), str(name), classes):
                return _construct(cls, config, classes)
        raise EditError(f'a setting holds a "{name}", which cannot be made here. Set it from Python.')

    made = substitute(value, lambda part: isinstance(part, dict) and "class_name" in part, make)
    is_numbers = isinstance(made, list) and not any(isinstance(item, str | keras.Layer) for item in made)
    return tuple(made) if is_numbers else made


def _class_of(module: str, name: str, classes: Classes) -> type | None:
    """The module is never imported. It only tells the `Identity` layer from the initializer, and yours from Keras'."""
    families = [family for family in BASES if module == f"keras.{family}"]
    names = [name] if families else [name + YOURS, name]
    return next(
        (classes(family)[each] for family in families or BASES for each in names if each in classes(family)), None
    )
