"""Putting stored arrays into a model. Each weight gets one and each array finds a weight, or the file is refused."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from regraft.errors import FormatError, cause_of, some
from regraft.files.read.hdf5 import StoredArray, StoredLayer
from regraft.files.read.keras2.weight_conversion import in_new_layout
from regraft.files.read.weight_pairing import (
    AmbiguousError,
    NamedShape,
    StoredOrder,
    distinct,
    layers_within,
    model_in,
    names_within,
    pair_by_name,
    role_of,
)
from regraft.graph.layer_paths import stem_of
from regraft.model.variables import variables_of

Pairs = list[tuple[Any, list[StoredArray]]]
"""Layers that are not models, each with its arrays."""

_ADVICE = "Check that the weights were saved from this architecture. To copy those that fit, use regraft.transfer."


class WeightLoader:
    """`sources` gets the name of the array that went into each weight, by the weight's id.

    `saved_together` says that the arrays were saved with the model's config, and so with the same layers frozen.
    """

    def __init__(self, model: Any, stored_order: StoredOrder, backend: str, *, saved_together: bool) -> None:
        self._saved_together = saved_together
        self._model = model
        self._order = stored_order
        self._backend = backend
        self.sources: dict[int, str] = {}

    def from_layers(self, stored: Sequence[StoredLayer]) -> None:
        """From an HDF5 file of either generation."""
        if any(layer.class_hint for layer in stored):
            self._by_class(self._model, stored)
        else:
            for layer, each in self._matched(self._order.weighted(self._model), stored):
                self._assign(self._spread(layer, list(each.arrays)))
        self._finish()

    def from_names(self, arrays: list[StoredArray]) -> None:
        """From arrays in any order, whose names say which layer each belongs to."""
        pairs, unclaimed = self._by_name(self._model, arrays)
        if unclaimed:
            raise FormatError(f"its weights {some([each.name for each in unclaimed])} belong to no layer. {_ADVICE}")
        self._assign([pair for layer, own in pairs for pair in self._paired(layer, own)])
        self._finish()

    def _matched(self, layers: list[Any], stored: Sequence[StoredLayer]) -> list[tuple[Any, StoredLayer]]:
        """By name if all names agree, else by order, as Keras does: automatic names differ from run to run."""
        names, by_name = [self._order.name_of(layer) for layer in layers], {each.name: each for each in stored}
        if len(stored) != len(layers):
            missing = [name for name in names if name not in by_name]
            extra = [name for name in by_name if name and name not in names]
            odd = f"none for {some(missing)}" if len(stored) < len(layers) else f"some for {some(extra)}"
            raise FormatError(
                f"the model needs weights for {len(layers)} layers, but {len(stored)} are stored"
                f"{f', with {odd}' if all(by_name) else ''}. {_ADVICE}"
            )
        in_order = [by_name[name] for name in names] if set(names) == set(by_name) else stored
        return list(zip(layers, in_order, strict=True))

    def _spread(self, layer: Any, arrays: list[StoredArray]) -> Pairs:
        """Keras 2 stores a nested model as one list, whose order depends on what was frozen when it was saved."""
        if model_in(layer) is None:
            return self._paired(layer, arrays)
        pairs, unclaimed = self._by_name(layer, arrays)
        if unclaimed or any(len(own) != len(leaf.weights) for leaf, own in pairs):
            if not self._saved_together or (in_order := self._as_frozen(layer, arrays)) is None:
                return self._paired(layer, arrays)
            pairs = in_order
        return [pair for leaf, own in pairs for pair in self._paired(leaf, own)]

    def _as_frozen(self, layer: Any, arrays: list[StoredArray]) -> Pairs | None:
        """By the order that the model's own flags give. Releases differ in what freezing all of it did to that."""
        leaves = self._order.distinct_leaves(layer)
        weights = [each for leaf in leaves for each in leaf.weights]
        trained = {id(each) for leaf in leaves if self._order.was_trainable(leaf) for each in leaf.weights}
        statistics = {id(each) for each in weights if each.name.startswith("moving_")}
        orders = [
            sorted(weights, key=lambda each: id(each) not in trained or id(each) in statistics),
            sorted(weights, key=lambda each: not each.trainable),
            sorted(weights, key=lambda each: id(each) in statistics),
        ]
        for order in orders if len(weights) == len(arrays) else ():
            found = {id(weight): array for weight, array in zip(order, arrays, strict=True)}
            if all(_could_be(weight, found[id(weight)]) for weight in weights):
                return [(leaf, [found[id(each)] for each in _in_stored_order(leaf)]) for leaf in leaves]
        return None

    def _paired(self, layer: Any, arrays: list[StoredArray]) -> Pairs:
        """The layer, or each that is in it, with its arrays in the order of its weights."""
        leaves, named = self._order.distinct_leaves(layer), dict[int, NamedShape]()
        for leaf, above in self._order.leaves(layer):
            names = names_within(leaf)
            paths = {id(each): names[path] for path, each in variables_of(leaf).items()}
            for weight in _in_stored_order(leaf):
                name = "/".join([*above, self._order.name_of(leaf), paths[id(weight)]])
                named.setdefault(id(weight), NamedShape(name, tuple(weight.shape)))
        if len(named) != len(arrays):
            raise FormatError(f'"{layer.name}" has {len(named)} weights, but {len(arrays)} are stored. {_ADVICE}')
        try:
            places = pair_by_name(list(named.values()), [NamedShape(each.name, each.value.shape) for each in arrays])
        except AmbiguousError as error:
            raise FormatError(
                f'its arrays {some(error.args, 3)} fit several layers in "{layer.name}", and their order depends on '
                "what was frozen when they were saved. Give those layers the names that they have in the file."
            ) from None
        found = {key: arrays[place] for key, place in zip(named, places, strict=True)}
        return [(leaf, [found[id(each)] for each in _in_stored_order(leaf)]) for leaf in leaves]

    def _by_name(self, model: Any, arrays: list[StoredArray]) -> tuple[Pairs, list[StoredArray]]:
        known: dict[str, list[tuple[Any, tuple[str, ...]]]] = {}
        for leaf, above in self._order.leaves(model):
            known.setdefault(self._order.name_of(leaf), []).append((leaf, above))
        pairs: dict[int, tuple[Any, list[StoredArray]]] = {
            id(leaf): (leaf, []) for each in known.values() for leaf, _ in each
        }
        unclaimed: list[StoredArray] = []
        for array in arrays:
            # The owner is the first layer that the path names. A name may have slashes, so the longest counts.
            parts = array.name.split("/")[:-1][:32]
            names = ("/".join(parts[at:end]) for at in range(len(parts)) for end in range(len(parts), at, -1))
            found = next((known[name] for name in names if name in known), [])
            best = max((len(set(above) & set(parts)) for _, above in found), default=0)
            owners = distinct(leaf for leaf, above in found if len(set(above) & set(parts)) == best)
            (pairs[id(owners[0])][1] if len(owners) == 1 else unclaimed).append(array)
        return list(pairs.values()), unclaimed

    def _assign(self, pairs: Pairs) -> None:
        for layer, arrays in pairs:
            weights = _in_stored_order(layer)
            stored = {id(weight): _numbers(array) for weight, array in zip(weights, arrays, strict=True)}
            values = in_new_layout(layer, stored, self._backend)
            for weight, array in zip(weights, arrays, strict=True):
                self.sources[id(weight)], value = array.name, values[id(weight)]
                if value.shape != tuple(weight.shape):
                    raise FormatError(
                        f'"{layer.name}/{weight.name}" has shape {tuple(weight.shape)}, '
                        f"but the stored array has {value.shape}. {_ADVICE}"
                    )
                weight.assign(np.ascontiguousarray(value, weight.dtype).reshape(value.shape))

    def _by_class(self, model: Any, stored: Sequence[StoredLayer], done: set[int] | None = None) -> None:
        """Keras 3 numbers the layers of each class, and stores a layer that is shared only where it first meets it."""
        done = set() if done is None else done
        waiting: dict[str, list[StoredLayer]] = {}
        for each in stored:
            waiting.setdefault(_key(each.class_hint or ""), []).append(each)
        for layer in self._order.weighted(model):
            if all(id(weight) in done for weight in layer.weights):
                continue
            if not (queue := waiting.get(_key(self._order.class_of(model, layer)))):
                raise FormatError(f'no weights are stored for "{layer.name}" ({type(layer).__name__}). {_ADVICE}')
            self._load(layer, queue.pop(0), done)
        if extra := [each.name or each.class_hint or "the model" for queue in waiting.values() for each in queue]:
            raise FormatError(f"weights are stored for {some(extra)}, which the model has no layers for. {_ADVICE}")

    def _load(self, layer: Any, stored: StoredLayer, done: set[int]) -> None:
        if stored.layers and (model := model_in(layer)):
            return self._by_class(model, stored.layers, done)
        stores: dict[str, dict[str, Any]] = {}
        for array in stored.arrays:
            path, _, key = array.name.rpartition("vars/")
            stores.setdefault(path, {})[key] = _numbers(array)
        for path, store in stores.items():
            try:
                part = _part_at(layer, path.split("/")[:-1])
                part.load_own_variables(store)
            except Exception as error:
                raise FormatError(
                    f'the arrays stored for "{layer.name}" do not fit. {cause_of(error)} {_ADVICE}'
                ) from None
            inner = {id(weight) for each in layers_within(part)[1:] for weight in each.weights}
            done |= {id(weight) for weight in part.weights} - inner
        if missing := [weight.name for weight in layer.weights if id(weight) not in done]:
            raise FormatError(f'"{layer.name}" has no stored array for {some(missing)}. {_ADVICE}')

    def _finish(self) -> None:
        for part in layers_within(self._model):
            if type(part).__name__ == "Normalization":
                part.finalize_state()  # It computes with a copy of its weights.


