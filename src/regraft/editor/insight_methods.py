"""Finding layers and measuring them, as methods of an editor."""

from abc import abstractmethod
from collections.abc import Sequence

from regraft.editing.layer_search import find_layers
from regraft.errors import refusing
from regraft.insight.profile import Profile, profile_of
from regraft.state.editor_state import EditorState

_Type = type | str


class Insights:
    @property
    @abstractmethod
    def _state(self) -> EditorState: ...

    def find(self, pattern: str = "*", *, type: _Type | Sequence[_Type] | None = None) -> list[str]:
        """The names of the layers that match, in the order of `layers`. `update` and `insert` take such a list.

        Args:
            pattern: A glob, such as `"conv*"`. It also matches inside nested models and blocks, so `"conv*"` finds
                `"backbone/conv1"`.
            type: A class, which matches its subclasses too; the name of one, or a glob such as `"*Conv*"`; or several
                of those. The name of an activation, such as `"relu"`, matches each layer that has it or is it.

        Returns:
            The names, of which there may be none.

        Raises:
            EditError: If the pattern is not text, or the type is neither a class nor text.
        """
        with refusing("find layers"):
            return find_layers(self._state.graph(), pattern, type)

    def profile(self) -> Profile:
        """Measures what each layer and block costs and what it is worth. It changes nothing, and can be interrupted.

        The sample is of the validation data, or else of the training data. Training waits meanwhile.

        Returns:
            A table, whose `rows` has a dict for each name.

        Raises:
            EditError: If the model has no layers, or a batch is open.
        """
        return profile_of(self._state)
