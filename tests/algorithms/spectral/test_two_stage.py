"""`eigh` and the SVD by way of a band: their values, with budgets that force many tiles."""

import itertools
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.algorithms.spectral import graph
from daskblas.errors import LinAlgError, ShapeError, UsageError
from daskblas.kernels.cpu import tridiagonal
from tests.algorithms.spectral import families
from tests.algorithms.spectral.families import THRESHOLD, general, hermitian, many_tiles, ratios
from tests.algorithms.spectral.test_blocked import _in_one_thread, on_tiles  # noqa: F401
from tests.helpers import FLOATS, assert_same, budget, load, no_computing, store, values


@pytest.mark.parametrize(
    ("name", "dtype"), [*zip(families.HERMITIAN, itertools.cycle(["f8", "c8", "c16", "f4", "f8"]))]
)
def test_lapacks_ratios_for_eigh(name, dtype):
    assert families.eigh_ratios(name, 58, dtype).max() < THRESHOLD


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [*zip(families.GENERAL, itertools.cycle(FLOATS[::-1]), itertools.cycle([(50, 50), (61, 47), (46, 90)]))],
)
def test_lapacks_ratios_for_the_svd(name, dtype, shape):
    assert families.svd_ratios(name, shape, dtype).max() < THRESHOLD


@settings(max_examples=25)
@given(st.data(), st.integers(1, 26), st.integers(0, 9), st.sampled_from(FLOATS), st.booleans())
def test_any_plan(data, n, more, dtype, is_hermitian):
    band, name = data.draw(st.integers(1, 5)), data.draw(st.sampled_from(["random", "ones", "band"]))
    fields = {
        "band": band,
        "side": band * data.draw(st.integers(1 + (band < 3), 3)),
        "classes": data.draw(st.sampled_from([1, 2, 4, 6])),
        "sweeps": data.draw(st.integers(1, 7)),
        "lapack_size": data.draw(st.integers(2, 9)),
        "height": data.draw(st.integers(1, 9)),
        "width": data.draw(st.integers(1, 3)),
        "step_terms": data.draw(st.sampled_from([3000, 10**9])),
    }
    plan = graph.plan_two_stage
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graph, "plan_two_stage", lambda *a, **k: replace(plan(*a, **k), **fields))
        for module in (linalg._eigh, linalg._svd):
            patch.setattr(module, "first_that_fits", lambda whole, tiled, *_: tiled())
        if is_hermitian:
            w, v = on_tiles(*linalg.eigh(a := hermitian(name, n, dtype)))
            assert ratios(a, v, w, v, np.linalg.eigvalsh).max() < THRESHOLD
        else:
            a = general(name, (n, n + more)[:: data.draw(st.sampled_from([1, -1]))], dtype)
            u, s, vh = on_tiles(*linalg.svd(a, coerce_signs=data.draw(st.booleans())))
            assert ratios(a, u, s, vh.conj().T, np.linalg.svdvals).max() < THRESHOLD


def test_a_diagonal_matrix_keeps_its_tiny_values():
    d = np.random.default_rng(0).permutation(np.r_[0, 0, np.logspace(-120, 0, 58)])
    with many_tiles((60, 60), "f8"):
        w, s = on_tiles(linalg.eigvalsh(np.diag(d)), linalg.svdvals(np.diag(-d)))
    np.testing.assert_allclose([w, s[::-1]], [np.sort(d)] * 2, rtol=1e-15)


def test_more_than_64_tiles_a_side():
    a = da.ones((3000, 3000), chunks=100)
    with budget("3MB"), no_computing():
        assert min(x.numblocks[0] for x in (linalg.eigh(a)[1], linalg.svd(a)[0])) > 64
    with budget("900kB"), no_computing():
        assert linalg.qr(a.rechunk(50))[0].numblocks[0] > 64
    with budget("1MB"), no_computing(), pytest.raises(UsageError, match="tasks, but the limit"):
        linalg.qr(da.ones((3000, 10**7), chunks=(100, 1000)))


