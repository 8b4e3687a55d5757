"""Random edits of random graphs, with stock Keras as the judge. REGRAFT_SEEDS sets how many graphs."""

import json
import os
import random
import re

import keras
import numpy as np
import pytest
from keras import layers, ops
from models import array, keras_config, same, values
from page import layers_on_screen
from zoo import IMAGE, SEQUENCE, difference, inputs_for, outputs, says_changed, scrambled

from regraft import EditError, Editor

WIDTHS = (2, 4, 6, 8)


def linear(pick, rank, width=None):
    width, activation = width or pick(WIDTHS), pick([None, "relu", "relu", "tanh"])
    kinds = [lambda: layers.Dense(width, activation)]
    if rank == 3:
        kinds += [
            lambda: layers.Conv1D(width, pick([1, 3]), padding="same", activation=activation),
            lambda: layers.GRU(width, return_sequences=True),
        ]
    if rank == 4:
        kinds = [
            lambda kind=kind: kind(width, pick([1, 2, 3]), padding="same", activation=activation)
            for kind in (layers.Conv2D, layers.Conv2D, layers.SeparableConv2D, layers.Conv2DTranspose)
        ]
    return pick(kinds)()


def any_layer(pick, rank):
    kinds = [layers.BatchNormalization, layers.LayerNormalization, layers.ReLU, lambda: layers.Dropout(0.1)]
    if rank == 4:
        kinds += [lambda: layers.DepthwiseConv2D(3, padding="same"), layers.Flatten]
    return pick(kinds)() if pick([0, 1]) else linear(pick, rank)


def grown(pick, x, earlier):
    """One more piece of a graph."""
    rank, width = len(x.shape), x.shape[-1]
    beside = pick([each for each in earlier if each.shape[:-1] == x.shape[:-1]])
    shared = linear(pick, rank, width)
    inner = [keras.Input(x.shape[1:]), linear(pick, rank), any_layer(pick, rank)]
    return pick(
        [
            lambda: linear(pick, rank)(x),
            lambda: any_layer(pick, rank)(x),
            lambda: layers.Add()([x, linear(pick, rank, width)(linear(pick, rank)(beside))]),
            lambda: layers.Concatenate()([linear(pick, rank)(x), beside]),
            lambda: x * ops.sigmoid(linear(pick, rank, width)(beside)),
            lambda: shared(shared(x)),
            lambda: keras.Sequential(inner)(x),
        ]
    )()


def random_model(pick):
    tensors = [keras.Input(pick([(5,), SEQUENCE, (4, 4, IMAGE[-1])]))]
    for _ in range(pick([2, 3, 4, 5])):
        tensors.append(grown(pick, tensors[-1], tensors))
    heads = [layers.Dense(3)(layers.Flatten()(each)) for each in [tensors[-1], *pick([[], [], [pick(tensors[1:])]])]]
    return scrambled(keras.Model(tensors[0], heads if len(heads) > 1 else heads[0]))


def random_edit(editor, pick, step):
    name, other = pick(editor.layers), pick(editor.layers)
    rank = len(shapes_in(editor)[name][0])
    sized = [(path, key) for path, layer in walk(editor.model) for key in ("units", "filters") if hasattr(layer, key)]
    path, key = pick(sized or [(name, "units")])
    return pick(
        [
            *[lambda: editor.update(path, **{key: pick(WIDTHS)})] * 4,
            *[lambda: editor.remove(name)] * 2,
            lambda: editor.remove(name, other),
            lambda: editor.update(path, kernel_size=pick([1, 3, 4, 5])),
            lambda: editor.insert(any_layer(pick, rank), after=name),
            lambda: editor.insert(any_layer(pick, rank), before=name),
            lambda: editor.insert(any_layer(pick, rank), inputs=name),
            lambda: editor.insert(pick([layers.Concatenate, layers.Add])(), after=name, inputs=[other, name]),
            lambda: editor.replace(name, any_layer(pick, rank)),
            lambda: editor.connect(name, other),
            lambda: editor.set_outputs([name, editor.layers[-1]]),
            lambda: editor.rename(name, f"renamed_{step}"),
            lambda: editor.freeze(name),
            lambda: editor.reset(name),
        ]
    )()


def walk(model, prefix=""):
    for layer in model._layers if isinstance(model, keras.Sequential) else model.operations:
        yield prefix + layer.name, layer
        if isinstance(layer, keras.Model):
            yield from walk(layer, f"{prefix}{layer.name}/")


def shapes_in(editor):
    """What the editor has worked out with no model, and shows in the graph."""
    return {path: list(map(tuple, layer["shapes"])) for path, layer in layers_on_screen(editor).items()}


def weights_in(model):
    layers = [(path, layer) for path, layer in walk(model) if not isinstance(layer, keras.Model)]
    return {
        f"{path}/{weight.name}": array(weight) for path, layer in layers for weight in getattr(layer, "weights", ())
    }


def plain(path):
    return path.replace("/gru_cell/", "/")


def without_defaults(config):
    """Keras 3.13 writes these into a call that was not given them."""
    return re.sub(r'"(training": false|mask": (null|\[(null|, )*]))(, )?', "", json.dumps(config, sort_keys=True))


@pytest.mark.parametrize("seed", range(int(os.environ.get("REGRAFT_SEEDS", 10))))
def test_random_edits_agree_with_keras_and_undo_exactly(seed):
    keras.backend.clear_session(free_memory=False)  # So that names, which are picked from, depend on the seed alone.
    pick = random.Random(seed).choice
    model = random_model(pick)
    x = inputs_for(model, 48)
    editor = Editor(model, pick([x, x, x, None]), repair=pick([True, True, True, False]), seed=seed)
    start, made = editor.config, 0
    for step in range(6):
        before, config, weights, given = editor.model, editor.config, weights_in(editor.model), outputs(editor.model, x)
        try:
            report = random_edit(editor, pick, step)
        except EditError:
            assert editor.model is before and editor.config == config
            continue
        finally:
            assert same(list(weights_in(before).values()), list(weights.values()))
        made += 1
        assert without_defaults(editor.config) == without_defaults(keras_config(editor.model))
        stock = keras.models.model_from_json(json.dumps(editor.config))
        stock_shapes = {
            path: [each.shape for each in keras.tree.flatten(it._inbound_nodes[-1].outputs)] for path, it in walk(stock)
        }
        assert shapes_in(editor) == stock_shapes
        stock.set_weights(editor.model.get_weights())
        now = outputs(editor.model, x)
        assert same([outputs(stock, x)], [now]) and np.isfinite(now).all()

        present, title = weights_in(editor.model), repr(report)
        assert sorted(map(plain, report.kept + report.resized + report.refitted + report.new)) == sorted(present)
        assert not set(map(plain, report.dropped)) & set(present) and report.params_after == stock.count_params()
        if title.startswith("Rename"):
            assert same(values(editor.model), values(before))
        else:
            assert same(*([each[plain(path)] for path in report.kept] for each in (present, weights)))
        assert "could not be run" not in title
        if editor.repair and not says_changed(report) and now.shape == given.shape:
            assert difference(now, given) < 1e-4, title
    for _ in range(made):
        editor.undo()
    assert editor.config == start
    assert same(values(editor.model), values(model))
