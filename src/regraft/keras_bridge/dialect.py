"""How the installed Keras writes a model's config. The details differ from one minor release to the next."""

import functools

import keras

from regraft.graph.read import HEADER_KEYS
from regraft.graph.shapes import Dialect


@functools.cache
def installed_dialect() -> Dialect:
    x = keras.Input((1,), name="x")
    chain = keras.Sequential([keras.Input((1,), name="x"), keras.layers.Identity(name="same")], name="chain")
    written = keras.saving.serialize_keras_object(keras.Model(x, chain(x), name="probe"))
    nested = written["config"]["layers"][1]
    return Dialect(
        functional_header={key: written[key] for key in HEADER_KEYS},
        writes_build_input_shape="build_input_shape" in nested["config"],
    )
