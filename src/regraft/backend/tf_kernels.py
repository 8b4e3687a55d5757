"""Freeing the kernels that TensorFlow has made for eager operations on variables.

It makes one of 35 KiB for each operation with each shape and name of a variable, and keeps it for good. Emptying its
whole cache of kernels would restart every seeded `tf.random`. But it runs each kind of operation as a function, and
with that function go just its own kernels. Both are made again when they are next needed.
"""

import re
import sys
import threading
from contextlib import suppress

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_resource_variable_ops

_FUNCTION_OF_OPERATION = re.compile(r"__wrapped__([^_]+)_")


def drop_variable_kernels() -> None:
    """None of them holds state. If another thread may be making one, they are left for the next time."""
    for name in context.context().list_function_names():
        operation = _FUNCTION_OF_OPERATION.match(name)
        if operation and hasattr(gen_resource_variable_ops, operation[1]) and not _another_thread_runs_an_operation():
            with suppress(tf.errors.InvalidArgumentError):  # Another thread has just removed it.
                context.remove_function(name)


def _another_thread_runs_an_operation() -> bool:
    """Any operation, since each reads the variables that it is given. All are called from generated modules."""
    own = threading.get_ident()
    return any(
        frame and frame.f_globals.get("__name__", "").startswith("tensorflow.python.ops.gen_")
        for thread, innermost in sys._current_frames().items()
        if thread != own
        for frame in (innermost, innermost.f_back)
    )
