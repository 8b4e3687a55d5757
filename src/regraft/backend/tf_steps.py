"""A model's `train_step` or `test_step` as a TensorFlow graph: tracing it, compiling it ahead, and calling it."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import cancellation, context, execute
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.resource_variable_ops import default_variable_creator_v2

from regraft.backend.interface import StepKind, TracedStep
from regraft.backend.tf_xla import WithoutXla

_MOST_SHAPES = 64


class _Trace(NamedTuple):
    """`function` takes the tensors of a batch, which fit `specs`, and then what it has captured."""

    function: Any
    layout: tuple[Any, ...]
    specs: Sequence[Any]
    options: Any
    without_xla: WithoutXla


class GraphStep(TracedStep):
    """It is traced once for all shapes that it can foresee, and called with little overhead.

    Keras' own function is traced twice at first, and given batches one by one, again for a smaller last batch.
    """

    def __init__(self, model: Any, kind: StepKind) -> None:
        self._model, self._kind, self._jit_compile = model, kind, bool(model.jit_compile)
        self._traces: list[_Trace] = []
        self._by_shapes: dict[Hashable, tuple[_Trace, list[Any]]] = {}
        self._handles: dict[int, Any] = {}

    def is_prepared(self, batch: Any) -> bool:
        return _signature(as_tensors(batch)) in self._by_shapes

    def prepare(self, batch: Any, full_rows: int | None, between_operations: Callable[[], None]) -> None:
        def callback(operation: str, *_: Any, **__: Any) -> None:
            self.calls_python |= "PyFunc" in operation
            between_operations()

        batch, known = as_tensors(batch), len(self._traces)
        op_callbacks.add_op_callback(callback)
        try:
            trace, captured = self._trace_for(batch, full_rows)
        finally:
            op_callbacks.remove_op_callback(callback)
        between_operations()
        with called_with(trace.options), suppress(tf.errors.OpError):  # The first step meets it again.
            tensors = _tensors_in(batch)
            if self._jit_compile and not trace.without_xla.serves(tensors, full_rows):
                with suppress(tf.errors.OpError):  # Then it may have to go without.
                    return _run_on_other_variables(trace.function, tensors, captured)
            if self._jit_compile or len(self._traces) > known:
                function = trace.without_xla.function if self._jit_compile else trace.function
                _instantiate(function, [*tensors, *captured])

    def leave_xla(self) -> bool:
        self._jit_compile = False
        self._traces = [each._replace(function=each.without_xla.function) for each in self._traces]
        self._by_shapes.clear()
        return True

    def bind(self, model: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
        self._handles = {id(own.value.handle): other.value.handle for own, other in pairs}
        self._by_shapes = {key: (trace, self._captured(trace)) for key, (trace, _) in self._by_shapes.items()}

    def __call__(self, batch: Any, full_rows: int | None) -> Mapping[str, Any]:
        batch = as_tensors(batch)
        trace, captured = self._by_shapes.get(_signature(batch)) or self._trace_for(batch, full_rows)
        tensors, logs = _tensors_in(batch), None
        with called_with(trace.options):
            if self._jit_compile and trace.without_xla.serves(tensors, full_rows):
                logs = trace.without_xla.attempt(tensors, captured)
            return trace.function._call_flat(tensors, captured) if logs is None else logs

    def _trace_for(self, batch: Any, full_rows: int | None) -> tuple[_Trace, list[Any]]:
        parts = [(path, part) for path, part in keras.tree.flatten_with_path(batch) if part is not None]
        specs = [_spec_of(part, full_rows) for part in tf.nest.flatten(batch) if part is not None]
        layout = tuple((path, type(_spec_of(part, None)), part.dtype, part.shape.rank) for path, part in parts)
        alike = [each for each in self._traces if each.layout == layout]
        trace = next((each for each in alike if all(map(tf.TypeSpec.is_subtype_of, specs, each.specs))), None)
        if trace is None:
            for each in alike[-1:]:  # A size that has varied once will do so again.
                specs = [a.most_specific_common_supertype([b]) or a for a, b in zip(specs, each.specs, strict=True)]
            function = self._traced(tf.nest.map_structure(lambda part: part is not None, batch), specs)
            options = call_options(has_loop=any("While" in each.type for each in function.graph.get_operations()))
            self._traces.append(trace := _Trace(function, layout, specs, options, WithoutXla(function)))
        if len(self._by_shapes) == _MOST_SHAPES:
            self._by_shapes.clear()
        found = self._by_shapes[_signature(batch)] = trace, self._captured(trace)
        return found

    def _traced(self, has_tensor: Any, specs: Sequence[Any]) -> Any:
        own_step = getattr(self._model, f"{self._kind}_step")

        def step(*tensors: Any) -> Any:
            given = iter(tensors)
            with tf.variable_creator_scope(_created_eagerly):
                return own_step(tf.nest.map_structure(lambda has: next(given) if has else None, has_tensor))

        return tf.function(step, autograph=False, jit_compile=self._jit_compile).get_concrete_function(*specs)

    def _captured(self, trace: _Trace) -> list[Any]:
        return [self._handles.get(id(each), each) for each in trace.function.captured_inputs]


def as_tensors(batch: Any) -> Any:
    return keras.tree.map_structure(_as_tensor, batch)


def _as_tensor(part: Any) -> Any:
    if isinstance(part, np.ndarray | np.generic):
        return tf.constant(part)
    if part is None or isinstance(part, tf.experimental.Optional):
        return None
    return part if tf.is_tensor(part) else tf.convert_to_tensor(part)


def _signature(batch: Any) -> Hashable:
    def of(part: Any) -> Hashable:
        if isinstance(part, tf.Tensor):
            return part.dtype, part._shape_tuple()
        return None if part is None else tf.type_spec_from_value(part)

    return tuple((path, of(part)) for path, part in keras.tree.flatten_with_path(batch))


def _spec_of(part: Any, full_rows: int | None) -> Any:
    if not isinstance(part, tf.Tensor):
        return tf.type_spec_from_value(part)
    return tf.TensorSpec((None, *part.shape[1:]) if full_rows and part.shape.rank else part.shape, part.dtype)


def _tensors_in(batch: Any) -> list[Any]:
    return [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]


def _created_eagerly(create: Callable[..., Any], **settings: Any) -> Any:
    """`tf.function` traces a second time if it has seen a variable made, and each first step makes its metrics'."""
    if not callable(settings["initial_value"]):
        return create(**settings)
    with tf.init_scope():
        return default_variable_creator_v2(**settings)


