"""The Export menu's downloads, spoken to as the page would."""

import io
import tempfile
import threading
import zipfile

import keras
import psutil
import pytest
from internals import close_the_widget, keep_downloads_for
from models import same, values
from page import shown, until

import regraft
from regraft import Editor


@pytest.fixture(autouse=True)
def left_behind(tmp_path, monkeypatch):
    """Gives a function that lists what is in the kernel's own and temporary folders, and what is open there."""
    (folder := tmp_path / "kernel").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    process = psutil.Process()
    count = process.num_fds if psutil.POSIX else process.num_handles

    class Left:
        def mark(self):
            self.open = count()

        def __call__(self):
            return [*folder.iterdir(), *["an open file"] * (count() - self.open)]

    return Left()


@pytest.fixture
def held(monkeypatch):
    """Keras waits in the middle of writing until `go` is set."""
    save, reached, go = keras.Model.save, threading.Event(), threading.Event()
    monkeypatch.setattr(keras.Model, "save", lambda *given: (reached.set(), go.wait(60), save(*given)))
    yield reached, go
    go.set()


@pytest.mark.core
def test_a_model_comes_whole_in_small_pieces_and_nothing_stays(page_of, tmp_path, left_behind):
    model = keras.Sequential([keras.Input((800,)), keras.layers.Dense(800)])
    page = page_of(Editor(model))
    left_behind.mark()
    name, content = page.download("keras", "mine")
    assert left_behind() == []
    (tmp_path / name).write_bytes(content)
    assert name == "mine.keras" and same(values(keras.saving.load_model(tmp_path / name)), values(model))
    pieces = [found for each in page.sent if isinstance(found := each.get("content", {}).get("result"), bytes)]
    assert [len(each) for each in pieces] == [2**20, 2**20, len(content) - 2**21]


def test_the_workspace_is_offered_first_and_opens_again(editor, page, tmp_path):
    offered = (offer := page.ask("formats"))["formats"]
    assert offer["stem"] == editor.model.name
    assert {".regraft", ".keras", ".weights.h5", ".json", ".py", ".html"} <= {each["suffix"] for each in offered}
    name, content = page.download(offered[0]["name"], "today")
    (tmp_path / name).write_bytes(content)
    assert same(values(regraft.load(tmp_path / "today.regraft").model), values(editor.model))


@pytest.mark.parametrize(
    ("format", "typed", "name", "members"),
    [
        ("py", "digits.py", "digits_py.zip", ["digits.py", "digits.weights.h5"]),
        ("tfjs", "web", "web.zip", ["web/group1-shard1of1.bin", "web/model.json"]),
    ],
)
def test_several_files_come_as_one_zip(page, format, typed, name, members):
    given, content = page.download(format, typed)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        assert (given, archive.namelist(), archive.testzip()) == (name, members, None)


@pytest.mark.parametrize(
    ("file", "stem"),
    [("week 3.regraft", "week 3"), ("digits-v1.2.keras", "digits-v1.2"), ("web.1/model.json", "web.1")],
)
def test_the_name_on_offer_is_that_of_the_opened_file(editor, page_of, tmp_path, file, stem):
    if file.endswith(".regraft"):
        editor.save(tmp_path / file)
    else:
        editor.export(tmp_path / file, "tfjs" if file.endswith(".json") else None)
    assert page_of(Editor(tmp_path / file)).ask("formats")["stem"] == stem


def test_the_widget_answers_and_edits_while_the_file_is_written(editor, page, held, tmp_path):
    (reached, go), before = held, values(editor.model)
    key = page.ask("export", format="keras", name="before")
    assert reached.wait(60)
    page.ask("remove", names=["hidden_2"])
    assert "hidden_2" not in editor.layers and page.ask("download", key=key) is None
    assert "there is none" in page.refusal("piece", key=key, index=0)
    go.set()
    page.written(key)
    (file := tmp_path / "before.keras").write_bytes(page.ask("piece", key=key, index=0))
    assert same(values(keras.saving.load_model(file)), before)


@pytest.mark.parametrize("how", ["cancelled while it is written", "forgotten by the page", "with a closed widget"])
def test_a_file_that_is_not_fetched_is_removed(editor, page, held, left_behind, monkeypatch, how):
    reached, go = held
    left_behind.mark()
    key = page.ask("export", format="keras", name="unwanted")
    assert reached.wait(60) and left_behind()
    if how.startswith("cancelled"):
        page.ask("end_download", key=key)
    go.set()
    if how.startswith("forgotten"):
        page.written(key)
        keep_downloads_for(monkeypatch, seconds=0.01)
        page.ask("download", key=key)
    elif how.endswith("closed widget"):
        page.written(key)
        close_the_widget(editor)
    until(lambda: not left_behind())
    assert page.refusal("piece", key=key, index=0)


def test_the_page_can_fetch_only_what_it_has_exported(page, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("private", "utf-8")
    page.written(key := page.ask("export", format="json", name="mine"))
    for other in (str(notes), "../notes.txt", "mine.json", ""):
        assert "no longer has the file" in page.refusal("piece", key=other, index=0)
    for index in (-1, 1):
        assert "there is none" in page.refusal("piece", key=key, index=index)


def test_a_name_from_the_page_is_only_a_name(page, tmp_path):
    for name in ("../out", "..\\out", f"{tmp_path}/out", "C:out", "..", ".hidden", "a\0", "nul"):
        assert "a plain file name" in page.refusal("export", format="tfjs", name=name)
    assert [each.name for each in tmp_path.rglob("*")] == ["kernel"]


def test_a_refusal_names_the_file_and_no_temporary_folder(page_of, tmp_path, left_behind):
    page = page_of(Editor(keras.Sequential([keras.Input((4, 2)), keras.layers.GRU(2)])))
    left_behind.mark()
    for format, name, cause in (("tfjs", "web", "reset_after"), ("json", "a" * 300, "cannot be written")):
        error = page.written(page.ask("export", format=format, name=name))["error"]
        assert error.startswith(f'Cannot export "{name}') and cause in error and str(tmp_path) not in error
    assert left_behind() == [] and shown(page, "_progress")["error"] is None
