"""Changing how the model trains, from the page."""

import inspect
from typing import Any

from regraft.catalog.catalog import Catalog
from regraft.errors import EditError, cause_of, refusing
from regraft.training.inference import PROBABILITIES, last_activation
from regraft.training.trainer import Trainer
from regraft.widget.controller import Controller


def tune(editor: Controller, catalog: Catalog, name: str, value: Any) -> None:
    """A new optimizer starts afresh, at the present learning rate."""
    if name == "optimizer":
        with refusing(f"use {value}"):
            optimizer = _made(catalog.class_of("optimizers", value), learning_rate=float(f"{editor.learning_rate:.7g}"))
        editor.compile(optimizer=optimizer)
    elif name in ("learning_rate", "batch_size") or (name == "repair" and isinstance(value, bool)):
        editor.set_trait(name, value)
    else:
        raise EditError(f'Cannot set "{name}" to {value!r}.')


def choose_loss(editor: Controller, trainer: Trainer, catalog: Catalog, class_name: str, output: int) -> None:
    """Metrics and the other outputs' losses stay. One that does not fit the labels is refused, and training goes on."""
    recipe, sample = trainer.live.recipe, trainer.live.sample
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
        for source in (trainer.data, trainer.validation_data):
            recipe.compiled_with(given).check(source, sample)
    editor.compile(**given)


def _made(kind: type, /, **settings: Any) -> Any:
    try:
        return kind(**settings)
    except (TypeError, ValueError) as error:
        raise EditError(f"{cause_of(error)} Give it to editor.compile instead.") from error
