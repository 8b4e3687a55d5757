"""Making a Functional or Sequential model by filling in a copy of an empty one.

Keras' constructors take time that grows with the square of the layers, to check what the graph has settled already.
"""

import functools
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras

from regraft.graph.nests import leaves
from regraft.keras_bridge.copying import Copier
from regraft.keras_bridge.hollow import hollow
from regraft.keras_bridge.privates import global_state, make_node_key, tracking, uniquify

_SCOPES = ("name_scope_stack", "remat_scope_stack")
_OF_THE_GRAPH = ("_inputs", "_outputs", "_nodes", "_nodes_by_depth", "_operations", "_operations_by_depth")


def in_no_scope() -> bool:
    """Whether nothing is open that a new model or a symbolic call would take note of."""
    if any(map(global_state.get_global_attribute, _SCOPES)) or keras.distribution.distribution():
        return False
    return keras.backend.backend() != "tensorflow" or not sys.modules["tensorflow"].distribute.has_strategy()


def functional(inputs: Any, outputs: Any, name: str, parent: str = "") -> Any:
    """`keras.Model(inputs, outputs)`, for inputs that all come from input layers and all reach an output."""
    model = _copiers()[0]()
    _set(model, name, parent, _inputs_struct=inputs, _outputs_struct=outputs)
    model._inputs.extend(leaves(inputs, keras.KerasTensor))
    model._outputs.extend(leaves(outputs, keras.KerasTensor))
    model.output_names.extend([tensor._keras_history[0].name for tensor in model._outputs])
    _map_graph(model)
    _hold(model, [operation for operation in model._operations if isinstance(operation, keras.Layer)])
    return model


def sequential(layers: Sequence[Any], output: Any, name: str) -> Any:
    """`keras.Sequential(layers)`, for layers that begin with an input and have been called in turn to give `output`."""
    inner = functional(layers[0]._input_tensor, output, uniquify("functional"), name)
    model = _copiers()[1](inner)
    _set(model, name, "")
    dict.update(model._build_shapes_dict, input_shape=layers[0].batch_shape)
    _hold(model, layers)
    return model


def _set(model: Any, name: str, parent: str, **others: Any) -> None:
    path = f"{parent}/{name}" if parent else name
    vars(model).update(others, name=name, _path=path, _parent_path=parent, _dtype_policy=keras.config.dtype_policy())


def _hold(model: Any, layers: Sequence[Any]) -> None:
    store, ids = model._tracker.config["layers"][1], model._tracker.stored_ids["layers"]
    if _copiers()[2][isinstance(model, keras.Sequential)]:
        store[:0] = layers
        ids.update(map(id, layers))
    if model._layers is not store:
        _extend(model._layers, layers)


def _map_graph(model: Any) -> None:
    """Sorts nodes and operations by their distance from the outputs, in Keras' order."""
    first_reached: dict[Any, int] = {}
    parents: dict[Any, list[Any]] = {}
    left, keys = [], model._nodes
    stack: list[tuple[Any, Any]] = [(tensor, None) for tensor in reversed(model._outputs)]
    while stack:
        tensor, node = stack.pop()
        if node is not None:
            left.append(node)
            continue
        operation, index, _ = tensor._keras_history
        node = operation._inbound_nodes[index]
        if node not in parents:
            keys.add(make_node_key(operation, index))
            first_reached.setdefault(operation, len(first_reached))
            stack.append((None, node))
            own = parents[node] = []
            for each in reversed(node.arguments.keras_tensors):
                stack.append((each, None))
                own.append(each._keras_history[0]._inbound_nodes[each._keras_history[1]])
    depths: dict[Any, int] = {}
    operation_depths: dict[Any, int] = {}
    for node in reversed(left):
        depth = max(depths.get(node, 0), operation_depths.get(node.operation, 0))
        depths[node] = operation_depths[node.operation] = depth
        for parent in reversed(parents[node]):
            if depths.get(parent, 0) <= depth:
                depths[parent] = depth + 1
    by_depth: defaultdict[int, list[Any]] = model._nodes_by_depth
    for node, depth in depths.items():
        by_depth[depth].append(node)
    by_depth = model._operations_by_depth
    for operation in first_reached:
        by_depth[operation_depths[operation]].append(operation)
    _extend(model._operations, [each for depth in sorted(by_depth, reverse=True) for each in by_depth[depth]])


def _extend(empty: Any, operations: Sequence[Any]) -> None:
    """TensorFlow's list would copy itself for each item, and Keras' own would track each again."""
    if type(empty).__name__ != "ListWrapper":
        list.extend(empty, operations)
        return
    tracked = {str(at): each for at, each in enumerate(operations) if isinstance(each, keras.Layer)}
    with tracking.DotNotTrackScope():
        for each in (empty, *tracked.values()):
            if "_self_update_uid" not in vars(each):
                each._maybe_initialize_trackable()
    reference = sys.modules["tensorflow"].__internal__.tracking.TrackableReference
    empty._self_unconditional_checkpoint_dependencies.extend(map(reference, tracked, tracked.values()))
    empty._self_unconditional_dependency_names.update(tracked)
    empty._storage.extend(operations)
    empty._update_snapshot()


@functools.cache
def _copiers() -> tuple[Copier, Copier, tuple[bool, bool]]:
    """Of an empty Functional and an empty Sequential, and whether the tracker of each knows of its layers."""
    with hollow():
        chain = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Identity(name="same")], name="chain")
    inner, last = chain._functional, chain.layers[-1]
    tracked = (id(last) in inner._tracker.stored_ids["layers"], id(last) in chain._tracker.stored_ids["layers"])
    for model in (inner, chain):
        store = model._tracker.config["layers"][1]
        kept = [layer for layer in store if layer is inner]
        model._layers.clear()
        store[:] = kept
        model._tracker.stored_ids["layers"] = set(map(id, kept))
    for name in (*_OF_THE_GRAPH, "output_names"):
        getattr(inner, name).clear()
    vars(inner).update(_inputs_struct=None, _outputs_struct=None)
    return Copier(inner, [], lambda part: part is inner), Copier(chain, [inner], lambda part: part is chain), tracked
