"""Every private name of Keras that regraft uses.

pyproject.toml bounds the releases that have them, and tests/model/test_keras_contract.py checks each against Keras.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import keras
from keras.src.api_export import get_name_from_symbol
from keras.src.backend.common import global_state, masking
from keras.src.export.export_utils import get_input_signature
from keras.src.models import functional
from keras.src.models.model import inject_functional_model_class
from keras.src.ops.function import make_node_key
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.saving.saving_lib import _walk_saveable
from keras.src.saving.serialization_lib import SerializableDict
from keras.src.trainers.compile_utils import get_loss
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights
from keras.src.utils import file_utils, tracking

from regraft.backend import backend

# Classes, and the modules that a config names

Functional = functional.Functional
Tracker = tracking.Tracker
TRACKED_CONTAINERS: tuple[Any, ...] = (tracking.TrackedList, tracking.TrackedDict, tracking.TrackedSet)
TRACKED_CONTAINERS += (getattr(tracking, "TrackedOrderedDict", tracking.TrackedDict),)  # Keras 3.13 has none.
CALL_RECORDS = (Node, SymbolicArguments)
RecordedArguments = SerializableDict

FUNCTIONAL_MODULE = "keras.src.models.functional"
LEGACY_LAYERS_MODULE, LEGACY_LOSSES_MODULE = "keras.src.legacy.layers", "keras.src.legacy.losses"
OPS_PACKAGE, ACTIVATIONS_PACKAGE = "keras.src.ops.", "keras.src.activations."
TORCH_OPTIMIZERS_PACKAGE = "keras.src.backend.torch.optimizers."
"""On PyTorch, Keras swaps classes from here in for its public optimizers."""

OVERRULES_TRAINING = hasattr(functional, "operation_fn")
"""Whether a model's `training` takes the place of the one that a layer in it was called with, as in Keras 3.13."""

keras_files = file_utils
"""Keras' access to files, which takes remote paths as its callbacks do."""


def exported_as(thing: Any) -> str | None:
    """The public name of a class or function, such as `"keras.layers.Dense"`."""
    name: str | None = get_name_from_symbol(thing)
    return name


# What Keras keeps for each thread

_GENERATOR, _NAME_COUNTS = "global_seed_generator", "object_name_uids"


def scoped_objects() -> Mapping[str, Any]:
    """Those of the innermost `custom_object_scope`."""
    return global_state.get_global_attribute("custom_objects_scope_dict") or {}


def name_counts() -> Mapping[str, int]:
    """How many automatic names have been given out for each stem."""
    return global_state.get_global_attribute(_NAME_COUNTS) or {}


def own_name_counts() -> AbstractContextManager[None]:
    """A scope in which automatic names start again, and are not used up."""
    return _swapped(_NAME_COUNTS, None)


def own_seed_generator() -> AbstractContextManager[None]:
    """A scope with another global seed generator, which Keras makes on first use from Python's generator."""
    return _swapped(_GENERATOR, None)


def thread_settings() -> AbstractContextManager[None]:
    """A scope for a new thread, in which layers have this one's seed generator and its choice of attention."""
    return _with_settings({key: global_state.get_global_attribute(key) for key in (_GENERATOR, "flash_attention")})


@contextmanager
def _with_settings(settings: Mapping[str, Any]) -> Iterator[None]:
    vars(global_state.GLOBAL_STATE_TRACKER).update(settings)
    yield


def make_seed_generator() -> None:
    """Ahead of a stateless scope, in which Keras cannot."""
    global_state.set_global_attribute(_GENERATOR, keras.random.SeedGenerator())


@contextmanager
def collecting_variables(found: list[Any]) -> Iterator[None]:
    """Variables that are made with no value go into `found`, and not where the next stateless scope allocates them."""
    generator = global_state.get_global_attribute(_GENERATOR)  # One that is made in here has no value, so cannot stay.
    with _swapped("uninitialized_variables", found), _swapped(_GENERATOR, generator):
        yield


