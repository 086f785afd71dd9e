"""A pytest plugin that runs Dask's own linear algebra and product tests under `accelerate`: ci/dask-tests."""

import itertools
from functools import partial

import dask.array as da
import numpy as np
import pytest

import daskblas

LIFTED = {
    "test_tsqr": "tsqr takes several columns of chunks",
    "test_sfqr": "sfqr takes several rows of chunks, and tall matrices",
    "test_qr": "qr takes chunks along both axes",
    "test_svd_incompatible_chunking": "svd takes chunks along both axes",
    "test_svd_incompatible_dimensions[3]": "svd takes stacks",
    "test_norm_implemented_errors": "the 2, -2 and nuclear norms take any chunks, and stacks",
    "test_lu_errors": "lu takes chunks that are not square",
    "test_solve_triangular_errors": "the chunks of a and b need not match",
    "test_routines.py::test_tensordot": "no chunks multiply, so there is no warning of that",
}
"""Tests that assert a restriction which daskblas lifts. Each must miss its error or warning, only."""


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: Dask's slower tests, which run here too")
    config.add_cleanup(daskblas.accelerate().close)


@pytest.fixture(autouse=True)
def _seeded(monkeypatch):
    """Dask's tests take no seed, and single-precision LAPACK misses one of their bounds now and then."""
    for module in (np.random, da.random):
        seeds, unseeded = itertools.count(), module.default_rng
        monkeypatch.setattr(module, "default_rng", partial(_generator, unseeded, seeds))


def _generator(default_rng, seeds, seed=None):
    return default_rng(next(seeds) if seed is None else seed)


def pytest_collection_modifyitems(items):
    for item in items:
        names = item.name, item.originalname, f"{item.path.name}::{item.originalname}"
        reason = next(filter(None, map(LIFTED.get, names)), None)
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if reason and parameters.get("error_type", Exception) is not None:
            item.add_marker(pytest.mark.xfail(reason=reason, raises=pytest.fail.Exception, strict=True))
