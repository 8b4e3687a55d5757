"""One step of undo or redo."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from regraft.keras_bridge.context import Context
from regraft.versions.elsewhere import Elsewhere
from regraft.weights.cache import Weight, WeightCache
from regraft.weights.revision import Revision, refill


class Step(NamedTuple):
    """An edit that can be undone or redone, and the revision on its other side. A rewind has more there.

    `untrained` is whether that revision has taken no step since an edit made it.
    """

    action: str
    revision: Revision
    same_architecture: bool
    elsewhere: Elsewhere | None = None
    untrained: bool = True

    @contextmanager
    def filling(self, cache: WeightCache) -> Iterator[None]:
        """After a failure in here, what was freed is so again. The next try would take its new values for the old."""
        freed = [weight for weight in self.revision.tags if weight.variable is None and not cache.holds(weight)]
        try:
            yield
        except BaseException:
            for weight in freed:
                weight.free()
            raise

    def fill(self, cache: WeightCache, context: Context) -> tuple[list[Weight], list[str]]:
        """Gives each of its weights a variable. Returns those that a rewind had kept, and the paths of the new ones."""
        cache.bring_back(self.revision.tags)
        returned = self.elsewhere.take_back(context) if self.elsewhere else []
        return returned, [place.path for place in refill(self.revision, context) if place.spec.is_weight]
