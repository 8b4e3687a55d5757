"""Making a node's layer anew, for other settings, inputs or weights, with all that its config leaves out.

What it leaves out is found by comparing the live layer with one from its own config. Each such attribute goes to the
new layer, unless the edit changes that very attribute.
"""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, cause_of, some, suggest
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Node, Original, paths_of, setting_at, with_flag, with_setting
from regraft.model.config_names import is_stock
from regraft.model.config_safety import safe_config, safe_node
from regraft.model.constructor_arguments import held_arguments, own_parameters, takes_keyword
from regraft.model.copying import Resolve, blank_copy, is_users
from regraft.model.internals import PART_LISTS, layers_within, set_own_flag, sublayers, tracker_of
from regraft.model.keras_context import custom_objects, default_policy, own_generators
from regraft.model.layer_attributes import (
    ABSENT,
    AttributeDifference,
    all_attributes,
    cannot_be_made,
    carry,
    differences,
    lacks,
    same,
    value_at,
)
from regraft.model.model_arguments import correct_arguments
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.traced_models import is_subclassed
from regraft.model.trial_runs import called
from regraft.model.variables import (
    UnallocatedVariables,
    make_unallocated,
    mark_trainable,
    parts_of,
    trainable_flags,
    unallocated,
)

T = TypeVar("T")
_BUILT = ("build_config", "compile_config")
_NOT_SETTINGS = {"self", "args", "kwargs"}
_SETTINGS = (keras.Initializer, keras.Regularizer, keras.constraints.Constraint)
_STORES = (*PART_LISTS, backend.sublayers_attribute)


class LayerError(EditError):
    """A refusal whose subject is one layer. `problem` is the rest of the sentence, for whoever knows its whole path."""

    def __init__(self, node: Node, problem: str) -> None:
        super().__init__(f"{node.label} {problem}")
        self.problem = problem


class CannotTake(Exception):
    """The new layer fails on its inputs. The cause says why."""


class _NotTheSame(Exception):
    """This way of making a layer does not give one like the live one."""


# From a config


def instantiate(node: Node, *, strict: bool = False) -> Any:
    """A new, unbuilt layer. Unless it is to be as `strict` as Keras' loader, its `__init__` needs no `**kwargs`."""

    def unbuilt(part: Any) -> Any:
        return substitute(
            part, _is_object, lambda entry: {key: unbuilt(each) for key, each in entry.items() if key not in _BUILT}
        )

    node = safe_node(replace(node, spec=unbuilt(node.spec)), node.name, {})
    settings, objects = node.settings, dict(node.objects)
    cls = objects.get(node.spec.get("registered_name", ""))
    for key, value in node.assigned.items():
        if key in own_parameters(cls) and (value is not None or _is_object(settings.get(key))):
            with custom_objects(objects):  # Its constructor takes the object itself, and need not know its config.
                settings[key] = keras.saving.deserialize_keras_object(settings[key]) if value is None else value
        elif value is not None:  # Keras takes a function by its name, and gives the object that has that name.
            objects[name := f"<{key}>"] = value
            for path in paths_of(key, settings) or [(key,)]:
                settings = with_setting(settings, path, {"module": None, "class_name": "function", "config": name})
    untaken = {} if strict else untaken_settings(cls, settings)
    config = {key: value for key, value in settings.items() if key not in untaken}
    with custom_objects(objects), default_policy(keras.dtype_policies.get(untaken.get("dtype"))):
        layer = keras.saving.deserialize_keras_object({**node.spec, "config": config})
        given, made = config.get("name"), getattr(layer, "name", "")
        if given and made.startswith(given) and (added := made.removeprefix(given)) and given.endswith(added):
            # Its constructor adds to the name that it is given, and may name its sublayers after that.
            config["name"] = given.removesuffix(added)
            layer = keras.saving.deserialize_keras_object({**node.spec, "config": config})
    if not isinstance(layer, keras.Operation):
        raise LayerError(node, "is not a layer.")
    if is_subclassed(layer):
        correct_arguments(layer, config)
    layer.name = node.name
    if untaken.get("trainable") is False:
        layer.trainable = False
    return layer


