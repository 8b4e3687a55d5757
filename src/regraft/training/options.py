"""The arguments of `fit`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

import keras

from regraft.data.sources import Arrays, Source, source_of
from regraft.errors import EditError, suggest


def positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1:
        raise EditError(f"{name} must be a whole number from 1 up, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class FitOptions:
    """Keras' arguments, with `x`, `y` and `validation_data` made into sources."""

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

    @staticmethod
    def parse(kwargs: Mapping[str, Any]) -> FitOptions:
        given = {key: value for key, value in kwargs.items() if value is not None}
        known = ["y", "epochs", "background", *(field.name for field in fields(FitOptions))]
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
        y = given.pop("y", None)
        if "x" in given:
            several = isinstance(given["x"], list | tuple)
            given["x"] = source_of((given["x"], y) if y is not None or several else given["x"])
        elif y is not None:
            raise EditError("y needs x to go with it.")
        if "validation_data" in given:
            given["validation_data"] = source_of(given["validation_data"])
        return FitOptions(**given)

    def sources(self, data: Source | None, validation: Source | None) -> tuple[Source, Source | None]:
        """What to train and validate on, given the editor's own data."""
        data = self.x or data
        if data is None:
            raise EditError("there is no data. Give Editor(model, data=(x, y)), or assign editor.data.")
        validation = self.validation_data or validation
        splits = self.validation_split and self.validation_data is None
        if splits or self.sample_weight is not None:
            if not isinstance(data, Arrays):
                raise EditError("validation_split and sample_weight work only on arrays.")
            weighted = data if self.sample_weight is None else source_of((*data.sample[:2], self.sample_weight))
            assert isinstance(weighted, Arrays)
            data, validation = weighted.split(self.validation_split) if splits else (weighted, validation)
        if self.class_weight is not None and data.sample.sample_weight is not None:
            raise EditError("class_weight and sample weights cannot be used together.")
        if data.endless and not self.steps_per_epoch:
            raise EditError("the data repeats for ever, so give steps_per_epoch.")
        if validation is not None and validation.endless and not self.validation_steps:
            raise EditError("the validation data repeats for ever, so give validation_steps.")
        return data, validation

    def validates(self, epoch: int) -> bool:
        every = self.validation_freq
        return epoch + 1 in every if isinstance(every, list) else (epoch + 1) % every == 0
