"""How far a `shrink` or `scale` has got, as one number, and a bar for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras

from regraft.repair.progress import reporting_to
from regraft.repair.refit import REFITTING, RUNNING
from regraft.repair.width_errors import MEASURING, RANKING
from regraft.state.locking import raise_held

Progress = Callable[[float, str], None]
"""Is told the share that is done, and what goes on. If it raises, the edit is given up, and the caller gets that."""

_SPANS = {MEASURING: (0.05, 0.3), RANKING: (0.3, 0.4), RUNNING: (0.4, 0.55), REFITTING: (0.55, 0.99)}
_SHARE_OF_THE_REST = 0.01


class _GivenUp(BaseException):
    """Carries what a listener has raised past the places that catch the errors of the user's layers."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def reported_to(progress: Progress | None) -> Iterator[None]:
    """Work of unknown length moves it on by a little at each turn."""
    done = 0.0

    def listen(what: str, share: float | None) -> None:
        nonlocal done
        raise_held()
        if share is None or what not in _SPANS:
            done += _SHARE_OF_THE_REST * (0.99 - done)
        else:
            done = max(done, _SPANS[what][0] + share * (_SPANS[what][1] - _SPANS[what][0]))
        try:
            if progress:
                progress(done, what)
        except Exception as error:
            raise _GivenUp(error) from None

    try:
        with reporting_to(listen):
            yield
    except _GivenUp as given_up:
        raise given_up.error from None


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Keras' own, which follows `keras.config.disable_interactive_logging`. It shows from the first progress on."""
    bar, shown = keras.utils.Progbar(100, unit_name="percent"), list[int]()

    def show(done: float, _what: str) -> None:
        if shown[-1:] != [int(100 * done)]:
            shown.append(int(100 * done))
            bar.update(shown[-1])

    try:
        yield show
    except BaseException:
        if shown:
            bar.update(shown[-1], finalize=True)
        raise
    if shown:
        bar.update(100)
