"""Dropped models are cycles, which hold their variables and traces until a full collection."""

import gc

# A collection takes about 300 ms.
_BEFORE_A_TRACE, _AT_THE_LATEST = 24, 48
_edits = 0


def count_edit() -> None:
    global _edits
    _edits += 1


def sweep_if_due(*, before_trace: bool) -> None:
    """Before a trace is the best moment, since the user waits anyway."""
    if _edits >= (_BEFORE_A_TRACE if before_trace else _AT_THE_LATEST):
        sweep()


def sweep() -> None:
    global _edits
    _edits = 0
    gc.collect()
