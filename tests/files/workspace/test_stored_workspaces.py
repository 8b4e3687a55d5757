"""Workspaces that were written on each backend open on the one that runs the tests."""

import json

import pytest
from numpy.testing import assert_allclose
from project import ROOT
from stored.write import X, Y, trained_on

import regraft

pytestmark = pytest.mark.core


@pytest.mark.parametrize("name", ["version1_tensorflow", "version1_jax", "version1_torch"])
def test_it_opens_whole_and_trains_on(name):
    path = ROOT / "tests" / "stored" / f"{name}.regraft"
    expected = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    editor = regraft.load(path, (X, Y))
    assert (editor.history, editor.script()) == (expected["history"], expected["script"])
    assert_allclose(editor.predict(X[:2]), expected["predictions"], atol=1e-5)
    assert_allclose(trained_on(editor), expected["trained_on"], atol=1e-4)
    editor.rewind("narrow")
    assert_allclose(editor.predict(X[:2]), expected["at_checkpoint"], atol=1e-5)
    assert len(editor.fit(verbose=0)["loss"]) == 3
