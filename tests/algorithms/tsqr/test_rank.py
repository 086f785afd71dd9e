"""No direction is dropped for its units, none in silence, and the ends of the floating-point range work."""

import warnings
from fractions import Fraction

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import LinAlgWarning

import daskblas
from daskblas import linalg
from tests.helpers import assert_same, budget, load, values

pytestmark = pytest.mark.filterwarnings("error::scipy.linalg.LinAlgWarning")

FLAGS = np.array([[3e5, 0], [2e5, 1], [4e5, 0], [5e5, 1]])
UNITS = {
    "an intercept": ("f4", np.c_[np.ones(4), [1e5, 2e5, 3e5, 4e5]], [7, 9, 11, 13], [5, 2e-5]),
    "a flag": ("f4", FLAGS, FLAGS @ [1e-5, 4], [1e-5, 4]),
    "nanoseconds": (
        "f8",
        np.c_[np.ones(4), 1.7e18 + 8.64e13 * np.arange(4)],
        [1, 2, 3, 4],
        [1 - 1.7e18 / 8.64e13, 1 / 8.64e13],
    ),
    "an offset": ("f4", np.c_[np.ones(4), 1.6e7 + np.arange(4)], [1, 2, 3, 4], [1 - 1.6e7, 1]),
    "rows": ("f8", np.array([[1e20, 0, 0], [0, 1, 1]]), [1e20, 4], [1, 2, 2]),
}


@pytest.mark.parametrize("name", UNITS)
def test_units_do_not_decide_the_rank(name, tmp_path):
    dtype, a, b, wanted = UNITS[name]
    x, _, rank, _ = linalg.lstsq(da.from_array(a.astype(dtype), 2), np.array(b, dtype))
    daskblas.to_zarr(x, tmp_path / "x")
    for found in (x.compute(), load(tmp_path / "x")):
        assert found.dtype == dtype
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    assert rank.compute() == 2


def exactly(x):
    return np.vectorize(lambda number: Fraction(float(number)), [object])(x)


def exact_solution(a, b):
    system = np.column_stack([a.T @ a, a.T @ b])
    for i in range(len(system)):
        system[i] /= system[i, i]
        for j in set(range(len(system))) - {i}:
            system[j] -= system[j, i] * system[i]
    return system[:, -1]


@given(st.data(), st.sampled_from(["f4", "f8"]), st.integers(8, 60), st.integers(1, 4), st.integers(0, 999))
def test_any_scales_and_offsets_against_exact_arithmetic(data, dtype, m, n, seed):
    decades, far = {"f4": (15, 5), "f8": (100, 10)}[dtype]
    scales, offsets = (
        10.0 ** np.array(data.draw(st.lists(st.integers(*ends), min_size=n, max_size=n)))
        for ends in ((-decades, decades), (-1, far))
    )
    z = values((m, n), seed=seed)
    a = np.column_stack([np.ones(m), (z + offsets) * scales]).astype(dtype)
    b = (3 + z.sum(1) + data.draw(st.sampled_from([0, 1e-3, 1])) * values(m, seed=seed + 1)).astype(dtype)
    x, _, rank, _ = dask.compute(*linalg.lstsq(da.from_array(a, data.draw(st.integers(3, m))), b))
    best = exact_solution(exactly(a), exactly(b))
    # Rounding the best solution to the dtype moves the fit by this much.
    rounding = np.finfo(dtype).eps * float(
        np.abs(best.astype(float)) @ np.linalg.norm(a.astype(float), axis=0)
    )
    away = (exactly(a) @ (exactly(x) - best)).astype(float)
    assert rank == n + 1
    assert np.linalg.norm(away) <= (1 if dtype == "f4" else 20) * rounding


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("tiny", [1, 1e-20])
def test_dependent_columns_are_named_and_a_tiny_one_beside_them_counts(dtype, tiny):
    groups, z = np.eye(2)[np.arange(60) % 2], values((60, 2), dtype)
    a = np.column_stack([tiny * z[:, 0], np.ones(60), groups, np.zeros(60), tiny * z[:, [1, 1]]]).astype(
        dtype
    )
    b = (5 * z[:, 0] + groups @ [3, 6] + 2 * z[:, 1]).astype(dtype)
    with pytest.warns(LinAlgWarning, match="rank 4, not 7.* columns 1, 2, 3, 4, 5, 6 are zero or dependent"):
        x = linalg.lstsq(da.from_array(a, 25), b)[0].compute()
    np.testing.assert_allclose(x * [tiny, 1, 1, 1, 1, tiny, tiny], [5, 3, 0, 3, 0, 1, 1], atol=1e-5)