def untaken_settings(cls: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that Keras writes for every layer, and that this class's constructor does not take."""
    if not isinstance(cls, type):
        return {}
    parameters = inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return {}
    return {key: settings[key] for key in ("name", "trainable", "dtype") if key in settings and key not in parameters}


def _from_config(node: Node) -> Any:
    try:
        return instantiate(node)
    except EditError:
        raise
    except Exception as error:
        raise LayerError(node, _why_refused(node, error)) from error


def _check_known(node: Node) -> None:
    """A constructor with `**kwargs` may take any name and do nothing with it."""
    assert node.original is not None
    cls, then = type(node.original.layer), node.original.spec["config"]
    if parameters := own_parameters(cls):
        for key in (key for key in node.assigned if not paths_of(key, then) and not takes_keyword(cls, key)):
            raise LayerError(node, f'has no setting "{key}". {suggest(key, {**parameters, **then})}')


def _why_refused(node: Node, error: Exception) -> str:
    """Why the node's settings make no layer, as the end of a sentence about it."""
    layer_class = getattr(keras.layers, node.class_name, None)
    if isinstance(layer_class, type) and "nrecognized keyword" in str(error):
        inits = (vars(base)["__init__"] for base in layer_class.__mro__ if "__init__" in vars(base))
        known = sorted({name for init in inits for name in inspect.signature(init).parameters} - _NOT_SETTINGS)
        if unknown := next((key for key in node.settings if key not in known), None):
            return f'has no setting "{unknown}". {suggest(unknown, known)}'
    return f"cannot have these settings. {cause_of(error)}"


def _is_object(part: Any) -> bool:
    return isinstance(part, dict) and "class_name" in part and "config" in part


def set_flags(layer: Any, flags: Mapping[str, bool]) -> None:
    """Sets what is frozen, once a layer is built. The constructor's flag reaches only its own `add_weight`."""
    if not isinstance(layer, keras.Layer):
        return
    frozen = not flags.get("", layer.trainable)
    flags = {**(dict.fromkeys(trainable_flags(layer), False) if frozen else {}), **flags}
    for path, part in parts_of(layer).items():
        if path in flags and isinstance(part, keras.Layer):
            set_own_flag(part, flags[path])
        elif path in flags:
            part.trainable = flags[path]


# Calling on symbolic tensors


def call_symbolically(node: Node, layer: Any, call: Any) -> tuple[TensorSpec, ...]:
    """Builds the layer for `call`, whose tensors are `TensorSpec`s, and gives its outputs."""
    if node.is_input:
        return (spec_of(layer.output),)
    args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
    with warnings.catch_warnings():  # Before a call fails, Keras warns at length that it could not build the layer.
        warnings.filterwarnings("ignore", message=".*looks like it has unbuilt state")
        outputs = tuple(spec_of(tensor) for tensor in keras.tree.flatten(called(layer, *args, **kwargs)))
    if not all(part.built for part in layers_within(layer)):  # Such as a PReLU that is given as an activation.
        _trace_call(layer, call)
    return outputs


def _trace_call(layer: Any, call: Any) -> None:
    """Runs the layer's `call` on placeholders, which builds whatever that calls."""
    args, kwargs = arguments(call[0], call[1], TensorSpec, symbolic)
    if is_stock(type(layer)) and "training" in inspect.signature(layer.call).parameters:
        kwargs["training"] = False  # An augmentation may take minutes to trace otherwise.
    operation = keras.Operation(name="trace")
    operation.call = layer.call
    with suppress(Exception):  # What cannot be traced here is built by its first batch.
        operation.compute_output_spec(*args, **kwargs)


def arguments(args: Any, kwargs: Any, kind: type[T], tensor: Callable[[T], Any]) -> tuple[Any, Any]:
    """A call's arguments, with its constants revived and `tensor(part)` in the place of each part of that `kind`."""

    def revive(nest: Any) -> Any:
        return substitute(nest, lambda part: isinstance(part, kind) or _is_object(part), revive_one)

    def revive_one(part: Any) -> Any:
        if not isinstance(part, dict):
            return tensor(part)
        if part["class_name"] == "__tuple__":
            return tuple(revive(part["config"]["value"]))
        return keras.saving.deserialize_keras_object(*safe_config(part, None))

    return revive(args), revive(kwargs)


def symbolic(spec: TensorSpec) -> Any:
    return keras.KerasTensor(spec.shape, spec.dtype, sparse=spec.sparse, ragged=spec.ragged)


def spec_of(tensor: Any) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), tensor.dtype, bool(tensor.sparse), bool(tensor.ragged))


