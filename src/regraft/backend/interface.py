"""What regraft asks of a backend. A method that is not abstract has the answer that two of the three give."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeVar

import keras
import numpy as np

F = TypeVar("F")
Scope = AbstractContextManager[Any]
StepKind = Literal["train", "test"]

Store = Callable[[Any, Any], None]
"""Makes a tensor the value of a variable, with no check and no copy."""

Blend = Callable[[Sequence[Any], Sequence[Any], Any], None]
"""Takes sources (variables or their values), targets and `tau`, and moves each target that share of the way."""

StepFunction = Callable[[Any, int | None], Mapping[str, Any]]
"""Takes a batch and, if the number of rows may vary, that of a full one, and gives the logs as tensors."""

TensorFunction = Callable[[Sequence[Any]], list[Any]]

WithValues = Callable[[dict[int, Any]], Scope]
"""Gives a scope in which those tensors stand in for variables, by id."""

LossFunction = Callable[[Sequence[Any]], tuple[Any, list[Any]]]
"""Gives a loss, and any other tensors, for the values that are to be differentiated."""


class TracedStep(ABC):
    """A `StepFunction` that can be made ready before it runs. Otherwise its first call for each shape does that.

    Attributes:
        calls_python: Whether what has been prepared calls back into Python as it runs, as `tf.py_function` does.
    """

    calls_python = False

    @abstractmethod
    def is_prepared(self, batch: Any) -> bool: ...

    @abstractmethod
    def prepare(self, batch: Any, full_rows: int | None, between_operations: Callable[[], None]) -> None:
        """Traces and compiles it for such a batch, and changes no variable. `between_operations` may wait or raise."""

    @abstractmethod
    def bind(self, model: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
        """From now on it steps `model`, of which its own is a copy. `pairs` are their variables, the copy's first."""

    def leave_xla(self) -> bool:
        """From now on it runs its traces without XLA, if it can, and says whether it does."""
        return False

    @abstractmethod
    def __call__(self, batch: Any, full_rows: int | None) -> Mapping[str, Any]: ...


