"""The real TensorFlow.js under Node, as an independent reader and writer of layers models."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from project import ROOT

JS = ROOT / "js"


@dataclass
class Job:
    """Loads `folder/model.json` and predicts on `inputs`: an array, or a list with one for each input.

    With `source`, the body of a JavaScript function of `tf` that returns a model, that model is given scrambled
    weights, saved in `folder` as TensorFlow.js saves, and asked instead.
    """

    folder: Path
    inputs: object
    source: str | None = None


@dataclass
class Answer:
    error: str | None
    arrays: list

    @property
    def outputs(self):
        """An array for each output. Fails the test if TensorFlow.js raised."""
        assert self.error is None, f"TensorFlow.js raised {self.error}"
        return self.arrays


def require():
    if shutil.which("node") is None or not (JS / "node_modules/@tensorflow/tfjs").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("TensorFlow.js needs Node, and `npm ci` in js/.")


def run(jobs):
    """Takes `{name: Job}` and gives `{name: Answer}`, from one Node process. A job that fails spoils no other."""
    require()
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "jobs.json"), Path(folder, "answers.json")
        asked.write_text(json.dumps([_encoded(job) for job in jobs.values()]), encoding="utf-8")
        command = [shutil.which("node"), JS / "oracle/tfjs.mjs", asked, answered]
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stderr
        answers = json.loads(answered.read_text(encoding="utf-8"))
    return {name: _decoded(answer) for name, answer in zip(jobs, answers, strict=True)}


def _encoded(job):
    inputs = []
    for array in job.inputs if isinstance(job.inputs, list | tuple) else [job.inputs]:
        dtype = "int32" if array.dtype.kind in "iu" else "float32"
        data = base64.b64encode(array.astype(dtype).tobytes()).decode("ascii")
        inputs.append({"shape": array.shape, "dtype": dtype, "data": data})
    return {"path": str(Path(job.folder, "model.json").resolve()), "source": job.source, "inputs": inputs}


def _decoded(answer):
    outputs = answer.get("outputs", [])
    arrays = [np.frombuffer(base64.b64decode(each["data"]), "float32").reshape(each["shape"]) for each in outputs]
    return Answer(answer.get("error"), arrays)
