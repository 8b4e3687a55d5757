"""Which array of a batch each output learns from: one of the label arrays, an input, or none."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import keras

from regraft.data.ports import PortKey, Ports
from regraft.data.preprocessing import reweighted
from regraft.data.sources import Batch
from regraft.errors import EditError, quoted, suggest
from regraft.model.internals import weights_by_class

_BY_CLASS = "weights by class"


class ArrayKey(NamedTuple):
    """An array in a batch.

    Attributes:
        name: What the user calls it: "y", "y[0]", "y[digit]", "x" or "x[image]".
        port: The number of the input that it feeds, or of the output that it was given for.
    """

    name: str
    port: int | None

    @property
    def is_input(self) -> bool:
        return self.name.startswith("x")

    def among(self, keys: Iterable[ArrayKey]) -> ArrayKey | None:
        """The same array in other data, which may have it in a list where this was in a dict."""
        if self in (keys := list(keys)):
            return self
        same = [key for key in keys if self.port is not None and key.port == self.port]
        return next(iter(same or (key for key in keys if key.name == self.name and not key.is_input)), None)


def input_keys(inputs: Ports) -> list[ArrayKey]:
    names = inputs.keys_by_port()
    return [
        ArrayKey("x" if len(inputs.each) == 1 else f"x[{names.get(port.number, place)}]", port.number)
        for place, port in enumerate(inputs.each)
    ]


@dataclass(frozen=True)
class LabelChoices:
    """An output with no choice has the array that the data gives for it, if there is one. None is ever guessed.

    Attributes:
        chosen: By the output's number. None is the choice of no labels.
        offered: The label arrays that the data had at the latest choice, if there was data.
        holders: Outputs that have been the only one. A lone label array is for the first of them that is still there.
    """

    chosen: Mapping[int, ArrayKey | None] = field(default_factory=dict)
    offered: tuple[ArrayKey, ...] | None = None
    holders: tuple[int, ...] = ()

    def made_for(self, outputs: Ports) -> dict[int, ArrayKey | None]:
        """By place."""
        return {
            place: self.chosen[port.number] for place, port in enumerate(outputs.each) if port.number in self.chosen
        }

    def after_edit(self, before: Ports, after: Ports) -> LabelChoices:
        """Another layer that takes the name of an output that has gone does not get its choice."""
        holders = self.holders
        if len(before.each) == 1 < len(after.each):
            holders = tuple(dict.fromkeys((*holders, before.each[0].number)))
        last = {port.number: port.source for ports in reversed(before.earlier) for port in ports.each}
        returning = (port for port, place in zip(after.each, after.places_in(before), strict=True) if place is None)
        return replace(self, holders=holders).without(
            {port.number for port in returning if last.get(port.number) != port.source}
        )

    def for_new_data(self, y: Any, outputs: Ports) -> LabelChoices:
        """Training data that brings an output an array of its own, which it did not have, overrules its choice."""
        keys = list(self.arrays_in(y, outputs))
        if [key.name for key in keys] == ["y"]:
            return replace(self, holders=(outputs.each[0].number,)) if len(outputs.each) == 1 else self
        offered = keys if self.offered is None else self.offered
        return self.without({key.port for key in keys if key.among(offered) is None})

    def without(self, numbers: Collection[int | None]) -> LabelChoices:
        return replace(self, chosen={number: key for number, key in self.chosen.items() if number not in numbers})

    def list_keys(self, y: Any) -> list[PortKey] | None:
        """While there are choices, a list of labels is for the outputs that it was for when they were made."""
        offered = self.offered or ()
        keys = [
            PortKey.of(key.name, key.port, is_of_list=True)
            for place, key in enumerate(offered)
            if key.name == f"y[{place}]" and key.port is not None
        ]
        return keys if self.chosen and isinstance(y, list | tuple) and len(y) == len(keys) == len(offered) else None

    def arrays_in(self, y: Any, outputs: Ports, trained: Sequence[int] = ()) -> dict[ArrayKey, Any]:
        """Those in a batch's labels or sample weights. As in Keras, a short list may be for the `trained` outputs."""
        if isinstance(y, dict) and outputs.keys_by_port():
            return {
                ArrayKey(f"y[{at if getattr(key, 'is_of_list', False) else key}]", getattr(key, "port", None)): array
                for at, (key, array) in enumerate(outputs.bound(y).items())
                if hasattr(array, "shape")
            }
        arrays = [] if y is None else keras.tree.flatten(y)
        numbers = [port.number for port in outputs.each]
        holder = [number for number in self.holders if number in numbers][:1]
        ports = next((each for each in (numbers, trained, holder) if len(each) == len(arrays)), [None] * len(arrays))
        return {
            ArrayKey("y" if len(arrays) == 1 else f"y[{at}]", port): array
            for at, (port, array) in enumerate(zip(ports, arrays, strict=True))
            if array is not None
        }


