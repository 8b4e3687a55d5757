"""One small object of each kind whose private attributes are used. Making them draws no random numbers."""

import sys
import types
from typing import Any

import keras

from regraft.keras_bridge import privates

_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Adam": {"amsgrad": True, "use_ema": True, "gradient_accumulation_steps": 2},
    **{name: {} for name in ("Adadelta", "Adafactor", "Adamax", "Ftrl", "Nadam", "RMSprop")},
}


def specimens() -> dict[str, Any]:
    """By the keys of `privates.ATTRIBUTES`, less those that this backend lacks. Call it on a thread of its own."""
    x, dense = keras.Input((1,), name="x"), keras.layers.Dense(1, kernel_initializer="zeros", name="dense")
    model = keras.Model(x, dense(x), name="probe")
    model.compile(optimizer=None, loss="mse")
    found = {
        "variable": dense.kernel,
        "layer": dense,
        "tracker": getattr(dense, "_tracker", None),
        "input layer": model.layers[0],
        "tensor": x,
        "arguments": next((node.arguments for node in getattr(dense, "_inbound_nodes", ())), None),
        "model": model,
        "sequential": keras.Sequential([keras.Input((1,), name="x"), keras.layers.Identity(name="same")], name="chain"),
        "thread": _state_of_thread(),
    }
    for name, settings in _OPTIMIZERS.items():
        optimizer = found[name] = getattr(keras.optimizers, name)(name=name, **settings)
        optimizer.exclude_from_weight_decay()
        optimizer.build([dense.kernel])
    if hasattr(keras, "RematScope"):
        with keras.RematScope():
            found["thread that remats"] = _state_of_thread()
    backend = keras.backend.backend()
    found |= {f"{kind} on {backend}": each for kind, each in found.items()}
    return found | (_of_tensorflow() if backend == "tensorflow" else {})


def _state_of_thread() -> Any:
    """What Keras keeps for each thread, after it has had cause to keep each of them."""
    with keras.saving.custom_object_scope({}), keras.StatelessScope(initialize_variables=False), keras.name_scope("a"):
        keras.Variable("zeros", shape=())
        state = dict(getattr(getattr(privates.global_state, "GLOBAL_STATE_TRACKER", None), "__dict__", {}))
    # To have Keras make its generator would draw a seed, so it is given one to find.
    if hasattr(privates.global_state, "set_global_attribute"):
        privates.global_state.set_global_attribute("global_seed_generator", mark := object())
        if getattr(privates.seed_generator, "global_seed_generator", object)() is mark:
            state["global_seed_generator"] = mark
        privates.global_state.set_global_attribute("global_seed_generator", None)
    return types.SimpleNamespace(**state)


def _of_tensorflow() -> dict[str, Any]:
    tf = sys.modules["tensorflow"]
    holder = tf.Module(name="holder")
    holder.parts = [tf.Module(name="part")]
    found = {
        "concrete function": tf.function(lambda: None, autograph=False).get_concrete_function(),
        "context": getattr(sys.modules.get(privates.EAGER_CONTEXT), "Context", None),
        "graph": tf.Graph,
        "list": holder.parts,
        "module": tf,
        "tensor": tf.constant(0),
    }
    return {f"{kind} on tensorflow": each for kind, each in found.items()}
