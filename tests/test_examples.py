"""The scripts in examples/ and the examples in docstrings run, and public functions are documented."""

import doctest
import importlib
import inspect
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import daskblas

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))
PUBLIC = {
    name: getattr(module, name)
    for module in (daskblas, daskblas.linalg, daskblas.errors)
    for name in module.__all__
    if callable(getattr(module, name))
}
RESULT_CLASSES = "Plan", "PoissonResult", "Report"
"""They need no example, as the functions that return them have one."""


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.long
def test_an_example_passes_its_own_checks(example, tmp_path):
    threaded = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    run = subprocess.run(
        [sys.executable, example], cwd=tmp_path, env=threaded, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def run_example(test, folder, monkeypatch):
    """In an empty working folder. Returns doctest's account of the failures."""
    folder.mkdir()
    monkeypatch.chdir(folder)
    account = []
    doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, out=account.append)
    return "".join(account)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_of_a_public_name_runs_on_its_own(name, tmp_path, monkeypatch):
    test = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0)
    assert test.examples or name in RESULT_CLASSES
    assert not (failures := run_example(test, tmp_path / "empty", monkeypatch)), failures


@pytest.mark.parametrize("name", [name for name, x in PUBLIC.items() if not inspect.isclass(x)])
def test_a_public_function_has_a_numpy_style_docstring(name):
    _, *parts = re.split(r"^([A-Z][\w ]+)\n-{3,}\n", inspect.getdoc(PUBLIC[name]), flags=re.MULTILINE)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    entries = re.findall(r"^([*\w][*\w, ]*?)(?: :.*)?$", sections.get("Parameters", ""), re.MULTILINE)
    described = [word.lstrip("*") for entry in entries for word in entry.split(", ")]
    signature = inspect.signature(PUBLIC[name])
    assert sorted(x for x in described if x[0] != "_") == sorted(
        x for x in signature.parameters if x[0] != "_"
    )
    assert "Returns" in sections or signature.return_annotation == "None"
    assert ">>>" in sections.get("Examples", "")


def test_the_examples_in_private_docstrings(tmp_path, monkeypatch):
    names = [
        m.name for m in pkgutil.walk_packages(daskblas.__path__, "daskblas.") if "__main__" not in m.name
    ]
    public = {f"{x.__module__}.{x.__qualname__}" for x in PUBLIC.values()}
    found = (test for name in names for test in doctest.DocTestFinder().find(importlib.import_module(name)))
    tests = [test for test in found if test.examples and test.name not in public]
    failures = "".join(run_example(test, tmp_path / test.name, monkeypatch) for test in tests)
    assert tests and not failures, failures
