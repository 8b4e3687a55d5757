"""A context whose generator can be saved and put back."""

import copy
from typing import Any

from regraft.keras_bridge.context import Context as Base


class Context(Base):
    @property
    def draws(self) -> Any:
        """The state of the editor's own generator, or None if it has no seed."""
        return None if self._random is None else self._random.getstate()

    @draws.setter
    def draws(self, state: Any) -> None:
        if self._random is not None and state is not None:
            self._random.setstate(state)

    def twin(self) -> "Context":
        twin = copy.copy(self)
        twin._random = copy.copy(self._random)
        return twin
