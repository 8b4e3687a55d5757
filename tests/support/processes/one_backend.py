"""regraft in a fresh process. With WITHOUT_TENSORFLOW set, importing that fails as if it were not installed."""

import gc
import os
import sys
import tempfile
from pathlib import Path

if os.environ.get("WITHOUT_TENSORFLOW"):
    sys.modules["tensorflow"] = None

import keras
import numpy as np
from apart import run_cases

BACKEND, LIBRARIES = keras.backend.backend(), {"tensorflow", "jax", "torch"}
X = np.random.default_rng(0).normal(size=(16, 4)).astype("float32")


def imported():
    return {name for name in LIBRARIES if sys.modules.get(name)}


def started():
    """The libraries that have set up their devices. PyTorch has nothing to set up for a CPU."""
    eager, bridge = sys.modules.get("tensorflow.python.eager.context"), sys.modules.get("jax._src.xla_bridge")
    states = {
        "tensorflow": eager and eager.context_safe() and eager.context_safe()._initialized,
        "jax": bridge and bridge.backends_are_initialized(),
        "torch": "torch" in imported() and sys.modules["torch"].cuda.is_initialized(),
    }
    return {name for name, state in states.items() if state}


def case_importing_starts_no_device():
    before, environment = imported(), dict(os.environ)
    import regraft

    assert all(getattr(regraft, name) for name in regraft.__all__)
    assert (started(), imported(), dict(os.environ)) == (set(), before, environment)
    keras.ops.ones(2) + 1
    assert started() == {BACKEND} - {"torch"}


def case_using_it_starts_no_other_backend():
    from page import Page

    import regraft

    parts = [keras.layers.Dense(8, "relu", name="a"), keras.layers.Dense(8, name="b"), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((4,)), *parts])
    model.to_json()  # For this, Keras itself imports TensorFlow where it can.
    before, environment = imported(), dict(os.environ)
    editor = regraft.Editor(model, (X, X), (X, X))
    editor.fit(verbose=0)
    assert editor.remove("b").refitted
    editor.checkpoint("one")
    page = Page(editor)
    assert page.ask("fitting", sources=["a"])
    assert page.ask("formats")
    page.watch(paths=["a"], outcome=0)
    with tempfile.TemporaryDirectory() as name:
        editor.save(workspace := Path(name) / "m.regraft")
        editor.export(file := Path(name) / "m.keras")
        for other in (regraft.load(workspace), regraft.Editor(file)):
            np.testing.assert_array_equal(other.predict(X), editor.predict(X))
    assert (started() - {BACKEND}, imported(), dict(os.environ)) == (set(), before, environment)


def case_the_gpu_check_passes():
    sys.path.insert(0, str(Path(__file__).parents[3] / "benchmarks"))
    import gpu_check

    gc.freeze()
    assert gpu_check.main(["--width", "128", "--rounds", "0"]) == 0


if __name__ == "__main__":
    run_cases(globals())