@contextmanager
def own_thread_state() -> Iterator[None]:
    """A scope in which all of Keras' settings for this thread start at their defaults."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    saved = dict(state)
    try:
        state.clear()
        yield
    finally:
        state.clear()
        state.update(saved)


@contextmanager
def _swapped(key: str, value: Any) -> Iterator[None]:
    saved = global_state.get_global_attribute(key)
    try:
        global_state.set_global_attribute(key, value)
        yield
    finally:
        global_state.set_global_attribute(key, saved)


# Variables


def held_value(variable: Any) -> Any | None:
    """Its tensor, whatever scope this is in. None if it has not been allocated, or JAX has taken it."""
    return variable._value


def has_value(variable: Any) -> bool:
    return variable._value is not None


def store_value(variable: Any, value: Any) -> None:
    """With no check and no copy. For JAX: an array of the right shape, dtype and device, which nothing else holds."""
    variable._value = value


def drop_value(variable: Any, initializer: Any) -> None:
    vars(variable).update(_value=None, _initializer=initializer)


def initializer_of(variable: Any) -> Any | None:
    """That of a variable with no value."""
    return variable._initializer


def allocate(variable: Any) -> None:
    """Gives a variable with no value the one from its initializer."""
    variable._deferred_initialize()


def shape_and_dtype(variable: Any) -> tuple[tuple[int, ...], str]:
    """Quicker than its properties, which make a TensorShape and look for an autocast scope."""
    return variable._shape, variable._dtype


def autocasts(variable: Any) -> bool:
    return bool(variable._autocast)


def set_path(variable: Any, path: str) -> None:
    variable._path = path


# What a layer holds

MASKING_ATTRIBUTE, POLICY_ATTRIBUTE = "_supports_masking", "_dtype_policy"
PART_LISTS = ("_layers", "_trainable_variables", "_non_trainable_variables")
SUBCLASS_PREFIXES = ("_call_", "call_signature", "_compute_loss_has", "_auto_config", MASKING_ATTRIBUTE)
"""What the attributes begin with in which Keras notes the signatures of a model's own methods."""

LAYER_STATE = frozenset(
    {"name", "built", "_path", "_trainable", "_input_spec", "_build_shapes_dict", "_auto_config", "lora_enabled"}
    | {"_call_context_args", "_call_has_context_arg", "_convert_input_args", "_allow_non_tensor_positional_args"}
)
"""Those of Keras' own attributes of a layer that a constructor or a `build` decides."""

_TRAINING_ATTRIBUTES = (
    *("optimizer", "history", "stop_training", "stop_evaluating", "stop_predicting", "_compile_config"),
    *("_compiled_trainable_state", "_eval_epoch_iterator", "_jax_state", "_jax_state_synced", "_quantization_report"),
)
_NONE_UNTIL_COMPILED = (
    *("loss", "_compile_loss", "_compile_metrics", "_loss_tracker"),
    *("train_function", "test_function", "predict_function"),
)
_TORCH_PARAMETERS = "_torch_params"
LATER_ATTRIBUTES = frozenset(
    {"quantize", "lora_enabled", "_input_shape_arg", "_manual_input_spec", *_TRAINING_ATTRIBUTES}
    | {_TORCH_PARAMETERS, "_functional"}  # PyTorch keeps these among the sublayers.
)
"""Those of Keras' own that are not always in the `vars` of a new model."""


def sublayers(layer: Any) -> list[Any]:
    """Of a Sequential, its input too."""
    return list(layer._layers)


def layers_within(layer: Any) -> list[Any]:
    """The layer or model, and every layer in it at any depth. An operation has none."""
    return list(layer._flatten_layers()) if isinstance(layer, keras.Layer) else []


def own_variables(layer: Any) -> list[Any]:
    """A layer's weights, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def trainable_when_unfrozen(layer: Any) -> list[Any]:
    """The variables, at any depth, that train when nothing is frozen."""
    return [variable for part in layers_within(layer) for variable in part._trainable_variables]


def random_states(layer: Any) -> list[Any]:
    return [each.state for each in layer._seed_generators]


def set_own_flag(layer: Any, trainable: bool) -> None:
    """Keras' setter would overwrite the flag of each sublayer and variable."""
    vars(layer)["_trainable"] = trainable