@pytest.mark.parametrize("memory", ["70kB", "1GB"])
def test_subsets_from_the_middle(memory, tmp_path):
    a = hermitian("random", 64, "f8")
    wanted, vectors = dask.compute(*linalg.eigh(a))
    lo, hi = (wanted[20] + wanted[21]) / 2, (wanted[30] + wanted[31]) / 2
    with budget(memory):
        for i, options in enumerate([{"subset_by_index": [21, 30]}, {"subset_by_value": np.array([lo, hi])}]):
            w, v = linalg.eigh(a, **options)
            daskblas.to_zarr_many({tmp_path / f"w{i}": w, tmp_path / f"v{i}": v})
            assert_same(load(tmp_path / f"w{i}"), wanted[21:31], terms=1e3)
            assert_same(load(tmp_path / f"v{i}"), vectors[:, 21:31], terms=1e6)
        assert_same(linalg.eigvalsh(a, subset_by_value=(-np.inf, lo)), wanted[:21], terms=1e3)
        assert [x.compute().shape for x in linalg.eigh(a, subset_by_value=(1e3, np.inf))] == [(0,), (64, 0)]


def test_an_interval_has_its_upper_end_only():
    a = np.diag(np.arange(5, dtype="f4"))
    assert linalg.eigvalsh(a, subset_by_value=(1, 3)).compute().tolist() == [2, 3]
    assert_same(
        linalg.eigvalsh(a / 10, subset_by_value=(0.2, 0.4)),
        scipy.linalg.eigvalsh(a / 10, subset_by_value=(0.2, 0.4)),
    )


def test_the_pairs_of_an_interval_fit_each_other_even_if_the_input_changes(tmp_path):
    a = hermitian("random", 30, "f8")
    w, v = linalg.eigh(store(tmp_path, a, (10, 10)), subset_by_value=(0, np.inf))
    zarr.open_array(tmp_path)[:] = a = a @ a
    w, v = dask.compute(w, v)
    assert_same(a @ v, v * w)


@pytest.mark.filterwarnings("ignore:a has rank")
def test_the_shortest_solution_where_a_null_vector_fades_out():
    a, b = np.eye(70) - np.triu(np.ones((70, 70)), 1), values(70)
    with budget("110kB"):
        assert_same(on_tiles(linalg.lstsq(a, b)[0])[0], np.linalg.lstsq(a, b)[0], terms=1e4)


def test_the_pseudo_inverse_of_a_huge_matrix_without_full_rank():
    a = values((80, 60)) * np.logspace(-15, 0, 60)
    with budget("100kB"):
        assert_same(
            on_tiles(linalg.pinv(a * 1e304, rtol=1e-3))[0] * 1e304, np.linalg.pinv(a, 1e-3), terms=1e4
        )


def test_only_the_vectors_of_a_subset_cost_anything():
    a = da.ones((4000, 4000), chunks=500)
    with budget("100MB"):
        none, tenth, whole = (
            daskblas.explain(x).flops
            for x in (linalg.eigvalsh(a), linalg.eigh(a, subset_by_index=[1000, 1399])[1], linalg.eigh(a)[1])
        )
    assert tenth - none == pytest.approx((whole - none) / 10, rel=0.01)


@pytest.mark.parametrize(
    ("dtype", "lower", "memory"),
    [("f8", True, "90kB"), ("c16", False, "160kB"), ("c8", True, "1GB"), ("f4", False, "1GB")],
)
def test_the_generalised_problem(dtype, lower, memory, tmp_path):
    a, b = hermitian("random", 64, dtype), hermitian("definite even", 64, dtype) + np.eye(64, dtype=dtype) / 8
    half = [
        np.where(np.tri(64, dtype=bool) if lower else np.tri(64, dtype=bool).T, x, np.nan) for x in (a, b)
    ]
    wanted = scipy.linalg.eigh(a, b, eigvals_only=True)
    with budget(memory):
        w, v = linalg.eigh(*half, lower=lower)
        daskblas.to_zarr_many({tmp_path / "w": w, tmp_path / "v": v})
        assert daskblas.to_zarr_many({tmp_path / "w": w, tmp_path / "v": v}).tasks == 0
        part = dask.compute(*linalg.eigh(*half, lower=lower, subset_by_value=(0, np.inf)))
    w, v = load(tmp_path / "w"), load(tmp_path / "v")
    assert_same(w, wanted, terms=1e4)
    assert_same(v.conj().T @ b @ v, np.eye(64, dtype=dtype), terms=1e4)
    assert_same(a @ v, b @ v * w, terms=1e4)
    assert_same(part[0], w[w > 0], terms=1e4)
    assert_same(a @ part[1], b @ part[1] * part[0], terms=1e4)


