"""Recurrent layers."""

from typing import Any

import keras
import numpy as np

from regraft.files.export.tfjs import masking
from regraft.files.export.tfjs.activations import HARD_SLOPE, name_of
from regraft.files.export.tfjs.site import Rule, Site, array, settings_of
from regraft.files.export.tfjs.topology import Port
from regraft.graph.structure import Json

# Which blocks of a kernel feed gates, and which the new state.
_GATES = {"SimpleRNN": [False], "GRU": [True, True, False], "LSTM": [True, True, False, True]}
_SETTINGS = ["units", "use_bias", "dropout", "recurrent_dropout"]
_SETTINGS += ["return_sequences", "return_state", "go_backwards", "stateful"]


def _described(site: Site, layer: Any) -> tuple[Json, dict[str, Any]]:
    """The settings and weights of one recurrent layer."""
    if (kind := type(layer).__name__) not in _GATES or type(layer) is not getattr(keras.layers, kind):
        site.refuse(f"it has no {kind}.")
    site.require(layer, reset_after=False)
    settings, scales = settings_of(layer, *_SETTINGS), np.ones(len(_GATES[kind]), "float32")
    for key in ("activation", "recurrent_activation")[: 1 + (kind != "SimpleRNN")]:
        function = getattr(layer, key)
        settings[key] = name_of(function)
        if function is keras.activations.hard_sigmoid and (key, kind) != ("activation", "LSTM"):
            settings[key] = "hard_sigmoid"
            scales[np.equal(_GATES[kind], key == "recurrent_activation")] = HARD_SLOPE
        if settings[key] is None:
            site.refuse(f'it has no {key} "{getattr(function, "__name__", type(function).__name__)}".')
    if kind == "GRU":
        settings["reset_after"] = False
    names = ("kernel", "recurrent_kernel", "bias")[: 2 + layer.use_bias]
    return settings, {name: array(getattr(layer.cell, name)) * scales.repeat(layer.units) for name in names}


def _recurrent(site: Site, layer: Any, x: Port, initial_state: Any = None) -> list[Port]:
    settings, weights = _described(site, layer)
    y = site.add(type(layer).__name__, _inputs(site, x, initial_state), weights, **settings)
    return _outputs(site, layer, y)


def _bidirectional(site: Site, layer: Any, x: Port, initial_state: Any = None) -> list[Port]:
    (settings, forward), (other, backward) = (
        _described(site, each) for each in (layer.forward_layer, layer.backward_layer)
    )
    kind = type(layer.forward_layer).__name__
    if type(layer.backward_layer).__name__ != kind or other != {
        **settings,
        "go_backwards": not settings["go_backwards"],
    }:
        site.refuse("its backward_layer must be like the forward one.")
    name = kind.lower()
    weights = {f"forward_{name}/{path}": value for path, value in forward.items()}
    weights |= {f"backward_{name}/{path}": value for path, value in backward.items()}
    inner = {"class_name": kind, "config": {"name": name, "trainable": site.trainable, **settings}}
    y = site.add("Bidirectional", _inputs(site, x, initial_state), weights, layer=inner, merge_mode=layer.merge_mode)
    return _outputs(site, layer.forward_layer, y)


def _inputs(site: Site, x: Port, initial_state: Any) -> list[Port]:
    states = [each for each in keras.tree.flatten(initial_state) if each is not None]
    if states and site.amid_masks:
        site.refuse("in a model with masks, it would hand the initial_state on to other layers.", masking.WITHOUT)
    return [masking.for_recurrence(site, x), *states]


def _outputs(site: Site, layer: Any, y: Port) -> list[Port]:
    masked = site.amid_masks and layer.return_sequences  # The states get the sequence's mask too.
    ports = [Port(y.use, at, masked) for at in range(len(site.step.specs))]
    if not (site.masked and layer.zero_output_for_mask):
        return ports
    if layer.go_backwards or not layer.return_sequences:
        masking.refuse_mask(site)
    # At a masked step it repeats the last output, where Keras gives zeros.
    numbers, is_sequence = masking.as_numbers(site), [len(spec.shape) == 3 for spec in site.step.specs]
    return [site.aid("Multiply", [x, numbers]) if zeroed else x for x, zeroed in zip(ports, is_sequence, strict=True)]


RULES: dict[str, Rule] = {**dict.fromkeys(_GATES, _recurrent), "Bidirectional": _bidirectional}
