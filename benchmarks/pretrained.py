"""Pretrained KerasHub models: the time to open one and drop a block, peak memory, and what an edit does to quality.

    python benchmarks/pretrained.py [speed] [memory] [distilgpt2] [distilbert] [heads] [resnet]

It needs regraft[hub], downloads three models, and reads Debian's `fortunes` and scikit-learn's two photographs. Each
part runs in a process of its own. The exit status is the number of parts that miss a target.
"""

import math
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras_hub import models
from timing import MIB, Targets, peak_growth, resident, seconds, show_medians

from regraft import Editor

DISTILGPT2 = "hf://distilbert/distilgpt2"
DISTILBERT = "hf://distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "hf://timm/resnet18.a1_in1k"
FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("literature", "people", "science", "wisdom", "work")
WINDOW, SEEN_WINDOWS, HELD_OUT_WINDOWS, GONE, ROUNDS = 128, 80, 16, 2, 3
SEEN_TEXTS, HELD_OUT_TEXTS = 512, 512


def fortunes() -> list[str]:
    texts = (text for topic in TOPICS for text in (FORTUNES / topic).read_text("utf-8").split("\n%\n"))
    found = [" ".join(text.split()) for text in texts if text.strip()]
    random.Random(0).shuffle(found)
    return found


def windows(task: Any) -> tuple[Any, Any]:
    """Running text as inputs and next tokens: some to refit on, and others to score. The task then takes tokens."""
    tokens = keras.ops.convert_to_numpy(task.preprocessor.tokenizer("\n".join(fortunes()[:1000])))
    rows = tokens[: (SEEN_WINDOWS + HELD_OUT_WINDOWS) * (WINDOW + 1)].reshape(-1, WINDOW + 1).astype("int32")
    task.preprocessor = None
    parts = rows[:SEEN_WINDOWS], rows[SEEN_WINDOWS:]
    return tuple(({"token_ids": x[:, :-1], "padding_mask": np.ones_like(x[:, 1:])}, x[:, 1:]) for x in parts)


def outputs_of(model: Any, x: Any, rows: slice) -> Any:
    return keras.ops.convert_to_numpy(model(keras.tree.map_structure(lambda each: each[rows], x)))


def perplexity(model: Any, data: Any) -> float:
    x, y = data
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return math.exp(np.mean([loss(y[at : at + 1], outputs_of(model, x, slice(at, at + 1))) for at in range(len(y))]))


def blocks_of(editor: Editor) -> list[str]:
    return [path for path in editor.layers if path.rpartition("/")[2].startswith("transformer_layer_")]


def halve(editor: Editor, blocks: list[str], **others: int) -> Any:
    return editor.update(blocks, intermediate_dim=1536, **others)


def stock_rebuild(task: Any) -> Any:
    """A new model with a block less, and the other weights copied into it."""
    old = task.backbone
    new = type(old).from_config(old.get_config() | {"num_layers": old.num_layers - 1})
    kept = [layer for layer in old.layers if layer.weights and layer is not old.transformer_layers[GONE]]
    for source, target in zip(kept, (layer for layer in new.layers if layer.weights), strict=True):
        target.set_weights(source.get_weights())
    return type(task)(new, task.preprocessor)


def speed(targets: Targets) -> None:
    models.GPT2CausalLM.from_preset(DISTILGPT2)  # So that neither the download nor a first use is timed.
    start = time.perf_counter()
    task = models.GPT2CausalLM.from_preset(DISTILGPT2)
    loading, start = time.perf_counter() - start, time.perf_counter()
    editor = Editor(task, copy=False)
    _ = editor.widget
    opening = time.perf_counter() - start
    print(f"distilgpt2 loads in {loading:.2f} s, and opens with its graph in {opening:.2f} s")
    targets.at_most("opening over loading", opening / loading, 1)
    block, times = blocks_of(editor)[GONE], {"stock rebuild": [], "regraft": []}
    editor.repair = False
    for _ in range(ROUNDS):
        times["stock rebuild"].append(seconds(lambda: stock_rebuild(task)))
        times["regraft"].append(seconds(lambda: (editor.remove(block), editor.model)))
        editor.undo()
    medians = show_medians("Dropping a block, until the model is built", times)
    targets.at_least("times faster", medians["stock rebuild"] / medians["regraft"], 10)
    editor = Editor(task, windows(task)[0], copy=False)
    print(f"  With a refit on {SEEN_WINDOWS * WINDOW:,} tokens: {seconds(lambda: editor.remove(block)):.1f} s")


