"""The TensorFlow backend. A tensor shares its buffer with a variable until either is written, so none is copied."""

import functools
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.ops.resource_variable_ops import UninitializedVariable
from tensorflow.python.ops.summary_ops_v2 import _summary_state
from tensorflow.python.trackable.base import TrackableReference
from tensorflow.python.trackable.data_structures import ListWrapper, _DictWrapper

from regraft.backend.interface import (
    Backend,
    Blend,
    F,
    LossFunction,
    Scope,
    StepFunction,
    StepKind,
    Store,
    TensorFunction,
    WithValues,
    blending_dtype,
    is_numbers,
)
from regraft.backend.tf_step_loop import StepLoop
from regraft.backend.tf_steps import GraphStep, as_tensors


class TensorFlowBackend(Backend):
    name = "tensorflow"
    has_text_tensors = True
    takes_tf_batches = True
    may_lack_channels_first = True
    builds_within_step = True
    fuses_adam = True
    loops_steps = True
    eager_calls_before_trace = 3  # A trace takes as long as five to ten, and is then five to ten times as quick.
    # Not all that begin with "_self_": a transformer's `_self_attention_layer` is the layer's own.
    own_prefixes = tuple(
        f"_self_{stem}" for stem in ("setattr", "unconditional", "update_uid", "name_based", "saveable", "destruction")
    )
    container_wrappers = (ListWrapper, _DictWrapper)
    named_references = (TrackableReference,)

    def allow_threads(self) -> None:
        """TensorFlow wraps each eager operation in a function, and those all send their tensors through one channel.

        On any device but the first CPU, two threads then get each other's results. It also keeps each function, for
        every shape of a variable, for good. There is no setting for one thread, and without them it computes the same.
        """
        context.ensure_initialized()
        pywrap_tfe.TFE_ContextSetRunEagerOpAsFunction(context.context()._handle, False)

    def device_of(self, tensor: Any) -> str:
        return str(tensor.device).rpartition("device:")[2].lower()

    def default_device(self) -> str:
        with tf.init_scope():
            return self.device_of(tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=()))

    def strategy(self) -> Any:
        return tf.distribute.get_strategy()

    def scoped_strategy(self) -> Any | None:
        return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None

    @contextmanager
    def outside_strategy(self) -> Iterator[None]:
        """TensorFlow has no call for that."""
        if not tf.distribute.has_strategy():
            yield
            return
        graph = tf.compat.v1.get_default_graph()
        saved = graph._distribution_strategy_stack, graph._variable_creator_stack
        graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
        try:
            yield
        finally:
            graph._distribution_strategy_stack, graph._variable_creator_stack = saved

    def tensor_of(self, variable: Any) -> Any:
        return variable.value.value()  # `read_value` would copy it to the default device.

    def copy(self, tensor: Any) -> Any:
        return tensor

    def read_all(self, variables: Sequence[Any]) -> list[Any]:
        """In one traced call."""
        if not variables or _any_distributed(variables):
            return super().read_all(variables)
        values = [variable.value for variable in variables]
        with self.beside(variables[0]):
            return list(
                _call(_reader(tuple((each.dtype, each.shape) for each in values)), [each.handle for each in values])
            )

    def value_for(self, target: Any, value: Any) -> Any:
        value = tf.convert_to_tensor(value)
        return value if target.dtype == "string" else keras.ops.cast(value, target.dtype)

    def blender(self, store: Store) -> Blend:
        return _TracedBlend()

    def have_same_bits(self, one: Any, other: Any) -> bool:
        """Unsigned, since a GPU's kernels for int32 work in the host's memory."""
        if one.dtype.is_floating or one.dtype.is_integer:
            one, other = (tf.bitcast(each, f"uint{8 * each.dtype.size}") for each in (one, other))
        return bool(tf.reduce_all(tf.equal(one, other)))

    def to_numpy(self, tensor: Any) -> Any:
        return tensor.numpy()

    def joined(self, tensors: Sequence[Any]) -> Any:
        if any(each.shape.rank for each in tensors):
            return tf.concat([tf.reshape(each, [-1]) for each in tensors], 0)
        return tf.raw_ops.Pack(values=tensors)

    def gather(self, tensor: Any, index: Any, axis: int) -> Any:
        """Keras' operations spend several times as long on their arguments as on a small weight."""
        dtype = tf.as_dtype(tensor.dtype)
        if dtype.is_integer and dtype not in (tf.int32, tf.int64):  # A GPU has no kernel for the others.
            return tf.cast(self.gather(tf.cast(tensor, "int64" if dtype.size > 2 else "float32"), index, axis), dtype)
        return tf.raw_ops.GatherV2(params=tensor, indices=index, axis=axis)

    def absolute_sum(self, variable: Any) -> Any:
        if variable.dtype != "float32":
            return super().absolute_sum(variable)
        sizes = tf.raw_ops.Abs(x=self.tensor_of(variable))
        return tf.raw_ops.Sum(input=sizes, axis=np.arange(variable.ndim, dtype=np.int32))

    def reusing(self, variable: Any) -> Scope:
        def create(make: Any, **settings: Any) -> Any:
            return variable.value if settings["name"] == variable.name else make(**settings)

        scope: Scope = tf.variable_creator_scope(create)
        return scope

    def compile(
        self, function: TensorFunction, variables: Sequence[Any], example: Sequence[Any], with_values: WithValues
    ) -> TensorFunction:
        concrete = tf.function(lambda *tensors: function(tensors), autograph=False).get_concrete_function(*example)
        return lambda tensors: list(concrete(*tensors))

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def outside_trace(self) -> Scope:
        scope: Scope = tf.init_scope()
        return scope

    def unconverted(self, function: F) -> F:
        """AutoGraph would rewrite it and all that it calls."""
        function = tf.autograph.experimental.do_not_convert(function)
        return function

    @contextmanager
    def retracing_expected(self) -> Iterator[None]:
        logger, thread = logging.getLogger("tensorflow"), threading.get_ident()

        def passes(record: logging.LogRecord) -> bool:
            return threading.get_ident() != thread or "triggered tf.function retracing" not in str(record.msg)

        logger.addFilter(passes)
        try:
            yield
        finally:
            logger.removeFilter(passes)

    def gradients(self, loss: LossFunction, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(values)
            total, rest = loss(values)
        gradients = tape.gradient(total, values, unconnected_gradients="zero")
        return list(map(tf.convert_to_tensor, gradients)), rest  # An Embedding's rows may repeat, and are added up.

    def compiles_steps(self, model: Any) -> bool:
        return not model.run_eagerly

    def step_function(self, model: Any, kind: StepKind, is_stock: bool, store: Store) -> StepFunction:
        if is_stock and self.compiles_steps(model):
            return GraphStep(model, kind)
        of_keras = getattr(model, f"{kind}_function")
        return lambda batch, full_rows: of_keras([batch])

    def same_storage(self, value: Any) -> Any:
        """A `tf.Variable` has its own note of whether a tape watches it."""
        other = object.__new__(type(value))
        vars(other).update(vars(value))
        return other

    def stand_in(self, value: Any) -> Any:
        return UninitializedVariable(trainable=False, shape=value.shape, dtype=value.dtype)

    def thread_settings(self) -> Scope:
        """A step of the user's may write summaries, with the writer that a TensorBoard callback has set."""
        return _with_summary_state(dict(vars(_summary_state)))

    def is_dense(self, gradient: Any) -> bool:
        return isinstance(gradient, tf.Tensor)

    def apply_adam(
        self, updates: Sequence[tuple[Any, ...]], rate: Any, beta_1: Any, beta_2: Any, epsilon: Any, step: Any
    ) -> None:
        settings = {"lr": rate, "beta1": beta_1, "beta2": beta_2, "epsilon": epsilon}
        settings |= {"beta1_power": beta_1**step, "beta2_power": beta_2**step}
        for *variables, gradient in updates:
            weight, first, second = (each.value.handle for each in variables)
            tf.raw_ops.ResourceApplyAdam(var=weight, m=first, v=second, grad=gradient, **settings)

    def step_loop(self, step: StepFunction) -> StepFunction:
        return StepLoop(step)

    def may_be_from_xla(self, error: Exception) -> bool:
        """The gradient of a loop is refused already while it is traced."""
        return isinstance(error, tf.errors.OpError) or "XLA" in str(error)

    def as_tensors(self, batch: Any) -> Any:
        return as_tensors(batch)

    def batch_to_device(self, batch: Any, device: str) -> Any:
        def placed(part: Any) -> Any:
            if is_numbers(part):
                with tf.device(device):
                    part = tf.constant(part)
            if not isinstance(part, tf.Tensor) or self.device_of(part) == device or part.dtype in (tf.string, tf.int32):
                return part  # A GPU's kernels read text and int32 from the host.
            with tf.device(device):
                return tf.identity(part)

        return keras.tree.map_structure(placed, batch)

    def untrack_missing(self, attributes: dict[str, Any]) -> None:
        by_name, in_order = "_self_unconditional_dependency_names", "_self_unconditional_checkpoint_dependencies"
        if (tracked := attributes.get(by_name)) is not None:
            attributes[by_name] = {name: each for name, each in tracked.items() if attributes.get(name) is not None}
            attributes[in_order] = [each for each in attributes[in_order] if each.name in attributes[by_name]]


@contextmanager
def _with_summary_state(state: Mapping[str, Any]) -> Iterator[None]:
    vars(_summary_state).update(state)
    yield


class _TracedBlend:
    """One traced function per kind of call. Variables come in as handles: a captured one would never be freed."""

    def __init__(self) -> None:
        self._traced: dict[tuple[bool, bool], Any] = {}

    def __call__(self, sources: Sequence[Any], targets: Sequence[Any], tau: Any) -> None:
        whole, by_handle = isinstance(tau, float) and tau == 1, isinstance(sources[0], keras.Variable)
        variables = [*targets, *(sources if by_handle else ())]
        if not tf.executing_eagerly() or _any_distributed(variables):
            for source, target in zip(sources, targets, strict=True):
                value = tf.convert_to_tensor(source.value if by_handle else source)
                target.value.assign(value if whole else _mix(value, target.value, tau))
            return
        inputs = [*(each.value.handle for each in variables), *(() if by_handle else sources)]
        if not whole:  # Through NumPy, since TensorFlow keeps each Python number that it has converted.
            inputs.append(tf.convert_to_tensor(np.array([tau], "float64")))
        if (traced := self._traced.get((whole, by_handle))) is None:
            body = functools.partial(_blend_handles, [each.value.dtype for each in targets], whole, by_handle)
            specs = [tf.TensorSpec(each.shape, each.dtype) for each in inputs]
            traced = self._traced[whole, by_handle] = tf.function(body, autograph=False).get_concrete_function(*specs)
        _call(traced, inputs)


def _blend_handles(dtypes: list[Any], whole: bool, by_handle: bool, *inputs: Any) -> None:
    raw, count, tau = tf.raw_ops, len(dtypes), None if whole else inputs[-1][0]
    for dtype, target, source in zip(dtypes, inputs[:count], inputs[count : 2 * count], strict=True):
        value = raw.ReadVariableOp(resource=source, dtype=dtype) if by_handle else source
        if whole:
            raw.AssignVariableOp(resource=target, value=value)  # No copy is made until either is next written.
            continue
        old = raw.ReadVariableOp(resource=target, dtype=dtype)
        if blending_dtype(dtype.name) == dtype.name:  # target -= tau * (target - source), in place.
            raw.ResourceApplyGradientDescent(var=target, alpha=tf.cast(tau, dtype), delta=old - value)
        else:
            raw.AssignVariableOp(resource=target, value=_mix(value, old, tau))


def _mix(source: Any, target: Any, tau: Any) -> Any:
    """`tau` may be known only when the function runs."""
    tau = tf.cast(tf.convert_to_tensor(tau, dtype_hint="float64"), "float64")
    mixed = source
    if source.dtype.is_floating:
        new, old, share = (tf.cast(each, blending_dtype(source.dtype.name)) for each in (source, target, tau))
        mixed = tf.where(tau >= 1, source, tf.cast(old + share * (new - old), source.dtype))
    return tf.where(tau > 0, mixed, target)


@functools.lru_cache(maxsize=16)
def _reader(kinds: tuple[tuple[Any, Any], ...]) -> Any:
    """For these dtypes and shapes. A function keeps a kernel for each set of shapes that it has read."""
    dtypes = [dtype for dtype, _ in kinds]

    def body(*handles: Any) -> list[Any]:
        return [tf.raw_ops.ReadVariableOp(resource=a, dtype=b) for a, b in zip(handles, dtypes, strict=True)]

    return tf.function(body, autograph=False).get_concrete_function(*[tf.TensorSpec((), tf.resource)] * len(dtypes))


def _call(traced: Any, inputs: list[Any]) -> Any:
    """The public call spends longer on each argument than its assignment takes."""
    return traced._call_flat(inputs, [])


def _any_distributed(variables: Sequence[Any]) -> bool:
    """Such a variable has a handle for each replica."""
    return any(hasattr(variable.value, "distribute_strategy") for variable in variables)
