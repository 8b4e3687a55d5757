"""If a later Keras moves the private parts that regraft uses, all still works, with one warning."""

import ast
import json
import re
from pathlib import Path

import apart
import keras
import numpy as np
import pytest
import zoo
from models import cnn, mlp, values
from numpy.testing import assert_allclose
from processes import tour

import regraft
from regraft.keras_bridge import optimizers, privates, shells, stock, variables, verdict
from regraft.keras_bridge.optimizer_parts import state_of
from regraft.keras_bridge.privates import ATTRIBUTES, IMPORTED, Use
from regraft.keras_bridge.storage import stored_paths

SOURCE = Path(regraft.__file__).parent
USES = {name: use for use in Use for names in IMPORTED[use].values() for name in names}
USES |= {name: use for use in reversed(Use) for names in ATTRIBUTES[use].values() for name in names.split()}
MODULES = {path: use for use in Use for path in IMPORTED[use]}

# A word that everything has, and two of TensorFlow's that no rewriting of Python can rename.
FIXED = {"config", "_shape_tuple", "__internal__"}
OF_TENSORFLOW = {
    *("_track_trackable", "_maybe_initialize_trackable", "_self_update_uid", "_call_flat", "clear_kernel_cache"),
    *(*ATTRIBUTES[Use.SHORT_CUTS]["list on tensorflow"].split(), "_distribution_strategy_stack"),
    "_variable_creator_stack",
}
MOVABLE = [*MODULES, *sorted(USES.keys() - FIXED)]


def moving(names):
    words = [name for name in names if name not in MODULES]
    modules = [name for name in names if name in MODULES]
    return json.dumps({"modules": modules, "keras": words, "tensorflow": sorted(OF_TENSORFLOW.intersection(words))})


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return tour.found_in(tmp_path_factory.mktemp("tour"))


def warning_on_tour(names, expected, folder):
    apart.outputs_of([apart.start("tour.py", folder, REGRAFT_MOVED=moving(names))])
    with np.load(folder / "found.npz") as found:
        assert list(found) == list(expected)
        for name, value in expected.items():
            assert_allclose(found[name], value, atol=2e-4, rtol=1e-3, err_msg=name)
    [warning] = (folder / "warnings.txt").read_text(encoding="utf-8").splitlines()
    return warning


def test_with_all_of_them_moved_the_values_are_the_same_and_there_is_one_warning(expected, tmp_path):
    warning = warning_on_tour(MOVABLE, expected, tmp_path)
    assert all(use.value in warning for use in Use if use is not Use.TENSORFLOW)


@pytest.mark.thorough
@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="some of the names are TensorFlow's alone")
@pytest.mark.parametrize("name", [name for name in MOVABLE if name != "_track_variables"])
def test_with_one_of_them_moved(name, expected, tmp_path):
    if name == "remat_scope_stack" and not hasattr(keras, "RematScope"):
        pytest.skip("this Keras has no RematScope")
    warning = warning_on_tour([name], expected, tmp_path)
    assert (USES | MODULES)[name].value in warning


def test_the_installed_releases_have_moved_none():
    assert all(map(verdict.trusts, Use))


@pytest.mark.parametrize(
    ("module", "name", "use"), [(shells, "_map_graph", Use.SHORT_CUTS), (optimizers, "alias", Use.SHARING)]
)
def test_a_part_that_has_its_name_and_does_something_else_is_found_out(module, name, use, monkeypatch):
    monkeypatch.setattr(module, name, lambda *arguments: None)
    monkeypatch.setattr(verdict, "_distrusted", None)
    model, x = mlp(), np.ones((2, 64), "float32")
    with pytest.warns(RuntimeWarning, match=re.escape(use.value)) as caught:
        editor = regraft.Editor(model)
        editor.update("hidden_1", units=20)
        assert_allclose(zoo.outputs(editor.model, x), zoo.outputs(model, x), atol=1e-6)
    assert len([each for each in caught if each.category is RuntimeWarning]) == 1
    assert verdict.shares() == (use is not Use.SHARING)


def both_ways(look, monkeypatch):
    first = look()
    monkeypatch.setattr(verdict, "_distrusted", frozenset(Use))
    return first, look()


@pytest.mark.parametrize("make", [cnn, zoo.transformer, lambda: zoo.chain(zoo.SEQUENCE, zoo.encoder_decoder)])
def test_parts_have_the_same_paths_and_flags_by_the_public_api(make, monkeypatch):
    model = make()
    model.layers[2].trainable = False

    def look():
        ids = [{path: id(part) for path, part in variables.parts_of(layer).items()} for layer in model.layers]
        return ids, [(variables.trainable_flags(layer), stored_paths(layer)) for layer in model.layers]

    private, public = both_ways(look, monkeypatch)
    assert private == public


