"""A pytest plugin for other libraries' tests. It notes how each ends, and what `accelerate` did in it."""

import itertools
import json
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

import daskblas

results = {}


def pytest_addoption(parser):
    parser.addoption("--accelerate", action="store_true", help="run each test under daskblas.accelerate()")
    parser.addoption("--results", type=Path, help="where to write the results, as JSON")
    parser.addoption("--only", type=Path, help="a JSON list of the tests to run")


def pytest_configure():
    np.random.seed(0)


def pytest_collection_modifyitems(config, items):
    if only := config.getoption("only"):
        wanted = set(json.loads(only.read_text()))
        items[:] = [item for item in items if item.nodeid in wanted]


def _seeded(default_rng, seeds, seed=None):
    return default_rng(next(seeds) if seed is None else seed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Both runs of a test get the same random numbers. Its fixtures are accelerated too."""
    result = results[item.nodeid] = {"outcome": "passed", "taken": 0, "left": Counter()}
    np.random.seed(0)
    switch = daskblas.accelerate() if item.config.getoption("accelerate") else nullcontext()
    with pytest.MonkeyPatch.context() as patch, switch as acceleration:
        for module in (np.random, da.random):
            patch.setattr(module, "default_rng", partial(_seeded, module.default_rng, itertools.count()))
        ran = yield
    if acceleration is not None:
        result["taken"] = acceleration.summary().taken
        for call, count in acceleration.summary().calls.items():
            if call.reason is not None:
                result["left"][f"{call.signature.partition('(')[0]}: {call.reason}"] += count
    return ran


def pytest_runtest_logreport(report):
    if not report.passed and results[report.nodeid]["outcome"] == "passed":
        results[report.nodeid] |= {"outcome": report.outcome, "report": report.longreprtext}


def pytest_sessionfinish(session):
    session.config.getoption("results").write_text(json.dumps(results))
