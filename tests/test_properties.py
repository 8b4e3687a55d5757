"""Random edits and damaged configs, with stock Keras as the judge."""

import contextlib
import json
import re

import keras
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from models import cnn, keras_config, mlp, nested, residual, same, values

from regraft import EditError, Editor

LAYERS = [
    lambda: layers.Dense(16),
    lambda: layers.Dense(3),
    lambda: layers.Dropout(0.1),
    layers.BatchNormalization,
    layers.Flatten,
]
QUICK = settings(derandomize=True, database=None, deadline=None)
JUNK = [None, True, -1, 2.5, "", "stem", "<b>", [], {}, [[]], ["stem", 0, 0], {"class_name": "Dense", "config": None}]


def without_defaults(config):
    """Older Keras writes these into a call that was not given them."""
    return re.sub(r'"(training": false|mask": (null|\[(null|, )*]))(, )?', "", json.dumps(config, sort_keys=True))


def random_edit(editor, pick, step):
    name, other = pick(editor.layers), pick(editor.layers)
    return pick(
        [
            lambda: editor.remove(name),
            lambda: editor.insert(pick(LAYERS)(), after=name),
            lambda: editor.insert(pick(LAYERS)(), before=name),
            lambda: editor.insert(layers.Concatenate(), after=name, inputs=[other, name]),
            lambda: editor.replace(name, pick(LAYERS)()),
            lambda: editor.update(name, units=pick([3, 16])),
            lambda: editor.rename(name, f"renamed_{step}"),
            lambda: editor.freeze(name),
            lambda: editor.reset(name),
        ]
    )()


@settings(QUICK, max_examples=30)
@given(st.data())
def test_random_edits_agree_with_keras_and_undo_exactly(data):
    def pick(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    editor = Editor(pick([mlp, cnn, residual, nested])())
    x = keras.random.normal((3, 64), seed=0)
    start, weights, made = editor.config, values(editor.model), 0
    for step in range(6):
        before, config = editor.model, editor.config
        try:
            report = random_edit(editor, pick, step)
        except EditError:
            assert editor.model is before and editor.config == config
            continue
        made += 1
        assert without_defaults(editor.config) == without_defaults(keras_config(editor.model))
        stock = keras.models.model_from_json(json.dumps(editor.config))
        stock.set_weights(editor.model.get_weights())
        assert same([keras.ops.convert_to_numpy(stock(x))], [keras.ops.convert_to_numpy(editor.model(x))])
        paths = report.kept + report.new + report.resized + report.dropped
        assert len(paths) == len(set(paths))
        assert len(report.kept) == len(
            {id(each) for each in before.weights} & {id(each) for each in editor.model.weights}
        )
        assert (len(report.kept + report.new + report.resized), report.params_after) == (
            len(stock.weights),
            stock.count_params(),
        )
    for _ in range(made):
        editor.undo()
    assert editor.config == start
    assert same(values(editor.model), weights)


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
