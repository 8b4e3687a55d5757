"""Building layers and optimizers without allocating their variables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import keras

from regraft.keras_bridge.privates import global_state
from regraft.keras_bridge.variables import can_train, has_value

T = TypeVar("T")
_WAITING, _GENERATOR = "uninitialized_variables", "global_seed_generator"


class Hollow:
    """The variables made inside `hollow()`. They have shapes and initializers, and no values."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self.assigned: dict[int, Any] = {}

    def fill(self, variable: Any) -> None:
        """Gives a variable its first value, unless it has one."""
        if has_value(variable):
            return
        # TensorFlow fixes at creation whether a tape watches a variable, so a frozen one could never be unfrozen.
        trainable = variable.trainable
        variable.trainable = can_train(variable)
        variable._deferred_initialize()
        variable.trainable = trainable
        if id(variable) in self.assigned:
            variable.assign(self.assigned[id(variable)])

    def fill_rest(self) -> None:
        for variable in self.variables:
            self.fill(variable)


@contextmanager
def hollow() -> Iterator[Hollow]:
    made = Hollow()
    # Keras makes its generator on first use. One that is made in here has no value, so it must not stay.
    generator = global_state.get_global_attribute(_GENERATOR)
    # Keras lists these variables per thread, and the next stateless scope would allocate them all.
    waiting = global_state.get_global_attribute(_WAITING)
    global_state.set_global_attribute(_WAITING, made.variables)
    try:
        with keras.StatelessScope(initialize_variables=False) as scope:
            made.assigned = scope.state_mapping
            yield made
    finally:
        global_state.set_global_attribute(_WAITING, waiting)
        global_state.set_global_attribute(_GENERATOR, generator)


def make_hollow(make: Callable[[], T]) -> tuple[T, Hollow, bool]:
    """Runs `make` without allocating or, if it creates variables from values, with. The flag says it allocated."""
    try:
        with hollow() as made:
            return make(), made, False
    except Exception as error:
        if "stateless scope" not in str(error):
            raise
    return make(), Hollow(), True