# With what the config leaves out


class Remade(NamedTuple):
    """`variables` have initializers and no values. `is_its_config` says that nothing had to be carried."""

    layer: Any
    outputs: tuple[TensorSpec, ...]
    variables: UnallocatedVariables
    is_its_config: bool


def has_other_settings(node: Node) -> bool:
    """Whether more than its name and what is frozen differs from its original's."""
    assert node.original is not None
    if node.spec is node.original.spec:
        return bool(node.assigned)
    now, then = (with_flag({**spec["config"], "name": None}, True) for spec in (node.spec, node.original.spec))
    return bool(node.assigned) or now != then


def remake(node: Node, call: Any, resolve: Resolve) -> Remade:
    """Raises `EditError` if its settings make no layer, and `CannotTake` if that does not take `call`."""
    (layer, outputs, is_its_config), variables = make_unallocated(lambda: _remake(node, call, resolve))
    layer.name = node.name
    mark_trainable(layer)
    set_flags(layer, node.flags)
    tracked = set(map(id, parts_of(layer).values()))
    for held in (each for part in layers_within(layer) for each in _held_by(part).values() if id(each) not in tracked):
        if isinstance(held, keras.Variable):  # One that Keras does not track is no weight, and all copies share it.
            variables.fill(held)
    return Remade(layer, outputs, variables, is_its_config)


def lacking_in_config(node: Node, resolve: Resolve = lambda reference: reference, *, strict: bool) -> str | None:
    """Why the node's config would not bring its layer back, as the end of a sentence about it. None if it would."""
    original = node.original
    if original is None or original.is_its_config:
        return None

    def compare() -> list[AttributeDifference]:
        remade = instantiate(node, strict=strict)
        if original.calls:
            call_symbolically(node, remade, original.calls[0][0])
        return differences(blank_copy(original, resolve), remade)

    try:
        with own_generators():
            lacking = make_unallocated(compare)[0]
    except Exception as error:
        if out_of_memory_in(error):
            raise
        return cannot_be_made(error)
    if strict and not lacking and is_subclassed(original.layer) and not _is_built_by_loader(node):
        return f"would come back with no weights, since Keras cannot build it. Give it a build(). {node.unfollowed}"
    results = written_by_call(original, resolve) if lacking else set()
    lacking = [each for each in lacking if each not in results]
    return lacks(list(map(str, lacking))) if lacking else None


def _is_built_by_loader(node: Node) -> bool:
    """Keras builds a subclassed model on symbolic tensors. If it cannot, it loads the file and none of the weights."""
    assert node.original is not None
    with own_generators(), unallocated(), warnings.catch_warnings(action="ignore"):
        (loaded := instantiate(node, strict=True)).build_from_config(node.original.layer.get_build_config())
    return len(loaded.weights) == len(node.original.layer.weights)


def written_by_call(original: Original, resolve: Resolve) -> set[AttributeDifference]:
    """The attributes in which a layer keeps a result or a count of its calls. They are not its state."""
    if not original.calls:
        return set()
    layer = blank_copy(original, resolve)
    parts = {path: part for path, part in parts_of(layer).items() if isinstance(part, keras.Layer)}
    before = {path: {k: (v, _length(v)) for k, v in all_attributes(part).items()} for path, part in parts.items()}
    with own_generators():
        make_unallocated(lambda: _trace_call(layer, original.calls[0][0]))
    return {
        AttributeDifference(path, name)
        for path, part in parts.items()
        for name, value in all_attributes(part).items()
        if (then := before[path].get(name)) is None or then[0] is not value or then[1] != _length(value)
    }


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | dict | set) else 0