def tracker_of(layer: Any) -> Any:
    """The `Tracker` that sorts what is assigned to a layer into its weights, sublayers and so on."""
    return layer._tracker


def tracked_parts(layer: Any) -> dict[str, list[Any]]:
    """By the names that its tracker has for them, such as `"layers"`."""
    return {kind: parts for kind, (_, parts) in layer._tracker.config.items()}


def list_tracked_layers(model: Any) -> None:
    """Makes them its sublayers. A Functional model of Keras 3.13 has only those of its graph, in that order."""
    for layer in sublayers(model):
        if id(layer) not in model._tracker.stored_ids["layers"]:
            model._tracker.add_to_store("layers", layer)
    vars(model)["_layers"] = tracked_parts(model)["layers"]


def forget_parameters(attributes: dict[Any, Any]) -> None:
    """On PyTorch, Keras lists a layer's weights among its sublayers, and does so again when it needs them."""
    if (modules := attributes.get(backend.sublayers_attribute)) is not None:
        attributes[backend.sublayers_attribute] = {k: v for k, v in modules.items() if k != _TORCH_PARAMETERS}


def forget_calls(operation: Any, attributes: dict[str, Any]) -> None:
    """Changes the attributes of a layer or operation to those of one that has not been called."""
    for name in ("_inbound_nodes", "_outbound_nodes", "_losses", "_loss_ids", "_losses_override"):
        if name in attributes:
            attributes[name] = set() if isinstance(attributes[name], set) else []
    if isinstance(operation, keras.layers.InputLayer):
        attributes["_inbound_nodes"] = operation._inbound_nodes[:1]


def forget_training(attributes: dict[str, Any]) -> None:
    """Changes the attributes of a model to those of one that has not been compiled."""
    for name in (*_TRAINING_ATTRIBUTES, *(name for name, each in attributes.items() if holds_optimizers(each))):
        attributes.pop(name, None)
    attributes.update(dict.fromkeys(_NONE_UNTIL_COMPILED), compiled=False)


def saved_children(layer: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes by name, in the order in which Keras looks into them for a weights file."""
    yield from _walk_saveable(layer)


def record_arguments(layer: Any, arguments: Mapping[str, Any]) -> None:
    """Those that Keras' own `get_config` then gives."""
    vars(layer)["_auto_config"] = SerializableDict(**arguments)


def recorded_arguments(layer: Any) -> dict[str, Any]:
    """What its constructor was given, with the defaults. Keras notes nothing unless all are numbers, text or None."""
    record = vars(layer).get("_auto_config")
    return dict(record.config) if record else {}


def is_unseeded(initializer: Any) -> bool:
    """Whether it was given no seed, and so has drawn its own."""
    return getattr(initializer, "_init_seed", 0) is None


def dequantized_kernel(layer: Any) -> Any | None:
    """As float32. None in Keras 3.13, which has no way to get it."""
    return layer._quantized_weight().dequantize("float32") if hasattr(layer, "_quantized_weight") else None


# Calls and their tensors


def calls_of(layer: Any) -> list[Any]:
    """Keras' nodes for its calls on symbolic tensors, in any model."""
    return list(layer._inbound_nodes)


def calls_in(model: Any, layer: Any) -> list[Any]:
    """Those that are part of a model. In a Sequential that has not been built, the layer's first."""
    if isinstance(model, keras.Sequential) and not (model := model._functional):
        return calls_of(layer)[:1]
    return [each for at, each in enumerate(layer._inbound_nodes) if make_node_key(layer, at) in model._nodes]


def calls_in_order(function: Any) -> list[Any]:
    """Keras' nodes for all the calls in a Functional model, each after those that feed it. Its inputs have one too."""
    return [node for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True) for node in nodes]


def origin_of(tensor: Any) -> tuple[Any, Any, int]:
    """The operation that gave a symbolic tensor, Keras' node for that call, and the number of the output."""
    operation, call, output = tensor._keras_history
    return operation, operation._inbound_nodes[call], output


def operation_of(tensor: Any) -> Any | None:
    """The one that gave a symbolic tensor, if any did."""
    return getattr(tensor, "_keras_history", (None,))[0]


