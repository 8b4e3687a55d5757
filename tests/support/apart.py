"""Cases that need a process of their own, since a backend's devices are fixed when it starts.

A script of cases is a module whose `case_…` functions assert. One process runs them all.
"""

import ast
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

_MARK = "outcomes: "
SCRIPTS = Path(__file__).parent / "processes"
SECONDS_TO_HANG = 400
slow = pytest.mark.timeout(SECONDS_TO_HANG + 20)


def cases_in(script):
    """Read from the text, since importing the script would set up its devices here."""
    names = [
        node.name for node in ast.parse((SCRIPTS / script).read_text("utf-8")).body if isinstance(node, ast.FunctionDef)
    ]
    return [name for name in names if name.startswith("case_")]


def search_path(*first):
    return os.pathsep.join(filter(None, [*map(str, first), str(SCRIPTS.parent), os.environ.get("PYTHONPATH")]))


def start(script, *arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": search_path(), "TF_CPP_MIN_LOG_LEVEL": "2", **environment}
    command = [sys.executable, str(SCRIPTS / script), *map(str, arguments)]
    log = tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
    return subprocess.Popen(command, env=environment, stdout=log, stderr=log), log


def outputs_of(started):
    """What each printed. If one fails the others are ended, since they may be waiting for it."""
    deadline, outputs = time.monotonic() + SECONDS_TO_HANG, []
    try:
        while None in (codes := [process.poll() for process, _ in started]) and not any(codes):
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
    finally:
        for process, log in started:
            process.kill()
            process.wait()
            with log:
                log.seek(0)
                outputs.append(log.read())
    assert set(codes) == {0}, f"They ended with {codes}.\n" + "\n\n".join(output[-4000:] for output in outputs)
    return outputs


def outcomes(script, names, **environment):
    """For each case its traceback, or None."""
    (output,) = outputs_of([start(script, *names, **environment)])
    return json.loads(output.rpartition(_MARK)[2].splitlines()[0])


def assert_cases_pass(script, names=None, **environment):
    """All of them, unless some are named."""
    names = cases_in(script) if names is None else names
    found = outcomes(script, names, **environment)
    assert list(found) == names != []
    if failures := [f"{name}\n{trace}" for name, trace in found.items() if trace]:
        pytest.fail("\n".join(failures), pytrace=False)


def run_cases(namespace):
    """The script's side of `outcomes`."""
    found = {}
    for name in sys.argv[1:]:
        try:
            found[name] = namespace[name]()
        except Exception:
            found[name] = traceback.format_exc()
    print(_MARK + json.dumps(found), flush=True)