def test_the_warning_reaches_the_client(client):
    with warnings.catch_warnings(record=True, action="always") as caught:
        linalg.lstsq(np.ones((5, 2)), np.ones(5))[0].compute()
        client.run_on_scheduler(int)
    assert any("columns 0, 1 are" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_on_tiles(dtype):
    a, x = values((90, 40), dtype), values(40, seed=1)
    a[:, 3] *= 1e-20
    a[:, 7] += 1e5
    x[3] *= 1e20
    with budget("150kB"):
        found = linalg.lstsq(da.from_array(a, 10), (b := a @ x).astype(dtype))[0]
        assert "tiles" in daskblas.explain(found).algorithm and found.dtype == dtype
        assert np.abs(a @ found.compute().astype(float) - b).max() < 1e6 * np.finfo(dtype).eps
        a[:, 3] = a[:, 30]
        with pytest.warns(LinAlgWarning, match="rank 39, not 40.* columns 3, 30 are"):
            linalg.lstsq(da.from_array(a, 10), b.astype(dtype))[0].compute()


def test_under_accelerate_the_cutoffs_are_numpys():
    a, b = np.column_stack([np.ones(41), np.arange(1980, 2021)]).astype("f4"), np.arange(41, dtype="f4")
    x, tall = da.from_array(a, 20), np.column_stack([np.ones(9000), 1 + 1e-3 * values(9000)]).astype("f4")
    with daskblas.accelerate():
        np.testing.assert_allclose((np.linalg.pinv(x) @ b).compute(), [-1980, 1], rtol=1e-5)
        assert_same(np.linalg.pinv(x, rtol=None), np.linalg.pinv(a, rtol=None))
        assert_same(np.linalg.lstsq(x, b)[0], np.linalg.lstsq(a, b)[0])
        assert np.linalg.matrix_rank(da.from_array(tall)) == np.linalg.matrix_rank(tall) == 1


@pytest.mark.parametrize("scale", [1e200, 1e-200, 1, 1e-310])
@pytest.mark.parametrize("ord", [None, 3, -2, 0.5])
def test_norms_neither_overflow_nor_underflow(scale, ord):
    a = np.array([[3.0, 4, 0 if ord != -2 else 5, 1], [1, 2, 2, 7]])
    found = linalg.norm(da.from_array(scale * a, 1), ord, axis=1).compute()
    np.testing.assert_allclose(found, scale * np.linalg.norm(a, ord, axis=1), rtol=1e-12)
    np.testing.assert_allclose(
        linalg.norm(da.from_array(scale * a, 1)), scale * np.linalg.norm(a), rtol=1e-12
    )


@pytest.mark.parametrize("row", [[1e300, np.inf, 0], [1e300, np.nan, 1], [0, 0, 0], [1e-300, 1, 1e300]])
def test_norms_of_mixed_blocks(row):
    np.testing.assert_equal(
        linalg.norm(da.from_array(np.array(row, float), 1)).compute(), np.hypot.reduce(row)
    )


def test_tiles_of_a_matrix_whose_norm_overflows():
    a = values((64, 64))
    with budget("100kB"):
        x = da.from_array(a * 1e306, 16)
        (q, r), s = linalg.qr(x), linalg.svdvals(x)
        assert "tiles" in daskblas.explain(r).algorithm
        q, r, s = dask.compute(q, r, s)
        with pytest.raises(linalg.LinAlgError, match="too large"):
            linalg.svdvals(da.full((64, 64), 1e307, chunks=16)).compute()
    assert_same(q @ (r / 1e306), a)
    assert_same(s / 1e306, scipy.linalg.svdvals(a), terms=1000)


@pytest.mark.parametrize("offset", [0, 1e8, 1.7e9])
def test_dummies_beside_a_time_stamp_get_the_shortest_solution(offset):
    steps = np.arange(300)
    a = np.c_[np.ones(300), np.eye(3)[steps % 3], offset + steps]
    with pytest.warns(LinAlgWarning, match="the shortest of many solutions: columns 0, 1, 2, 3 are"):
        x = linalg.lstsq(da.from_array(a, (70, 5)), a[:, 1:4] @ [1, 2, 3] + steps / 100)[0].compute()
    intercept = (6 - 3 * offset / 100) / 4
    np.testing.assert_allclose(x, [intercept, *(np.arange(1, 4) - offset / 100 - intercept), 0.01], rtol=1e-6)


def test_a_solution_that_rounding_keeps_from_being_the_shortest_is_not_called_so():
    start, duration = 1.7e9 + np.arange(300), np.random.default_rng(0).integers(1, 100, 300)
    a = np.c_[np.ones(300), start, start + duration, duration]
    with pytest.warns(LinAlgWarning, match="maybe not the shortest"):
        x = linalg.lstsq(a, 3.0 * duration)[0].compute()
    np.testing.assert_allclose(a @ x, 3 * duration, atol=1e-4)


@pytest.mark.parametrize("memory", [None, "100kB"])
def test_pinv_drops_nothing_in_silence_unless_it_is_given_a_cut_off(memory):
    a = values((64, 48)) * np.r_[1e-15, np.ones(47)]
    with budget(memory):
        assert ("tsqr" in daskblas.explain(linalg.pinv(a)).algorithm) == (memory is None)
        with pytest.warns(LinAlgWarning, match="rank 47, not 48"):
            found = linalg.pinv(a).compute()
        assert_same(found, linalg.pinv(a, rtol=1e-10).compute(), 1000)
        linalg.pinv(a[:, 1:]).compute()


@pytest.mark.parametrize("rcond", [1, 2, 0, -1])
def test_under_accelerate_an_rcond_outside_0_to_1_is_numpys(rcond):
    a, b = values((20, 3)), values(20)
    with daskblas.accelerate():
        x = np.linalg.lstsq(da.from_array(a), da.from_array(b), rcond=rcond)[0].compute()
    assert_same(x, np.linalg.lstsq(a, b, rcond=rcond)[0], 100)
