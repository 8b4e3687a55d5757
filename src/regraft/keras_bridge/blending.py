"""Writing one set of variables from another, in place and on the device."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from regraft.keras_bridge.devices import beside
from regraft.keras_bridge.tf_function import is_tracing
from regraft.keras_bridge.variables import put, read

Blend = Callable[[Sequence[Any], Sequence[Any], Any], None]
"""Takes sources (variables or their values), targets and `tau`."""

_WIDE = ("float32", "float64")


def is_float(dtype: str) -> bool:
    return bool(keras.backend.is_float_dtype(dtype))


def value_for(target: Any, source: Any) -> Any:
    """A variable's value, a tensor or an array, in the target's dtype. No later write reaches it, or the source."""
    with beside(target):
        return _value_for(target, source.value if isinstance(source, keras.Variable) else source)


def _value_for(target: Any, value: Any) -> Any:
    match keras.backend.backend():
        case "tensorflow":
            value = sys.modules["tensorflow"].convert_to_tensor(value)  # Shares the buffer until either is written.
            return value if target.dtype == "string" else keras.ops.cast(value, target.dtype)
        case "torch":
            return keras.ops.convert_to_tensor(value, target.dtype).detach().to(target.value.device, copy=True)
        case _:
            # JAX donates a variable's buffer to the next step, so no two may have the same.
            return _placed(keras.ops.convert_to_tensor(value, target.dtype), target).copy()


def read_all(variables: Sequence[Any]) -> list[Any]:
    """`read` for each. On TensorFlow it is one traced call, which copies nothing."""
    if keras.backend.backend() != "tensorflow" or not variables or _any_distributed(variables):
        return [read(variable) for variable in variables]
    values = [variable.value for variable in variables]
    with beside(variables[0]):
        return list(_call(_tf_reader(tuple(each.dtype for each in values)), [each.handle for each in values]))


def blender() -> Blend:
    """For variables whose shapes and dtypes are the same at every call. It holds on to none of them."""
    if keras.backend.backend() == "tensorflow":
        return _TensorFlowBlend()
    return _torch_blend if keras.backend.backend() == "torch" else _jax_blend


def fetch_state(model: Any) -> None:
    """JAX empties a model's variables during `fit`, and reads them again after this."""
    if keras.backend.backend() == "jax":
        model.jax_state_sync()


class _TensorFlowBlend:
    """One traced function per kind of call. Variables come in as handles: a captured one would never be freed."""

    def __init__(self) -> None:
        self._traced: dict[tuple[bool, bool], Any] = {}

    def __call__(self, sources: Sequence[Any], targets: Sequence[Any], tau: Any) -> None:
        tf = sys.modules["tensorflow"]
        whole, by_handle = isinstance(tau, float) and tau == 1, isinstance(sources[0], keras.Variable)
        variables = [*targets, *(sources if by_handle else ())]
        if is_tracing() or _any_distributed(variables):
            for source, target in zip(sources, targets, strict=True):
                value = tf.convert_to_tensor(source.value if by_handle else source)
                target.value.assign(value if whole else _tf_mix(value, target.value, tau))
            return
        inputs = [*(each.value.handle for each in variables), *(() if by_handle else sources)]
        inputs += [] if whole else [_tf_scalar(tau)]
        if (traced := self._traced.get((whole, by_handle))) is None:
            body = functools.partial(_tf_body, [each.value.dtype for each in targets], whole, by_handle)
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
            traced = self._traced[whole, by_handle] = tf.function(body, autograph=False).get_concrete_function(*specs)
        _call(traced, inputs)


def _call(traced: Any, inputs: list[Any]) -> Any:
    """The public call spends longer on each argument than its assignment takes."""
    return traced._call_flat(inputs, [])


