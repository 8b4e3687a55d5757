"""The wheel and the source distribution: what is in them, and that an install of them works outside the checkout."""

import ast
import json
import re
import runpy
import subprocess
import sys
import tarfile
import tomllib
import zipfile

import apart
import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from project import ROOT

LICENCES = "src/regraft/widget/static/LICENSES.txt"


def built(builder, tmp_path_factory):
    [path] = builder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return path


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    return built(SdistBuilder, tmp_path_factory)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    with zipfile.ZipFile(built(WheelBuilder, tmp_path_factory)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_source_distribution_installs_what_the_wheel_does_and_that_runs_in_any_locale(sdist, wheel, tmp_path):
    site, folder = tmp_path / "site", tmp_path / "work"
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", "install", sdist, "--target", site, *options], check=True)
    assert [name for name, data in wheel.items() if (site / name).read_bytes() != data and "RECORD" not in name] == []
    folder.mkdir()
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONWARNDEFAULTENCODING": "1"}
    places = {"PYTHONPATH": apart.search_path(site), "SITE": str(site), "FOLDER": str(folder)}
    apart.assert_cases_pass("installed.py", **ascii_only, **places)


def test_the_wheel_has_the_notebooks_the_bundle_and_its_licences(wheel):
    notebooks = [ROOT / "notebooks/quickstart.ipynb", *(ROOT / "notebooks/lessons").glob("[1-9]_*.ipynb")]
    wanted = {f"regraft/cli/{each.relative_to(ROOT / 'notebooks').as_posix()}" for each in notebooks}
    wanted |= {f"regraft/widget/static/{name}" for name in ("widget.js", "widget.css", "LICENSES.txt")}
    wanted |= {"regraft/py.typed", "regraft/cli/first_cell.js"}
    assert {name for name in wheel if not name.endswith(".py") and ".dist-info" not in name} == wanted
    declared = {name.partition("/licenses/")[2]: data for name, data in wheel.items() if "/licenses/" in name}
    assert declared == {name: (ROOT / name).read_bytes() for name in ("LICENSE", LICENCES)}


def test_the_source_distribution_has_the_licences_and_no_junk(sdist):
    with tarfile.open(sdist) as archive:
        names = [name.partition("/")[2] for name in archive.getnames()]
    assert {"LICENSE", LICENCES, "js/package-lock.json", "run.py", "tests/conftest.py"} <= set(names)
    hidden = {name for name in names if re.search(r"(^|/)(\.|__pycache__|node_modules|site/)", name)}
    assert hidden == {".gitignore", "js/.npmrc"}


def test_each_package_that_the_page_depends_on_has_its_licence_in_full():
    """The build lists what went into the bundle. The lock file says by itself what can have."""
    locked = json.loads((ROOT / "js/package-lock.json").read_bytes())["packages"]
    needed = {
        path.rpartition("node_modules/")[2]: each for path, each in locked.items() if path and not each.get("dev")
    }
    entries = (ROOT / LICENCES).read_text(encoding="utf-8").split("-" * 80 + "\n")[1:]
    assert {entry.partition(" (")[0] for entry in entries} == {f"{name} {it['version']}" for name, it in needed.items()}
    for entry in entries:
        assert "Copyright" in entry and re.search("Permission|Redistribution", entry), entry


def test_the_oldest_run_pins_each_declared_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    declared = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["demo"]])
    pins = [f"{each.name}=={bound.version}" for each in declared for bound in each.specifier if bound.operator == ">="]
    assert runpy.run_path(str(ROOT / "run.py"))["lower_bounds"]() == pins
    assert "tensorflow==2.17.0" in pins


def without_encoding(text):
    """The lines that read or write text in the locale's encoding. Ruff's rule needs to know that a thing is a Path."""
    for node in ast.walk(ast.parse(text)):
        if not isinstance(node, ast.Call) or "encoding" in (given := {each.arg: each.value for each in node.keywords}):
            continue
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        words = [each.value for each in node.args if isinstance(each, ast.Constant) and isinstance(each.value, str)]
        modes = [word for word in words if re.fullmatch(r"[rwax]t?\+?", word)]
        is_bare = len(node.args) < {"read_text": 1, "write_text": 2}.get(name, 0)
        is_zip = "force_zip64" in given or "archive" in ast.unparse(node.func)
        opens = name in ("open", "TemporaryFile", "NamedTemporaryFile") and modes and not is_zip
        opens_bare = isinstance(node.func, ast.Name) and name == "open" and len(node.args) == 1 and "mode" not in given
        if is_bare or opens or opens_bare or (name in ("run", "Popen", "check_output") and "text" in given):
            yield node.lineno


def test_nothing_goes_by_the_default_encoding():
    assert len(list(without_encoding('a.read_text(); open(a); a.open("w"); run(a, text=True); a.open("rb")'))) == 4
    files = [
        ROOT / "run.py",
        *(each for name in ("src", "tests", "benchmarks") for each in (ROOT / name).rglob("*.py")),
    ]
    texts = {each.relative_to(ROOT).as_posix(): each.read_text(encoding="utf-8") for each in files}
    likely = {name: text for name, text in texts.items() if re.search(r"_text\(|open\(|File\(|text=", text)}
    assert [f"{name}:{line}" for name, text in likely.items() for line in without_encoding(text)] == []
