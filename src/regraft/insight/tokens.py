"""Which of a model's tensors are sequences of tokens, with their ids, padding and vocabulary."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Step, Wire
from regraft.insight.vocabularies import LOOKUPS, LookupVocabulary, Vocabulary, held_vocabularies, one_of
from regraft.model.forward_passes import RepeatedPasses
from regraft.model.internals import layers_within

_NOT_TOKENS = ("mask", "segment", "position", "type")


class TokenRows(NamedTuple):
    """One tensor of tokens, for some rows.

    Attributes:
        ids: Rows by positions.
        unpadded: True for each position that is no padding.
        sizes: How many tokens the model takes there to be, by each embedding that it looks them up in.
        mask: The input that marks the padding, if there is one.
    """

    wire: Wire
    ids: Any
    unpadded: Any
    vocabulary: Vocabulary
    sizes: frozenset[int]
    mask: Wire | None

    def real_ids(self, row: int) -> list[int]:
        return list(map(int, self.ids[row][self.unpadded[row]]))

    def length(self, row: int) -> int:
        """Without the padding at the end."""
        return int(np.flatnonzero(self.unpadded[row]).max(initial=0)) + 1


class Tokens:
    """Tokens are an input of ids or of one-hot rows, or what a lookup layer gives."""

    def __init__(self, passes: RepeatedPasses) -> None:
        self.passes, self._flat = passes, passes.flat

    @cached_property
    def held(self) -> list[Vocabulary]:
        return held_vocabularies(self._flat.checked.graph)

    @cached_property
    def looked_up(self) -> dict[Wire, Vocabulary]:
        return {
            step.outputs[0]: LookupVocabulary(step.node.original.layer)
            for step in self._flat.steps.values()
            if step.node.original and isinstance(step.node.original.layer, LOOKUPS)
            if step.node.settings.get("output_mode") == "int" and not step.node.settings.get("invert")
            if len(step.specs[0].shape) == 2 and not step.specs[0].ragged
        }

    def of(self, inputs: Sequence[Any]) -> dict[Wire, TokenRows]:
        """`inputs` are a batch for the model."""
        arrays = dict(zip(self._flat.inputs, inputs, strict=True))
        found = {wire: ids for wire, array in arrays.items() if (ids := self._ids_in(wire, array)) is not None}
        if wires := list(self.looked_up):

            def make() -> tuple[TensorFunction, None]:
                steps = self.passes.steps_to(wires)
                return lambda tensors: list(map(self.passes.infer(steps, tensors, wires).get, wires)), None

            found |= zip(wires, self.passes.run("tokens", make, inputs)[0], strict=True)
        return {wire: self._rows(wire, ids.astype(int), arrays) for wire, ids in found.items() if ids.shape[1] > 1}

    def behind(self, wire: Wire, found: dict[Wire, TokenRows]) -> TokenRows | None:
        """The tokens whose positions a tensor has: the first that are met, by way of each layer's main input."""
        pending, seen = [wire], set()
        while pending:
            if (wire := pending.pop()) in found:
                return found[wire]
            if wire not in seen and (step := self._flat.steps[wire.step]).inputs:
                seen.add(wire)
                pending += [*reversed(step.operands), query_of(step)]
        return None

    def _ids_in(self, wire: Wire, array: Any) -> Any | None:
        name = self._flat.steps[wire.step].path.lower()
        if array.dtype.kind not in "biuf" or array.ndim not in (2, 3) or any(word in name for word in _NOT_TOKENS):
            return None
        if array.ndim == 3:
            is_one_hot = array.shape[2] > 2 and np.isin(array, (0, 1)).all() and (array.sum(-1) == 1).all()
            return array.argmax(-1) if is_one_hot else None
        return array if self._sizes(wire) and (array == array.astype(int)).all() else None

    def _readers(self, wire: Wire) -> list[Step]:
        """The first layers with weights that a tensor reaches."""
        pending, met = [wire], dict[Step, bool]()
        while pending:
            for step in self._flat.users[pending.pop()]:
                if step not in met:
                    met[step] = bool(self._flat.checked.variables_of(step.node))
                    pending += () if met[step] else step.outputs
        return [step for step, has_weights in met.items() if has_weights]

    def _sizes(self, wire: Wire) -> frozenset[int]:
        if len(shape := self._flat.spec_of(wire).shape) == 3:
            return frozenset([shape[2] or 0])
        specs = (each for step in self._readers(wire) for each in self._flat.checked.variables_of(step.node).items())
        return frozenset(spec.shape[0] for name, spec in specs if name.endswith("embeddings") and spec.shape)

    def _rows(self, wire: Wire, ids: Any, arrays: dict[Wire, Any]) -> TokenRows:
        sizes = self._sizes(wire)
        # An embedding may have rows to spare.
        fitting = [each for each in self.held if ids.max() < each.size <= max(sizes, default=0)]
        exact = [each for each in fitting if each.size in sizes]
        vocabulary = self.looked_up.get(wire) or one_of(exact or fitting) or Vocabulary()
        if mask := self._mask_for(wire, {each for each, array in arrays.items() if array.shape == ids.shape}):
            return TokenRows(wire, ids, arrays[mask] != 0, vocabulary, sizes, mask)
        readers = (step.node.original.layer for step in self._readers(wire) if step.node.original)
        masks_zero = any(getattr(part, "mask_zero", False) for layer in readers for part in layers_within(layer))
        pads = masks_zero or (isinstance(vocabulary, LookupVocabulary) and vocabulary.end == 0)
        return TokenRows(wire, ids, (ids != 0) | (not pads), vocabulary, sizes, None)

    def _mask_for(self, wire: Wire, alike: set[Wire]) -> Wire | None:
        """Of several masks, the one whose name begins as that of the tokens, as in "decoder_padding_mask"."""
        names = {each: self._flat.steps[each.step].path for each in (wire, *alike)}
        masks = [each for each in alike if names[each].endswith("mask")]
        if len(masks) > 1:
            masks = [each for each in masks if names[each].partition("_")[0] == names[wire].partition("_")[0]]
        return masks[0] if len(masks) == 1 else None


def query_of(step: Step) -> Wire:
    """The input whose positions the layer's output has."""
    query = step.kwargs.get("query")
    return query if isinstance(query, Wire) else step.main
