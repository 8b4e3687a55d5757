"""Freeing the kernels that TensorFlow has made for eager operations on variables.

It makes one of 35 KiB for each operation with each shape and name of a variable, and keeps it for good. Emptying its
whole cache of kernels would restart every seeded `tf.random`. But it runs each kind of operation as a function, and
with that function go just its own kernels. Both are made again when they are next needed.
"""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, compress, starmap
from operator import attrgetter, not_

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context
from tensorflow.python.ops import gen_resource_variable_ops

_FUNCTION_OF_OPERATION = re.compile(r"__wrapped__([^_]+)_")
# Any operation counts, since each reads the variables that it is given.
_FILE_THAT_RUNS_OPERATIONS = re.compile(r"[/\\](gen_\w+|execute)\.py$")


def drop_variable_kernels() -> None:
    """None of them holds state. While another thread is within an operation, they are left for the next time.

    An operation fails if its function goes while its kernel is being made. So looking at the threads and removing
    are one call of `list` on iterators that run no Python code, during which no thread can begin an operation.
    """
    eager = context.context()
    operations = map(_FUNCTION_OF_OPERATION.match, eager.list_function_names())
    names = [each.string for each in operations if each and hasattr(gen_resource_variable_ops, each[1])]
    remove = partial(pywrap_tfe.TFE_ContextRemoveFunction, eager._handle)
    with suppress(tf.errors.InvalidArgumentError):  # Another thread has just removed them.
        list(map(remove, chain.from_iterable(compress([names], _no_operation_is_running()))))


def _no_operation_is_running() -> Iterator[bool]:
    """One answer, which is worked out when it is taken."""
    frames = chain.from_iterable(map(dict.values, starmap(sys._current_frames, [()])))
    running = map(_FILE_THAT_RUNS_OPERATIONS.search, map(attrgetter("f_code.co_filename"), frames))
    return map(not_, map(any, [running]))
