import doctest
import importlib
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import daskblas

EXAMPLES = sorted((Path(__file__).parent.parent / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_its_own_checks(example, tmp_path):
    threaded = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    run = subprocess.run(
        [sys.executable, example], cwd=tmp_path, env=threaded, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr


def test_docstrings():
    names = [
        m.name for m in pkgutil.walk_packages(daskblas.__path__, "daskblas.") if "__main__" not in m.name
    ]
    results = [doctest.testmod(importlib.import_module(name)) for name in names]
    assert sum(r.attempted for r in results) > 0 == sum(r.failed for r in results)
