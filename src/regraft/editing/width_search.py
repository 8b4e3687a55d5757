"""Sharing a cut among widths, so that it saves what is asked for at the least error."""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from regraft.editing.width_costs import Sizes, WidthCosts
from regraft.repair.width_errors import Width

_MOST_TRADED, _MOST_STEPS_BACK = 16, 4
_CLEARLY_MORE = 1.2


def shared_cut(
    allowed: Mapping[Width, Sequence[int]],
    errors: Mapping[Width, Any] | None,
    costs: WidthCosts,
    saving: float,
    slack: float,
) -> tuple[Sizes, float]:
    """Sizes that save at least `saving` and, if the steps allow it, at most `slack` more, with what they save.

    They save more than that where it also loses clearly less.
    `allowed` has each width's sizes from the present one down. With no `errors`, all lose the same share.
    """
    search = _Search(allowed, errors, costs)
    search.cut(saving, saving + slack)
    if search.saved < saving:
        search.cut(saving, np.inf)
    if search.saved > saving + slack:
        search.trade(saving, saving + slack)
    if errors:  # To come that close, cheap widths may have been cut to nothing in place of one coarse step.
        coarse = _Search(allowed, errors, costs)
        coarse.cut(saving, np.inf)
        if search.error() > _CLEARLY_MORE * coarse.error():
            search = coarse
    return search.sizes, search.saved


class _Search:
    def __init__(
        self, allowed: Mapping[Width, Sequence[int]], errors: Mapping[Width, Any] | None, costs: WidthCosts
    ) -> None:
        self._allowed, self._costs, self._is_even = allowed, costs, errors is None
        self._widths, self._steps = list(allowed), dict.fromkeys(allowed, 0)
        typical = float(np.median([each[0] for each in errors.values()])) if errors else 1.0
        self._errors = {
            width: errors[width][list(sizes)] if errors and width in errors else _even(sizes, typical)
            for width, sizes in allowed.items()
        }
        self.sizes, self.saved = {width: sizes[0] for width, sizes in allowed.items()}, 0.0

    def cut(self, least: float, most: float) -> None:
        """Takes the step that loses least for what it saves, again and again. One that saves too much is passed over.

        A step only ever saves less as others are taken, so its price is brought up to date when its turn comes.
        """
        queue = [(self._price(width), at) for at, width in enumerate(self._widths)]
        heapq.heapify(queue)
        while queue and self.saved < least:
            price, at = heapq.heappop(queue)
            if (now := self._price(width := self._widths[at])) == np.inf:
                continue
            if now <= price:
                if self.saved + self._saving(width) > most:
                    continue
                self._move(width, self._steps[width] + 1)
            heapq.heappush(queue, (self._price(width), at))

    def trade(self, least: float, most: float) -> None:
        """Where the steps are coarse: gives one width a few steps back, and takes from another what is then lacking."""
        start, best = dict(self._steps), (self.saved, self.error(), dict(self._steps))
        cut = sorted(self._widths, key=lambda width: -self._steps[width])[:_MOST_TRADED]
        for given, taken, count in itertools.product(cut, cut, range(1, _MOST_STEPS_BACK + 1)):
            if count <= start[given]:
                self._move(given, start[given] - count)
                while self.saved < least and self._price(taken) < np.inf:
                    self._move(taken, self._steps[taken] + 1)
                if self.saved >= least and (max(self.saved, most), self.error()) < (max(best[0], most), best[1]):
                    best = self.saved, self.error(), dict(self._steps)
                self._move(given, start[given])
                self._move(taken, start[taken])
        for width, step in best[2].items():
            self._move(width, step)

    def _price(self, width: Width) -> float:
        step, sizes, errors = self._steps[width], self._allowed[width], self._errors[width]
        if step + 1 == len(sizes) or (saving := self._saving(width)) <= 0:
            return np.inf
        if self._is_even:
            return 1 - (sizes[step] + sizes[step + 1]) / 2 / sizes[0]
        return float(errors[step + 1] - errors[step]) / saving

    def _saving(self, width: Width) -> float:
        return -self._costs.change(self.sizes, width, self._allowed[width][self._steps[width] + 1])

    def _move(self, width: Width, step: int) -> None:
        size = self._allowed[width][step]
        self.saved -= self._costs.change(self.sizes, width, size)
        self._steps[width], self.sizes[width] = step, size

    def error(self) -> float:
        return float(sum(self._errors[width][step] for width, step in self._steps.items()))


def _even(sizes: Sequence[int], whole: float) -> Any:
    """For a width that could not be measured. `whole` is the error with no units left."""
    return whole * np.square(1 - np.array(sizes) / sizes[0])