class Backend(ABC):
    """A *variable* is a `keras.Variable`, and a *tensor* is the backend's own.

    Attributes:
        name: As Keras has it.
        has_text_tensors: Whether a tensor can hold strings.
        takes_tf_batches: Whether a step takes the batches of a `tf.data.Dataset` as they are.
        threads_share_generator: Whether layers draw from one random generator for the whole process.
        may_lack_channels_first: Whether it depends on the processor if channels-first convolutions can train.
        empties_variables: Whether `fit` and `predict` take the values out of a model's variables while they run.
        builds_within_step: Whether a first step builds the losses, metrics and optimizer by itself.
        traces_steps: Whether it can compile a step at all.
        fuses_adam: Whether it has `apply_adam`.
        loops_steps: Whether it has a `step_loop`.
        takes_steps_per_execution: Whether Keras trains a model that is compiled with more than 1.
        eager_calls_before_trace: How many calls take as long as compiling a small function. None if it never pays.
        own_prefixes: What the names of the attributes begin with in which it keeps its own notes on an object.
        sublayers_attribute: That of a layer which holds its sublayers by name, if they are apart from the others.
        container_wrappers: Its classes around a layer's lists and dicts, which are made from a plain one.
        named_references: Its classes that hold an object as `ref` under a `name`, and are made from those two.
    """

    name: str
    has_text_tensors = False
    takes_tf_batches = False
    threads_share_generator = False
    may_lack_channels_first = False
    empties_variables = False
    builds_within_step = False
    traces_steps = True
    fuses_adam = False
    loops_steps = False
    takes_steps_per_execution = True
    eager_calls_before_trace: int | None = None
    own_prefixes: tuple[str, ...] = ()
    sublayers_attribute: str | None = None
    container_wrappers: tuple[type, ...] = ()
    named_references: tuple[type, ...] = ()

    # Devices

    def allow_threads(self) -> None:
        """Makes it safe for several threads to run operations at once. It holds for the whole process."""
        return

    @abstractmethod
    def device_of(self, tensor: Any) -> str:
        """A name that `on_device` takes, such as `"gpu:0"`."""

    @abstractmethod
    def default_device(self) -> str:
        """Where a variable would land now, found without taking memory there."""

    def on_device(self, name: str) -> Scope:
        """A scope in which operations run, and new variables land, on that device."""
        scope: Scope = keras.device(name)
        return scope

    def beside(self, held: Any) -> Scope:
        """A scope in which operations run where a variable or tensor is, so it is not copied to the default device."""
        value = held.value if isinstance(held, keras.Variable) else held
        return nullcontext() if isinstance(value, np.ndarray) else self.on_device(self.device_of(value))

    def to_default_device(self, tensor: Any) -> Any:
        """For a tensor that is to become a variable. Mostly that moves it anyway."""
        return tensor

    def strategy(self) -> Any | None:
        """The `tf.distribute` strategy that an optimizer made now would have, which may be the default one."""
        return None

    def scoped_strategy(self) -> Any | None:
        """The strategy whose scope this thread is in."""
        return None

    def outside_strategy(self) -> Scope:
        """Steps out of that scope."""
        return nullcontext()

    # Values

    @abstractmethod
    def tensor_of(self, variable: Any) -> Any:
        """A variable's value, with no copy. It is good only until the next training step."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """The same values, which no write into a variable that holds either can reach in the other."""

    def read(self, variable: Any) -> Any:
        """The present value, on its device, safe from later training."""
        return self.copy(self.tensor_of(variable))

    def read_all(self, variables: Sequence[Any]) -> list[Any]:
        return [self.read(variable) for variable in variables]

    @abstractmethod
    def value_for(self, target: Any, value: Any) -> Any:
        """A `copy` of a tensor or array in the dtype and on the device of a variable. Call it `beside` that."""

    @abstractmethod
    def blender(self, store: Store) -> Blend:
        """For variables whose shapes and dtypes are the same at every call. It holds on to none of them."""

    @abstractmethod
    def have_same_bits(self, one: Any, other: Any) -> bool:
        """For tensors of one shape and dtype. As floats, 0.0 would equal -0.0, and NaN nothing."""

    def to_numpy(self, tensor: Any) -> Any:
        return keras.ops.convert_to_numpy(tensor)

    def fetch(self, tensors: Sequence[Any]) -> list[Any]:
        """Small tensors of one dtype as arrays, in one transfer from the device."""
        if len(tensors) == 1:
            return [np.asarray(self.to_numpy(tensors[0]))]
        shapes = [tuple(each.shape) for each in tensors]
        joined, edges = self.to_numpy(self.joined(tensors)), pairwise(accumulate(map(math.prod, shapes), initial=0))
        return [joined[start:end].reshape(shape) for (start, end), shape in zip(edges, shapes, strict=True)]

    def joined(self, tensors: Sequence[Any]) -> Any:
        """All their values along one axis."""
        return keras.ops.concatenate([each.reshape(-1) for each in tensors])

    def gather(self, tensor: Any, index: Any, axis: int) -> Any:
        """As `keras.ops.take`, for an array of indices."""
        return keras.ops.take(tensor, index.astype("int32"), axis=axis)

    def absolute_sum(self, variable: Any) -> Any:
        """As a float32 tensor."""
        return keras.ops.sum(keras.ops.abs(keras.ops.cast(variable, "float32")))

    def reusing(self, variable: Any) -> Scope:
        """A scope in which a new variable of the same name may get this one's buffer, to save allocating one."""
        return nullcontext()

    # Functions and gradients

    def compile(
        self, function: TensorFunction, variables: Sequence[Any], example: Sequence[Any], with_values: WithValues
    ) -> TensorFunction:
        """For tensors like `example`. The function reads `variables`, and writes none."""
        return function

    def is_tracing(self) -> bool:
        """Whether this is inside a user's traced function, in which variables may be written."""
        return False

    def outside_trace(self) -> Scope:
        return nullcontext()

    def unconverted(self, function: F) -> F:
        """The function, which a user's trace then runs as it is written."""
        return function

    def retracing_expected(self) -> Scope:
        """A scope with no warning about frequent traces. Each edit needs one, and the user can do nothing about it."""
        return nullcontext()

    def no_gradients(self) -> Scope:
        return nullcontext()

    @abstractmethod
    def gradients(self, loss: LossFunction, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The gradient for each value, as a plain tensor, and whatever else `loss` gives."""

    # Steps

    @abstractmethod
    def compiles_steps(self, model: Any) -> bool: ...

    @abstractmethod
    def step_function(self, model: Any, kind: StepKind, is_stock: bool, store: Store) -> StepFunction:
        """Stands for the model's present `train_function` or `test_function`, which `is_stock` if Keras made it.

        Between two calls, and after one that fails, every variable holds its value.
        """

    def same_storage(self, value: Any) -> Any:
        """For a copy of a variable that has settings of its own: what it holds in the place of `value`."""
        return value

    def stand_in(self, value: Any) -> Any:
        """What a variable of the same shape and dtype may hold while a step is traced. It takes no memory."""
        return value

    def thread_settings(self) -> Scope:
        """A scope for another thread, in which a trace goes by the settings that this one has."""
        return nullcontext()

    def is_dense(self, gradient: Any) -> bool:
        return True

    def apply_adam(
        self, updates: Sequence[tuple[Any, ...]], rate: Any, beta_1: Any, beta_2: Any, epsilon: Any, step: Any
    ) -> None:
        """Each update is a weight, its two moments and its gradient. All are float32, and `step` counts from 1."""
        raise NotImplementedError

    def step_loop(self, step: StepFunction) -> StepFunction:
        """A compiled step as one that takes batches stacked along a new first axis, and gives the last logs."""
        raise NotImplementedError

    def may_be_from_xla(self, error: Exception) -> bool:
        """Whether a step that has failed in this way under `jit_compile` may run as a graph without XLA."""
        return False

    def as_tensors(self, batch: Any) -> Any:
        """A batch as `model.fit` gives it to a step."""
        return batch

    def batch_to_device(self, batch: Any, device: str) -> Any:
        """With its arrays of numbers as tensors on the device. It does not wait for a step that is under way there."""
        with self.on_device(device):
            return keras.tree.map_structure(
                lambda part: keras.ops.convert_to_tensor(part) if is_numbers(part) else part, batch
            )

    def refill_variables(self, model: Any) -> None:
        """Gives a model's variables their values in the middle of its own `fit` or `predict`."""
        return

    # Random numbers

    def generators_kept(self) -> Scope:
        """A scope after which the generators that all threads share are as they were."""
        return nullcontext()

    def seeded(self, device: str, seed: int) -> Scope:
        """The same, with that of one device following from `seed` meanwhile."""
        return nullcontext()

    # Copying layers

    def untrack_missing(self, attributes: dict[str, Any]) -> None:
        """Takes what is no longer among an object's attributes out of its own notes there."""
        return


def is_numbers(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "biufc"


def blending_dtype(dtype: str) -> str:
    """The dtype in which floats are blended, since a small step would be lost in a narrow one."""
    return dtype if dtype in ("float32", "float64") else "float32"
