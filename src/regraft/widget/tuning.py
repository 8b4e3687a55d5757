"""Changing how the model trains, from the page."""

import inspect
from typing import Any, Literal

import keras

from regraft.catalog.catalog import Catalog
from regraft.errors import EditError, refusing, suggest
from regraft.training.inference import last_activation
from regraft.training.trainer import Trainer
from regraft.widget.controller import Controller


def tune(editor: Controller, catalog: Catalog, name: str, value: Any) -> None:
    """A new optimizer starts afresh, at the present learning rate."""
    if name == "optimizer":
        editor.compile(optimizer=_class_in(catalog, "optimizers", value)(learning_rate=editor.learning_rate))
    elif name in ("learning_rate", "batch_size") or (name == "repair" and isinstance(value, bool)):
        editor.set_trait(name, value)
    else:
        raise EditError(f'Cannot set "{name}" to {value!r}.')


def choose_loss(editor: Controller, trainer: Trainer, catalog: Catalog, class_name: str, output: int) -> None:
    """Metrics and the other outputs' losses stay. One that does not fit the labels is refused, and training goes on."""
    kind, recipe, sample = _class_in(catalog, "losses", class_name), trainer.live.recipe, trainer.live.sample
    graph = recipe.checked.graph
    with refusing(f"use {class_name}"):
        if not 0 <= output < len(graph.output_refs):
            raise EditError(f"there is no output {output}.")
        logits = last_activation(graph, graph.output_refs[output]) not in ("softmax", "sigmoid")
        given = {key: value for key, value in recipe.arguments(sample).items() if key != "steps_per_execution"}
        losses = recipe.outputs.spread(given["loss"])
        losses[output] = (
            kind(from_logits=True) if logits and "from_logits" in inspect.signature(kind).parameters else kind()
        )
        given = {key: value for key, value in given.items() if value is not None} | {
            "loss": recipe.outputs.packed(losses)
        }
        for source in (trainer.data, trainer.validation_data):
            recipe.compiled_with(given).check(source, sample)
    editor.compile(**given)


def _class_in(catalog: Catalog, family: Literal["optimizers", "losses"], name: Any) -> Any:
    if name not in catalog.names(family):
        raise EditError(f'Cannot use "{name}": it is not among the {family}. {suggest(name, catalog.names(family))}')
    return getattr(getattr(keras, family), name)
