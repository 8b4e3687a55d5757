"""Opens damaged files and uses what opens. `test_fuzzing.py` watches this process.

Its arguments are a folder and cases such as `workspace-12`. A case is made from its name alone, in a folder of that
name, which stays unless it goes well. A line of JSON goes into `log` when a case has been written, and when it ends.
"""

import json
import random
import shutil
import sys
import traceback
import warnings
import zipfile
from functools import cache
from pathlib import Path

import internals
import keras
import mutations
import numpy as np
import psutil
from keras import layers

import regraft
from regraft import EditError, Editor, FormatError

FOLDER, FREE_MEMORY = Path(sys.argv[1]), 2**30
ROWS, MOST_VALUES = 2, 10**5


def chain():
    dense = {"kernel_regularizer": keras.regularizers.L2(0.1), "bias_constraint": keras.constraints.MaxNorm(2)}
    parts = [
        keras.Input((6, 6, 1), name="image"),
        layers.Rescaling(0.5, name="scale"),
        layers.Normalization(name="centre"),
    ]
    parts += [layers.Conv2D(2, 3, activation="relu", name="conv"), layers.BatchNormalization(name="norm")]
    parts += [layers.MaxPooling2D(name="pool"), layers.Flatten(name="flat"), layers.Dropout(0.2, name="drop")]
    return keras.Sequential([*parts, layers.Dense(3, "softmax", name="out", **dense)], name="chain")


def wired():
    words, extra = keras.Input((3,), dtype="int32", name="words"), keras.Input((4,), name="extra")
    steps = layers.Embedding(5, 4, name="embed")(words)
    steps = layers.MultiHeadAttention(1, 2, name="attend")(steps, steps)
    text = layers.Bidirectional(layers.GRU(2, name="gru"), name="both")(layers.LayerNormalization(name="norm")(steps))
    twice = layers.Dense(4, name="twice")
    joined = layers.Concatenate(name="join")([twice(text), twice(extra) * 2])
    outputs = {"kind": layers.Dense(2, name="kind")(joined), "size": layers.Dense(1, name="size")(joined[:, :3])}
    return keras.Model({"words": words, "extra": extra}, outputs, name="wired")


def nested():
    inner = keras.Input((4,), name="in")
    branch = layers.PReLU(name="bend")(layers.Dense(4, name="one")(inner))
    block = keras.Model(inner, layers.Add(name="add")([inner, branch]), name="block")
    head = [keras.Input((4,), name="in"), layers.Reshape((2, 2), name="steps")]
    head += [layers.TimeDistributed(layers.Dense(2, name="step"), name="each"), layers.LSTM(2, name="lstm")]
    x = keras.Input((4,), name="x")
    return keras.Model(x, keras.Sequential(head, name="head")(block(block(x))), name="nested")


def masked():
    words, extra = keras.Input((3,), dtype="int32", name="words"), keras.Input((4,), name="extra")
    steps = layers.Embedding(5, 4, mask_zero=True, name="embed")(words)
    steps = layers.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True, name="lstm")(steps)
    text = layers.Bidirectional(layers.GRU(2, reset_after=False, name="gru"), name="both")(steps)
    twice = layers.Dense(2, name="twice")
    joined = layers.Concatenate(name="join")([twice(text), twice(extra)])
    return keras.Model([words, extra], [joined, layers.LeakyReLU(name="leaky")(joined)], name="masked")


def rows_for(tensors):
    """None if that would be large: the file is not to blame for the data that its shapes call for."""
    shapes = [[size or ROWS for size in each.shape] for each in keras.tree.flatten(tensors)]
    if any(np.prod(shape, dtype=object) > MOST_VALUES for shape in shapes):
        return None
    return keras.tree.pack_sequence_as(tensors, [np.ones(shape, "float32") for shape in shapes])


@cache
def editor_of(make):
    keras.backend.clear_session(free_memory=False)  # So that operations get the same names whatever came before.
    keras.utils.set_random_seed(0)
    return Editor(make(), seed=0)


def data_for(editor):
    model = editor.model
    ends = model.outputs[0] if len(model.outputs) == 1 else model.output
    return rows_for(model.inputs[0] if len(model.inputs) == 1 else model.input), rows_for(ends)


@cache
def workspace_of(make):
    """Trained, and then edited, so that its next step needs no trace. Gives its members, and its predictions."""
    editor, path = editor_of(make).fork(), FOLDER / "sound.regraft"
    editor.data = data_for(editor)
    rate = keras.optimizers.schedules.CosineDecay(0.01, 10)
    optimizer = {chain: keras.optimizers.AdamW(rate), wired: "nadam", nested: keras.optimizers.SGD(momentum=0.9)}[make]
    loss = {"kind": keras.losses.Huber(), "size": "mse"} if make is wired else keras.losses.Huber()
    editor.compile(optimizer, loss, metrics=None if make is wired else [keras.metrics.MeanAbsoluteError()])
    for step in range(2):
        editor.rename(editor.layers[0], f"first_{step}")
        editor.fit(verbose=0) if step == 0 else editor.checkpoint("kept")
    editor.save(path)
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}, outputs_of(editor)