def memory(targets: Targets) -> None:
    """On raw text, which the preprocessor pads to 1,024 tokens. Each row then has 196 MiB of logits."""
    task = models.GPT2CausalLM.from_preset(DISTILGPT2)
    editor = Editor(task, fortunes()[:8], copy=False)
    block = blocks_of(editor)[GONE]
    edits: dict[str, Callable[[], Any]] = {
        "dropping a block": lambda: editor.remove(block),
        "halving a feed-forward layer": lambda: editor.update(block, intermediate_dim=1536),
        "halving all six": lambda: halve(editor, blocks_of(editor)),
        "halving a block's heads": lambda: editor.update(block, num_heads=6),
        "a preview of dropping a block": lambda: editor.preview.remove(block),
    }
    print("Peak memory beyond the open model, with the refit and whatever earlier edits have left")
    opened = resident()
    for name, edit in edits.items():
        reports: list[Any] = []
        growth = resident() - opened + peak_growth(lambda: reports.append(edit()))  # noqa: B023
        print(f"  {name} refits {len(reports[0].refitted)} weights")
        targets.at_most(f"GiB for {name}", growth / MIB / 1024, 1)
        if not name.startswith("a preview"):
            editor.undo()


def compared(editor: Editor, edits: dict[str, Callable[[], Any]], score: Callable[[Any], float]) -> dict[str, float]:
    """Gives the scores with repair on."""
    found = {"none": score(editor.model)}
    print(f"  {'edit':42}{'repair off':>12}{'repair on':>12}{'parameters':>14}\n  {'none':42}{found['none']:>12,.1f}")
    for name, edit in edits.items():
        scores = []
        for editor.repair in (False, True):
            report = edit()
            scores.append(score(editor.model))
            editor.undo()
        found[name], change = scores[1], report.params_after - report.params_before
        print(f"  {name:42}{scores[0]:>12,.1f}{scores[1]:>12,.1f}{change:>+14,}", flush=True)
    return found


def distilgpt2(targets: Targets) -> None:
    task = models.GPT2CausalLM.from_preset(DISTILGPT2)
    seen, held_out = windows(task)
    editor = Editor(task, seen, copy=False)
    blocks = blocks_of(editor)
    edits = {f"remove block {at}": lambda at=at: editor.remove(blocks[at]) for at in (GONE, GONE + 1)}
    print(f"distilgpt2: perplexity on {HELD_OUT_WINDOWS * WINDOW:,} held-out tokens")
    limits = dict.fromkeys(edits, 1.2) | {"halve every feed-forward layer": 1.25}
    edits["halve every feed-forward layer"] = lambda: halve(editor, blocks)
    scores = compared(editor, edits, lambda model: perplexity(model, held_out))
    for name, limit in limits.items():
        targets.at_most(f"{name}, times the perplexity", scores[name] / scores["none"], limit)


def agreement_with(model: Any, x: Any, rows: int) -> Callable[[Any], float]:
    """Scores a model by the percentage of rows on which its class is that of `model`."""

    def classes(model: Any) -> Any:
        return np.concatenate([outputs_of(model, x, slice(at, at + 16)).argmax(-1) for at in range(0, rows, 16)])

    expected = classes(model)
    return lambda edited: 100 * float(np.mean(classes(edited) == expected))


