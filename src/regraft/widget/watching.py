"""Looking at what the views have on screen, and at nothing else: pictures, predictions and memory."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from regraft.errors import cause_of
from regraft.graph.flops import DataShapes, flops_of
from regraft.graph.shapes import CheckedGraph
from regraft.insight.inspector import Inspector
from regraft.insight.pictures import Picture
from regraft.insight.predictions import Outcome
from regraft.model.cancelling import raise_if_cancelled
from regraft.model.variables import checksums
from regraft.state.editor_state import EditorState
from regraft.widget.messages import (
    ActivationsInsight,
    InsideInsight,
    InsideView,
    Insight,
    MemoryInsight,
    PicturesInsight,
    Watch,
)

_THUMBNAIL, _LARGE = 32, 96
_MOST_VIEWS, _MOST_PATHS, _FIRST_SCREEN = 4, 60, 8
_LIGHT_LAYERS, _LIGHT_FLOPS = 60, 2e7
_EXPECTED_VIEW = ""
_SHARES = {"outcome": 0.012, "inside": 0.008, "activations": 0.005, "pictures": 0.005, "memory": 0.0005}
"""Of the time, while training runs."""
_Topics = dict[str, tuple[object, Callable[[], Insight | Outcome]]]


class TimeShare:
    """Keeps work for the page to a share of the training loop's time."""

    def __init__(self, share: float, shortest_wait: float = 0.0) -> None:
        self._share, self._shortest_wait = share, shortest_wait
        self._due = 0.0
        self._last_cost = 0.0

    @property
    def wait(self) -> float:
        """Seconds until the work may be done again."""
        return max(0.0, self._due - time.monotonic())

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            end = time.monotonic()
            # The lesser of the last two, since the first time after an edit says little of the next.
            cost, self._last_cost = min(self._last_cost, end - start), end - start
            self._due = end + max(self._shortest_wait, cost / self._share)


def is_light(checked: CheckedGraph, data: DataShapes) -> bool:
    """Whether previews and predictions are quick enough to be made without being asked for."""
    if len(checked.facts) > _LIGHT_LAYERS:
        return False
    flops = flops_of(checked, data)
    return (
        sum(flops.get(node.identity) or checked.params_of(node) for node in checked.graph.nodes.values())
        <= _LIGHT_FLOPS
    )


