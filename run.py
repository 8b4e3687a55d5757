"""Sets up regraft in `.venv` and runs it. Needs only Python.

python run.py demo [JupyterLab options]   opens the quickstart notebook
python run.py test [pytest options]       runs the tests
python run.py backends [pytest options]   runs the core of them on JAX and on PyTorch
python run.py hub [pytest options]        runs those that need KerasHub, in `.venv-hub`, which has the Keras for it
python run.py oldest [pytest options]     runs them in `.venv-oldest`, on the lowest versions that are declared
python run.py colab [pytest options]      runs the core of them in `.venv-colab`, on Colab's versions and Python 3.13
python run.py lint                        runs ruff, mypy and import-linter
python run.py docs                        builds the manual into site/
"""

import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / (f".venv-{sys.argv[1]}" if sys.argv[1:2] in (["hub"], ["oldest"], ["colab"]) else ".venv")
PROGRAMS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = str(PROGRAMS / "python")
COLAB_VERSIONS = ROOT / "tests" / "colab" / "requirements.txt"
# xdist would otherwise leave the files with few, slow tests (the browser's) for the end.
PYTEST = [PYTHON, "-m", "pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder"]
CORE = [*PYTEST, "-m", "core and not thorough", "--ignore=tests/browser"]

# The extras in pyproject.toml that a command needs, where that is not the one of its name.
EXTRAS = {"test": "test,export", "hub": "test,hub", "oldest": "test", "colab": "test,export"}
COMMANDS = {
    "demo": [[PYTHON, "-m", "regraft", "demo"]],
    "test": [PYTEST],
    "hub": [[*PYTEST, "--dist=worksteal", "--override-ini=testpaths=tests/hub"]],
    "oldest": [PYTEST],
    "colab": [[*PYTEST, "-m", "(core or colab) and not thorough"]],
    "backends": [["KERAS_BACKEND=jax", *CORE], ["KERAS_BACKEND=torch", *CORE]],
    "lint": [
        [PYTHON, "-m", "ruff", "check"],
        [PYTHON, "-m", "ruff", "format", "--check"],
        [PYTHON, "-m", "mypy"],
        [str(PROGRAMS / "lint-imports")],
    ],
    "docs": [[PYTHON, "-m", "mkdocs", "build", "--strict"]],
}


def run(command: list[str], folder: Path = ROOT) -> None:
    environment = {**os.environ, "PATH": os.pathsep.join([str(PROGRAMS), os.environ.get("PATH", "")])}
    if command[0].startswith("KERAS_BACKEND="):
        environment["KERAS_BACKEND"], command = command[0].partition("=")[2], command[1:]
    with subprocess.Popen(command, cwd=folder, env=environment) as process:
        while process.returncode is None:
            try:
                process.wait()
            except KeyboardInterrupt:
                continue  # The child has had the interrupt too, and JupyterLab asks before it quits.
    if process.returncode:
        sys.exit(process.returncode)


def lower_bounds() -> list[str]:
    """What the package and its demo need, each at exactly its lower bound."""
    import tomllib  # Only once the version of Python has been checked.

    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    needs = [*project["dependencies"], *project["optional-dependencies"]["demo"]]
    if unbounded := [each for each in needs if ">=" not in each]:
        sys.exit(f"pyproject.toml gives no lower bound for {', '.join(unbounded)}.")
    return [each.partition(",")[0].replace(">=", "==") for each in needs]


def colab_versions() -> list[str]:
    return [line for line in COLAB_VERSIONS.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]


def install(extra: str) -> None:
    """Installs once for each state of what it needs, so that later runs work offline."""
    pins = lower_bounds() if extra == "oldest" else colab_versions() if extra == "colab" else []
    wants = [f".[{EXTRAS.get(extra, extra)}]", *pins]
    stamp = VENV / f"installed-{extra}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT) + " ".join(wants).encode()).hexdigest()
    if stamp.exists() and stamp.read_text(encoding="ascii") == wanted:
        return
    if not any(PROGRAMS.glob("pip*")):
        venv.create(VENV, with_pip=True)
    print(f"Installing into {VENV.name}. The first time takes a few minutes.", flush=True)
    uv = shutil.which("uv", path=PROGRAMS)  # CI puts it there.
    installer = [uv, "pip", "install", "--python", PYTHON] if uv else [PYTHON, "-m", "pip", "install"]
    run([*installer, "--quiet", "--editable", *wants])
    stamp.write_text(wanted, encoding="ascii")


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file runs before anything has checked the version
        sys.exit("regraft needs Python 3.11 or later.")
    if not arguments or arguments[0] not in COMMANDS:
        sys.exit(__doc__)
    if arguments[0] == "oldest" and sys.version_info >= (3, 13):
        sys.exit("The oldest TensorFlow has no wheel for this Python. Run this with 3.11 or 3.12.")
    if arguments[0] == "colab" and sys.version_info[:2] != (3, 13):
        sys.exit("Colab has Python 3.13. Run this with that one.")
    install(arguments[0])
    for command in COMMANDS[arguments[0]]:
        # Where the quickstart is already, `regraft demo` opens it and makes no copy.
        run(command + arguments[1:], ROOT / "notebooks" if arguments[0] == "demo" else ROOT)


if __name__ == "__main__":
    main(sys.argv[1:])
