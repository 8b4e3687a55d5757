"""Whether a model runs any code besides that of Keras, KerasHub and what they run on."""

import types
from typing import Any

from regraft.graph.structure import Graph
from regraft.model.copying import is_users, reached_from
from regraft.model.hub_classes import in_hub
from regraft.model.internals import layers_within, own_variables
from regraft.model.layer_attributes import attributes_in
from regraft.model.variables import variable_settings

_OF_HUB = ("keras_hub", "tokenizers", "sentencepiece", "tensorflow_text")


def has_users_code(graph: Graph) -> bool:
    classes = (each.model_class for _, _, each in graph.models() if each.model_class)
    if not all(in_hub(each.__module__) for each in classes):
        return True
    held: list[Any] = []
    for node in (*(node for _, node in graph.walk()), *(each.own for _, _, each in graph.models())):
        if node is not None and node.original is not None:
            held += [node.original.layer, *node.objects.values()]
            for part in layers_within(node.original.layer):
                held += attributes_in(part).values()
                held += map(variable_settings, own_variables(part))
    return is_users_code_in(held)


def is_users_code_in(thing: Any) -> bool:
    return any(is_users(each) and _module_of(each).partition(".")[0] not in _OF_HUB for each in reached_from(thing))


def _module_of(thing: Any) -> str:
    return str(thing.__globals__.get("__name__") if isinstance(thing, types.FunctionType) else type(thing).__module__)
