"""From what a file holds to a model that predicts as it did and goes on training, once its config is safe."""

import json
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from regraft.errors import EditError, FormatError, some
from regraft.files.limits import check_cost, check_declared, check_within_limits, read_json
from regraft.files.read.file_contents import ASSETS, CONFIG, WEIGHTS, FileContents, StoredWeights
from regraft.files.read.hdf5 import opened_hdf5
from regraft.files.read.keras2.layer_conversion import ConfigOrigin
from regraft.files.read.keras2.mask_conversion import with_old_masks
from regraft.files.read.keras2.model_conversion import ModelConversion
from regraft.files.read.keras2.training_conversion import CompileConverter, restore_keras_2, restore_keras_3
from regraft.files.read.keras2.weight_conversion import (
    OLD_HARD_SIGMOID,
    Scaling,
    hard_sigmoid_scalings,
    unequal_penalty,
)
from regraft.files.read.reading_notes import channel_notes, leave_uncompiled, tell, tell_unknown_metrics
from regraft.files.read.stored_configs import dicts_in, fit_keras_3, is_keras_2, settings_of, with_inputs
from regraft.files.read.weight_loading import WeightLoader
from regraft.files.read.weight_pairing import StoredOrder
from regraft.graph.model_config import read_config
from regraft.graph.nests import as_json
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Json
from regraft.model.build import build_model, draw_variables, with_own_attributes
from regraft.model.check import check
from regraft.model.config_safety import safe_config
from regraft.model.cudnn import switch_off_cudnn
from regraft.model.internals import layers_within
from regraft.model.keras_context import custom_objects
from regraft.model.variables import make_unallocated, nbytes
from regraft.state.opening import with_model_classes


def assembled(contents: FileContents, given: Mapping[str, Any], label: str) -> Any:
    config, weights = contents.config, contents.weights
    origin = _origin_of(config, given, weights)
    _drop_compile_configs(config)
    conversion = ModelConversion(config, origin) if is_keras_2(config) else None
    if conversion is None:
        fit_keras_3(config, origin.supplies)
    order = conversion.order if conversion else StoredOrder()
    model = _built(conversion.config if conversion else config, given, weights.nbytes if weights else None, conversion)
    sources = _load_weights(model, weights, order, conversion.left_out if conversion else []) if weights else {}
    if conversion:
        scalings = [] if weights and weights.from_keras_3 else hard_sigmoid_scalings(model)
    else:
        scalings = scalings_for(model, weights) if weights else []
    for variable, factors in scalings:
        variable.assign(variable * factors.astype(variable.dtype))
    notes = _notes(model, order, scalings, conversion, trained=weights is not None)
    try:
        if conversion:
            _check_trains_alike(model, conversion, scalings)
        if contents.training:
            training = read_json(contents.training) if isinstance(contents.training, str) else contents.training
            names = {old: new for new, old in order.old_names.items()} | (conversion.output_names if conversion else {})
            converter = CompileConverter(origin, names, from_keras_2=bool(conversion))
            converter.compile(model, training)
            tell_unknown_metrics(label, list(converter.lost))
            if weights and weights.state:
                if weights.from_keras_3:
                    fits = restore_keras_3(model, weights.state)
                else:
                    trained = [each for leaf in order.distinct_leaves(model) for each in leaf.trainable_weights]
                    fits = restore_keras_2(model, weights.state, training, trained, sources, scalings)
                if not fits:
                    notes.append("the optimizer's state does not fit the weights that train, so it starts afresh.")
    except Exception as error:
        leave_uncompiled(model, label, error)
    for note in notes + channel_notes(model):
        tell(f'In "{label}", {note}')
    return model


def load_keras_3(folder: Path, config: Json, given: Mapping[str, Any], label: str) -> Any:
    """Keras' own loader knows its layers' state best. It gets the checked config in the place of the file's."""
    fit_keras_3(config, _origin_of(config, given).supplies)
    with opened_hdf5(folder / WEIGHTS) as file:
        stored_bytes = file.stored_bytes
    compile_config = config.get("compile_config")
    _drop_compile_configs(config)
    config, objects = safe_config(config, given)
    with custom_objects(objects):
        _checked_config(config, stored_bytes)
    (folder / ASSETS).mkdir(exist_ok=True)

    def load(config: Json, objects: Mapping[str, Any]) -> Any:
        (folder / CONFIG).write_text(json.dumps(config), encoding="utf-8")
        with custom_objects(objects), warnings.catch_warnings():
            # One that has never trained has only its step count and its rate, so nothing is skipped.
            warnings.filterwarnings(
                "ignore", message="Skipping variable loading .* the saved optimizer has 2 variables"
            )
            return keras.saving.load_model(folder, safe_mode=True)

    if not compile_config:
        return load(config, objects)
    try:
        check_cost(compile_config)
        supplied = {**given, **objects}
        compile_config, unknown = _with_known_metrics(compile_config, supplied)
        model = load(*safe_config({**config, "compile_config": compile_config}, supplied))
    except Exception as error:
        leave_uncompiled(model := load(config, objects), label, error)
    else:
        tell_unknown_metrics(label, unknown)
    return model


def scalings_for(
    model: Any, weights: StoredWeights, matters: Callable[[Any], bool] = lambda layer: True
) -> list[Scaling]:
    """What stored weights need in a model that was made in Keras 3. `matters` says whether a layer is given any."""
    scalings = [] if weights.from_keras_3 else hard_sigmoid_scalings(model, matters)
    if scalings and not weights.version:
        raise FormatError(
            "the weights feed a hard_sigmoid, which differs between Keras 2 and 3, and their file does not say which "
            "wrote it. If Keras 2 did, give it as weights= with the architecture from Keras 2. If Keras 3 did, use "
            "model.load_weights."
        )
    return scalings