def sentiment() -> tuple[Any, Any, Any]:
    """DistilBERT, rows to refit on and others to score. A refit reads no labels."""
    task = models.DistilBertTextClassifier.from_preset(DISTILBERT, num_classes=2)
    task.preprocessor.sequence_length = 48
    texts = fortunes()
    seen, held_out = map(task.preprocessor, (texts[:SEEN_TEXTS], texts[SEEN_TEXTS : SEEN_TEXTS + HELD_OUT_TEXTS]))
    task.preprocessor = None
    print(f"DistilBERT for SST-2: percent that agree with the unedited model, of {HELD_OUT_TEXTS} held-out texts")
    return task, (keras.tree.map_structure(keras.ops.convert_to_numpy, seen), np.zeros(SEEN_TEXTS, "int32")), held_out


def distilbert(_: Targets) -> None:
    task, seen, held_out = sentiment()
    editor = Editor(task, seen, copy=False)
    blocks = blocks_of(editor)
    edits = {f"remove block {at}": lambda at=at: editor.remove(blocks[at]) for at in (GONE, GONE + 1)}
    edits["halve every feed-forward layer"] = lambda: halve(editor, blocks)
    compared(editor, edits, agreement_with(task, held_out, HELD_OUT_TEXTS))


class EncoderWithHeadSize(keras.layers.Layer):
    """KerasHub's encoder makes its heads larger as they get fewer. This one computes the same, and can lose heads."""

    def __init__(self, num_heads: int = 12, intermediate_dim: int = 3072, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(num_heads, key_dim=64)
        self.norm_1, self.norm_2 = (keras.layers.LayerNormalization(epsilon=1e-12) for _ in range(2))
        self.up, self.down = keras.layers.Dense(intermediate_dim, "gelu"), keras.layers.Dense(768)

    def call(self, x: Any, padding_mask: Any) -> Any:
        x = self.norm_1(x + self.attention(x, x, attention_mask=padding_mask[:, None, :]))
        return self.norm_2(x + self.down(self.up(x)))


def heads(targets: Targets) -> None:
    """Half of DistilBERT's heads too: with its weights in blocks whose heads keep their size, and in KerasHub's."""
    task, seen, held_out = sentiment()
    backbone, score = task.backbone, agreement_with(task, held_out, HELD_OUT_TEXTS)
    x = backbone.embeddings_layer_norm(backbone.embeddings(task.input["token_ids"]))
    for old in backbone.transformer_layers:
        x = (new := EncoderWithHeadSize(name=old.name))(x, padding_mask=task.input["padding_mask"])
        new.set_weights(old.get_weights())
    sized = keras.Model(task.input, task.output_dense(task.pooled_dense(x[:, 0])))
    for name, model in {"half of both, with heads of 64": sized, "half of both, with heads of 128": task}.items():
        editor = Editor(model, seen, copy=False)
        edit = partial(halve, editor, blocks_of(editor), num_heads=6)
        targets.at_least(f"{name}, percent", compared(editor, {name: edit}, score)[name], 95)


def crops(count: int, seed: int) -> Any:
    from sklearn.datasets import load_sample_images

    photos, generator = load_sample_images().images, np.random.default_rng(seed)
    corners = generator.integers(0, (427 - 224, 640 - 224), (count, 2))
    return np.stack([photos[at % 2][top : top + 224, left : left + 224] for at, (top, left) in enumerate(corners)])


def resnet(_: Targets) -> None:
    task = models.ImageClassifier.from_preset(RESNET)
    editor = Editor(task, (crops(128, 0), np.zeros(128, "int32")), copy=False)

    def remove(block: str) -> Any:
        return editor.remove(*(path for path in editor.layers if f"/{block}_" in path))

    edits = {f"remove {block}": lambda block=block: remove(block) for block in ("stack1_block1", "stack2_block1")}
    print("ResNet-18: percent that agree with the unedited model, of 96 other crops of the same two photographs")
    compared(editor, edits, agreement_with(task, task.preprocessor(crops(96, 1)), 96))


PARTS = {part.__name__: part for part in (speed, memory, distilgpt2, distilbert, heads, resnet)}


def main(names: list[str]) -> int:
    if len(names) != 1:
        return sum(subprocess.run([sys.executable, __file__, name], check=False).returncode for name in names or PARTS)
    PARTS[names[0]](targets := Targets())
    return int(targets.missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
