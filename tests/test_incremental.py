"""An edit redoes only what it reaches, which must come to what the long way gives."""

import gc
import os
import random
import weakref

import keras
import pytest
import zoo
from keras import layers
from models import array, keras_config, mlp, same, values
from test_random_edits import random_edit, random_model

from regraft import EditError, Editor
from regraft.graph.flat import flatten
from regraft.keras_bridge.check import check
from regraft.weights.channels.survey import Survey
from regraft.weights.repair import identity, lineage


def test_layers_that_differ_only_in_name_stay_apart():
    def twins():
        return [layers.Dense(64, name=name) for name in "abc"] + [layers.Identity(name=name) for name in "de"]

    model = keras.Sequential([keras.Input((64,)), *twins()])
    editor = Editor(model)
    assert editor.config == keras_config(model) == keras_config(editor.model)
    again = [array(layer.kernel_initializer((3, 3))) for layer in editor.model.layers[:3]]
    editor.reset()
    for drawn in (again, values(editor.model)[::2]):
        assert len({each.tobytes() for each in drawn}) == 3


def findings_of(survey):
    roots = {units: survey.ties.resolve(units) for units in survey.units.values()}
    steps = [(s.key, s.path, s.node, s.args, s.kwargs, s.specs) for s in survey.flat.steps.values()]
    return steps, survey.axes, survey.findings, roots, set(survey.ties.rigid)


def edited(seed, after_each=lambda editor: None):
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)
    pick = random.Random(seed).choice
    model = random_model(pick)
    editor, outcomes = Editor(model, pick([zoo.inputs_for(model, 32), None]), seed=seed), []
    for step in range(6):
        try:
            outcomes.append(repr(random_edit(editor, pick, step)))
        except EditError as error:
            outcomes.append(str(error))
        after_each(editor)
    return outcomes, values(editor.model)


@pytest.mark.parametrize("seed", range(100, 100 + int(os.environ.get("REGRAFT_SEEDS", 4))))
def test_random_edits_come_to_the_same_with_nothing_reused(seed, monkeypatch):
    def compare(editor):
        revision = editor._surgery.revision
        afresh = check(revision.checked.graph)
        assert afresh.tensors == revision.checked.tensors
        assert findings_of(Survey(flatten(afresh))) == findings_of(revision.survey)

    reports, weights = edited(seed, compare)
    monkeypatch.setattr(lineage, "_reached", lambda old, new: set(new.flat.calls))
    monkeypatch.setattr(identity, "_concerned", lambda each: list(each.new.flat.steps.values()))
    plain_reports, plain_weights = edited(seed)
    assert reports == plain_reports and same(weights, plain_weights)


def test_an_edit_shares_what_it_does_not_reach_and_undo_holds_no_studies():
    editor = Editor(mlp(optimizer=None))
    first = editor._surgery.revision
    survey, node = weakref.ref(first.survey), first.checked.graph.nodes["hidden_1"]
    for units in (3, 4, 5):
        editor.update("out", units=units)
    gc.collect()
    assert survey() is None
    assert editor._surgery.revision.checked.graph.nodes["hidden_1"] is node
