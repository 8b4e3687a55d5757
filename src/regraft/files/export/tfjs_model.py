"""The TensorFlow.js layers model as it is put together, and what a rule works with while it adds to that."""

import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import keras
import numpy as np

from regraft.errors import FormatError
from regraft.graph.flat_graph import Step
from regraft.graph.layer_paths import free_name, stem_of
from regraft.graph.nests import as_json
from regraft.graph.shapes import Shape
from regraft.graph.structure import Json

# The loader keeps layers in a JavaScript object, which has these keys from the start.
_INHERITED = {"constructor", "hasOwnProperty", "isPrototypeOf", "propertyIsEnumerable", "valueOf"}
_INHERITED |= {"toLocaleString", "toString"}

USE_GRAPH_MODEL = (
    'Replace it, or export format="tf_saved_model" and turn that into a graph model with tensorflowjs_converter.'
)
_PASS_MASKS = ["Dense", "Activation", "Dropout", "SpatialDropout1D", "GaussianNoise", "GaussianDropout"]
_PASS_MASKS += ["AlphaDropout", "BatchNormalization", "LayerNormalization", "PReLU", "ReLU", "TimeDistributed"]


@dataclass(eq=False)
class TfjsLayer:
    name: str
    kind: str
    settings: Json
    weights: Mapping[str, Any]
    calls: list["TfjsCall"] = field(default_factory=list)


@dataclass(eq=False)
class TfjsCall:
    """One call of a layer."""

    entry: TfjsLayer
    inputs: Sequence["TfjsTensor"]


@dataclass(frozen=True)
class TfjsTensor:
    """One tensor, and whether it carries a mask in TensorFlow.js."""

    call: TfjsCall
    output: int = 0
    masked: bool = False


class LayersModel:
    """`reserved` are the names that the model's own layers are going to ask for."""

    def __init__(self, reserved: Sequence[str]) -> None:
        self.calls: list[TfjsCall] = []
        self._entries: dict[Hashable, TfjsLayer] = {}
        self._reserved = set(reserved)
        self._taken = set(_INHERITED)

    def add(
        self, key: Hashable, preferred: str, kind: str, settings: Json, weights: Json, inputs: Sequence[TfjsTensor]
    ) -> TfjsCall:
        """The same `key` and settings give another call of the same layer."""
        key = (key, preferred, kind, repr(settings))
        if key not in self._entries:
            stem = re.sub(r"[^A-Za-z0-9_.-]", "_", preferred)
            stem = stem if stem[:1].isalnum() else f"layer{stem}"
            is_own = stem == preferred and preferred in self._reserved and preferred not in self._taken
            name = preferred if is_own else free_name(stem, self._taken | self._reserved)
            self._taken.add(name)
            self._entries[key] = TfjsLayer(name, kind, settings, weights)
        self.calls.append(call := TfjsCall(self._entries[key], inputs))
        call.entry.calls.append(call)
        return call

    def weights(self) -> dict[str, Any]:
        return {f"{each.name}/{path}": value for each in self._entries.values() for path, value in each.weights.items()}

    def config(self, name: str, inputs: Sequence[TfjsTensor], outputs: Sequence[TfjsTensor]) -> Json:
        """In the form of Keras 2."""
        numbers = self._call_numbers()

        def reference(tensor: TfjsTensor) -> list[Any]:
            return [tensor.call.entry.name, numbers[tensor.call], tensor.output]

        def layer(entry: TfjsLayer) -> Json:
            calls = [call for call in sorted(entry.calls, key=numbers.__getitem__) if call.inputs]
            inbound: list[Any] = [[[*reference(tensor), {}] for tensor in call.inputs] for call in calls]
            config = {"name": entry.name, **entry.settings}
            return {"class_name": entry.kind, "name": entry.name, "config": config, "inbound_nodes": inbound}

        config = {"name": name, "layers": [layer(entry) for entry in self._entries.values()]}
        config |= {"input_layers": list(map(reference, inputs)), "output_layers": list(map(reference, outputs))}
        return {"class_name": "Model", "config": config}

    def _call_numbers(self) -> dict[TfjsCall, int]:
        """The loader goes round the layers, and numbers the calls of each as their inputs become ready."""
        numbers: dict[TfjsCall, int] = {}
        while len(numbers) < len(self.calls):
            for entry in self._entries.values():
                for call in entry.calls:
                    if call not in numbers and all(tensor.call in numbers for tensor in call.inputs):
                        numbers[call] = sum(each in numbers for each in entry.calls)
        return numbers


TfjsInputs = TfjsTensor | Sequence[TfjsTensor]
TfjsRule = Callable[..., TfjsTensor | list[TfjsTensor]]
"""Takes a `CallTranslation`, the live layer or operation, and its arguments with a `TfjsTensor` for each tensor."""


