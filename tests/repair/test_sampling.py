"""Which rows a repair sees, and that seeing them uses nothing up."""

import tracemalloc

import keras
import numpy as np
import pytest
from models import mlp, same, values

from regraft import Editor


class Counted(keras.utils.PyDataset):
    def __init__(self, data, batches):
        super().__init__()
        self.data, self.batches, self.reads = data, batches, 0

    def __len__(self):
        return self.batches

    def __getitem__(self, index):
        self.reads += 1
        return tuple(part[index % 4 * 32 :][:32] for part in self.data)


def test_rows_that_are_held_out_do_not_reach_a_repair(few):
    def repaired(scale):
        x = few[0].copy()
        x[96:] *= scale
        editor = Editor(mlp(), (x, few[1]), (few[0] * scale, few[1]), seed=0)
        editor.fit(validation_split=0.25, verbose=0)
        assert "on 96 rows" in " ".join(editor.update("hidden_2", units=5).notes)
        return values(editor.model)

    assert same(repaired(1), repaired(-7))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_one_shot_iterator_is_left_whole_for_training(wrapped, few):
    batches = (tuple(part[start : start + 16] for part in few) for start in range(0, 128, 16))
    if wrapped:
        tf = pytest.importorskip("tensorflow")
        signature = tf.TensorSpec((None, 64)), tf.TensorSpec((None,), "int64")
        editor = Editor(mlp(), tf.data.Dataset.from_generator(lambda: batches, output_signature=signature))
    else:
        editor = Editor(mlp(), batches)
    editor.preview.remove("hidden_2")
    assert "on 16 rows" in " ".join(editor.update("hidden_2", units=5).notes)
    seen = []
    editor.fit(
        verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(1))]
    )
    assert len(seen) == 8
    assert "on 128 rows" in " ".join(editor.remove("hidden_2").notes)


def test_a_repair_reads_a_bounded_part_of_a_large_data_set(few):
    data = Counted(few, 10**6)
    assert Editor(mlp(), data).remove("hidden_2").refitted
    assert data.reads <= 70


def test_a_repair_does_not_copy_a_large_array(few):
    editor = Editor(mlp(), (np.tile(few[0], (4000, 1)), np.tile(few[1], 4000)))
    tracemalloc.start()
    try:
        assert editor.update("hidden_1", units=5).refitted
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < editor.data[0].nbytes / 10


def test_a_repair_samples_all_of_data_that_is_sorted_by_class(digits):
    x, y = (np.repeat(part[np.argsort(digits[0][1], kind="stable")], 20, axis=0) for part in digits[0])
    editor = Editor(mlp(32), digits[0], digits[1], seed=0)
    editor.fit(epochs=10, verbose=0)
    before, editor.data = editor.evaluate()["accuracy"], (x, y)
    editor.remove("hidden_2")
    assert editor.evaluate()["accuracy"] > before - 0.05


def test_a_repair_samples_a_tf_data_set(few):
    tf = pytest.importorskip("tensorflow")
    editor = Editor(mlp(), tf.data.Dataset.from_tensor_slices(few).shuffle(128, seed=0).batch(32))
    assert "on 128 rows" in " ".join(editor.remove("hidden_2").notes)
