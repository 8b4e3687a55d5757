"""Metrics per epoch, and where the edits fell between them."""

import math
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Mark(NamedTuple):
    epochs_before: int
    title: str


class History:
    """Safe to read while another thread trains. `version` goes up with each change."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._columns: dict[str, list[float]] = {}
        self.epochs = 0
        self.version = 0
        self.marks: tuple[Mark, ...] = ()

    def add(self, logs: Mapping[str, Any]) -> None:
        with self._lock:
            for column in self._columns.values():
                column.append(math.nan)
            self.epochs += 1
            self.amend(logs)

    def amend(self, logs: Mapping[str, Any]) -> None:
        """Sets values of the last epoch. Of several, such as a score per class, it records the mean."""
        with self._lock:
            for name, value in logs.items():
                if (array := np.asarray(value)).dtype.kind in "biuf":
                    self._columns.setdefault(name, [math.nan] * self.epochs)[-1] = float(array.mean())
            self.version += 1

    def mark(self, title: str) -> None:
        with self._lock:
            self.marks = (*self.marks, Mark(self.epochs, title))
            self.version += 1

    def columns(self) -> dict[str, list[float]]:
        with self._lock:
            return {name: list(column) for name, column in self._columns.items()}
