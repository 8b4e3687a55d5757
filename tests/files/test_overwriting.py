"""What `export` and `save` may replace, and what they leave alone."""

import errno
import json
import os
import stat
import tempfile
import zipfile
from pathlib import Path

import internals
import keras
import pytest
from models import mlp

from regraft import Editor, FormatError, read_model

on_posix = pytest.mark.skipif(os.name != "posix", reason="needs the permissions of POSIX")
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs the TensorFlow backend")
OWN = ["m.keras", "m.weights.h5", "m.json", "m.py", "m.svg", "m.html", "m.regraft"]


def contents(folder):
    return {each.relative_to(folder): each.is_file() and each.read_bytes() for each in folder.rglob("*")}


def write(editor, path, format=None):
    return editor.save(path) if path.suffix == ".regraft" else editor.export(path, format)


def refusal(editor, path, format=None, kind=FormatError):
    """The message. Nothing in or beside the target may change."""
    before = contents(path.parent)
    with pytest.raises(kind) as caught:
        write(editor, path, format)
    assert contents(path.parent) == before
    assert path.name in str(caught.value)
    assert ".regraft-" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder, editor = tmp_path_factory.mktemp("written"), Editor(mlp())
    for name in OWN:
        write(editor, folder / name)
    editor.export(folder, "tfjs")
    editor.model.save(folder / "whole.h5")
    files = {name: (folder / name).read_bytes() for name in (*OWN, "model.json", "whole.h5")}
    return files | {
        "own.py": b"import keras\n",
        "own.json": b'{"rate": 0.1}',
        "own.svg": b"<svg><circle/></svg>",
        "own.html": b"<!doctype html><p>Mine",
    }


@pytest.mark.parametrize("name", OWN)
def test_a_file_is_replaced_only_by_its_own_kind(name, written, editor, tmp_path):
    editor.remove("hidden_2")
    for other, content in written.items():
        (tmp_path / name).write_bytes(content)
        if other != name:
            assert "would be lost" in refusal(editor, tmp_path / name)
    for content in (written[name], b""):
        (tmp_path / name).write_bytes(content)
        write(editor, tmp_path / name)
        assert (tmp_path / name).read_bytes() not in (content, b"")


@pytest.mark.parametrize("suffix", [each.suffix for each in internals.formats_of_other_tools()])
def test_the_formats_of_other_tools_replace_no_other_file_either(suffix, editor, tmp_path, monkeypatch):
    internals.pretend_every_exporter_is_installed(monkeypatch)
    (path := tmp_path / f"m{suffix}").write_bytes(b'<?xml version="1.0"?>\n<annotation/>')
    assert "would be lost" in refusal(editor, path)


def test_exported_code_that_was_changed_is_the_users_own(editor, tmp_path):
    editor.export(path := tmp_path / "m.py")
    lines = path.read_text(encoding="utf-8").splitlines()
    path.write_bytes("".join(f"{line}\r\n" for line in lines).encode())  # As Git checks it out on Windows.
    editor.export(path)
    for changed in (["scale = 2", *lines], [*lines, "print(1)"]):
        path.write_text("\n".join(changed) + "\n", encoding="utf-8")
        assert "unchanged code" in refusal(editor, path)
    path.rename(tmp_path / "mine.py")
    its_weights = (tmp_path / "m.weights.h5").read_bytes()
    editor.remove("hidden_2")
    editor.export(path)
    assert (tmp_path / "m.weights.h5").read_bytes() == its_weights


@pytest.mark.parametrize("name", ["config.json", "model.weights.h5"])
def test_no_part_of_an_unzipped_keras_file_is_replaced(name, written, editor, tmp_path):
    (tmp_path / "m.keras").write_bytes(written["m.keras"])
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        archive.extractall(tmp_path)
    assert "on its own" in refusal(editor, tmp_path / name)


@pytest.mark.parametrize("content", [{"format": "graph-model", "modelTopology": {"node": []}}, "architecture", [1]])
def test_a_folder_with_another_kind_of_model_json_is_left(content, editor, tmp_path):
    (tmp_path / "web").mkdir()
    text = json.dumps(editor.config if content == "architecture" else content)
    (tmp_path / "web/model.json").write_text(text, encoding="utf-8")
    assert "no part of an earlier export" in refusal(editor, tmp_path / "web", "tfjs")


@on_tensorflow
def test_a_model_that_keras_2_saved_as_a_folder_is_left(tmp_path):
    k = pytest.importorskip("tf_keras")
    k.Sequential([k.layers.Dense(1, input_dim=1)]).save(tmp_path / "saved")
    editor = Editor(keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]))
    assert "no part of an earlier export" in refusal(editor, tmp_path / "saved", "tf_saved_model")


@on_posix
@pytest.mark.parametrize("name", ["m.json", "m.regraft"])
def test_a_pipe_is_not_replaced(name, editor, tmp_path):
    os.mkfifo(tmp_path / name)
    refusal(editor, tmp_path / name)
    assert (tmp_path / name).is_fifo()


@pytest.mark.parametrize(
    ("name", "protected"),
    [*((name, name) for name in OWN), ("m.py", "m.weights.h5"), ("web", "web/group1-shard1of1.bin"), ("web", "web")],
)
def test_what_is_write_protected_stays(name, protected, editor, tmp_path):
    format = "tfjs" if name == "web" else None
    write(editor, tmp_path / name, format)
    (tmp_path / protected).chmod(0o555)
    editor.remove("hidden_2")
    message = refusal(editor, tmp_path / name, format, PermissionError if name == "m.regraft" else FormatError)
    assert f'"{Path(protected).name}" is write-protected' in message
    (tmp_path / protected).chmod(0o755)


@pytest.mark.parametrize("name", [*OWN, "web"])
def test_a_folder_that_takes_no_files_is_reported_by_the_target(name, editor, tmp_path, monkeypatch):
    def denied(path, *_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(path))

    monkeypatch.setattr(os, "mkdir", denied)
    kind = PermissionError if name == "m.regraft" else FormatError
    assert "Permission denied" in refusal(editor, tmp_path / name, "tfjs" if name == "web" else None, kind)


@pytest.mark.parametrize("kind", [RuntimeError, lambda text: OSError(errno.ENOSPC, text)])
def test_a_path_within_a_librarys_message_is_the_target_too(kind, editor, tmp_path, monkeypatch):
    def fail(_, path):
        raise kind(f"Unable to write (name = '{path}')")

    monkeypatch.setattr(keras.Model, "save_weights", fail)
    refusal(editor, tmp_path / "m.weights.h5")


@pytest.mark.parametrize("name", [*OWN, "web"])
def test_no_file_is_born_in_a_private_folder(name, editor, tmp_path, monkeypatch):
    """Windows gives a folder of mode 0o700 an access list of its own, which files inherit and keep when they move."""
    modes, mkdir = [], os.mkdir

    def noted(path, mode=0o777):
        modes.extend([mode] if tmp_path in Path(path).parents else [])
        mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", noted)
    write(editor, tmp_path / name, "tfjs" if name == "web" else None)
    assert set(modes) == {0o777}
    (tmp_path / "plain").touch()
    assert len({stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*") if each.is_file()}) == 1


def test_a_temporary_file_can_be_exported_to(editor, tmp_path):
    handle, name = tempfile.mkstemp(".keras", dir=tmp_path)
    os.close(handle)
    editor.export(name)
    assert read_model(name).count_params() == editor.model.count_params()