class OutputLabels(NamedTuple):
    """The choices, with the model that they are for. `trained` are the outputs that have a loss, if not all do."""

    choices: LabelChoices
    inputs: Ports
    outputs: Ports
    trained: Sequence[int]

    def label_arrays(self, y: Any) -> dict[ArrayKey, Any]:
        return self.choices.arrays_in(y, self.outputs, self.trained)

    def on_offer(self, batch: Batch | None) -> list[ArrayKey]:
        """Before there is data, it is taken to have one array of labels."""
        return [*(self.label_arrays(batch.y) if batch else [ArrayKey("y", None)]), *input_keys(self.inputs)]

    def keys(self, batch: Batch | None) -> list[ArrayKey | None]:
        """That of each output's labels. None where it has none, or the batch lacks the chosen ones."""
        offer, chosen = self.on_offer(batch), self.choices.made_for(self.outputs)
        return [
            (choice := chosen[place]) and choice.among(offer) if place in chosen else self._own(port.number, offer)
            for place, port in enumerate(self.outputs.each)
        ]

    def _own(self, number: int, keys: Iterable[ArrayKey]) -> ArrayKey | None:
        """Of two arrays for one output, the one under its present name counts."""
        own = [key for key in keys if key.port == number]
        present = ArrayKey(f"y[{self.outputs.keys_by_port().get(number)}]", number)
        return present if present in own else next(reversed(own), None)

    def array(self, batch: Batch, key: ArrayKey | None) -> Any | None:
        if key is None or not key.is_input:
            return key and self.label_arrays(batch.y)[key]
        return keras.tree.flatten(self.inputs.arranged(batch.x, "inputs"))[input_keys(self.inputs).index(key)]

    def arrays(self, batch: Batch) -> list[Any | None]:
        return [self.array(batch, key) for key in self.keys(batch)]

    def weights(self, batch: Batch, ranks: Sequence[int], stacked_axes: int) -> list[Any | None]:
        """Each output's sample weights, which go with its labels. `ranks` are the outputs'."""
        weights, by_class = sample_weights(batch)
        keyed = self.label_arrays(weights) if isinstance(weights, dict | list | tuple) else None
        with_own_labels = {key.port for key in self.label_arrays(batch.y)}

        def of(number: int, key: ArrayKey, rank: int) -> Any | None:
            found = None if by_class and key.is_input else weights
            if keyed is not None:
                own = self._own(number, keyed) if key.is_input or number not in with_own_labels else None
                found = (own := own or key.among(keyed)) and keyed[own]
            return _row_weights(found, rank, stacked_axes) if key.is_input else found

        each = zip(self.outputs.each, self.keys(batch), ranks, strict=True)
        return [key and of(port.number, key, rank) for port, key, rank in each]

    def read(self, given: Any, batch: Batch | None) -> dict[int, ArrayKey | None]:
        """The `labels` of `compile`, by the outputs' places."""
        places = range(len(self.outputs.each))
        if not isinstance(given, Mapping):
            given = dict.fromkeys(places, given)
        numbers = [port.number for port in self.outputs.each]
        offer, chosen = {key.name: key for key in self.on_offer(batch)}, {}
        for output, name in self.outputs.bound(dict(given)).items():
            place = numbers.index(output.port) if isinstance(output, PortKey) else output
            if type(place) is not int or place not in places:
                names = self.outputs.keys
                raise EditError(f'labels names an output "{output}" that there is not. {suggest(output, names)}')
            if name is not None and not (isinstance(name, str) and name in offer):
                what = f'"{name}"' if isinstance(name, str) else f"a {type(name).__name__}"
                raise EditError(
                    f'the labels of "{self.outputs.present[place]}" may be {quoted(offer)} or None, not {what}. '
                    "To give other arrays, assign editor.data."
                )
            chosen[place] = None if name is None else offer[name]
        return chosen

    def name_of(self, place: int) -> str | int:
        """What `read` knows an output by."""
        return self.outputs.keys_by_port().get(self.outputs.each[place].number, place)

    def choosing(self, chosen: Mapping[int, ArrayKey | None], batch: Batch | None) -> LabelChoices:
        by_number = {self.outputs.each[place].number: key for place, key in chosen.items()}
        offered = batch and tuple(self.label_arrays(batch.y))
        return replace(self.choices, chosen={**self.choices.chosen, **by_number}, offered=offered)

    def lack_of(self, place: int, batch: Batch) -> str:
        """Why an output has no labels in this batch, and what to do."""
        name, offer = self.outputs.present[place], self.on_offer(batch)
        if (choice := self.choices.made_for(self.outputs).get(place)) is not None:
            cause = f'"{name}" learns from "{choice.name}", which is not there.'
        elif batch.y is None:
            cause = f'the loss of "{name}" needs labels, but the data has none. Give it as (x, y).'
        else:
            cause = f'the model needs labels for {quoted(self.outputs.keys)}, but the data has none for "{name}".'
        return (
            f"{cause} Choose {quoted(key.name for key in offer)} or none for it, in its Labels menu or with "
            f"editor.compile(labels={{{json.dumps(self.name_of(place), ensure_ascii=False)}: …}})."
        )


def with_class_weights(batch: Batch, class_weight: Any) -> Batch:
    """They are marked, since unlike sample weights they are only for the outputs that learn from those classes."""
    if len(arrays := [each for each in keras.tree.flatten(batch.y) if each is not None]) != 1:
        raise EditError(f"class_weight needs one array of labels, and the data has {len(arrays)}. Use sample weights.")
    return reweighted(batch, {_BY_CLASS: weights_by_class(arrays[0], class_weight)})


def sample_weights(batch: Batch) -> tuple[Any, bool]:
    """Its weights, and whether they go by class."""
    by_class = isinstance(batch.sample_weight, dict) and _BY_CLASS in batch.sample_weight
    return batch.sample_weight[_BY_CLASS] if by_class else batch.sample_weight, by_class


def _row_weights(weights: Any, output_rank: int, stacked_axes: int) -> Any | None:
    """For an output that learns from an input. Weights for each position are those of other labels, and give None."""
    if weights is None or any(size != 1 for size in tuple(weights.shape)[1 + stacked_axes :]):
        return None
    return weights[(..., *[None] * (output_rank - 1 + stacked_axes - len(weights.shape)))]