@pytest.mark.parametrize("name", [name for name, each in vars(keras.optimizers).items() if isinstance(each, type)])
def test_slots_have_the_same_keys_by_the_public_api(name, monkeypatch):
    if name in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer", "OptimizerMap"):
        inner = keras.optimizers.RMSprop(momentum=0.1, centered=True, use_ema=True)
        optimizer = keras.optimizers.LossScaleOptimizer(inner)
    else:
        settings = {"Adam": {"amsgrad": True, "gradient_accumulation_steps": 2}, "SGD": {"momentum": 0.1}}
        optimizer = getattr(keras.optimizers, name)(**settings.get(name, {}))
    optimizer.build(zoo.chain((2,)).weights)
    private, public = both_ways(lambda: [(id(a), key, id(b)) for a, key, b in state_of(optimizer)], monkeypatch)
    assert private == public != []


def test_the_same_classes_and_functions_are_allowed_by_the_public_api(monkeypatch):
    homes = keras.layers, keras.ops, keras.activations, keras.losses, keras.saving, keras.utils, keras.models
    things = [each for home in homes for each in vars(home).values() if callable(each)]
    private, public = both_ways(lambda: [each for each in things if stock.is_model_part(each)], monkeypatch)
    assert private == public and keras.layers.Dense in public and keras.layers.TFSMLayer not in public
    for each in public:
        assert stock.find_stock(*stock.public_name(each), function=not isinstance(each, type)) is each


def test_weights_that_only_private_parts_can_tie_are_refused(monkeypatch):
    dense = keras.layers.Dense(5)
    model = zoo.chain(zoo.SEQUENCE, keras.layers.TimeDistributed(dense), keras.layers.TimeDistributed(dense))
    assert len(values(regraft.Editor(model).model)) == 4
    monkeypatch.setattr(verdict, "_distrusted", frozenset(Use))
    with pytest.raises(regraft.EditError, match="is shared with another layer"):
        regraft.Editor(model).predict(zoo.inputs_for(model))


# Keras writes these into the files that it saves, so it cannot move them without breaking those.
IN_FILES = ("keras.src.ops.", "keras.src.models.functional", "keras.src.legacy.", "keras.src.activations")
IN_FILES += ("keras.src.backend.torch.optimizers.",)
# Private to Python and the widget libraries, or ends and starts of names.
NOT_OF_KERAS = {
    "_replace",
    "_asdict",
    "_fields",
    "_handle_msg",
    "_instances",
    "_reply_subshell_for",
    "_trait_notifiers",
}
NOT_OF_KERAS |= {
    "_regraft_aliased",
    "_regraft_can_train",
    "_self_",
    "_function",
    "_step",
    "_crossentropy",
    "_DictWrapper",
}


def unlisted_in(text, in_bridge, own):
    """In the bridge, any private name that is not listed. Outside it, any that the package does not define."""
    tree, listed = ast.parse(text), {*USES, *privates.OPTIONAL} if in_bridge else set()
    allowed = (
        listed
        | NOT_OF_KERAS
        | (own - USES.keys() if not in_bridge else {"_random", "_values", "_attributes", "_steps"})
    )
    for node in ast.walk(tree):
        names = []
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.keyword) and node.arg:
            names = [node.arg]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            names = [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".strip(".") for each in node.names]
            yield from (path for path in paths if re.match(r"keras\.src|tensorflow\.python", path))
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] if in_bridge else []
            is_known = node.value.startswith(IN_FILES) or (
                in_bridge and node.value in (*MODULES, privates.EAGER_CONTEXT)
            )
            if re.match(r"keras\.src|tensorflow\.python", node.value) and not is_known:
                yield node.value
        yield from (name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name) and name not in allowed)


def test_the_list_has_every_private_name_that_the_source_uses():
    texts = {path: path.read_text(encoding="utf-8") for path in SOURCE.rglob("*.py")}
    defined = r"(?:self\.|def |class |^ +|\")(_\w+)\b(?:\(|:|,| =|\")"
    own = {name for text in texts.values() for name in re.findall(defined, text, re.MULTILINE)}
    found = {path: set(unlisted_in(text, path.parent.name == "keras_bridge", own)) for path, text in texts.items()}
    assert {name: each for name, each in found.items() if each} == {}


@pytest.mark.parametrize(
    ("line", "in_bridge"),
    [
        ("layer._lock_state()", True),
        ('vars(layer)["_losses"]', True),
        ("from keras.src.utils import naming", True),
        ("variable._value", False),
        ('getattr(model, "_is_layer")', False),
    ],
)
def test_a_new_private_name_is_noticed(line, in_bridge):
    assert list(unlisted_in(line, in_bridge, {"_value"}))
