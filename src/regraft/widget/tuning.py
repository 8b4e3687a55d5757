"""Changing how the model trains, from the page."""

import inspect
from typing import Any

from regraft.catalog.catalog import Catalog
from regraft.errors import EditError, cause_of, refusing
from regraft.keras_bridge.internals import core, no_decay_pattern, skips_weight_decay
from regraft.training.editor_state import EditorState
from regraft.training.heads import PROBABILITIES, last_activation

_SHARED = (
    *("weight_decay", "clipnorm", "clipvalue", "global_clipnorm", "gradient_accumulation_steps"),
    *("use_ema", "ema_momentum", "ema_overwrite_frequency", "loss_scale_factor"),
)


def tune(state: EditorState, catalog: Catalog, name: str, value: Any) -> None:
    if name == "optimizer":
        with state.locked(), refusing(f"use {value}"):
            state.catch_up()
            optimizer = _next_optimizer(state, catalog.class_of("optimizers", value))
        state.compile(optimizer=optimizer)
    elif name == "learning_rate":
        state.set_learning_rate(value)
    elif name == "batch_size":
        state.set_batch_size(value)
    elif name == "repair" and isinstance(value, bool):
        state.set_repair(value)
    else:
        raise EditError(f'Cannot set "{name}" to {value!r}.')


def _next_optimizer(state: EditorState, kind: type) -> Any:
    """It has no moments. It keeps the rate, and what was set of that which all optimizers take, such as clipping."""
    if state.course.has_schedule:
        raise EditError(
            "a new optimizer would start the learning rate's schedule again. "
            "Type a rate first, or give optimizer and schedule to editor.compile."
        )
    old = core(state.optimizer())
    defaults = {name: each.default for name, each in inspect.signature(type(old)).parameters.items()}
    kept = {
        name: value for name in _SHARED if (value := getattr(old, name)) != defaults.get(name) and value is not None
    }
    optimizer = _made(kind, learning_rate=float(f"{state.read_rate():.7g}"), **kept)
    spared, pattern = [each for each in state.model().weights if skips_weight_decay(old, each)], no_decay_pattern(old)
    if spared or pattern:
        optimizer.exclude_from_weight_decay(spared, pattern and [pattern])
    return optimizer


def choose_loss(state: EditorState, catalog: Catalog, class_name: str, output: int) -> None:
    """Metrics and the other outputs' losses stay. One that does not fit the labels is refused, and training goes on."""
    recipe, sample = state.recipe, state.sample
    graph = recipe.checked.graph
    with refusing(f"use {class_name}"):
        kind = catalog.class_of("losses", class_name)
        if not 0 <= output < len(graph.output_refs):
            raise EditError(f"there is no output {output}.")
        arguments = recipe.arguments(sample, {})
        losses = recipe.outputs.spread(arguments["loss"])
        settings = losses[output].get_config() if type(losses[output]) is kind else {}
        if "from_logits" in inspect.signature(kind).parameters:
            settings["from_logits"] = last_activation(graph, graph.output_refs[output]) not in PROBABILITIES
        losses[output] = _made(kind, **settings)
        given = {key: value for key, value in arguments.items() if value is not None and key != "steps_per_execution"}
        given["loss"] = recipe.outputs.packed(losses)
        for source in (state.data, state.validation_data):
            recipe.compiled_with(given).check(source, sample)
    state.compile(**given)


def _made(kind: type, /, **settings: Any) -> Any:
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise EditError(f"{cause_of(error)} Give it to editor.compile instead.") from error