def _built(config: Json, given: Mapping[str, Any], stored_bytes: int | None, conversion: ModelConversion | None) -> Any:
    """A model with new weights, from a config of Keras 3. One that was converted gets its masks of Keras 2."""
    config, objects = safe_config(config, given)
    with custom_objects(objects):
        checked = _checked_config(config, stored_bytes)
        if checked is None:
            return keras.saving.deserialize_keras_object(config)
        if conversion and (graph := with_old_masks(checked, conversion)) is not checked.graph:
            checked = check(graph, checked)
        checked = with_own_attributes(checked)
        variables: dict[tuple[int, str], Any] = {}
        for _, node in checked.graph.layers():
            if paths := checked.variables_of(node):
                drawn = draw_variables(checked, node, paths)
                variables |= {(node.identity, path): each for path, each in drawn.items()}
        model = build_model(checked, variables)[0]
    # Keras 2 looked at each batch's mask, and went without cuDNN unless the padding was on the right. Keras 3 fails.
    for layer in layers_within(model):
        if conversion and layer.name in conversion.masked_recurrent:
            switch_off_cudnn(layer)
    return model


def _checked_config(config: Json, stored_bytes: int | None) -> CheckedGraph | None:
    """Refuses a safe config that is no model or is too large. None for a model that has no graph with shapes."""
    graph = with_inputs(config)
    if graph is not None:
        return check_within_limits(with_model_classes(read_config(graph)), stored_bytes)
    check_cost(config)
    # A copy, since a `from_config` may write its objects into what it is given.
    model, made = make_unallocated(lambda: keras.saving.deserialize_keras_object(as_json(config)))
    if not isinstance(model, keras.Model):
        raise FormatError(f"it holds a {config['class_name']}, not a model. Put that in a model, and save the model.")
    if made.variables:
        check_declared(sum(map(nbytes, made.variables)), stored_bytes, max(made.variables, key=nbytes).path)
    return None


def _origin_of(config: Json, given: Mapping[str, Any], weights: StoredWeights | None = None) -> ConfigOrigin:
    """A bare config does not say which release of Keras 2 wrote it, but its weights file may."""
    stored = weights.version if weights and not weights.from_keras_3 else ""
    return ConfigOrigin(config.get("keras_version") or stored, config.get("backend", ""), given)


def _drop_compile_configs(config: Json) -> None:
    for entry in list(dicts_in(config)):
        entry.pop("compile_config", None)


def _load_weights(model: Any, weights: StoredWeights, order: StoredOrder, left_out: list[str]) -> dict[int, str]:
    if not model.built:
        raise FormatError(
            "its model has no input shape, so its weights have no place yet. "
            'Add "batch_input_shape" to the first layer\'s config, or save a model that starts with keras.Input.'
        )
    loader, unused = WeightLoader(model, order, weights.backend, saved_together=weights.with_config), set(left_out)
    if weights.arrays:
        loader.from_names([each for each in weights.arrays if each.name.split("/")[0] not in unused])
    else:
        loader.from_layers([each for each in weights.layers if each.name not in unused])
    return loader.sources


def _check_trains_alike(model: Any, conversion: ModelConversion, scalings: list[Scaling]) -> None:
    if conversion.added_losses:
        raise FormatError(
            f"{some(conversion.added_losses)} added a term to the loss, and Keras 3 has no add_loss on a finished "
            "model. Insert a layer of your own that calls add_loss."
        )
    if name := unequal_penalty(model, scalings):
        raise FormatError(
            f'"{name}" has a regularizer or a constraint, which would act otherwise on weights that are scaled for '
            f"hard_sigmoid. To train as Keras 2 did, give {OLD_HARD_SIGMOID}."
        )


def _notes(
    model: Any, order: StoredOrder, scalings: list[Scaling], conversion: ModelConversion | None, *, trained: bool
) -> list[str]:
    notes, scaled = [], {id(variable) for variable, _ in scalings}
    if conversion and conversion.left_out:
        notes.append(f"{some(conversion.left_out)} led to no output, and are left out.")
    if names := [leaf.name for leaf in order.distinct_leaves(model) if not scaled.isdisjoint(map(id, leaf.weights))]:
        now = "The weights that feed it are multiplied by 1.2, so predictions are unchanged."
        later = "Give any weights from Keras 2 as weights= or to regraft.transfer, which convert them."
        notes.append(
            f"{some(names)} used the hard_sigmoid of Keras 2, which is 1.2 times as steep as that of Keras 3. "
            f"{now if trained else later}"
        )
    return notes


def _with_known_metrics(compile_config: Json, given: Mapping[str, Any]) -> tuple[Json, list[str]]:
    """The settings without the metrics that cannot be made, and the names of those."""
    unknown = []

    def is_unknown(key: str, part: Any) -> bool:
        if not (isinstance(part, dict) and "class_name" in part) or part["class_name"] == "__tuple__":
            return False
        try:
            safe_config({"compile_config": {key: part}}, given)
        except EditError:
            name = part.get("config") if part["class_name"] == "function" else settings_of(part).get("name")
            unknown.append(str(name or part.get("registered_name") or key))
            return True
        return False

    def known(key: str, nest: Any) -> Any:
        if isinstance(nest, list):
            return [known(key, each) for each in nest if not is_unknown(key, each)]
        if isinstance(nest, dict) and "class_name" not in nest:
            return {name: known(key, each) for name, each in nest.items() if not is_unknown(key, each)}
        return nest

    metrics = {key: known(key, compile_config.get(key)) or None for key in ("metrics", "weighted_metrics")}
    return compile_config | metrics, unknown