@functools.lru_cache(maxsize=16)
def _tf_reader(dtypes: tuple[Any, ...]) -> Any:
    tf = sys.modules["tensorflow"]

    def body(*handles: Any) -> list[Any]:
        return [tf.raw_ops.ReadVariableOp(resource=a, dtype=b) for a, b in zip(handles, dtypes, strict=True)]

    return tf.function(body, autograph=False).get_concrete_function(*[tf.TensorSpec((), tf.resource)] * len(dtypes))


def _any_distributed(variables: Sequence[Any]) -> bool:
    """Such a variable has a handle for each replica."""
    return any(hasattr(variable.value, "distribute_strategy") for variable in variables)


def _tf_scalar(number: float) -> Any:
    """Through NumPy, since TensorFlow keeps each Python number that it has converted."""
    tf = sys.modules["tensorflow"]
    return tf.convert_to_tensor(np.array([number], "float64"))


def _tf_body(dtypes: list[Any], whole: bool, by_handle: bool, *inputs: Any) -> None:
    tf, count = sys.modules["tensorflow"], len(dtypes)
    raw, tau = tf.raw_ops, None if whole else inputs[-1][0]
    for dtype, target, source in zip(dtypes, inputs[:count], inputs[count : 2 * count], strict=True):
        value = raw.ReadVariableOp(resource=source, dtype=dtype) if by_handle else source
        if whole:
            raw.AssignVariableOp(resource=target, value=value)  # No copy is made until either is next written.
            continue
        old = raw.ReadVariableOp(resource=target, dtype=dtype)
        if dtype.name in _WIDE:  # target -= tau * (target - source), in place.
            raw.ResourceApplyGradientDescent(var=target, alpha=tf.cast(tau, dtype), delta=old - value)
        else:
            raw.AssignVariableOp(resource=target, value=_tf_mix(value, old, tau))


def _tf_mix(source: Any, target: Any, tau: Any) -> Any:
    """`tau` may be known only when the function runs."""
    tf = sys.modules["tensorflow"]
    tau = tf.cast(tf.convert_to_tensor(tau, dtype_hint="float64"), "float64")
    mixed = source
    if source.dtype.is_floating:
        new, old, share = (tf.cast(each, _working(source.dtype.name)) for each in (source, target, tau))
        mixed = tf.where(tau >= 1, source, tf.cast(old + share * (new - old), source.dtype))
    return tf.where(tau > 0, mixed, target)


def _working(dtype: str) -> str:
    return dtype if dtype in _WIDE else "float32"


def _torch_blend(sources: Sequence[Any], targets: Sequence[Any], tau: float) -> None:
    with sys.modules["torch"].no_grad():
        for source, target in zip(sources, targets, strict=True):
            value, into = source.value if isinstance(source, keras.Variable) else source, target.value
            if tau == 1 or not into.is_floating_point():
                into.copy_(value)
            else:
                into.lerp_(value.to(into.device), tau)


def _jax_blend(sources: Sequence[Any], targets: Sequence[Any], tau: float) -> None:
    values = [each.value if isinstance(each, keras.Variable) else each for each in sources]
    values = [_placed(value, target) for value, target in zip(values, targets, strict=True)]
    copy, mix = _jax_functions()
    mixed = copy(values) if tau == 1 else mix(values, [target.value for target in targets], tau)
    for target, value in zip(targets, mixed, strict=True):
        put(target, value)


@functools.cache
def _jax_functions() -> tuple[Any, Any]:
    jax = sys.modules["jax"]

    def mix(new: Any, old: Any, tau: Any) -> Any:
        if not is_float(new.dtype.name):
            return new.copy()
        wide_new, wide_old = (each.astype(_working(new.dtype.name)) for each in (new, old))
        return (wide_old + tau * (wide_new - wide_old)).astype(new.dtype)

    return (
        jax.jit(lambda values: [value.copy() for value in values]),
        jax.jit(lambda new, old, tau: [mix(*pair, tau) for pair in zip(new, old, strict=True)]),
    )


def _placed(value: Any, target: Any) -> Any:
    sharding = target.value.sharding
    return value if value.sharding == sharding else sys.modules["jax"].device_put(value, sharding)
