"""The JAX backend. A step takes all variables as arguments, and is given their buffers to use up."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import keras
import numpy as np

from regraft.backend.interface import (
    Backend,
    Blend,
    LossFunction,
    StepFunction,
    StepKind,
    Store,
    TensorFunction,
    WithValues,
    blending_dtype,
)
from regraft.backend.jax_steps import StackedBatches, StatelessStep


class JaxBackend(Backend):
    name = "jax"
    empties_variables = True
    loops_steps = True
    eager_calls_before_trace = 0  # Each eager operation is compiled too, which takes longer than compiling the whole.

    def device_of(self, tensor: Any) -> str:
        return _name_of(min(tensor.devices(), key=lambda device: device.id))

    def default_device(self) -> str:
        return _name_of(_default_device())

    def to_default_device(self, tensor: Any) -> Any:
        if isinstance(tensor, np.ndarray) or len(tensor.devices()) > 1 or _default_device() in tensor.devices():
            return tensor
        return jax.device_put(tensor, _default_device())

    def tensor_of(self, variable: Any) -> Any:
        return variable.value

    def copy(self, tensor: Any) -> Any:
        return tensor.copy()  # JAX donates a variable's buffer to the next step, so no two may have the same.

    def read(self, variable: Any) -> Any:
        with self.beside(variable):
            return variable.value.copy()

    def value_for(self, target: Any, value: Any) -> Any:
        return _placed_like(target, keras.ops.convert_to_tensor(value, target.dtype)).copy()

    def blender(self, store: Store) -> Blend:
        return partial(_blend, store)

    def have_same_bits(self, one: Any, other: Any) -> bool:
        if keras.backend.is_float_dtype(one.dtype.name):
            one, other = (each.view(f"int{8 * each.dtype.itemsize}") for each in (one, other))
        return bool((one == other).all())

    def fetch(self, tensors: Sequence[Any]) -> list[Any]:
        return list(jax.device_get(tensors))

    def compile(
        self, function: TensorFunction, variables: Sequence[Any], example: Sequence[Any], with_values: WithValues
    ) -> TensorFunction:
        def pure(values: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
            with with_values(dict(zip(map(id, variables), values, strict=True))):
                return function(tensors)

        compiled = jax.jit(pure)
        return lambda tensors: list(compiled([variable.value for variable in variables], tensors))

    def gradients(self, loss: LossFunction, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        gradients, rest = jax.grad(loss, has_aux=True)(values)
        return list(gradients), rest

    def compiles_steps(self, model: Any) -> bool:
        return not model.run_eagerly and bool(model.jit_compile)

    def step_function(self, model: Any, kind: StepKind, is_stock: bool, store: Store) -> StepFunction:
        return StatelessStep(model, kind, self.compiles_steps(model), store)

    def step_loop(self, step: StepFunction) -> StepFunction:
        return lambda stack, full_rows: step(StackedBatches(stack), full_rows)

    def batch_to_device(self, batch: Any, device: str) -> Any:
        """On a CPU a step reads the arrays where they are, and converting them takes as long as a small step."""
        return batch if device.startswith("cpu") else super().batch_to_device(batch, device)

    def refill_variables(self, model: Any) -> None:
        model.jax_state_sync()


def _default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _name_of(device: Any) -> str:
    return f"{device.platform}:{device.id}"


def _placed_like(variable: Any, tensor: Any) -> Any:
    sharding = variable.value.sharding
    return tensor if tensor.sharding == sharding else jax.device_put(tensor, sharding)


def _blend(store: Store, sources: Sequence[Any], targets: Sequence[Any], tau: float) -> None:
    values = [each.value if isinstance(each, keras.Variable) else each for each in sources]
    values = [_placed_like(target, value) for value, target in zip(values, targets, strict=True)]
    mixed = _copy_all(values) if tau == 1 else _mix_all(values, [target.value for target in targets], tau)
    for target, value in zip(targets, mixed, strict=True):
        store(target, value)


def _mix(new: Any, old: Any, tau: Any) -> Any:
    if not keras.backend.is_float_dtype(new.dtype.name):
        return new.copy()
    wide_new, wide_old = (each.astype(blending_dtype(new.dtype.name)) for each in (new, old))
    return (wide_old + tau * (wide_new - wide_old)).astype(new.dtype)


_copy_all = jax.jit(lambda values: [value.copy() for value in values])
_mix_all = jax.jit(lambda new, old, tau: [_mix(*pair, tau) for pair in zip(new, old, strict=True)])