@dataclass(frozen=True)
class CallTranslation:
    """One call of one Keras layer, as a rule sees it while it adds the layers that stand for it.

    Attributes:
        shape: That of the first input, with the batch.
        result: That of the first output.
        masked: Whether Keras gives the layer a mask.
        mask: A tensor that carries that very mask, and its width.
        amid_masks: Whether any tensor of the layers model has a mask.
        steps: How many TimeDistributed are around it.
    """

    model: LayersModel
    step: Step
    shape: Shape
    result: Shape
    trainable: bool
    masked: bool
    mask: tuple[TfjsTensor, int] | None
    amid_masks: bool
    steps: int = 0
    serial: Iterator[int] = field(default_factory=itertools.count)

    def add(self, kind: str, inputs: TfjsInputs, weights: Json | None = None, /, **settings: Any) -> TfjsTensor:
        """The layer itself, which gets its name."""
        return self._add(self.step.path.replace("/", "_"), kind, inputs, weights or {}, settings)

    def extra(self, kind: str, inputs: TfjsInputs, weights: Json | None = None, /, **settings: Any) -> TfjsTensor:
        """A layer before or after it, that Keras does not need. Its weights are constants."""
        preferred = f"{self.step.path.replace('/', '_')}_{stem_of(kind)}"
        return self._add(preferred, kind, inputs, weights or {}, {**settings, "trainable": not weights})

    def unmasked(self, x: TfjsTensor) -> TfjsTensor:
        """Rescaling is a layer that drops a mask."""
        return self.extra("Rescaling", x, scale=1, offset=0) if x.masked else x

    def padded_in_front(self, x: TfjsTensor, steps: int, width: int | None) -> TfjsTensor:
        image = self.extra("ZeroPadding2D", self.reshaped(x, [None, 1, width]), padding=[[steps, 0], [0, 0]])
        return self.reshaped(image, [None, width])

    def reshaped(self, x: TfjsTensor, shape: Sequence[int | None]) -> TfjsTensor:
        """`shape` is without the batch."""
        if sum(size is None for size in shape) > 1:
            self.refuse("it can be written only where at most one size is unknown.", "Give the input a fixed shape.")
        return self.extra("Reshape", x, target_shape=[-1 if size is None else size for size in shape])

    def moved(self, x: TfjsTensor, rank: int, source: int, target: int) -> TfjsTensor:
        """With one axis in another place."""
        order = list(range(rank))
        order.insert(target % rank, order.pop(source))
        if order[0] != 0:
            self.refuse("it works across the batch.")
        return x if order == sorted(order) else self.extra("Permute", x, dims=order[1:])

    def refuse(self, cause: str, way: str = USE_GRAPH_MODEL) -> NoReturn:
        raise FormatError(f"TensorFlow.js cannot run {self.step.label}: {cause} {way}")

    def require(self, layer: Any, **settings: Any) -> None:
        """Refuses other values of these settings."""
        for key, value in settings.items():
            if (given := getattr(layer, key, value)) != value:
                way = f"Change it with editor.update({self.step.path!r}, {key}={value!r}), and train again."
                self.refuse(f"it has no {key}={given!r}.", USE_GRAPH_MODEL if self.steps else way)

    def _add(self, preferred: str, kind: str, given: TfjsInputs, weights: dict[str, Any], settings: Any) -> TfjsTensor:
        inputs = [given] if isinstance(given, TfjsTensor) else list(given)
        if len(inputs) > 1 and self.steps:
            self.refuse("it cannot take several tensors inside TimeDistributed.")
        if len(inputs) > 1:  # It fails to merge masks.
            inputs = list(map(self.unmasked, inputs))
        # It frees a tensor too early if one layer takes it twice.
        inputs = [
            self.extra("Activation", x, activation="linear") if x in inputs[:at] else x for at, x in enumerate(inputs)
        ]
        settings = as_json({"trainable": self.trainable, **settings})
        for _ in range(self.steps):
            inner = {"class_name": kind, "config": {"name": stem_of(kind), **settings}}
            kind, settings = "TimeDistributed", {"trainable": self.trainable, "layer": inner}
        values = {path: float_array(value) for path, value in weights.items() if value is not None}
        call = self.model.add((self.step.key[0], next(self.serial)), preferred, kind, settings, values, inputs)
        return TfjsTensor(call, masked=kind in _PASS_MASKS and inputs[0].masked)


def float_array(value: Any) -> Any:
    return np.asarray(value if isinstance(value, np.ndarray) else keras.ops.convert_to_numpy(value), dtype="float32")


def attributes_of(layer: Any, *keys: str) -> dict[str, Any]:
    return {key: getattr(layer, key) for key in keys}
