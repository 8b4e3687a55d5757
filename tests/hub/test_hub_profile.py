"""FLOPs and profiles of KerasHub's models."""

import pytest
from hub_models import BACKBONES, SENTENCES, VOCABULARY, causal_lm, inputs_for

from regraft import Editor

WIDTH, FEED_FORWARD, LAYERS = 16, 24, 3


def products(tokens, feed_forward=FEED_FORWARD):
    """Of one transformer block: four projections, the scores and their sum, and two more projections."""
    return 2 * tokens * WIDTH * (4 * WIDTH + 2 * tokens + 2 * feed_forward)


@pytest.mark.parametrize("family", ["gpt2", "distilbert"])
def test_blocks_count_their_products_at_the_length_of_the_data(family):
    model = BACKBONES[family]()
    editor = Editor(model, (inputs_for(model),), repair=False)
    report = editor.update(editor.find(type="Transformer??coder"), intermediate_dim=12)
    assert LAYERS * products(8) < report.flops_before < 1.15 * LAYERS * products(8)  # Norms, biases and activations
    saved = products(8) - products(8, 12) + 8 * 12 * 2
    assert report.flops_before - report.flops_after == LAYERS * saved
    assert "not counting" not in repr(report)


def test_a_language_model_is_profiled_on_raw_text():
    editor = Editor(causal_lm(), (SENTENCES,))
    profile = editor.profile()
    assert profile.rows["token_embedding"]["flops"] == 2 * 12 * WIDTH * VOCABULARY
    blocks = [profile.rows[name] for name in editor.find(type="TransformerDecoder")]
    assert len(blocks) == LAYERS and all(row["importance"] and not row["note"] for row in blocks)
    assert f"from {editor.evaluate((SENTENCES,))['loss']:.4g} on 8 rows" in repr(profile)
