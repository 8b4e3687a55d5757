"""From what a file holds to a model that predicts as it did, and goes on training."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras

from regraft.errors import FormatError, some
from regraft.files.limits import read_json
from regraft.files.read.building import built
from regraft.files.read.channels import channel_notes
from regraft.files.read.contents import Contents, Weights
from regraft.files.read.filling import Filling
from regraft.files.read.legacy import slots
from regraft.files.read.legacy.compiling import Compiling
from regraft.files.read.legacy.masks import with_old_masks
from regraft.files.read.legacy.models import Upgrade
from regraft.files.read.legacy.origin import Origin
from regraft.files.read.legacy.weights import Scaling, hard_sigmoid_scalings
from regraft.files.read.notes import tell
from regraft.files.read.parts import Outline, everything_in
from regraft.files.read.settings import fit_keras_3
from regraft.files.read.topology import dicts_in, is_legacy
from regraft.files.read.zipped import tell_uncompiled
from regraft.graph.structure import Json


def origin_of(config: Json, given: Mapping[str, Any]) -> Origin:
    return Origin(config.get("keras_version", ""), config.get("backend", ""), given)


def assembled(contents: Contents, given: Mapping[str, Any], label: str) -> Any:
    config, weights, origin = contents.config, contents.weights, origin_of(contents.config, given)
    for entry in list(dicts_in(config)):
        entry.pop("compile_config", None)
    upgrade = Upgrade(config, origin) if is_legacy(config) else None
    if upgrade is None:
        fit_keras_3(config, origin.supplies)
    outline = Outline(upgrade.old_names, upgrade.places) if upgrade else Outline()
    amend = partial(with_old_masks, notes=upgrade.notes) if upgrade else None
    model = built(upgrade.config if upgrade else config, given, weights.nbytes if weights else None, amend)
    sources = _fill(model, weights, outline, upgrade.left_out if upgrade else []) if weights else {}
    notes, scalings = [], []
    if upgrade:
        scalings = [] if weights and weights.from_keras_3 else list(hard_sigmoid_scalings(model))
        for variable, factors in scalings:
            variable.assign(variable * factors.astype(variable.dtype))
        notes = upgrade.notes + _hard_sigmoid_notes(model, outline, scalings, weights is not None)
    if contents.training:
        try:
            training = read_json(contents.training) if isinstance(contents.training, str) else contents.training
            compiling = Compiling(origin, {old: new for new, old in outline.old_names.items()}, legacy=bool(upgrade))
            compiling.compile(model, training)
            if lost := list(compiling.lost):
                notes.append(f"the metrics {some(lost)} are unknown and left out. Give them in custom_objects.")
            if weights and weights.state:
                trained = [each for leaf in outline.distinct_leaves(model) for each in leaf.trainable_weights]
                if not (
                    slots.restore(model, weights.state, training, trained, sources, scalings)
                    if not weights.from_keras_3
                    else slots.restore_keras_3(model, weights.state)
                ):
                    notes.append("the optimizer's state cannot be carried over, so it starts afresh.")
        except Exception as error:
            tell_uncompiled(label, error)
    for note in notes + channel_notes(model):
        tell(f'In "{label}", {note}')
    return model


def _fill(model: Any, weights: Weights, outline: Outline, left_out: list[str]) -> dict[int, str]:
    if not model.built:
        raise FormatError(
            "its model has no input shape, so its weights have no place yet. "
            'Add "batch_input_shape" to the first layer\'s config, or save a model that starts with keras.Input.'
        )
    filling = Filling(model, outline, weights.backend)
    if weights.arrays:
        filling.from_names([each for each in weights.arrays if each.name.split("/")[0] not in left_out])
    else:
        filling.from_layers([each for each in weights.layers if each.name not in left_out])
    return filling.sources


def _hard_sigmoid_notes(model: Any, outline: Outline, scalings: list[Scaling], trained: bool) -> list[str]:
    scaled = {id(variable) for variable, _ in scalings}
    leaves = outline.distinct_leaves(model)
    names = [leaf.name for leaf in leaves if any(id(weight) in scaled for weight in leaf.weights)]
    own = [
        part.name
        for part in everything_in(model)
        if not type(part).__module__.startswith("keras.")
        and any(each is keras.activations.hard_sigmoid for each in vars(part).values())
    ]
    old = "the hard_sigmoid of Keras 2, which is 1.2 times as steep as that of Keras 3."
    scaled_now = "The weights that feed it are multiplied by 1.2, so predictions are unchanged."
    later = "Give any weights from Keras 2 here, as weights=, which converts them. load_weights and transfer do not."
    notes = [f"{some(names)} used {old} {scaled_now if trained else later}"] if names else []
    return notes + ([f"your own {some(own)} used {old} Make its code compute the old one."] if own else [])