def register_calls(function: Any) -> None:
    """Tells the operations in a copy of a `keras.Function` of their calls, which Keras knows by ids."""
    function._nodes.clear()
    for _, nodes in sorted(function._nodes_by_depth.items(), reverse=True):
        for node in (each for each in nodes if isinstance(each.operation, keras.Operation)):
            calls = node.operation._inbound_nodes
            if node not in calls:
                calls.append(node)
            function._nodes.add(make_node_key(node.operation, at := calls.index(node)))
            for index, tensor in enumerate(node.outputs):
                tensor._keras_history = type(tensor._keras_history)(node.operation, at, index)


def record_call(layer: Any, args: Any, kwargs: Any, outputs: Any) -> None:
    """Makes symbolic tensors the outputs of a call that has not been made."""
    Node(layer, call_args=args, call_kwargs=kwargs, outputs=outputs)


def mask_of(tensor: Any) -> Any | None:
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    masking.set_keras_mask(tensor, mask)


_DROPOUT_RATES = ("_dropout", "dropout")


@contextmanager
def unfused_attention(layers: Iterable[Any]) -> Iterator[None]:
    """A scope in which each MultiHeadAttention or GroupQueryAttention calls its Softmax sublayer, as do subclasses.

    They do so whenever they have a dropout rate. What is dropped is up to another sublayer, which stays as it is.
    """
    rates = [(vars(each), name, vars(each)[name]) for each in layers for name in vars(each).keys() & _DROPOUT_RATES]
    for attributes, name, rate in rates:
        attributes[name] = rate or 0.5
    try:
        yield
    finally:
        for attributes, name, rate in rates:
            attributes[name] = rate


# Models


def writes_graph_in_config(cls: type) -> bool:
    """Of a subclass of a Functional model. If not, its config is the arguments of its constructor."""
    return bool(functional.functional_like_constructor(cls))


def make_functional(cls: type) -> None:
    """What Keras does to a subclass of Model when it is first given inputs and outputs: it makes it a Functional."""
    if not issubclass(cls, Functional | keras.Sequential):
        inject_functional_model_class(cls)


def built_shapes(model: Any) -> Any | None:
    """Those of the first argument of the call that built it, in its structure."""
    return next(iter((model._build_shapes_dict or {}).values()), None)


def with_mode(operation: Any, mode: Mapping[str, Any]) -> Any:
    """A function that calls it with `training` as `mode` has it, unless the graph gives it its own."""
    if not isinstance(operation, keras.Layer):
        return operation
    return lambda *args, **kwargs: operation(
        *args, **({**kwargs, **mode} if OVERRULES_TRAINING else {**mode, **kwargs})
    )


def run_graph(model: Any, inputs: Any, mask: Any, **mode: Any) -> Any:
    """`Functional.call`, but each layer is handed `mode`. Keras would leave in force what an earlier one was given."""
    tensors = model._standardize_inputs(inputs)
    for tensor, each in zip(tensors, keras.tree.flatten(mask), strict=False):
        if each is not None:
            set_mask(tensor, each)
    return functional.unpack_singleton(model._run_through_graph(tensors, lambda each: with_mode(each, mode)))


def is_given_training(model: Any) -> bool:
    """Whether Keras' own steps call it with `training`."""
    return bool(model._call_has_training_arg)


def set_call_signature(model: Any, with_training: bool) -> None:
    """After its class has changed. `with_training` is what `is_given_training` is to say."""
    signature = inspect.signature(model.call)
    vars(model).update(_call_signature=signature, call_signature_parameters=list(signature.parameters))
    vars(model).update(_call_has_training_arg=with_training, _call_has_mask_arg=True)
    vars(model).update(_call_has_context_arg={"training": True}, _convert_input_args=False)


def build_shapes_of(model: Any) -> dict[str, Any]:
    """The attribute that says what it was first called on, if it was. Loading and exporting call it on the like."""
    return {"_build_shapes_dict": model._build_shapes_dict} if model._build_shapes_dict else {}


def count_as_called(model: Any) -> None:
    """Keras exports only a model that has been called, to learn the inputs' shapes, which a graph has."""
    model._called = True


