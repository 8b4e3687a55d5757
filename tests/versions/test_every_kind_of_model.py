"""The script, checkpoints, forks, comparisons and workspaces, on subclassed models and on blocks."""

import runpy

import blocks
import keras
import models_with_parts as with_parts
import numpy as np
import pytest
import subclassed_models as subclassed
from models import array, same, values
from numpy.testing import assert_equal

import regraft
from regraft import Editor, FormatError

OBJECTS = {**subclassed.CUSTOM_OBJECTS, **with_parts.CLASSES}
OBJECTS |= {name: each for name, each in vars(blocks).items() if isinstance(each, type)}
NEED_TENSORFLOW = {*subclassed.NEED_TENSORFLOW, *with_parts.MAKERS} - {*with_parts.PORTABLE}
QUICK = ("OwnLoss", "Penalized", "gan", "distiller")
WIDTHS = {
    "Stack": ("stem", {"units": 10}),
    "SmallResNet": ("first/conv_a", {"filters": 6}),
    "vae": ("decoder/hidden", {"units": 20}),
    "portable_vae": ("encoder/hidden", {"units": 20}),
    "gan": ("generator/hidden", {"units": 20}),
    "distiller": ("student/hidden", {"units": 20}),
    "siamese": ("network/embedding/hidden", {"units": 20}),
    "actor_critic": ("actor/policy", {"kernel_regularizer": "l2"}),
    "blocks": ("block", {"ff_dim": 20}),
}


def with_blocks():
    keras.utils.set_random_seed(0)
    model, x = blocks.around(blocks.TransformerBlock(8, 2, 16), blocks.Encoder(2))
    model.compile("adam", "mse")
    return model, (x[:16], x[:16, :, :3])


def opened(name, few):
    """With steps that are not traced, which would be most of the time."""
    if name in with_parts.MAKERS:
        model, data = with_parts.MAKERS[name](), with_parts.arrays_for(name, few[0][:16], few[1][:16])
    else:
        model, data = with_blocks() if name == "blocks" else subclassed.subclassed(name)
    model.run_eagerly = True
    return Editor(model, data, batch_size=8, seed=0)


def edit(editor, name):
    if name in subclassed.UNWIRED:
        editor.update(editor.layers[1], **{"width": 10} if name != "RawTensorFlow" else {"trainable": True})
        editor.reset(editor.layers[2])
        return
    path, settings = WIDTHS.get(name, ("hidden", {"units": 10}))
    editor.update(path, **settings)
    if name == "blocks":
        editor.freeze("block/att")
        editor.reset("block/norm_1")
        editor.remove("block_2/block_0")


def state(editor):
    return {"layers": editor.layers, "history": editor.history, "weights": values(editor.model)}


def case(name):
    marks = [with_parts.on_tensorflow] * (name in NEED_TENSORFLOW) + [pytest.mark.thorough] * (name not in QUICK)
    return pytest.param(name, marks=[*marks, *[pytest.mark.core] * (name in ("OwnLoss", "distiller"))])


@pytest.mark.parametrize("name", map(case, [*subclassed.WIRED, *subclassed.UNWIRED, *with_parts.MAKERS, "blocks"]))
def test_script_checkpoint_fork_compare_and_workspace(name, few, tmp_path):
    editor = opened(name, few)
    editor.fit(verbose=0)
    editor.checkpoint("before")
    before = state(editor)
    edit(editor, name)
    editor.save(path := tmp_path / "a.regraft")
    loaded, fork, anew = regraft.load(path, editor.data, custom_objects=OBJECTS), editor.fork(), editor.fork(reset=True)
    for each in (editor, loaded, fork):
        each.fit(verbose=0)
    exec(editor.script(), {"editor": (replay := opened(name, few))})
    for each in (loaded, fork, replay):
        assert type(each.model) is type(editor.model)
        assert_equal(state(each), state(editor))
    assert loaded.script() == editor.script()

    drawn = zip(values(anew.model), values(editor.model), editor.model.weights, strict=True)
    assert not any(np.array_equal(new, old) for new, old, weight in drawn if weight.name in ("kernel", "log_scale"))
    comparison = loaded.compare("before")
    assert comparison.epochs == (1, 2) and any(far != 0 for far in comparison.moved.values())
    assert comparison.metrics and not any(editor.compare(fork).moved.values())
    for each in (editor, loaded):
        each.rewind("before")
        assert_equal(state(each), before)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Classifier", "no config that holds its layers"),
        ("distiller", "the code that puts the parts together"),
        pytest.param("blocks", r'"block" \(TransformerBlock\) cannot be made', marks=pytest.mark.thorough),
    ],
)
def test_code_that_would_build_another_model_is_refused(name, says, few, tmp_path):
    with pytest.raises(FormatError, match=says):
        opened(name, few).export(tmp_path / "x.py")
    assert not list(tmp_path.iterdir())


def test_code_builds_an_edited_block_as_it_is(tmp_path):
    model, x = blocks.around(blocks.PreNormBlock(2, 16))
    editor = Editor(model)
    editor.update("block", ff_dim=20)
    editor.export(path := tmp_path / "x.py")
    built = runpy.run_path(str(path))["load_model"]()
    assert same(values(built), values(editor.model))
    assert_equal(array(built(x[:2])), array(editor.model(x[:2])))


@pytest.mark.thorough
def test_the_script_makes_a_duplicate_of_a_block_that_takes_no_name(page_of):
    editor, replay = (Editor(with_blocks()[0], seed=0) for _ in range(2))
    page_of(editor).ask("duplicate", names=["block"])
    exec(editor.script(), {"editor": replay})
    assert "block_copy" in replay.layers and same(values(replay.model), values(editor.model))


@pytest.mark.parametrize("is_nested", [False, True])
def test_the_script_makes_a_duplicate_with_what_its_config_leaves_out(page_of, is_nested):
    class Scaled(keras.layers.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor

    (layer := Scaled(name="scaled")).factor = 3.0
    model, x = keras.Sequential([keras.Input((2,), name="x"), layer], name="inner"), np.ones((1, 2), "float32")
    model = keras.Sequential([keras.Input((2,), name="rows"), model]) if is_nested else model
    editor, replay = Editor(model), Editor(model)
    page_of(editor).ask("duplicate", names=["inner/" * is_nested + "scaled"])
    exec(editor.script(), {"editor": replay})
    assert editor.predict(x).tolist() == replay.predict(x).tolist() == [[9, 9]]


def test_a_copy_of_no_layer_is_refused():
    editor = Editor(with_blocks()[0])
    config = editor.config
    config["config"]["layers"][1]["copy_of"] = "nothing"
    with pytest.raises(regraft.EditError, match='"copy_of" is "nothing", and must name a layer'):
        editor.config = config
