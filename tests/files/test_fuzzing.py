"""Damaged configs, workspaces and TensorFlow.js models, read in a process with a cap on time and memory.

`REGRAFT_CASES="workspace-12 tfjs-7"` runs those cases in the place of the short form's.
"""

import json
import os
import time
from collections import Counter
from contextlib import suppress

import apart
import psutil
import pytest

READERS = ("config", "workspace", "tfjs")
MOST_BYTES, MOST_CPU_SECONDS, MOST_SECONDS = 3 * 2**30, 60, 600
"""For the whole process, and for one case. The last is for a case that waits and uses no CPU."""


def entries_in(folder):
    """The latest on each case. A line that is still being written has no end yet."""
    lines = (folder / "log").read_text(encoding="utf-8").split("\n")[:-1]
    return {entry["case"]: entry for entry in map(json.loads, lines)}


def watched(folder, cases, script="readers.py", most_bytes=MOST_BYTES, most_cpu_seconds=MOST_CPU_SECONDS):
    """Runs a process until it ends or passes a cap, and says which."""
    process, output = apart.start(script, folder, *cases)
    child, size, began = psutil.Process(process.pid), None, (0.0, 0.0)
    try:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # On Windows, the Python of a virtual environment starts the real one.
                family = [child, *(child.children() if psutil.WINDOWS else ())]
                now = sum(sum(each.cpu_times()[:2]) for each in family), time.monotonic()
                if size != (size := (folder / "log").stat().st_size):
                    began = now
                if sum(each.memory_info().rss for each in family) > most_bytes:
                    return "It took too much memory."
                if now[0] - began[0] > most_cpu_seconds or now[1] - began[1] > MOST_SECONDS:
                    return "It took too long."
            time.sleep(0.1)
        output.seek(0)
        return f"It ended with {process.returncode}.\n{output.read()[-3000:]}"
    finally:
        process.kill()
        process.wait()
        output.close()


def outcomes_of(folder, cases, **options):
    """A case that takes its process with it is followed by a new process."""
    (folder / "log").touch()
    found = {}
    while waiting := [case for case in cases if case not in found]:
        ending = watched(folder, waiting, **options)
        new = {case: {"outcome": ending} | entry for case, entry in entries_in(folder).items() if case not in found}
        assert len(new) == len(waiting) or any(entry["outcome"] is ending for entry in new.values()), ending
        found |= new
    return found


def assert_opened_or_refused(folder, found):
    failures = [
        f"{case} ({entry['change']}), kept in {folder / case}\n{entry['outcome']}"
        for case, entry in found.items()
        if entry["outcome"] not in ("opened", "refused")
    ]
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


def fuzz(folder, readers, seeds):
    found = outcomes_of(folder, [f"{reader}-{seed}" for reader in readers for seed in seeds])
    assert_opened_or_refused(folder, found)
    counts = Counter((case.partition("-")[0], entry["outcome"]) for case, entry in found.items())
    assert all(counts[reader, outcome] >= len(seeds) / 8 for reader in readers for outcome in ("opened", "refused"))


def test_a_case_that_crashes_or_passes_a_cap_is_named_and_the_rest_go_on(tmp_path):
    caps = {"script": "unruly.py", "most_bytes": 2**27, "most_cpu_seconds": 1}
    found = outcomes_of(tmp_path, ["swell", "spin", "crash", "behave"], **caps)
    assert [entry["outcome"].partition("\n")[0] for entry in found.values()] == [
        *("It took too much memory.", "It took too long.", "It ended with 3.", "opened")
    ]
    with pytest.raises(pytest.fail.Exception, match=r"spin \(none\), kept in .*spin\nIt took too long"):
        assert_opened_or_refused(tmp_path, found)


@pytest.mark.timeout(900)
def test_a_damaged_file_is_refused_or_can_be_used(tmp_path):
    if chosen := os.environ.get("REGRAFT_CASES"):
        assert_opened_or_refused(tmp_path, outcomes_of(tmp_path, chosen.split()))
    else:
        fuzz(tmp_path, READERS, range(30))


@pytest.mark.thorough
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("first", range(0, 3000, 500))
@pytest.mark.parametrize("reader", READERS)
def test_thousands_of_damaged_files_are_refused_or_can_be_used(reader, first, tmp_path):
    fuzz(tmp_path, [reader], range(first, first + 500))
