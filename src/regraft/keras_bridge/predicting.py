"""`model.predict` that may fail or be given up. On JAX it empties the variables, and fills them only at its end."""

from collections.abc import Callable
from typing import Any

import keras

from regraft.backend import backend
from regraft.keras_bridge.internals import has_value, held_value, store_value


def predictions(model: Any, x: Any, batch_size: int | None, before_batch: Callable[[], None]) -> Any:
    keeper = _Keeper(model, before_batch)
    try:
        with backend.retracing_expected():
            return model.predict(x, batch_size=batch_size, verbose=0, callbacks=[keeper])
    finally:
        keeper.put_back()


class _Keeper(keras.callbacks.Callback):
    """Holds the values that the latest batch began with. A batch that fails has not used their buffers up."""

    def __init__(self, model: Any, before_batch: Callable[[], None]) -> None:
        super().__init__()
        self._predicting = model
        self._variables = model.variables if backend.empties_variables else []
        self._values = list(map(held_value, self._variables))
        self._before_batch = before_batch

    def put_back(self) -> None:
        for variable, value in zip(self._variables, self._values, strict=True):
            if not has_value(variable):
                store_value(variable, value)

    def on_predict_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._before_batch()

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._variables:
            backend.refill_variables(self._predicting)
            self._values = list(map(held_value, self._variables))

    # Unless a callback has these too, Keras starts a thread pool, which an error leaves running.
    def on_train_batch_end(self, batch: int, logs: Any = None) -> None: ...

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None: ...
