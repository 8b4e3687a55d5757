"""Building layers and optimizers without allocating their variables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import keras

from regraft.keras_bridge.internals import allocate, collecting_variables, has_value
from regraft.keras_bridge.variables import can_train

T = TypeVar("T")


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
        allocate(variable)
        variable.trainable = trainable
        if id(variable) in self.assigned:
            variable.assign(self.assigned[id(variable)])

    def fill_rest(self) -> None:
        for variable in self.variables:
            self.fill(variable)


@contextmanager
def hollow() -> Iterator[Hollow]:
    made = Hollow()
    with collecting_variables(made.variables), keras.StatelessScope(initialize_variables=False) as scope:
        made.assigned = scope.state_mapping
        yield made


def make_hollow(make: Callable[[], T]) -> tuple[T, Hollow, bool]:
    """Runs `make` without allocating or, if it creates variables from values, with. The flag says it allocated."""
    try:
        with hollow() as made:
            return make(), made, False
    except Exception as error:
        if "stateless scope" not in str(error):
            raise
    return make(), Hollow(), True