def _remake(node: Node, call: Any, resolve: Resolve) -> tuple[Any, tuple[TensorSpec, ...], bool]:
    if (original := node.original) is not None:
        _check_known(node)
    if original is None or original.is_its_config:
        layer = _from_config(node)
        return layer, _build(node, layer, call), not node.objects and not any(node.assigned.values())
    # A layer may name its sublayers after itself, and they keep their paths.
    name = original.spec["config"].get("name", original.layer.name)
    live, then = blank_copy(original, resolve), original.spec["config"]
    # A constraint or the like of the user's may have no config that makes it.
    given = {key: each for key in then if is_users(each := vars(live).get(key)) and isinstance(each, _SETTINGS)}
    was = replace(node, spec=original.spec, assigned=given).named(name)
    staying = {key: each for key, each in given.items() if _object_in(node.settings, key) == _object_in(then, key)}
    now = replace(node, assigned={**staying, **node.assigned}).named(name)
    holds_arguments = has_other_settings(node) and bool(held_arguments(live, then))

    def completed(each: Node) -> Node:
        """An argument may be a layer, so each new layer gets those of a copy of its own."""
        held = held_arguments(_unbuilt(blank_copy(original, resolve)), each.settings) if holds_arguments else {}
        return replace(each, assigned={**held, **each.assigned})

    try:
        made = _carrying(live, node, call, lambda: instantiate(completed(was)), lambda: _from_config(completed(now)))
        return *made[:2], made[2] and not holds_arguments
    except _NotTheSame as error:
        reason = f"{error} Keep each argument of its __init__ in an attribute of that name, or give it a get_config()."
    if not has_other_settings(node):

        def unbuilt() -> Any:
            return _unbuilt(blank_copy(original, resolve))

        try:
            return *_carrying(live, node, call, unbuilt, unbuilt)[:2], False
        except _NotTheSame as error:
            if isinstance(cause := error.__cause__, CannotTake) and not original.calls:  # It has had no other call.
                raise cause from cause.__cause__
    raise LayerError(node, f"must be made anew for this, and its config does not give the same layer. {reason}")


def _object_in(settings: Mapping[str, Any], key: str) -> tuple[Any, Any]:
    """Vetting a config rewrites where an entry's class is to be found."""
    return setting_at(settings, (key, "class_name")), setting_at(settings, (key, "config"))


def _carrying(
    live: Any, node: Node, call: Any, make_old: Callable[[], Any], make_new: Callable[[], Any]
) -> tuple[Any, tuple[TensorSpec, ...], bool]:
    """`make_old` gives an unbuilt layer with the settings of `live`, and `make_new` one with those of `node`."""
    assert node.original is not None
    old_call = node.original.calls[0][0] if node.original.calls else call if live.built else None

    def old_layer(early: Collection[AttributeDifference] = ()) -> tuple[Any, dict[str, Any], dict[str, dict[str, Any]]]:
        """Built like `live`. Also its parts, and their attributes, from before it was built."""
        try:
            layer = make_old()
            parts = parts_of(layer)
            attributes = {path: dict(all_attributes(part)) for path, part in parts.items()}
            carry(live, layer, early)
            if old_call is not None:
                _build(node, layer, old_call)
        except Exception as error:
            if out_of_memory_in(error):
                raise
            raise _NotTheSame(cause_of(error.__cause__ or error)) from error
        return layer, parts, attributes

    base, unbuilt_parts, given = old_layer()
    if not (lacking := differences(live, base)):
        new = make_new()
        return new, _build(node, new, call), not node.objects and not any(node.assigned.values())

    # What the constructor sets goes in before the build, which may depend on it. The rest goes in afterwards.
    def is_left_by_build(each: AttributeDifference) -> bool:
        if not each.attribute or each.path not in unbuilt_parts:
            return False
        now = all_attributes(unbuilt_parts[each.path]).get(each.attribute, ABSENT)
        return isinstance(unbuilt_parts[each.path], keras.Layer) and now is given[each.path].get(each.attribute, ABSENT)

    early = list(filter(is_left_by_build, lacking))
    again = old_layer()[0]
    carry(live, new := make_new(), _unchanged(early, base, again, new, node.assigned))
    twin = old_layer(early)[0]
    outputs = _build(node, new, call)
    for layer in (twin, new):
        _repeat_lora_and_quantize(live, layer)
    late = differences(live, twin)
    if node.original.calls and (missing := [each for each in late if _cannot_be_carried(each)]):
        raise _NotTheSame(f"It differs in {some(list(map(str, missing)))}.")
    late = [each for each in late if not _cannot_be_carried(each)]
    if not node.original.calls:  # The shapes that it was built for are not known, nor so what followed from them.
        late = [each for each in late if isinstance(parts_of(live)[each.path], keras.Variable)]
    carry(live, new, _unchanged(late, twin, old_layer(early)[0] if late else twin, new, node.assigned))
    return new, outputs, False


