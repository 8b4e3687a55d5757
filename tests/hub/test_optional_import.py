"""KerasHub is installed here, and is slow to import."""

import subprocess
import sys

PLAIN_WORK = """
import sys, keras, numpy as np, regraft
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="hidden"), keras.layers.Dense(1)])
editor = regraft.Editor(model, (np.ones((4, 3)), np.linspace(0, 1, 4)))
editor.widget
editor.update("hidden", units=6)
editor.evaluate(editor.data)
editor.save("model.regraft")
editor.export("model.keras")
for path in ("model.regraft", "model.keras"):
    regraft.Editor(path).script()
print("keras_hub" in sys.modules)
"""


def test_editing_a_plain_model_does_not_import_keras_hub(tmp_path):
    done = subprocess.run([sys.executable, "-c", PLAIN_WORK], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    assert done.stdout.split() == [b"False"]
