"""From a config that a file holds to a model, once it is known to be safe and within the limits."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.limits import check_cost, check_declared, check_within_limits
from regraft.files.read.settings import with_inputs
from regraft.graph.read import read_config
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json
from regraft.keras_bridge.build import build_model, draw_variables
from regraft.keras_bridge.check import check
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.hollow import make_hollow
from regraft.keras_bridge.safety import admit
from regraft.keras_bridge.subclasses import draw_own_variables, with_own_attributes
from regraft.keras_bridge.variables import nbytes
from regraft.versions.opening import with_model_classes


def built(
    config: Json, given: Mapping[str, Any], stored_bytes: int | None, amend: Callable[[CheckedGraph], Graph] | None
) -> Any:
    """A model with new weights, from a config of Keras 3. `amend` may change its graph."""
    config, objects = admit(config, given)
    with custom_objects(objects):
        checked = vetted(config, stored_bytes)
        if checked is None:
            return keras.saving.deserialize_keras_object(config)
        if amend and (graph := amend(checked)) is not checked.graph:
            checked = check(graph, checked)
        checked = with_own_attributes(checked)
        variables: dict[tuple[int, str], Any] = {}
        for _, node in checked.graph.layers():
            if paths := checked.variables_of(node):
                drawn = (draw_variables if node.calls else draw_own_variables)(checked, node, paths)
                variables |= {(node.identity, path): each for path, each in drawn.items()}
        return build_model(checked, variables)[0]


def vetted(config: Json, stored_bytes: int | None) -> CheckedGraph | None:
    """Refuses an admitted config that is no model or is too large. None for a model that has no graph with shapes."""
    graph = with_inputs(config)
    if graph is not None:
        return check_within_limits(with_model_classes(read_config(graph)), stored_bytes)
    check_cost(config)
    model, made, _ = make_hollow(lambda: keras.saving.deserialize_keras_object(config))
    if not isinstance(model, keras.Model):
        raise FormatError(f"it holds a {config['class_name']}, not a model. Put that in a model, and save the model.")
    if made.variables:
        check_declared(sum(map(nbytes, made.variables)), stored_bytes, max(made.variables, key=nbytes).path)
    return None
