"""The private modules and functions of Keras that regraft uses. pyproject.toml bounds the releases that have them."""

from keras.src.api_export import get_name_from_symbol
from keras.src.backend.common import global_state, masking
from keras.src.models.functional import Functional, functional_like_constructor
from keras.src.ops.function import make_node_key
from keras.src.ops.node import KerasHistory
from keras.src.ops.node import Node as KerasNode
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.random import seed_generator
from keras.src.saving.saving_lib import _walk_saveable as walk_saveable
from keras.src.trainers.compile_utils import get_loss
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from keras.src.utils import file_utils, tracking

__all__ = [
    "EAGER_CONTEXT",
    "Functional",
    "KerasHistory",
    "KerasNode",
    "SymbolicArguments",
    "class_weight_to_sample_weights",
    "file_utils",
    "functional_like_constructor",
    "get_data_adapter",
    "get_loss",
    "get_name_from_symbol",
    "global_state",
    "make_node_key",
    "masking",
    "seed_generator",
    "tracking",
    "walk_saveable",
]

EAGER_CONTEXT = "tensorflow.python.eager.context"
