"""Who wrote a config. The same words meant other things to each."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import keras

from regraft.keras_bridge.stock import is_stock


@dataclass(frozen=True)
class Origin:
    version: str
    backend: str
    custom_objects: Mapping[str, Any]

    @property
    def is_tfjs(self) -> bool:
        return self.version.startswith("tfjs")

    @property
    def resizes_from_the_corner(self) -> bool:
        """Whether its bilinear resizing was that of TensorFlow 1, which does not centre the pixels."""
        return self.is_tfjs or re.fullmatch(r"2\.[0-3]\.\d+|2\.[01]\.\d+-tf", self.version) is not None

    def is_before(self, minor: int) -> bool:
        """Whether it is known to be from before Keras 2.`minor`."""
        found = re.match(r"2\.(\d{1,9})", self.version)
        return found is not None and int(found[1]) < minor

    def supplies(self, name: str) -> bool:
        """Whether the user has an object of their own by that name. Many wrote an "Attention" before Keras had one."""
        found = keras.saving.get_registered_object(name, dict(self.custom_objects))
        return found is not None and not is_stock(found)