def input_signature_of(model: Any) -> Any:
    """What Keras' exporters take if they are given none: a nest of specs for each argument of the call."""
    return get_input_signature(model)


def compilation(model: Any) -> Any | None:
    """An object that is new with each call of `compile`, and whose `config` has the arguments."""
    return getattr(model, "_compile_config", None)


def auto_jit_compile(model: Any) -> bool:
    """What `jit_compile="auto"` comes to for this model on this machine, unless it runs eagerly."""
    return bool(model._resolve_auto_jit_compile())


def build_for_batch(model: Any, batch: Any) -> None:
    """Builds its losses, metrics and optimizer, which Keras puts off until a first step. Nothing is computed."""
    model._symbolic_build(data_batch=batch)


def forget_compiled_metrics(model: Any) -> None:
    """A `compile` that is given no loss, or no metrics, would leave those of the one before."""
    vars(model).update(_compile_loss=None, _compile_metrics=None)


def take_built_metrics(model: Any, copy: Any) -> None:
    """Gives a model the compiled losses and metrics that a step of its copy has built, unless it has built its own."""
    for name in ("_compile_loss", "_compile_metrics"):
        if (own := getattr(model, name)) is not None and not own.built and getattr(copy, name).built:
            vars(model)[name] = getattr(copy, name)


def running_totals(model: Any, like: Any) -> list[Any]:
    """The variables of all its metrics, which its `metrics` need not list, of those that `like` has built too."""
    holders = [model._loss_tracker, *(each for layer in layers_within(model) for each in layer._metrics)]
    if like._compile_metrics is not None and like._compile_metrics.built:
        holders.append(model._compile_metrics)
    if like._compile_loss is not None and like._compile_loss.built:
        holders += model._compile_loss.metrics
    return [variable for holder in holders for variable in holder.variables]


def forget_initial_epoch(model: Any) -> None:
    """`BackupAndRestore` leaves it set, and the model's own next `fit` would start there."""
    model._initial_epoch = None


def strategy_of_model(model: Any) -> Any | None:
    """The `tf.distribute` strategy in whose scope it was made."""
    return getattr(model, "_distribute_strategy", None)


def set_model_strategy(model: Any, strategy: Any | None) -> None:
    vars(model)["_distribute_strategy"] = strategy


# Losses, metrics and data

METRIC_BOOKKEEPING = ("_variables", "_metrics", "_built")
WRAPPED_FUNCTION_ATTRIBUTES = ("_fn", "_fn_kwargs")
"""Where a stock loss or metric that wraps a function has that, and its further arguments."""


def has_shaped_totals(metric: Any) -> bool:
    """Whether it has built its totals for the shape of some outputs, as an F1Score does."""
    return bool(getattr(metric, "_built", False))


def wrapped_function(metric: Any) -> Any:
    """The function that a metric wraps, or else the metric itself."""
    return getattr(metric, "_fn", metric)


def function_arguments(loss: Any) -> Mapping[str, Any] | None:
    """What a stock loss hands on to its function, such as `from_logits`."""
    return getattr(loss, "_fn_kwargs", None)


def set_function_arguments(loss: Any, arguments: Mapping[str, Any]) -> None:
    loss._fn_kwargs = arguments


def loss_value(loss: Any, labels: Any, output: Any, sample_weight: Any) -> Any:
    """`loss` is in any form that `compile` takes for one output."""
    return get_loss(loss, labels, output)(labels, output, sample_weight)


def data_adapter(dataset: Any, shuffle: bool = False) -> Any:
    """What `fit` takes its batches from."""
    return get_data_adapter(dataset, shuffle=shuffle)


def weights_by_class(labels: Any, class_weight: Any) -> Any:
    """The sample weights that `fit` makes of its `class_weight`."""
    return class_weight_to_sample_weights(labels, class_weight)


# Optimizers. The key of a slot is the name of the attribute that lists it, and stays that in every workspace.

