"""The loss that training lowers, taken apart by output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from regraft.data.sources import Source
from regraft.errors import EditError
from regraft.training.editor_state import EditorState


class Term(NamedTuple):
    """`loss` is as it was given to `compile`, or None for an output that has none."""

    loss: Any
    weight: float

    @property
    def kind(self) -> str:
        """The loss's type in lower case, with no underscores."""
        name = self.loss if isinstance(self.loss, str) else getattr(self.loss, "__name__", type(self.loss).__name__)
        return str(name).replace("_", "").lower()

    @property
    def is_cross_entropy(self) -> bool:
        """One of Keras' own, whose settings are known."""
        own = isinstance(self.loss, str) or str(getattr(self.loss, "__module__", "")).startswith("keras.")
        return own and (self.kind.endswith("crossentropy") or self.kind in ("bce", "cce"))

    def setting(self, name: str) -> Any:
        """Of a cross-entropy. Any other loss has none."""
        return self.loss.get_config().get(name) if self.is_cross_entropy and isinstance(self.loss, keras.Loss) else None


def terms_of(state: EditorState, source: Source) -> Sequence[Term]:
    outputs = state.recipe.outputs
    try:
        arguments = state.recipe.arguments(state.sample or source.sample, {})
    except EditError:
        arguments = {}
    losses, weights = (outputs.spread(arguments.get(key)) for key in ("loss", "loss_weights"))
    return [Term(loss, 1.0 if weight is None else weight) for loss, weight in zip(losses, weights, strict=True)]
