"""Each family goes through the steps that `benchmarks/backbones.py` takes on every class."""

import hub_models
import pytest
from backbones import survive

STEPS = ["open", "drop a block", "widen", "narrow", "undo", "train", "workspace"]
FEWER_BLOCKS = {"t5": {"num_layers": 2}}


@pytest.mark.parametrize("family", hub_models.BACKBONES)
def test_a_backbone_survives_edits_undo_training_and_a_workspace(family, tmp_path):
    model = hub_models.BACKBONES[family](**FEWER_BLOCKS.get(family, {}))
    assert list(survive(model, hub_models.inputs_for(model), tmp_path)) == STEPS