@cache
def site_of(make):
    """A TensorFlow.js model in two shards, with quantised weights and training settings."""
    editor_of(make).export(folder := FOLDER / f"sound-{make.__name__}", "tfjs")
    content = json.loads((folder / "model.json").read_bytes())
    (group,) = content["weightsManifest"]
    stored, first = b"".join((folder / name).read_bytes() for name in group["paths"]), group["weights"][0]
    size = int(np.prod(first["shape"]))
    first["quantization"], group["paths"] = {"dtype": "uint8", "scale": 0.01, "min": -1.0}, ["one.bin", "two.bin"]
    stored = bytes(range(size)) + stored[4 * size :]
    optimizer = {"class_name": "Adam", "config": {"learning_rate": 0.01, "beta1": 0.9, "beta2": 0.99}}
    content["trainingConfig"] = {"loss": "mean_squared_error", "metrics": ["mae"], "optimizer_config": optimizer}
    return {"model.json": json.dumps(content).encode(), "one.bin": stored[:33], "two.bin": stored[33:]}


def outputs_of(editor):
    """Eagerly, which takes no trace. If that fails, `predict` must say why."""
    if (x := data_for(editor)[0]) is None:
        return None
    try:
        return [keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(editor.model(x))]
    except Exception:
        return editor.predict(x)


def use(editor):
    json.dumps(editor.widget.get_state(), allow_nan=False, ensure_ascii=False).encode()
    internals.close_the_widget(editor)
    compile(editor.script(), "script", "exec")
    return outputs_of(editor)


def train(editor):
    """A sound file may hold a model that fails on data. `fit` then gives Keras' error, and `evaluate` must say why."""
    editor.data = data_for(editor)
    try:
        editor.fit(verbose=0)
    except FloatingPointError:
        pass  # A weight or a rate may be any number.
    except Exception:
        editor.evaluate(editor.data)
        raise


def mutated_file(data, draw):
    return (mutations.mutated_bytes if draw.random() < 0.1 else mutations.mutated_json)(data, draw)


def config(make, draw, folder):
    """Each of these yields what it did once the input is written, and then reads it."""
    start = editor_of(make)
    data, done = mutated_file(json.dumps(start.config).encode(), draw)
    (path := folder / "config.json").write_bytes(data)
    way = draw.choice(["file", "text", "dict", "assigned"])
    yield f"{way}: {done}"
    source = path if way == "file" else data.decode("utf-8", "replace")
    if way in ("dict", "assigned"):
        try:
            source = json.loads(source)
        except (ValueError, RecursionError):
            way = "assigned"
    if way != "assigned":
        use(Editor(source))
        return
    before = start.config
    try:
        start.config = source
        outputs_of(start)
    finally:
        if start.config != before:
            start.undo()
        assert start.config == before


def workspace(make, draw, folder):
    members, predictions = workspace_of(make)
    members, name = dict(members), draw.choice(list(members))
    way = draw.choices(["json", "tensor", "members", "zip"], [14, 3, 1, 2])[0]
    if way == "json":
        name = draw.choice(["workspace.json", *["states/0.json"] * 4, "states/1.json"])
        members[name], done = mutated_file(members[name], draw)
    elif way == "tensor":
        name = draw.choice([each for each in members if each.endswith(".npy")])
        members[name], done = mutations.mutated_tensor(members[name], draw)
    elif way == "members":
        other = draw.choice([*members, "../x", "states/9.json", "tensors/"])
        members[other], done = members.pop(name), f"moved to {other}"
    data = mutations.zipped(members, draw.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED]))
    if way == "zip":
        name, (data, done) = "zip", draw.choice([mutations.mutated_bytes, mutations.mutated_directory])(data, draw)
    (path := folder / "work.regraft").write_bytes(data)
    yield f"{name}: {done}"
    if draw.random() < 0.1:
        assert regraft.read_model(path).built
        return
    editor = regraft.load(path)
    outputs = use(editor)
    if way == "zip":  # Checksums let no other weights through.
        np.testing.assert_equal(outputs, predictions)
    editor.save(folder / "again.regraft")
    if name == "states/1.json":
        editor.rewind(editor.checkpoints[0])
        use(editor)
    if all(part is not None for part in data_for(editor)):
        train(editor)


def tfjs(make, draw, folder):
    files, name = dict(site_of(make)), draw.choice([*["model.json"] * 18, "one.bin", "two.bin"])
    files[name], done = (mutated_file if name == "model.json" else mutations.mutated_bytes)(files[name], draw)
    for each, data in files.items():
        (folder / each).write_bytes(data)
    yield f"{name}: {done}"
    use(Editor(draw.choice([folder, folder / "model.json"])))


def run(case, log):
    reader, draw, folder = globals()[case.partition("-")[0]], random.Random(case), FOLDER / case
    folder.mkdir()
    make = draw.choice([chain, nested, masked if reader is tfjs else wired])
    steps = reader(make, draw, folder)
    entry = {"case": case, "change": f"{make.__name__}, {next(steps)}"}
    print(json.dumps(entry), file=log, flush=True)
    try:
        next(steps, None)
        outcome = "opened"
    except (EditError, FormatError) as error:
        outcome, entry["message"] = "refused", str(error)[:2000]
    except Exception:
        outcome = traceback.format_exc()
    print(json.dumps(entry | {"outcome": outcome}), file=log, flush=True)
    if outcome in ("opened", "refused"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    # An edit may take all the memory that is free, so here that is little, on any machine.
    memory = psutil.virtual_memory()._replace(available=FREE_MEMORY, total=FREE_MEMORY)
    psutil.virtual_memory = lambda: memory
    with (FOLDER / "log").open("a", encoding="utf-8") as log:
        for case in sys.argv[2:]:
            run(case, log)
