import dask.array as da
import numpy as np

import daskblas
from daskblas._compat import dropin
from tests.dropin.test_accelerate import A, X, is_ours
from tests.helpers import assert_same


def test_without_the_chunks_type_everything_is_left_to_dask(monkeypatch):
    monkeypatch.setitem(vars(dropin.META), "value", None)
    with daskblas.accelerate():
        results = X @ X, np.linalg.inv(X)
    assert not any(map(is_ours, results))
    assert_same(results[0].compute(), A @ A)


def test_a_function_that_dask_has_dropped_costs_no_other_its_route(monkeypatch):
    monkeypatch.delattr(da.linalg, "compression_matrix")
    with daskblas.accelerate():
        assert is_ours(da.linalg.inv(X))
