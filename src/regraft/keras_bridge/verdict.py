"""Whether the private parts of the installed Keras and TensorFlow are as regraft knows them. It is found out once."""

import threading
import warnings
from collections.abc import Callable, Mapping

import keras

from regraft.keras_bridge.aside import aside
from regraft.keras_bridge.privates import Use

_lock, _prober = threading.Lock(), threading.local()
_distrusted: frozenset[Use] | None = None
probes: list[Callable[[dict[Use, str]], None]] = []
"""Each notes the faults that it finds. The package adds them, since they try out the modules that ask here."""


def trusts(use: Use) -> bool:
    """If not, only the public API may serve that use."""
    return use not in (_judge() if _distrusted is None else _distrusted)


def shares() -> bool:
    """Whether a new layer or optimizer can be given variables that exist. If not, it gets copies of their values."""
    return trusts(Use.SHARING)


def _judge() -> frozenset[Use]:
    global _distrusted
    if hasattr(_prober, "faults"):
        return frozenset(_prober.faults)

    def probe() -> dict[Use, str]:
        _prober.faults = faults = dict[Use, str]()
        for find_faults in probes:
            find_faults(faults)
        return faults

    with _lock:
        if _distrusted is None:
            _distrusted = frozenset(faults := aside(probe))
            if faults:
                warnings.warn(_message(faults), RuntimeWarning, stacklevel=2)
        return _distrusted


def _message(faults: Mapping[Use, str]) -> str:
    costs = " ".join(use.value for use in Use if use in faults)
    return (
        f"With Keras {keras.__version__}, a private part that regraft uses has changed: {next(iter(faults.values()))}. "
        f"It goes on by the public API. {costs} A later regraft may know this release."
    )
