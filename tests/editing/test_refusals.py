import pytest
from keras import layers
from models import cnn, residual, same, values

from regraft import EditError, Editor


def assign(change):
    def act(editor):
        config = editor.config
        change(config["config"])
        editor.config = config

    return act


def in_a_batch(editor):
    with editor.batch():
        editor.remove("norm")
        editor.update("conv", kernel_size=99)


def cycle(config):
    config["layers"][1]["inbound_nodes"][0]["args"][0]["config"]["keras_history"][0] = "b"


ON_A_CHAIN = {
    'no layer "cnov". Did you mean "conv"': lambda editor: editor.remove("cnov"),
    'Cannot remove "norm", "nothing"': lambda editor: editor.remove("norm", "nothing"),
    "name at least one": lambda editor: editor.remove(),
    "this is a list": lambda editor: editor.remove(["norm"]),
    "this is a dict": lambda editor: editor.freeze({}),
    'already a layer "conv"': lambda editor: editor.insert(layers.ReLU(name="conv"), after="norm"),
    'already a layer "out"': lambda editor: editor.rename("conv", "out"),
    "cannot be a layer's name": lambda editor: editor.rename("conv", "my conv"),
    '"out".*-3': lambda editor: editor.update("out", units=-3),
    'no setting "filter". Did you mean "filters"': lambda editor: editor.update("conv", filter=3),
    'no setting "size"': lambda editor: editor.update("pixels", size=3),
    '"conv".*nope': lambda editor: editor.update("conv", activation="nope"),
    'cannot make its "bias"': lambda editor: editor.update("out", bias_initializer="orthogonal"),
    "cannot be written": lambda editor: editor.update("out", units=object()),
    "GiB is free": lambda editor: editor.update("conv", filters=10**12),
    r"\(Conv2D\) cannot take input of shape \(None, 144\)": lambda editor: editor.insert(
        layers.Conv2D(2, 3), after="flatten"
    ),
    '"pixels" is an input': lambda editor: editor.remove("pixels"),
    "no layer would be left": lambda editor: editor.remove(*editor.layers[1:]),
    "nothing comes before": lambda editor: editor.insert(layers.ReLU(), before="pixels"),
    '"conv" does not feed "out"': lambda editor: editor.insert(layers.ReLU(), after="conv", before="out"),
    "this is the class Dense": lambda editor: editor.insert(layers.Dense),
    "only another input": lambda editor: editor.replace("pixels", layers.ReLU()),
    r'remove "flatten": "out" \(Dense\) would give shape \(None, 6, 6, 10\).*need \(None, 10\)': lambda editor: (
        editor.remove("flatten")
    ),
    r'"conv" \(Conv2D\) cannot take': in_a_batch,
    "not JSON": lambda editor: setattr(editor, "config", "{"),
    "a config is a dict": lambda editor: setattr(editor, "config", None),
    'list of "layers"': assign(lambda config: config.pop("layers")),
    "must start with an input": assign(lambda config: config["layers"].pop(0)),
    'entry 7 of "layers"': assign(lambda config: config["layers"].append(5)),
    'already a layer "norm"': assign(lambda config: config["layers"].append(config["layers"][3])),
    'no layer type "Dence". Did you mean "Dense"': assign(
        lambda config: config["layers"][-1].update(class_name="Dence")
    ),
}
ON_BRANCHES = {
    r'"add" \(Add\) cannot take input of shape \(None, 16\) and \(None, 5\)': lambda editor: editor.insert(
        layers.Dense(5), after="b"
    ),
    "several inputs": lambda editor: editor.insert(layers.ReLU(), before="add"),
    "cycle": assign(cycle),
    '"a" has no input': assign(lambda config: config["layers"][2].update(inbound_nodes=[])),
    'uses a layer "ou"': assign(lambda config: config.update(output_layers=["ou", 0, 0])),
    'output 3 of "out"': assign(lambda config: config.update(output_layers=["out", 0, 3])),
    '"input_layers" must be': assign(lambda config: config.update(input_layers=7)),
    '"pixels" is gone': assign(lambda config: config["layers"].pop(0)),
}


@pytest.mark.parametrize("message", [*ON_A_CHAIN, *ON_BRANCHES])
def test_a_refused_edit_names_its_cause_and_changes_nothing(message, few):
    editor = Editor(cnn() if message in ON_A_CHAIN else residual(), few)
    editor.reset("out")
    editor.freeze("out")
    editor.undo()
    config, model, report, memory = editor.config, editor.model, editor.last_report, editor.memory()
    weights, fired = values(model), []
    editor.observe(fired.append)

    with pytest.raises(EditError, match=message):
        (ON_A_CHAIN | ON_BRANCHES)[message](editor)

    assert (editor.config, editor.memory(), fired) == (config, memory, [])
    assert editor.model is model and editor.last_report is report
    assert same(values(model), weights)
    assert str(editor.redo()).startswith('Redo freeze "out"')
    editor.undo()
    assert str(editor.undo()).startswith('Undo reset "out"')
    with pytest.raises(EditError, match="nothing to undo"):
        editor.undo()
