"""Where training stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Progress:
    """Epochs and batches count from one. `error` and `warnings` are those of the latest run.

    `seconds_left` is an estimate of the time to the end of the run, or None while there is none. `preparing` is set
    during a model's first steps, which may hold the turn for long, since Keras traces the model in them.
    """

    state: Literal["idle", "training", "paused"] = "idle"
    epoch: int = 0
    last_epoch: int = 0
    batch: int = 0
    batches: int | None = None
    logs: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    warnings: tuple[str, ...] = ()
    seconds_left: float | None = None
    preparing: bool = False
    stopping: bool = False