def call_options(*, has_loop: bool = False) -> Any:
    """Without Grappler on a CPU, where it takes about as long as the trace, and only a recurrent layer's loop gains.

    Elsewhere it chooses the layout of images, and whoever has set one of its options means it to run.
    """
    options = context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    is_wanted = tf.config.optimizer.get_jit() or any(tf.config.optimizer.get_experimental_options().values())
    if is_wanted or any(each.device_type != "CPU" for each in tf.config.list_logical_devices()):
        return options
    rewriting = config.graph_options.rewrite_options
    rewriting.disable_meta_optimizer = not has_loop
    rewriting.remapping = rewriting.OFF  # For each shape of a fused operation, oneDNN keeps up to 0.5 MiB.
    return context.FunctionCallOptions(options.executor_type, config)


@contextmanager
def called_with(options: Any) -> Iterator[None]:
    """They are this thread's alone, unlike those of `tf.config.optimizer`."""
    eager = context.context()
    before, eager.function_call_options = eager.function_call_options, options
    try:
        yield
    finally:
        eager.function_call_options = before


def _instantiate(function: Any, inputs: Sequence[Any]) -> None:
    """A call that is cancelled before it begins optimises and places the graph, and runs none of it."""
    eager, manager = context.context(), cancellation.CancellationManager()
    manager.start_cancel()
    settings = tuple(itertools.chain(*eager.function_call_options.as_attrs().items()))
    outputs = len(function.outputs)
    execute.execute_with_cancellation(function.name.decode(), outputs, inputs, settings, eager, manager)


def _run_on_other_variables(function: Any, tensors: Sequence[Any], captured: Sequence[Any]) -> None:
    """XLA compiles only when it runs. It runs no Python, so the variables are all that a step changes."""
    variables = {id(each.handle): each for each in function.variables}
    pairs = ((variables.get(id(own)), each) for own, each in zip(function.captured_inputs, captured, strict=True))
    others = [each if like is None else tf.Variable(tf.zeros(like.shape, like.dtype)) for like, each in pairs]
    if not any(tf.is_tensor(each) and each.dtype == tf.resource for each in others):
        function._call_flat(tensors, [each.handle if isinstance(each, tf.Variable) else each for each in others])
