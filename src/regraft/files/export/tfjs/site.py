"""What a rule works with while it translates one call of one Keras layer."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import keras
import numpy as np

from regraft.errors import FormatError
from regraft.files.export.tfjs.topology import Port, Topology
from regraft.graph.flat import Step
from regraft.graph.names import stem_of
from regraft.graph.nests import as_json
from regraft.graph.structure import Json

Shape = tuple[int | None, ...]
Rule = Callable[..., Port | list[Port]]
"""Takes a `Site`, the live layer or operation, and its arguments with a `Port` for each tensor."""

ELSEWHERE = (
    'Replace it, or export format="tf_saved_model" and turn that into a graph model with tensorflowjs_converter.'
)
_PASS_MASKS = ["Dense", "Activation", "Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout"]
_PASS_MASKS += ["AlphaDropout", "BatchNormalization", "LayerNormalization", "PReLU", "ReLU", "TimeDistributed"]


@dataclass(frozen=True)
class Site:
    """
    Attributes:
        shape: That of the first input, with the batch.
        result: That of the first output.
        masked: Whether Keras gives the layer a mask.
        mask: A tensor that carries that very mask, and its width.
        amid_masks: Whether any tensor of the layers model has a mask.
        steps: How many TimeDistributed are around it.
    """

    topology: Topology
    step: Step
    shape: Shape
    result: Shape
    trainable: bool
    masked: bool
    mask: tuple[Port, int] | None
    amid_masks: bool
    steps: int = 0
    serial: Iterator[int] = field(default_factory=itertools.count)

    def add(self, kind: str, inputs: Port | Sequence[Port], weights: Json | None = None, /, **settings: Any) -> Port:
        """The layer itself, which gets its name."""
        return self._add(self.step.path.replace("/", "_"), kind, inputs, weights or {}, settings)

    def aid(self, kind: str, inputs: Port | Sequence[Port], weights: Json | None = None, /, **settings: Any) -> Port:
        """A layer before or after it, that Keras does not need. Its weights are constants."""
        wish = f"{self.step.path.replace('/', '_')}_{stem_of(kind)}"
        return self._add(wish, kind, inputs, weights or {}, {**settings, "trainable": not weights})

    def unmasked(self, x: Port) -> Port:
        """Rescaling is a layer that drops a mask."""
        return self.aid("Rescaling", x, scale=1, offset=0) if x.masked else x

    def padded_in_front(self, x: Port, steps: int, width: int | None) -> Port:
        image = self.aid("ZeroPadding2D", self.reshaped(x, [None, 1, width]), padding=[[steps, 0], [0, 0]])
        return self.reshaped(image, [None, width])

    def reshaped(self, x: Port, shape: Sequence[int | None]) -> Port:
        """`shape` is without the batch."""
        if sum(size is None for size in shape) > 1:
            self.refuse("it can be written only where at most one size is unknown.", "Give the input a fixed shape.")
        return self.aid("Reshape", x, target_shape=[-1 if size is None else size for size in shape])

    def moved(self, x: Port, rank: int, source: int, target: int) -> Port:
        """With one axis in another place."""
        order = list(range(rank))
        order.insert(target % rank, order.pop(source))
        if order[0] != 0:
            self.refuse("it works across the batch.")
        return x if order == sorted(order) else self.aid("Permute", x, dims=order[1:])

    def refuse(self, cause: str, way: str = ELSEWHERE) -> NoReturn:
        raise FormatError(f"TensorFlow.js cannot run {self.step.label}: {cause} {way}")

    def require(self, layer: Any, **settings: Any) -> None:
        """Refuses other values of these settings."""
        for key, value in settings.items():
            if (given := getattr(layer, key, value)) != value:
                way = f"Change it with editor.update({self.step.path!r}, {key}={value!r}), and train again."
                self.refuse(f"it has no {key}={given!r}.", ELSEWHERE if self.steps else way)

    def _add(self, wish: str, kind: str, given: Port | Sequence[Port], weights: dict[str, Any], settings: Any) -> Port:
        inputs = [given] if isinstance(given, Port) else list(given)
        if len(inputs) > 1 and self.steps:
            self.refuse("it cannot take several tensors inside TimeDistributed.")
        if len(inputs) > 1:  # It fails to merge masks.
            inputs = list(map(self.unmasked, inputs))
        # It frees a tensor too early if one layer takes it twice.
        inputs = [
            self.aid("Activation", x, activation="linear") if x in inputs[:at] else x for at, x in enumerate(inputs)
        ]
        settings = as_json({"trainable": self.trainable, **settings})
        for _ in range(self.steps):
            inner = {"class_name": kind, "config": {"name": stem_of(kind), **settings}}
            kind, settings = "TimeDistributed", {"trainable": self.trainable, "layer": inner}
        values = {path: array(value) for path, value in weights.items() if value is not None}
        use = self.topology.add((self.step.key[0], next(self.serial), wish), wish, kind, settings, values, inputs)
        return Port(use, masked=kind in _PASS_MASKS and inputs[0].masked)


def array(value: Any) -> Any:
    return np.asarray(value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value), dtype="float32")


def settings_of(layer: Any, *keys: str) -> dict[str, Any]:
    return {key: getattr(layer, key) for key in keys}