@pytest.mark.parametrize("shapes", [((3, 1), (2,)), ((), (3,)), ((3,), ())])
def test_generalised_stacks(shapes):
    a, x = (values((*shape, 20, 20), "c16", seed) for seed, shape in enumerate(shapes))
    b = x @ x.conj().mT + np.eye(20)
    w, v = dask.compute(*linalg.eigh(a, b, lower=False))
    assert_same(linalg.eigvalsh(a, b, lower=False), w)
    a, b = np.broadcast_arrays(a, b)
    for i in np.ndindex(a.shape[:-2]):
        assert_same(w[i], scipy.linalg.eigvalsh(a[i], b[i], lower=False), terms=1e4)
        assert_same(v[i], linalg.eigh(a[i], b[i], lower=False)[1], terms=1e7)


def test_bad_input():
    a, b = hermitian("random", 60, "f8"), np.eye(60)
    with no_computing():
        with pytest.raises(ShapeError, match=r"b has shape \(3, 3\) but a has \(60, 60\)"):
            linalg.eigh(a, np.eye(3))
        for options in ({"subset_by_value": x} for x in [(1, 1), (0, np.nan), 3, ("a", "b"), (0j, 1)]):
            with pytest.raises(UsageError, match="subset_by_value must"):
                linalg.eigh(a, **options)
        with pytest.raises(UsageError, match="not both"):
            linalg.eigh(a, subset_by_value=(0, 1), subset_by_index=(0, 1))
        with pytest.raises(UsageError, match="takes no stack"):
            linalg.eigh(a[None], subset_by_value=(0, 1))
        for routine in (linalg.eigh, linalg.eigvalsh, linalg.svd, linalg.svdvals):
            with pytest.raises(UsageError, match="method must be"):
                routine(a, method="qdwh")
    with many_tiles(a.shape, "f8"):
        for stack in ((), (None,)):
            with pytest.raises(LinAlgError, match="b is not positive definite"):
                linalg.eigvalsh(a[stack], a[stack]).compute()
        for bad in (np.nan, np.inf):
            spoilt = np.where((np.arange(60)[:, None] == 41) & (np.arange(60) == 7), bad, b)
            for name, arguments in [("a", [spoilt]), ("b", [a, spoilt])]:
                with pytest.raises(LinAlgError, match=f"^{name} has NaN or infinity at row 41, column 7"):
                    linalg.eigvalsh(*arguments).compute()
            with pytest.raises(LinAlgError, match=r"^a, reduced by the Cholesky factor of b, has NaN"):
                linalg.eigvalsh(spoilt, b).compute()


@pytest.mark.parametrize(
    ("routine", "name"),
    [
        *((linalg.eigh, x) for x in ("dsterf", "dstedc", "dlaed4")),
        *((linalg.svd, x) for x in ("dbdsqr", "dbdsdc", "dlasd4")),
    ],
)
def test_a_stage_that_does_not_converge_raises(routine, name, monkeypatch):
    def failing(called, *args, call=tridiagonal.call):
        call(called, *args)
        args[-1][...] = called == name

    monkeypatch.setattr(tridiagonal, "call", failing)
    with many_tiles((48, 48), "f8"), pytest.raises(LinAlgError, match=f"{name} did not converge"):
        dask.compute(*routine(values((48, 48), seed=sum(name.encode()))))
