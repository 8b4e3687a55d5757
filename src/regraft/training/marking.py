"""Marks in the history for changes of optimizer, loss, learning rate and batch size."""

from typing import NamedTuple

from regraft.training.history import History


class _Change(NamedTuple):
    title: str
    batch_version: int
    epochs: int
    step: int


class SettingMarks:
    """One mark for a dragged slider, and none for what a custom loop sets as it goes."""

    def __init__(self) -> None:
        self._latest: dict[str, _Change] = {}

    def changed(self, history: History, setting: str, value: object, step: int) -> None:
        """`step` is the optimizer's count, which alone shows a custom loop's batches."""
        new = _Change(f"{setting} {value}", history.batch_version, history.epochs, step)
        old, self._latest[setting] = self._latest.get(setting), new
        if old is not None and old.batch_version == new.batch_version and new.epochs - old.epochs <= 1:
            if new.step > old.step or new.epochs == old.epochs:
                history.unmark(old.title)
            if new.step > old.step:
                return
        if history.epochs or history.batches_done:
            history.mark(new.title)
