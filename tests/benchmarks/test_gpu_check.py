"""The GPU check passes, and fails when the editor is made to misbehave."""

import gpu_check
import keras
import pytest

from regraft import Editor

SMALL = ["--width", "128", "--rounds", "0"]


def test_it_passes_and_names_the_device(capsys):
    assert gpu_check.main(SMALL) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("Device: ")
    assert (printed.count("  ok  "), printed.count("  caught  ")) == (4, 4)


def test_it_times_each_edit(capsys):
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
def test_each_fault_fails_its_own_check(fault, failed, monkeypatch, capsys):
    remove, held = Editor.remove, []

    def faulty(editor, name):
        fault(editor.model.get_layer("hidden_0").kernel, held)
        return remove(editor, name)

    monkeypatch.setattr(Editor, "remove", faulty)
    assert gpu_check.main(SMALL) == 1
    verdicts = [line for line in capsys.readouterr().out.splitlines() if "regraft: " in line]
    assert [at for at, line in enumerate(verdicts) if "FAILED" in line] == failed
