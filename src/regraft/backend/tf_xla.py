"""A graph that was traced for XLA, run without it. That needs no other trace, and no compiling for each shape."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

_RANDOM = re.compile(r"Random|Rng|Uniform|Normal(V\d)?$|nomial|Shuffle|Sample|Fractional")


class WithoutXla:
    def __init__(self, traced: Any) -> None:
        self._traced, self._has_failed = traced, False

    @functools.cached_property
    def function(self) -> Any:
        return type(self._traced).from_func_graph(self._traced.graph, self._traced.function_type, {})

    def serves(self, tensors: Sequence[Any], full_rows: int | None) -> bool:
        """Whether this is a short batch, on which it computes what XLA would.

        Such a batch comes once an epoch, and XLA would take as long to compile for it as for all the others.
        """
        rows = [each.shape[0] for each in tensors if each.shape.rank]
        is_short = bool(full_rows and rows) and all(each is not None and each < full_rows for each in rows)
        return is_short and not self._has_failed and not self._draws

    def attempt(self, tensors: Sequence[Any], captured: Sequence[Any]) -> Mapping[str, Any] | None:
        """None, with nothing changed, if it fails. XLA needs less memory, and has operations that a device may lack."""
        dtypes = {id(each.handle): each.dtype for each in self._traced.variables}
        pairs = zip(self._traced.captured_inputs, captured, strict=True)
        values = [
            (handle, tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtypes[id(own)]))
            for own, handle in pairs
            if id(own) in dtypes
        ]
        try:
            logs: Mapping[str, Any] = self.function._call_flat(tensors, captured)
        except tf.errors.OpError:
            self._has_failed = True
            for handle, value in values:
                tf.raw_ops.AssignVariableOp(resource=handle, value=value)
            return None
        return logs

    @functools.cached_property
    def _draws(self) -> bool:
        """XLA draws other random numbers from the same seed."""
        graph = self._traced.graph
        inner = (node.op for each in graph._functions.values() for node in each.cached_definition.node_def)
        return any(map(_RANDOM.search, {*(each.type for each in graph.get_operations()), *inner}))
