"""Configs that are damaged at random."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st
from models import mlp, nested, residual

from regraft import EditError, Editor

QUICK = settings(derandomize=True, database=None, deadline=None)
JUNK = [None, True, -1, 2.5, "", "stem", "<b>", [], {}, [[]], ["stem", 0, 0], {"class_name": "Dense", "config": None}]


def spots(part):
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        yield part, key
        if isinstance(value, dict | list):
            yield from spots(value)


EDITORS = [Editor(make()) for make in (mlp, residual, nested)]


@settings(QUICK, max_examples=400)
@given(st.sampled_from(EDITORS), st.randoms(use_true_random=False))
def test_a_damaged_config_is_refused_or_gives_a_model_that_builds(editor, random):
    start, config = editor.config, editor.config
    holder, key = random.choice(list(spots(config)))
    if random.random() < 0.2:
        del holder[key]
    else:
        holder[key] = random.choice(JUNK)
    with contextlib.suppress(EditError):
        editor.config = config
    if editor.config != start:
        assert editor.model.built
        editor.undo()
    assert editor.config == start
