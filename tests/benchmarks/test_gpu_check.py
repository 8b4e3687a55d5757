"""The GPU check passes, and fails when the editor is made to misbehave."""

import sys

import gpu_check
import keras
import probes
import pytest

from regraft import Editor

SMALL = ["--width", "128", "--rounds", "0"]


def test_it_passes_and_names_the_device(capsys):
    assert gpu_check.main(SMALL) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Device: ")
    assert (printed.count("  ok  "), printed.count("  caught  ")) == ((5, 6) if probes.gpu_kernels() else (4, 4))


@pytest.fixture
def without_kernels(monkeypatch):
    monkeypatch.setattr(probes, "gpu_kernels", dict)


def test_it_times_each_edit(without_kernels, capsys):
    assert gpu_check.main(["--width", "128", "--rounds", "1"]) == 0
    table = capsys.readouterr().out.partition("round trip\n")[2].splitlines()[:6]
    assert all(float(time) > 0 for row in table for time in row.split()[-2:])
    assert [row.split()[0] for row in table] == ["remove", "insert", "widen", "narrow", "freeze", "unfreeze"]


def moves(weight, held):
    if keras.backend.backend() == "torch":
        weight.value.data = weight.value.data.clone()
    else:
        weight.assign(weight * 0.5)


def fetches_a_turned_part(weight, held):
    keras.ops.convert_to_numpy(keras.ops.transpose(weight)[:64])


def leaks(weight, held):
    held.append(weight * 0.5)


@pytest.mark.parametrize(("fault", "failed"), [(moves, [0]), (fetches_a_turned_part, [1, 2]), (leaks, [3])])
def test_each_fault_fails_its_own_check(fault, failed, without_kernels, monkeypatch, capsys):
    remove, held = Editor.remove, []

    def faulty(editor, name):
        fault(editor.model.get_layer("hidden_0").kernel, held)
        return remove(editor, name)

    monkeypatch.setattr(Editor, "remove", faulty)
    assert gpu_check.main(SMALL) == 1
    verdicts = [line for line in capsys.readouterr().out.splitlines() if "regraft: " in line]
    assert [at for at, line in enumerate(verdicts) if "FAILED" in line] == failed


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The kernels are TensorFlow's.")
def test_a_kernel_that_works_on_the_host_is_seen_in_a_trace_too_and_not_for_a_shape():
    tf = sys.modules["tensorflow"]
    assert bool(probes.gpu_kernels()) == tf.test.is_built_with_cuda()
    if not probes.gpu_kernels():
        pytest.skip("This build has no kernels for a GPU.")
    weight = tf.Variable(tf.ones((64, 64)))
    with probes.KernelWatch(64 * 64) as watch:
        tf.reduce_sum(tf.shape(weight))
        tf.reduce_sum(weight)
        assert "Sum(float32, int32)" in watch.seen and not watch.faults
        tf.function(lambda: tf.reduce_sum(tf.bitcast(weight, "int32")), autograph=False)()
    assert watch.faults == {"Sum(int32, int32) works in host memory"}