def _cannot_be_carried(difference: AttributeDifference) -> bool:
    return difference.attribute in ("", "vocabulary")


def _unchanged(
    found: Collection[AttributeDifference], old: Any, again: Any, new: Any, assigned: Collection[str]
) -> list[AttributeDifference]:
    """Those that the edit leaves alone. Where `old` and `again` differ it is random, and stays if its shape does."""
    layers = [parts_of(each) for each in (old, again, new)]
    paths = {id(part): path for parts in layers for path, part in parts.items()}

    def stays(each: AttributeDifference) -> bool:
        then, repeated, now = (value_at(parts, each) for parts in layers)
        if each.path not in layers[2] or each.attribute in assigned:
            return False
        return same(then, now, paths) or (not same(then, repeated, paths) and np.shape(then) == np.shape(now))

    return list(filter(stays, found))


def _repeat_lora_and_quantize(live: Any, new: Any) -> None:
    """Of a sublayer, no config says so."""
    theirs = parts_of(new)
    for path, part in parts_of(live).items():
        if isinstance(twin := theirs.get(path), keras.Layer) and type(twin) is type(part) and twin.built:
            if part.quantization_mode and not twin.quantization_mode:
                config = getattr(part, "quantization_config", None)
                twin.quantize(part.quantization_mode, **({"config": config} if config else {}))
            if getattr(part, "lora_enabled", False) and not twin.lora_enabled and not sublayers(part):
                twin.enable_lora(part.lora_rank, part.lora_alpha)


def _build(node: Node, layer: Any, call: Any) -> tuple[TensorSpec, ...]:
    """What a second `build` makes takes the place of what the first made."""
    before = {part: _held_by(part) for part in layers_within(layer)}
    try:
        outputs = call_symbolically(node, layer, call)
    except Exception as error:
        raise CannotTake(str(error)) from error
    for part, held in before.items():
        for key in held.keys() - _held_by(part).keys():
            tracker_of(part).untrack(held[key])
    return outputs


def _held_by(layer: Any) -> Mapping[int, Any]:
    attributes = all_attributes(layer).items()
    values = [each for name, each in attributes if name not in _STORES and not name.startswith(backend.own_prefixes)]
    return {id(each): each for kind in (keras.Layer, keras.Variable) for each in leaves(values, kind)}


def _unbuilt(layer: Any) -> Any:
    """For a layer that no config makes: the copy, which its next call builds again."""
    pending = [layer] if isinstance(layer, keras.Layer) else []
    while pending:
        part = pending.pop()
        if isinstance(part, keras.Function | keras.Sequential) and part.built:
            continue
        tracker_of(part).unlock()
        attributes = vars(part)
        attributes["built"], part.input_spec = False, None
        if attributes.get("lora_enabled"):
            attributes["lora_enabled"] = False
        for name, value in attributes.items():
            if isinstance(value, keras.Initializer) and not is_users(value):  # One with no seed has drawn its own.
                attributes[name] = value.from_config(value.get_config())
        pending += sublayers(part)
    return layer
