"""The arguments of `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any

import keras

from regraft.data.preprocessing import Preprocessing, preprocessed, preprocessed_like, raw_of
from regraft.data.sources import Arrays, Source, source_of
from regraft.errors import EditError, suggest
from regraft.graph.layer_paths import stem_of
from regraft.state import journal

_DATA = ("x", "y", "validation_data", "sample_weight")


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise EditError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


def _origin(data: Any, key: str) -> journal.UserObject:
    return journal.user_object(data, key, f"what fit was given as {key}")


@dataclass(frozen=True)
class FitOptions:
    """Keras' arguments, with `x`, `y` and `validation_data` made into sources. `origins` stand for the data."""

    x: Source | None = None
    validation_data: Source | None = None
    sample_weight: Any = None
    batch_size: int | None = None
    verbose: Any = "auto"
    callbacks: tuple[Any, ...] = ()
    validation_split: float = 0.0
    shuffle: Any = True
    class_weight: Any = None
    steps_per_epoch: int | None = None
    validation_steps: int | None = None
    validation_batch_size: int | None = None
    validation_freq: int | list[int] = 1
    origins: Mapping[str, journal.UserObject] = field(default_factory=dict)

    @staticmethod
    def parse(kwargs: Mapping[str, Any]) -> FitOptions:
        given = {key: value for key, value in kwargs.items() if value is not None}
        known = [
            "y",
            "epochs",
            "background",
            "teacher",
            *(each.name for each in fields(FitOptions) if each.name != "origins"),
        ]
        if "initial_epoch" in given:
            raise EditError("initial_epoch is not needed: epoch numbers continue by themselves.")
        if unknown := [key for key in kwargs if key not in known]:
            raise EditError(f'there is no argument "{unknown[0]}". {suggest(unknown[0], known)}')
        for key in ("batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size", "validation_freq"):
            if key in given and not (key == "validation_freq" and isinstance(given[key], list)):
                given[key] = positive(key, given[key])
        split = given.get("validation_split", 0.0)
        if not isinstance(split, int | float) or not 0 <= split < 1:
            raise EditError(f"validation_split must be from 0 up to 1, not {split!r}.")
        given["callbacks"] = tuple(keras.tree.flatten(given.get("callbacks", [])))
        for callback in given["callbacks"]:
            if not isinstance(callback, keras.callbacks.Callback):
                raise EditError(f"each callback must be a keras.callbacks.Callback, but one is {callback!r}.")
        if not isinstance(given.get("class_weight", {}), Mapping):
            raise EditError("class_weight must be a dict from class numbers to weights.")
        origins = {key: _origin(given[key], key) for key in _DATA if key in given}
        y = given.pop("y", None)
        if "x" in given:
            several = isinstance(given["x"], list | tuple)
            given["x"] = source_of((given["x"], y) if y is not None or several else given["x"])
        elif y is not None:
            raise EditError("y needs x to go with it.")
        if "validation_data" in given:
            given["validation_data"] = source_of(given["validation_data"])
        return FitOptions(**given, origins=origins)

    @property
    def scripted(self) -> list[Any]:
        """The callbacks that `editor.script()` wrote."""
        return [callback for callback in self.callbacks if getattr(callback, "written_by", None) == "regraft"]

    @property
    def own_callbacks(self) -> list[Any]:
        return [callback for callback in self.callbacks if callback not in self.scripted]

    def for_journal(self) -> dict[str, Any]:
        """The arguments that are not at their defaults."""
        arguments: dict[str, Any] = {}
        for each in fields(self):
            key, value = each.name, getattr(self, each.name)
            if key in _DATA and value is not None:
                arguments[key] = self.origins.get(key) or _origin(value, key)
                arguments |= {"y": self.origins["y"]} if key == "x" and "y" in self.origins else {}
            elif key not in (*_DATA, "origins", "callbacks") and value != each.default:
                arguments[key] = journal.recorded_value(value, key)
        kinds = [(callback, type(callback).__name__) for callback in self.own_callbacks]
        callbacks = [journal.user_object(each, stem_of(kind), f"the {kind} that fit was given") for each, kind in kinds]
        return arguments | ({"callbacks": callbacks} if callbacks else {})

    def under(self, preprocess: Preprocessing | None) -> FitOptions:
        x, validation = (each and preprocessed(each, preprocess) for each in (self.x, self.validation_data))
        is_same = x is self.x and validation is self.validation_data
        return self if is_same else replace(self, x=x, validation_data=validation)

    def sources(self, data: Source | None, validation: Source | None) -> tuple[Source, Source | None]:
        """What to train and validate on, given the editor's own data."""
        data = self.x or data
        if data is None:
            raise EditError("there is no data. Give Editor(model, data=(x, y)), or assign editor.data.")
        validation = self.validation_data or validation
        splits = self.validation_split and self.validation_data is None
        if splits or self.sample_weight is not None:
            if not isinstance(raw := raw_of(data), Arrays):
                raise EditError("validation_split and sample_weight work only on arrays.")
            weighted = raw if self.sample_weight is None else source_of((*raw.sample[:2], self.sample_weight))
            assert isinstance(weighted, Arrays)
            if splits:
                data, validation = (preprocessed_like(data, part) for part in weighted.split(self.validation_split))
            else:
                data = preprocessed_like(data, weighted)
        if self.class_weight is not None and data.sample.sample_weight is not None:
            raise EditError("class_weight and sample weights cannot be used together.")
        if data.endless and not self.steps_per_epoch:
            raise EditError(
                "the data repeats for ever, so give steps_per_epoch, as in editor.fit(steps_per_epoch=100)."
            )
        if validation is not None and validation.endless and not self.validation_steps:
            raise EditError("the validation data repeats for ever, so give validation_steps to editor.fit.")
        return data, validation

    def validates(self, epoch: int) -> bool:
        every = self.validation_freq
        return epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0
