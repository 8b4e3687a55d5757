"""Input past a limit is refused before any long work, and memory is what this process may have."""

import json
import signal
import sys
import zipfile

import internals
import keras
import psutil
import pytest
from models import mlp

from regraft import EditError, Editor, FormatError, host_memory, read_model

on_linux = pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")
MIB = 2**20


def chain(count, *, old=False, units=lambda place: 2):
    """No layer has a name."""
    first = {
        "class_name": "InputLayer",
        "config": {"name": "x", "batch_input_shape" if old else "batch_shape": [None, 2]},
    }
    dense = [{"class_name": "Dense", "config": {"units": units(place)}} for place in range(count)]
    return {"class_name": "Sequential", "config": {"name": "chain", "layers": [first, *dense]}}


def calls_made_by(work, each_call=lambda count: None):
    """A measure of work that does not depend on the clock."""
    count = 0

    def note(_frame, event, _argument):
        nonlocal count
        count += event == "call"
        each_call(count)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def refuse(source, cause):
    with pytest.raises((EditError, FormatError), match=cause):
        Editor(source)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("form", ["dict", "text", "file", "nested"])
def test_too_many_layers_are_refused_before_one_is_read(form, old, tmp_path):
    source = chain(50_000, old=old)
    if form == "nested":
        (outer := chain(0, old=old))["config"]["layers"].append(source)
        source = outer
    elif form == "text":
        source = json.dumps(source)
    elif form == "file":
        (tmp_path / "m.json").write_text(json.dumps(source), encoding="utf-8")
        source = tmp_path / "m.json"
    assert calls_made_by(lambda: refuse(source, "limit of 10000")) < 30 * 50_000


@pytest.mark.parametrize(("name", "member"), [("m.keras", "config.json"), ("m.regraft", "states/0.json")])
def test_they_are_refused_before_any_weight_is_unpacked(name, member, editor, tmp_path, monkeypatch):
    (editor.save if name == "m.regraft" else editor.export)(tmp_path / name)
    with zipfile.ZipFile(tmp_path / name) as old, zipfile.ZipFile(tmp_path / "long", "w") as new:
        for each in old.namelist():
            content = old.read(each)
            if each == member:
                long = chain(50_000)
                content = json.dumps(json.loads(content) | ({"config": long} if name == "m.regraft" else long))
            new.writestr(each, content)
    monkeypatch.delattr(zipfile.ZipFile, "extractall")
    assert calls_made_by(lambda: refuse(tmp_path / "long", "limit of 10000")) < 30 * 50_000


def test_reading_a_config_takes_work_in_proportion_to_its_length():
    short, long = (calls_made_by(lambda count=count: internals.read_config(chain(count))) for count in (500, 2000))
    assert long < 4.2 * short


@pytest.mark.parametrize("old", [False, True])
def test_too_many_weights_are_refused_at_the_layer_that_passes_the_limit(old):
    config = chain(2000, old=old, units=lambda place: 10**5 + place)
    assert calls_made_by(lambda: refuse(config, 'the most in "dense_1"')) < 1000 * 2000


def test_too_many_members_are_refused_before_they_are_listed(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.keras", "w") as archive:
        for number in range(100_001):
            archive.writestr(str(number), b"")
    assert calls_made_by(lambda: refuse(tmp_path / "m.keras", "100001 members")) < 10_000


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("call", [1000, 100_000, 500_000])
def test_an_interrupt_ends_a_long_reading_where_it_falls(call, old):
    seen = []

    def interrupt(count):
        seen[:] = [count]
        if count == call and not sent:
            sent.append(True)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    sent, inherited = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            calls_made_by(lambda: Editor(chain(9000, old=old)), interrupt)
    finally:
        signal.signal(signal.SIGINT, inherited)
    assert seen == [call]


def test_an_interrupt_within_hdf5_is_not_taken_for_damage(tmp_path, monkeypatch):
    class Interrupting(int):
        def __lt__(self, _):
            raise KeyboardInterrupt

    mlp().save(tmp_path / "m.h5")
    internals.set_the_limit_on_parts_within_hdf5(monkeypatch, Interrupting())
    with pytest.raises(KeyboardInterrupt):
        read_model(tmp_path / "m.h5")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Lays out control groups as Linux shows them."""

    def lay_out(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n", encoding="utf-8")
        monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)

    return lay_out


def version_2(folder, limit, usage=90 * MIB):
    stat = f"anon 1\nactive_file {4 * MIB}\ninactive_file {6 * MIB}"
    return {f"{folder}memory.max": limit, f"{folder}memory.current": usage, f"{folder}memory.stat": stat}


VERSION_1 = {
    "memory/memory.limit_in_bytes": 100 * MIB,
    "memory/memory.usage_in_bytes": 90 * MIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MIB}",
}


@on_linux
@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", version_2("", 100 * MIB)),
        ("0::/job/step", version_2("job/", 100 * MIB) | version_2("job/step/", "max")),
        ("5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/", VERSION_1),
    ],
    ids=["own", "above", "version 1"],
)
def test_a_containers_cap_bounds_what_is_free(membership, files, container):
    container(membership, files)
    assert host_memory.host_memory() == (20 * MIB, 100 * MIB)


@on_linux
def test_neither_an_edit_nor_a_file_takes_more_than_the_container_has_left(editor, container, tmp_path):
    wide = keras.Sequential([keras.Input((2500,)), keras.layers.Dense(2500)])
    wide.save(tmp_path / "m.keras")
    wide.save(tmp_path / "m.h5")
    with Editor(wide) as other:
        other.save(tmp_path / "m.regraft")
        other.export(tmp_path / "web", "tfjs")
    container("0::/", version_2("", 100 * MIB))
    for source in (wide.to_json(), *(tmp_path / name for name in ("m.keras", "m.h5", "m.regraft", "web"))):
        refuse(source, r"20\.0 MiB is free for this process")
    before = editor.config
    with pytest.raises(EditError, match="is free"):
        editor.update("hidden_1", units=10**5)
    assert editor.config == before


@on_linux
@pytest.mark.parametrize(("name", "counter"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_bounds_what_is_free(name, counter):
    process, resource = psutil.Process(), getattr(psutil, name)
    before = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), counter) + 512 * MIB, before[1]))
    try:
        refuse(chain(1, units=lambda place: 2**26), "768.0 MiB of memory")
    finally:
        process.rlimit(resource, before)