class Watching:
    """`insights` has the latest of each topic. Looking takes the editor's lock, and stops while it `is_suspended`."""

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self._inspector = Inspector(state)
        self._watches: dict[str, Watch] = {}
        self._shares = {topic: TimeShare(share) for topic, share in _SHARES.items()}
        self._seen: dict[str, tuple[object, object]] = {}
        self.weights_may_have_moved = self.is_suspended = False
        self._checksums: bytes | None = None
        self._direct_writes = 0
        self.insights: dict[str, Any] = {topic: {} for topic in _SHARES}

    @property
    def version(self) -> int:
        """Goes up whenever the pictures so far are of another model, or of weights that the user has replaced."""
        return self._state.model_version + self._direct_writes

    @property
    def stamp(self) -> tuple[int, ...]:
        """The `version`, and what changes with training and with the data."""
        state, history = self._state, self._state.history
        return self.version, history.batch_version, history.version, id(state.data), id(state.validation_data)

    def watch(self, view: str, watch: Watch | None) -> None:
        """A page that is reloaded leaves its views behind, so only the latest few count."""
        others = [(key, each) for key, each in self._watches.items() if key not in (view, _EXPECTED_VIEW)]
        self._watches = dict(others[1 - _MOST_VIEWS :] + ([(view, watch)] if watch else []))

    def knows(self, view: str) -> bool:
        return view in self._watches

    def expect_view(self) -> None:
        """A view cannot say what it shows until its cell has ended, and that cell may go on to train."""
        checked = self._state.revision.checked
        if not self._watches and is_light(checked, self._state.data_shapes(checked)):
            paths = list(checked.graph.nodes)[:_FIRST_SCREEN]
            self.watch(_EXPECTED_VIEW, Watch(mode="weights", paths=paths, inside=None, row=0, outcome=0))

    def follow_weights(self) -> None:
        """The user's own code may have trained or loaded them, and then all that was seen is out of date."""
        state = self._state
        if self.weights_may_have_moved and self._watches and not (state.run.is_running or self.is_suspended):
            with state.locked(), state.context.local():
                self.weights_may_have_moved = False
                found = checksums([each.variable for each in state.revision.tags] if state.layers else [])
                if found != self._checksums and not state.run.is_running:
                    self._checksums = found
                    self._direct_writes += 1

    def look(self, paced: bool) -> None:
        """Brings the insights up to date. If `paced`, one that is only older than the weights waits until it is due."""
        if not self._watches or self.is_suspended:
            return
        self.follow_weights()
        if not self._outdated(paced):
            return
        with self._state.locked():  # Once for all, or a step would come between each two.
            stamp = self.stamp
            for topic, (wanted, see) in self._outdated(paced).items():
                raise_if_cancelled()
                with self._shares[topic].spending():
                    try:
                        insight = see()
                    except Exception as error:  # The user's layers run here, and a picture must not end training.
                        logging.getLogger("regraft").debug("Could not look at the model", exc_info=True)
                        insight = Insight(reason=f"Could not look: {cause_of(error)}")
                self._seen[topic], self.insights[topic] = (wanted, stamp), {**insight, "version": stamp[0]}

    def forget(self) -> None:
        self._inspector.forget()

    def _outdated(self, paced: bool) -> _Topics:
        stamp = self.stamp
        return {
            topic: (wanted, see)
            for topic, (wanted, see) in self._on_screen().items()
            if self._seen.get(topic) != (wanted, stamp) and not (paced and self._shares[topic].wait)
        }

    def _on_screen(self) -> _Topics:
        """For each topic that is on screen, what is asked of it and how to get that. The latest view has its way."""
        watches = list(self._watches.values())
        modes: dict[str, dict[str, None]] = {}
        for watch in watches:
            modes.setdefault(watch["mode"], {}).update(dict.fromkeys(watch["paths"][:_MOST_PATHS]))
        shown = {mode: list(paths) for mode, paths in modes.items() if paths}
        row = watches[-1]["row"] if watches else 0
        inside = list(dict.fromkeys(watch["inside"] for watch in watches if watch["inside"] is not None))
        outputs = [watch["outcome"] for watch in watches if watch["outcome"] is not None]
        wanted: _Topics = {"memory": (self._state.checkpoints.version, self._memory)}
        if outputs:
            wanted["outcome"] = (outputs[-1], lambda: self._inspector.outcome(outputs[-1]))
        if inside:
            wanted["inside"] = (
                (inside, row),
                lambda: InsideInsight(layers={path: self._inside(path, row) for path in inside}),
            )
        if paths := shown.pop("activations", None):
            wanted["activations"] = (
                (paths, row),
                lambda: ActivationsInsight(layers=self._activations(paths, row, _THUMBNAIL)),
            )
        if shown:
            wanted["pictures"] = (shown, lambda: self._pictures(shown))
        for topic in _SHARES.keys() - wanted.keys():
            self._seen.pop(topic, None)
        return wanted

    def _memory(self) -> MemoryInsight:
        memory = self._state.memory()
        return MemoryInsight(
            live_bytes=memory.live_bytes,
            cached_bytes=memory.cached_bytes,
            optimizer_bytes=memory.optimizer_bytes,
            device=memory.device,
        )

    def _pictures(self, shown: dict[str, list[str]]) -> PicturesInsight:
        pictures = PicturesInsight()
        if "weights" in shown:
            pictures["weights"] = self._inspector.thumbnails(shown["weights"], _THUMBNAIL)
        if "gradients" in shown:
            pictures["gradients"] = self._inspector.health(shown["gradients"])
        return pictures

    def _row(self, wanted: int) -> int:
        """The data may have been replaced by fewer rows."""
        return wanted if wanted < self._inspector.rows() else 0

    def _activations(self, paths: list[str], row: int, size: int) -> dict[str, Picture]:
        return self._inspector.activations(paths, self._row(row), size)

    def _inside(self, path: str, row: int) -> InsideView:
        return {
            "rows": self._inspector.rows(),
            "row": self._row(row),
            "weights": self._inspector.weights(path, _LARGE),
            "activations": self._activations([path], row, _LARGE).get(path),
            "attention": self._inspector.attention(path, self._row(row)),
            "health": self._inspector.health([path]).get(path),
        }
