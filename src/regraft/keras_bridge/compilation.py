"""What a model was compiled with, and whether it has been compiled again."""

from collections.abc import Callable, Mapping
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.nests import substitute
from regraft.graph.structure import Reference
from regraft.keras_bridge.attributes import lacking_in
from regraft.keras_bridge.copying import Copier, references_in
from regraft.keras_bridge.internals import compilation, core, has_shaped_totals


def compile_arguments(model: Any) -> dict[str, Any] | None:
    """What a compiled model was compiled with."""
    if not model.compiled:
        return None
    held: Any = compilation(model)
    is_unscaled = (
        model.dtype_policy.name == "mixed_float16" and model.optimizer and core(model.optimizer) is model.optimizer
    )
    return {**held.config, "optimizer": model.optimizer} | ({"auto_scale_loss": False} if is_unscaled else {})


def detached(arguments: Mapping[str, Any], references: Mapping[int, Reference]) -> dict[str, Any]:
    """Arguments of `compile` that hold nothing of a model: `references` stand for its parts, by id."""

    def detach(thing: Any) -> Any:
        if has_shaped_totals(thing) and not lacking_in(thing):
            thing = type(thing).from_config(thing.get_config())
        copy = Copier([], {}, references)(thing)
        if isinstance(copy, keras.Metric):
            copy.reset_state()
        return copy

    return {key: each if key == "optimizer" else substitute(each, _is_leaf, detach) for key, each in arguments.items()}


def attached(arguments: Mapping[str, Any], resolve: Callable[[Reference], Any]) -> dict[str, Any]:
    """For one model. Each metric is a copy, since it holds running totals."""
    return dict(substitute(dict(arguments), _is_leaf, lambda thing: Copier([], {}, {}, resolve)(thing)))


def check_comes_back(thing: Any, what: str) -> None:
    """Refuses a loss, metric, schedule or the like of which a file would leave something out."""
    name = getattr(thing, "__name__", type(thing).__name__)
    if references_in(thing):
        raise EditError(f'the {what} "{name}" uses a layer or weight of the model, which no get_config() holds.')
    if lack := lacking_in(thing):
        raise EditError(f'the {what} "{name}" {lack}')


def _is_leaf(part: Any) -> bool:
    return not isinstance(part, list | tuple | dict)
