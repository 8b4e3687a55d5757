"""What dropped models leave behind.

They are cycles, which hold their variables and traces until a full collection. And TensorFlow keeps a kernel for each
shape and name that an eager operation has ever had, about 1 MiB for each edit that is trained.
"""

import gc
import sys

import keras

from regraft.keras_bridge.context import Context
from regraft.keras_bridge.privates import EAGER_CONTEXT

# A sweep takes about 300 ms, and each traced function in the process takes longer over its next call.
_BEFORE_A_TRACE, _AT_THE_LATEST = 24, 48
_edits = 0


def count_edit() -> None:
    global _edits
    _edits += 1


def sweep_if_due(context: Context, *, before_trace: bool) -> None:
    """Before a trace is the best moment: the user waits anyway, and the new function has no kernels to lose."""
    if _edits >= (_BEFORE_A_TRACE if before_trace else _AT_THE_LATEST) and not context.has_several_workers:
        sweep()


def sweep() -> None:
    global _edits
    _edits = 0
    gc.collect()
    if keras.backend.backend() == "tensorflow":
        sys.modules[EAGER_CONTEXT].context().clear_kernel_cache()
