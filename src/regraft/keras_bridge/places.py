"""Where a part of a config is: the words for it in an error, and its key in `custom_objects`."""

from typing import NamedTuple


class Place(NamedTuple):
    """`layer` is a path, and empty outside a layer. `keys` lead from there to the part."""

    layer: str = ""
    keys: tuple[str, ...] = ()

    def at(self, key: object) -> "Place":
        return Place(self.layer, (*self.keys, str(key)))

    def inside(self, name: str) -> "Place":
        return Place(f"{self.layer}/{name}" if self.layer else name)

    @property
    def key(self) -> str:
        """A Lambda's function goes by the layer's name alone."""
        keys = () if self.layer and self.keys == ("function",) else self.keys
        return ".".join(filter(None, (self.layer, *keys))) or "lambda"

    @property
    def short_key(self) -> str:
        """Without the models that the layer is nested in."""
        return Place(self.layer.rpartition("/")[2], self.keys).key

    @property
    def label(self) -> str:
        return f'"{self.layer or ".".join(self.keys)}"' if self.layer or self.keys else "the config"
