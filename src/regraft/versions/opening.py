"""From what the user hands to `Editor` to a first revision, ready to train."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import keras

from regraft.data.matching import is_text, shape_of
from regraft.data.sources import Source
from regraft.errors import EditError, refusing
from regraft.graph.read import read_config
from regraft.graph.shapes import TensorSpec
from regraft.graph.wiring import settled
from regraft.keras_bridge.check import check
from regraft.keras_bridge.context import Context
from regraft.keras_bridge.describe import describe_model, variables_in
from regraft.keras_bridge.fidelity import check_nothing_is_lost
from regraft.keras_bridge.optimizers import compile_arguments
from regraft.training.live import LiveModel
from regraft.training.trainer import Trainer
from regraft.versions.surgery import Surgery
from regraft.weights.cache import WeightCache
from regraft.weights.revision import first_revision

_SMALLEST_DEFAULT_CACHE = 256 * 2**20


def open_source(
    source: Any,
    data: Source | None,
    *,
    copy: bool,
    custom_objects: Mapping[str, Any] | None,
    cache_bytes: int | None,
    seed: int | None,
) -> Surgery:
    with refusing("open the model"):
        cache_bytes, seed = _count_or_none("cache_bytes", cache_bytes), _count_or_none("seed", seed)
        model = source if isinstance(source, keras.Model) else None
        context = Context(model, custom_objects, seed)
        if model is not None:
            graph, layers = describe_model(model, _input_like(data))
        elif isinstance(source, dict) or (isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith("{")):
            graph, layers = read_config(source), {}
        else:
            raise EditError(
                f"a Keras 3 model or its config is needed, but this is a {type(source).__name__}. "
                "For a file, use keras.saving.load_model first."
            )
        with context.active():
            checked = check(settled(graph))
            check_nothing_is_lost(checked, layers)
        variables = variables_in(layers)
        revision = first_revision(checked, variables, copy, context)
        # By default there is room to undo the loss of the whole model, with Adam's two moments.
        cache = WeightCache(
            max(_SMALLEST_DEFAULT_CACHE, 3 * revision.live_bytes) if cache_bytes is None else cache_bytes
        )
        live = LiveModel(revision, cache, context)
        if model is not None and (given := compile_arguments(model)):
            live.compile(
                given,
                known_as=[(each, revision.weights[key]) for key, each in variables.items() if key in revision.weights],
                copy=copy,
            )
    return Surgery(Trainer(live, seed), cache)


def _count_or_none(name: str, value: object) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral | float) or not 0 <= float(value) < float("inf"):
        raise EditError(f"{name} must be a number from 0 up, or None, not {value!r}.")
    return int(value)


def _input_like(data: Source | None) -> TensorSpec | None:
    x = data.sample.x if data else None
    if x is None or not hasattr(x, "shape"):
        return None
    return TensorSpec(shape_of(x), "string" if is_text(x) else keras.config.floatx())
