"""`polar` against SciPy, and what it gets from the engine: `explain`, resuming and the dashboard."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import daskblas
from daskblas.algorithms.polar import tasks
from daskblas.algorithms.tsqr.from_r import thin_svd
from daskblas.errors import BudgetError, DtypeError, LinAlgError, ShapeError, UsageError
from daskblas.linalg import polar
from tests.dashboard.test_dashboard import eventually, figures, own_client
from tests.engine.test_resume import killed_at
from tests.helpers import (
    FLOATS,
    assert_same,
    budget,
    folder,
    load,
    no_computing,
    presented,
    store,
    values,
    with_spectrum,
)

WHOLE, TILED = "10MB", "100kB"
SHAPE = (42, 36)
A, LOW_RANK = values(SHAPE), with_spectrum(SHAPE, np.ones(5))
both_ways = pytest.mark.parametrize("memory", [WHOLE, TILED])


@pytest.fixture(autouse=True)
def _one_thread():
    with dask.config.set(scheduler="sync"):
        yield


def errors(a, u, p, side):
    """The loss of orthogonality, the residual, and how negative p is, for an `a` of norm 1."""
    scale = np.linalg.norm(a, 2) or 1
    a, u, p = a.astype("c16") / scale, u.astype("c16"), p.astype("c16") / scale
    residual = np.linalg.norm(a - (u @ p if side == "right" else p @ u), 2)
    return np.array([np.abs(scipy.linalg.svdvals(u) - 1).max(), residual, -np.linalg.eigvalsh(p)[0]])


def assert_polar(a, u, p, side="right"):
    wanted = scipy.linalg.polar(a, side)
    assert [(x.shape, x.dtype) for x in (u, p)] == [(x.shape, x.dtype) for x in wanted]
    np.testing.assert_array_equal(p, p.conj().T)
    bound = np.maximum(3 * errors(a, *wanted, side), 30 * np.finfo(u.dtype).eps)
    assert (errors(a, u, p, side) <= bound).all()
    assert np.abs(p - wanted[1]).max() <= 2 * bound.max() * np.linalg.norm(a, 2)


def computed(a, side="right"):
    return dask.compute(*polar(a, side))


@both_ways
@pytest.mark.parametrize(
    ("shape", "side", "dtype"),
    [
        (SHAPE, "right", "f8"),
        (SHAPE, "left", "c16"),
        (SHAPE[::-1], "right", "c8"),
        (SHAPE[::-1], "left", "c16"),
        ((36, 36), "left", "c8"),
    ],
)
def test_it_equals_scipy(shape, side, dtype, memory):
    a = with_spectrum(shape, np.linspace(1, 2, 36), dtype)
    with budget(memory):
        assert ("tsqr" in daskblas.explain(polar(a, side)[0]).algorithm) == (memory == WHOLE)
        u, p = computed(a, side)
    assert_polar(a, u, p, side)
    assert_same(u, scipy.linalg.polar(a, side)[0])


@both_ways
@pytest.mark.parametrize(
    "a",
    [0 * A, LOW_RANK, with_spectrum(SHAPE, np.logspace(0, -18, 36)), 1e200 * A, 1e-200 * A],
    ids=["zero", "low rank", "ill-conditioned", "large", "small"],
)
def test_hard_matrices(a, memory):
    with budget(memory):
        assert_polar(a, *computed(a))


@seed(0)
@settings(max_examples=10, deadline=None, database=None)
@given(
    st.tuples(*[st.sampled_from([1, 2, 7, 31, 40])] * 2),
    st.integers(1, 40),
    st.sampled_from(FLOATS),
    st.sampled_from(["right", "left"]),
    st.sampled_from([TILED, "200kB", WHOLE]),
    st.data(),
)
def test_any_shape_chunking_and_budget(shape, rank, dtype, side, memory, data):
    a = with_spectrum(shape, 0.5 ** np.arange(min(rank, *shape)), dtype)
    with folder() as path, budget(memory):
        assert_polar(a, *computed(data.draw(presented(a, path / "a")), side), side)


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (0, 3)])
def test_an_empty_matrix(shape):
    for side, n in zip(("left", "right"), shape, strict=True):
        u, p = computed(np.zeros(shape, "c8"), side)
        assert_same(u, np.zeros(shape, "c8"))
        assert_same(p, np.zeros((n, n), "c8"))


def test_bad_arguments_are_refused_at_once():
    x = da.from_array(A, 10)
    with no_computing():
        with pytest.raises(UsageError, match="side must be 'right' or 'left', not 'up'"):
            polar(x, "up")
        for wrong in x[0], x[x[:, 0] > 0]:
            with pytest.raises(ShapeError, match=r"must be 2D|unknown chunk sizes"):
                polar(wrong)
        with pytest.raises(DtypeError):
            polar(A.astype(object))
        with budget("3kB"), pytest.raises(BudgetError, match=r"a budget of .* works"):
            polar(A)


@both_ways
def test_nan_and_overflow_are_errors(memory):
    a = A.T.copy()
    a[3, 7] = np.nan
    with budget(memory):
        with pytest.raises(LinAlgError, match=r"a has NaN.* at row 3, column 7"):
            computed(a)
        with pytest.raises(LinAlgError, match="too large for float64"):
            computed(np.full(SHAPE, 1e307))


def test_factors_of_different_calls_and_methods_fit(tmp_path):
    for memory in WHOLE, TILED:
        with budget(memory):
            for name, x in zip("up", polar(LOW_RANK), strict=True):
                daskblas.to_zarr(x, tmp_path / name / memory)
    assert not np.allclose(load(tmp_path / "u" / WHOLE), load(tmp_path / "u" / TILED))
    for first, second in (WHOLE, TILED), (TILED, WHOLE):
        assert_polar(LOW_RANK, load(tmp_path / "u" / first), load(tmp_path / "p" / second))


@pytest.mark.parametrize("shape", [(900, 6), SHAPE])
def test_it_is_explained_and_resumes(shape, tmp_path):
    a = with_spectrum(shape, np.ones(3))
    x = store(tmp_path / "a", a, (30, 18))

    def write(path):
        return daskblas.to_zarr_many(dict(zip((path / "u", path / "p"), polar(x), strict=True)))

    with budget(TILED):
        with no_computing():
            plan = daskblas.explain(*polar(x))
        whole = write(tmp_path / "whole")
        assert 0 < whole.flops <= 1.01 * plan.flops and whole.task_memory_bytes <= plan.task_memory_bytes
        with killed_at(6 if shape[0] == 900 else 5, within=tmp_path / "x"):
            write(tmp_path / "x")
        assert 0 < write(tmp_path / "x").flops < whole.flops
        assert write(tmp_path / "x").tasks == 0
    assert_polar(a, load(tmp_path / "x" / "u"), load(tmp_path / "x" / "p"))


def test_a_rerun_may_find_other_singular_vectors(tmp_path):
    """The larger p goes through a product in scratch, half of which is then from the first run."""

    def negated(r):
        w, s, vh = thin_svd(r)
        return -w, s, -vh

    a = with_spectrum((600, 8), np.ones(6))
    x = store(tmp_path / "a", a, (50, 8))
    with budget("60kB"):
        with killed_at(30):
            daskblas.to_zarr(polar(x, "left")[1], tmp_path / "p")
        with mock.patch.object(tasks, "thin_svd", negated):
            daskblas.to_zarr(polar(x, "left")[1], tmp_path / "p")
    assert_same(load(tmp_path / "p"), scipy.linalg.polar(a, "left")[1])


def test_the_dashboard_counts_it(tmp_path):
    with own_client(n_workers=1) as client, budget(TILED), dask.config.set(scheduler=client):
        report = daskblas.to_zarr(polar(A)[0], tmp_path / "u")
        eventually(lambda: (run := figures(client)["run"]) and run["flops"] == report.flops > 0)
        assert figures(client)["run"]["routines"]["polar"]["flops"] == report.flops
