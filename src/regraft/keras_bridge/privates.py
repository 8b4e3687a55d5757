"""Every private part of Keras and TensorFlow that regraft uses, by what it is used for.

A module or function that has moved is None here. Ask `verdict.trusts` before using any of them.
"""

from collections.abc import Mapping
from enum import Enum
from importlib import import_module
from typing import Any


class Use(Enum):
    """Each value says what is different without it."""

    SHARING = (
        "Each new model gets copies of the weights and moments, made on the device, so edits and first steps are "
        "slower and take more memory. An earlier model, or one opened with copy=False, does not follow the training."
    )
    SHORT_CUTS = "Keras makes each layer again after an edit, which is slower."
    ROUTINES = "Masks, losses and names are looked up in slower ways."
    DATA = "A PyDataset is read without its workers."
    TENSORFLOW = (
        "Syncing is slower, each edit that is trained leaves about 1 MiB behind, and an editor cannot be used in the "
        "scope of another strategy."
    )


IMPORTED: dict[Use, dict[str, tuple[str, ...]]] = {use: {} for use in Use}
"""The names that are taken from each module."""


def _module(use: Use, path: str, names: str) -> Any:
    IMPORTED[use][path] = (*IMPORTED[use].get(path, ()), *names.split())
    try:
        return import_module(path)
    except ImportError:
        return None


def _part(use: Use, path: str, name: str) -> Any:
    return getattr(_module(use, path, name), name, None)


global_state = _module(
    Use.SHARING,
    "keras.src.backend.common.global_state",
    "GLOBAL_STATE_TRACKER get_global_attribute set_global_attribute",
)
seed_generator = _module(Use.SHARING, "keras.src.random.seed_generator", "global_seed_generator python_random")
make_node_key = _part(Use.SHARING, "keras.src.ops.function", "make_node_key")
tracking = _module(
    Use.SHARING, "keras.src.utils.tracking", "DotNotTrackScope TrackedDict TrackedList TrackedSet Tracker"
)

KerasHistory = _part(Use.SHORT_CUTS, "keras.src.ops.node", "KerasHistory")
KerasNode = _part(Use.SHORT_CUTS, "keras.src.ops.node", "Node")
SymbolicArguments = _part(Use.SHORT_CUTS, "keras.src.ops.symbolic_arguments", "SymbolicArguments")
uniquify = _part(Use.SHORT_CUTS, "keras.src.utils.naming", "uniquify")

masking = _module(Use.ROUTINES, "keras.src.backend.common.masking", "get_keras_mask set_keras_mask")
get_loss = _part(Use.ROUTINES, "keras.src.trainers.compile_utils", "get_loss")
get_name_from_symbol = _part(Use.ROUTINES, "keras.src.api_export", "get_name_from_symbol")
walk_saveable = _part(Use.ROUTINES, "keras.src.saving.saving_lib", "_walk_saveable")

get_data_adapter = _part(Use.DATA, "keras.src.trainers.data_adapters", "get_data_adapter")
class_weight_to_sample_weights = _part(
    Use.DATA, "keras.src.trainers.data_adapters.data_adapter_utils", "class_weight_to_sample_weights"
)

EAGER_CONTEXT = "tensorflow.python.eager.context"

ATTRIBUTES: Mapping[Use, Mapping[str, str]] = {
    Use.SHARING: {
        "variable": "_autocast _deferred_initialize _dtype _initializer _path _shape _value",
        "layer": "_flatten_layers _inbound_nodes _layers _non_trainable_variables _seed_generators _tracker _trainable"
        " _trainable_variables",
        "layer on tensorflow": "_track_trackable",
        "layer on torch": "_track_variables",
        "tracker": "config stored_ids",
        "model": "_compile_config _nodes",
        "model on tensorflow": "_distribute_strategy",
        "thread": "custom_objects_scope_dict global_seed_generator object_name_uids uninitialized_variables",
        "Adam": "_accumulated_gradients _backend_update_step _exclude_from_weight_decay"
        " _exclude_from_weight_decay_pattern _iterations _learning_rate _model_variables_moving_average _momentums"
        " _track_variable _trainable_variables _var_key _variables _velocities _velocity_hats",
        "Adam on tensorflow": "_distribution_strategy",
        "Adadelta": "_accumulated_delta_vars _accumulated_grads",
        "Adafactor": "_c _r _v",
        "Adamax": "_m _u",
        "Ftrl": "_accumulators _linears",
        "Nadam": "_u_product",
        "RMSprop": "_average_gradients",
    },
    Use.SHORT_CUTS: {
        "layer": "_auto_config _outbound_nodes _parent_path _path",
        "layer on tensorflow": "_maybe_initialize_trackable _self_update_uid _tracked",
        "input layer": "_input_tensor",
        "tensor": "_keras_history",
        "arguments": "_flat_arguments _single_positional_tensor",
        "model": "_dtype_policy _inputs _inputs_struct _nodes_by_depth _operations _operations_by_depth _outputs"
        " _outputs_struct",
        "sequential": "_build_shapes_dict _functional",
        "list on tensorflow": "_self_unconditional_checkpoint_dependencies _self_unconditional_dependency_names"
        " _storage _trackable_children _update_snapshot",
        "module on tensorflow": "__internal__",
        "thread": "name_scope_stack",
        "thread that remats": "remat_scope_stack",
    },
    Use.ROUTINES: {"model": "_called _symbolic_build"},
    Use.DATA: {},
    Use.TENSORFLOW: {
        "concrete function on tensorflow": "_call_flat",
        "context on tensorflow": "clear_kernel_cache",
        "graph on tensorflow": "_distribution_strategy_stack _variable_creator_stack",
        "tensor on tensorflow": "_shape_tuple",
    },
}
"""By the kind of object that has them, of which `specimens.py` makes one."""

OPTIONAL = ("_from_generator", "_func", "_inputs", "_map_func", "operation_fn")
"""Looked for where they are used, by code that is right without them."""