def _in_stored_order(layer: Any) -> list[Any]:
    return distinct([*layer.trainable_weights, *layer.non_trainable_weights])


def _could_be(weight: Any, array: StoredArray) -> bool:
    role = role_of(array.name)
    named = role in ("kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")
    return array.value.shape == tuple(weight.shape) and (not named or role == role_of(weight.name))


def _numbers(array: StoredArray) -> Any:
    if array.value.dtype.kind not in "biuf" and array.value.dtype.name != "bfloat16":
        raise FormatError(f'its array "{array.name}" holds {array.value.dtype}, not numbers, so it is no weight.')
    return array.value


def _key(class_name: str) -> str:
    return stem_of(class_name).replace("_", "").replace("cudnn", "")


def _part_at(part: Any, steps: list[str]) -> Any:
    """Follows the attributes and the numbered list entries that Keras 3 makes a path of."""
    for step in steps:
        if isinstance(part, list | tuple | dict):
            kind, number = re.fullmatch(r"(.*?)(?:_(\d+))?", step).groups()  # type: ignore[union-attr]
            entries = part.values() if isinstance(part, dict) else part
            part = [each for each in entries if _key(type(each).__name__) == _key(kind)][int(number or 0)]
        elif step.startswith("__"):
            raise KeyError(step)
        else:
            part = next(getattr(part, name) for name in (step, f"_{step}", step.lstrip("_")) if hasattr(part, name))
    return part
