"""`accelerate` says what it did."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import daskblas
from daskblas.errors import BudgetError, DtypeError, UsageError
from tests.dropin.test_accelerate import X, Y, is_ours
from tests.helpers import budget, no_computing

MASKED = da.ma.masked_less(X, 0)


def test_the_summary_lists_each_call_once_with_its_line_and_reason():
    X @ X
    with daskblas.accelerate() as acceleration:
        line = inspect.currentframe().f_lineno
        for _ in range(3):
            np.dot(Y.T, Y)
        MASKED.dot(X)
        np.linalg.lstsq(Y, Y[:, 0])
    X @ X
    summary = acceleration.summary()
    assert (summary.taken, summary.left) == (4, 1)
    assert str(summary).splitlines() == [
        "Calls: 4 taken by daskblas, 1 left to Dask",
        f"  taken  da.dot(float64[4, 12], float64[12, 4]), 3 times at {__file__}:{line + 2}",
        f"  left   da.tensordot(float64[8, 8], float64[8, 8]) at {__file__}:{line + 3}",
        "         an argument has chunks of type numpy.MaskedArray, "
        "and only plain NumPy or CuPy arrays are taken",
        f"  taken  np.linalg.lstsq(float64[12, 4], float64[12]) at {__file__}:{line + 4}",
    ]


def test_a_call_by_a_library_names_the_users_line_and_the_librarys():
    with daskblas.accelerate() as acceleration:
        xr.DataArray(Y, dims=("t", "x"), coords={"t": range(12)}).polyfit("t", 1, skipna=False)
        line = inspect.currentframe().f_lineno - 1
    [call] = acceleration.summary().calls
    assert call.caller[:2] == (__file__, line) and call.caller.via.startswith("xarray.")


def test_the_table_for_notebooks_takes_names_as_text():
    name = "<script>alert(1)</script> & $x$.py"
    with daskblas.accelerate() as acceleration:
        exec(compile("x @ x", name, "exec"), {"x": X})
    table = ElementTree.fromstring(acceleration.summary()._repr_html_())
    assert [cell.text for cell in table.find("tbody/tr")][::2] == ["taken", f"{name}:1"]
    assert table.find(".//script") is None


def test_each_open_acceleration_has_its_own_calls_from_all_threads():
    with daskblas.accelerate() as outer, ThreadPoolExecutor(2) as pool:
        X @ X
        with daskblas.accelerate() as inner:
            list(pool.map(lambda x: da.dot(x, x), [X, MASKED] * 4))
    assert [(x.summary().taken, x.summary().left) for x in (outer, inner)] == [(5, 4), (4, 4)]


@pytest.mark.parametrize(
    ("call", "memory", "error", "reason"),
    [
        (lambda: MASKED @ X, None, DtypeError, "da.matmul .*MaskedArray"),
        (lambda: da.linalg.qr(Y), 100, BudgetError, "da.linalg.qr .* a budget of"),
        (lambda: np.linalg.eig(X), None, UsageError, "daskblas has no np.linalg.eig"),
    ],
)
def test_strict_raises_where_a_call_would_be_left(call, memory, error, reason):
    with daskblas.accelerate(strict=True) as acceleration, daskblas.accelerate(), no_computing():
        assert is_ours(X @ X)
        with budget(memory), pytest.raises(error, match=reason) as caught:
            call()
    assert "strict=True" in str(caught.value) and acceleration.summary().left == 1
    with daskblas.accelerate():
        assert not is_ours(MASKED @ X)


def test_explain_says_when_an_array_is_not_daskblass():
    assert "not a daskblas result: Dask computes it" in str(daskblas.explain(X @ X))
    assert "not a daskblas result" in daskblas.explain(X + 1).algorithm
    with daskblas.accelerate():
        product = X @ X
    for result in (product, product + 1, product.map_blocks(np.copy).sum(0)):
        assert "not a daskblas" not in str(daskblas.explain(result))