STEP_COUNT, MOVING_AVERAGE, NADAM_PRODUCT = "_iterations", "_model_variables_moving_average", "_u_product"
FIRST_MOMENT, SECOND_MOMENT = "_momentums", "_velocities"
_NO_STATE = ("_variables", "_trainable_variables", "_learning_rate", "_optimizer_map")

_ADAM = {FIRST_MOMENT: -1, SECOND_MOMENT: -2, "_velocity_hats": -2}
SLOTS_BY_OPTIMIZER = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Nadam": _ADAM,
    "Adamax": {"_m": -1, "_u": -1},
    "RMSprop": {SECOND_MOMENT: -2, FIRST_MOMENT: 1, "_average_gradients": -1},
    "Adagrad": {"_accumulators": -2},
    "Adadelta": {"_accumulated_grads": -2, "_accumulated_delta_vars": 2},
    "SGD": {"momentums": 1},
    "Lion": {FIRST_MOMENT: -1},
    "Ftrl": {"_accumulators": -2, "_linears": -1},
    "Adafactor": {"_r": 0, "_c": -2, "_v": -2},
}
"""Each slot, in the order in which Keras 2 stored them, with the power of a weight's scale that it goes with."""

SECOND_MOMENTS = frozenset(
    {SECOND_MOMENT, "_velocity_hats", "adam_velocities", "_u", "_v", "_r", "_c"}
    | {"_accumulators", "_accumulated_grads", "_accumulated_delta_vars"}
)
"""The slots that scale a step."""

FACTORED_SLOTS = {"_r": -1, "_c": -2}
"""Adafactor's slots, each with the weight's axis that it lacks."""


def holds_optimizers(value: Any) -> bool:
    """Whether it is an optimizer, or a list or dict of nothing else."""
    if isinstance(value, list | tuple | dict):
        return bool(value) and all(map(holds_optimizers, value.values() if isinstance(value, dict) else value))
    return isinstance(value, keras.Optimizer)


def inner_optimizer(optimizer: Any) -> Any:
    """The optimizer that does the updates, inside any loss scaling."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def counter_of(optimizer: Any) -> Any:
    """The variable that counts its steps."""
    return inner_optimizer(optimizer)._iterations


def rate_of(optimizer: Any) -> Any:
    """A variable, a schedule or a function."""
    return inner_optimizer(optimizer)._learning_rate


def give_rate_variable(optimizer: Any, variable: Any) -> None:
    """In the place of a schedule or function, which Keras' setter refuses."""
    inner = inner_optimizer(optimizer)
    inner._learning_rate = variable
    steps, *others = (each for each in inner._variables if each is not variable)
    _list_variables(inner, [steps, variable, *others])  # A saved model expects it after the step count.


def give_schedule(optimizer: Any, schedule: Any) -> None:
    """Or a function, in the place of whatever rate it has."""
    inner = inner_optimizer(optimizer)
    inner.learning_rate = schedule
    _list_variables(inner, list(inner._variables))


def _list_variables(optimizer: Any, variables: list[Any]) -> None:
    """The list is made again in place, since TensorFlow exports none that has had more than appends."""
    type(optimizer._variables).__init__(optimizer._variables, variables)


@contextmanager
def rate_from(optimizer: Any, variable: Any) -> Iterator[None]:
    """A scope in which the optimizer has that variable for its rate."""
    attributes = vars(inner_optimizer(optimizer))
    rate, variables = attributes["_learning_rate"], attributes["_variables"]
    # JAX's step takes the optimizer's variables by their places, and the rate's is after the step count.
    steps, *others = (each for each in variables if each is not rate)
    attributes.update(_learning_rate=variable, _variables=[steps, variable, *others])
    try:
        yield
    finally:
        attributes.update(_learning_rate=rate, _variables=variables)


def routes_of(multi: Any) -> Any:
    """The `OptimizerMap` or function that a `MultiOptimizer` was made with."""
    return inner_optimizer(multi)._optimizer_map


def give_routes(multi: Any, routes: Any) -> None:
    """Gives an unbuilt `MultiOptimizer` another `OptimizerMap`."""
    inner = list(dict.fromkeys([*routes.values(), routes.default_optimizer]))
    vars(inner_optimizer(multi)).update(_optimizer_map=routes, _inner_optimizers=inner)


