"""Names whose callers are still to be converted."""

from functools import partial

import keras

from regraft.backend import backend
from regraft.keras_bridge.internals import store_value
from regraft.keras_bridge.variables import value_for as value_for  # TEMPORARY

blender = partial(backend.blender, store_value)  # TEMPORARY
fetch_state = backend.refill_variables  # TEMPORARY
is_float = keras.backend.is_float_dtype  # TEMPORARY
read_all = backend.read_all  # TEMPORARY
