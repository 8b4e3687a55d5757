"""Workspaces that were written on each backend open on the one that runs the tests."""

import json

import pytest
from models_with_parts import GAN, on_tensorflow
from numpy.testing import assert_allclose
from project import ROOT
from stored.write import X, Y, data_for, outputs, trained_on
from subclassed_models import OwnLoss

import regraft

pytestmark = pytest.mark.core
BACKENDS = ("tensorflow", "jax", "torch")


def stored(name):
    path = ROOT / "tests" / "stored" / f"{name}.regraft"
    return path, json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("version", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_it_opens_whole_and_trains_on(version, backend):
    path, expected = stored(f"version{version}_{backend}")
    editor = regraft.load(path, (X, Y))
    assert (editor.history, editor.script()) == (expected["history"], expected["script"])
    assert_allclose(editor.predict(X[:2]), expected["predictions"], atol=1e-5)
    assert_allclose(trained_on(editor), expected["trained_on"], atol=1e-4)
    editor.rewind("narrow")
    assert_allclose(editor.predict(X[:2]), expected["at_checkpoint"], atol=1e-5)
    assert len(editor.fit(verbose=0)["loss"]) == 3


@pytest.mark.parametrize(
    ("kind", "cls", "backend"),
    [
        *(("subclassed", OwnLoss, each) for each in BACKENDS),
        pytest.param("gan", GAN, "tensorflow", marks=on_tensorflow),
    ],
)
def test_a_subclassed_model_opens_with_its_class_and_trains_on(kind, cls, backend):
    path, expected = stored(f"version2_{kind}_{backend}")
    editor = regraft.load(path, data_for(kind), custom_objects={cls.__name__: cls})
    assert isinstance(editor.model, cls)
    assert (editor.history, editor.script()) == (expected["history"], expected["script"])
    assert_allclose(outputs(editor), expected["predictions"], atol=1e-5)
    editor.fit(verbose=0)
    assert_allclose(outputs(editor), expected["trained_on"], atol=1e-4)