def without_updates(optimizer: Any) -> Any:
    """A stand-in with its settings, which makes no slots and changes nothing."""
    inert = object.__new__(type(optimizer))
    vars(inert).update(vars(optimizer), apply=lambda *_, **__: None, build=lambda *_: None, _variables=[])
    vars(inert)["stateless_apply"] = lambda own, gradients, weights: (weights, own)
    return inert


def optimized_weights(optimizer: Any) -> list[Any]:
    """Those that it was built for."""
    return list(optimizer._trainable_variables)


def state_of(optimizer: Any) -> Iterator[tuple[Any | None, str, Any]]:
    """Each variable of an optimizer: the weight that it belongs to (None for a counter), its key, and itself."""
    parts = {"": inner_optimizer(optimizer)} | (
        {"scaling.": optimizer} if inner_optimizer(optimizer) is not optimizer else {}
    )
    for prefix, part in parts.items():
        weights = optimized_weights(part)
        for name, value in list(vars(part).items()):
            if name in _NO_STATE or name.startswith(backend.own_prefixes):
                continue
            if isinstance(value, keras.Variable):
                yield None, prefix + name, value
            elif isinstance(value, Mapping):
                slots = [value.get(weight.path, value.get(part._var_key(weight))) for weight in weights]
                yield from _paired(weights, prefix + name, slots)
            else:
                yield from _paired(weights, prefix + name, value)


def _paired(weights: Sequence[Any], key: str, slots: Any) -> Iterator[tuple[Any, str, Any]]:
    if isinstance(slots, list | tuple) and len(slots) == len(weights):
        pairs = zip(weights, slots, strict=True)
        yield from ((weight, key, slot) for weight, slot in pairs if isinstance(slot, keras.Variable))


def track_slot(optimizer: Any, slot: Any) -> None:
    """Lists a variable among the optimizer's own."""
    optimizer._track_variable(slot)


def no_decay_pattern(optimizer: Any) -> str | None:
    """For the names of the weights that are excluded from weight decay."""
    pattern = getattr(inner_optimizer(optimizer), "_exclude_from_weight_decay_pattern", None)
    return None if pattern is None else str(pattern.pattern)


def no_decay_keys(optimizer: Any) -> set[Any]:
    """Keras' keys for the weights that are excluded from weight decay one by one."""
    return set(getattr(inner_optimizer(optimizer), "_exclude_from_weight_decay", ()))


def skips_weight_decay(optimizer: Any, weight: Any) -> bool:
    return bool(excluded := no_decay_keys(optimizer)) and inner_optimizer(optimizer)._var_key(weight) in excluded


def set_optimizer_strategy(optimizer: Any, strategy: Any) -> None:
    optimizer._distribution_strategy = inner_optimizer(optimizer)._distribution_strategy = strategy


def moments_of(adam: Any, weight: Any) -> tuple[Any, Any]:
    index = adam._get_variable_index(weight)
    return adam._momentums[index], adam._velocities[index]


@contextmanager
def replacing_update(optimizer: Any, update: Callable[..., None]) -> Iterator[None]:
    """A scope in which `update` is given its own update, and then that one's gradients, weights and rate.

    Unscaling, clipping, weight decay and accumulation come before it, and constraints and averages after.
    """
    vars(optimizer)["_backend_update_step"] = partial(update, optimizer._backend_update_step)
    try:
        yield
    finally:
        del vars(optimizer)["_backend_update_step"]


@contextmanager
def expecting_missing_gradients(optimizer: Any) -> Iterator[None]:
    """Keras would ask whether a loss has been forgotten. A filter of warnings would be for every thread."""
    of_keras = optimizer._filter_empty_gradients

    def filtered(gradients: Any, weights: Any) -> Any:
        pairs = [pair for pair in zip(gradients, weights, strict=True) if pair[0] is not None]
        return of_keras([gradient for gradient, _ in pairs], [weight for _, weight in pairs])

    vars(optimizer)["_filter_empty_gradients"] = filtered
    try:
        yield
    finally:
        del vars(optimizer)["_filter_empty_gradients"]
