from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr import from_r
from daskblas.errors import ShapeError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import (
    FLOATS,
    assert_same,
    assert_stable,
    budget,
    folder,
    load,
    no_computing,
    presented,
    store,
    values,
    with_spectrum,
)


def assert_svd(a, u, s, vh):
    assert_same(s, np.linalg.svd(a, compute_uv=False))
    assert_stable(a, u, s[:, None] * vh)
    assert_stable(a.T, vh.T, s[:, None] * u.T)


@given(st.data(), st.integers(0, 600), st.integers(0, 12), st.booleans(), st.sampled_from(FLOATS))
def test_any_shape_chunking_and_budget(data, long, short, wide, dtype):
    a = values((short, long) if wide else (long, short), dtype)
    with folder() as path, budget(data.draw(st.sampled_from([None, "700kB"])), data.draw(st.integers(1, 5))):
        x = data.draw(presented(a, path / "a"))
        with no_computing():
            lazy, inverse, rank = linalg.svd(x), linalg.pinv(x), linalg.matrix_rank(x)
        u, s, vh = (y.compute() for y in lazy)
        assert [(y.shape, y.dtype) for y in lazy] == [(y.shape, y.dtype) for y in (u, s, vh)]
        assert_svd(a, u, s, vh)
        assert (vh.sum(1).real > -0.02).all()
        daskblas.to_zarr_many({path / str(i): y for i, y in enumerate([*lazy, inverse, rank])})
        assert_svd(a, *(load(path / name) for name in "012"))
        assert_same(linalg.svd(x, compute_uv=False), s)
        assert_same(load(path / "3"), np.linalg.pinv(a), terms=100 * (s[0] / s[-1] if a.size else 1) ** 2)
        assert load(path / "4") == min(a.shape)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(900, 8), (8, 900)])
@pytest.mark.parametrize("centred", [False, True])
def test_signs_do_not_depend_on_the_chunking(dtype, shape, centred):
    a = with_spectrum(shape, np.arange(8, 0, -1), dtype)
    a = a - a.mean(1, keepdims=True) if centred else a
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    deciding = vh[np.arange(8), abs(vh).argmax(1)] if centred else vh.sum(1)
    turn = np.sign(deciding)
    for chunks in (-1, (100, 3), (3, 100), 37):
        with budget("300kB", workers=3):
            got = dask.compute(*linalg.svd(da.from_array(a, chunks)))
        assert_same(got[0][:, :7], (u * turn)[:, :7], terms=10**4)
        assert_same(got[2][:7], (vh * turn.conj()[:, None])[:7], terms=10**4)


def test_of_equal_largest_entries_the_first_is_positive():
    for row in (np.tile([-1.0, 1], 1), np.tile([-1.0, 1], 900)):
        for chunks in (-1, 7, 400):
            for a in (np.outer([1, 2, 3], row), np.outer([1, -2, 3], -row)):
                assert linalg.svd(da.from_array(a, chunks))[2][0, 0].compute() > 0


def test_a_wide_matrix_makes_nothing_larger_than_itself():
    a, sizes = values((8, 400)), []
    with dask.callbacks.Callback(posttask=lambda key, result, *_: sizes.append(dask.sizeof.sizeof(result))):
        assert_same(linalg.svdvals(da.from_array(a, (4, 400))), np.linalg.svdvals(a))
    assert max(sizes) <= a.nbytes


@pytest.mark.parametrize("turned", [False, True])
def test_passes(tmp_path, turned):
    x = store(tmp_path / "a", values((9000, 20)), (500, 20))
    with budget("2MB"):
        u, s, vh = linalg.svd(x.T if turned else x)
        for passes, results in ((1, [s, u if turned else vh]), (2, [u, s, vh])):
            plan = daskblas.explain(*results)
            report = daskblas.to_zarr_many({tmp_path / f"{passes}-{i}": y for i, y in enumerate(results)})
            assert [plan.bytes_read, report.bytes_read] == pytest.approx([passes * x.nbytes] * 2, rel=0.01)
            assert report.task_memory_bytes <= plan.task_memory_bytes <= 2e6


@pytest.mark.parametrize("turned", [False, True])
def test_unknown_sizes(turned):
    a = values((400, 6))
    a = a - a.mean(0)
    x = da.from_array(np.vstack([a, np.full((90, 6), np.nan)]), (40, 4))
    x = x[~da.isnan(x[:, 0])]
    x, a = (x.T, a.T) if turned else (x, a)
    with no_computing():
        lazy = linalg.svd(x)
    for got, wanted in zip(dask.compute(*lazy), dask.compute(*linalg.svd(a)), strict=True):
        assert_same(got, wanted, terms=10**5)
    assert_same(linalg.pinv(x).compute(), np.linalg.pinv(a))
    assert lazy[1].shape == (6,)


def test_cut_offs():
    a = with_spectrum((300, 4), [2, 1e-3, 1e-9, 0])
    options = [{}, {"tol": 1e-5}, {"rtol": 7e-4}, {"tol": 0.0007}]
    assert [linalg.matrix_rank(a, **o).compute() for o in options] == [3, 2, 1, 2]
    inverse, rank = linalg.pinv(a, atol=1e-5, return_rank=True)
    assert rank == 2
    assert_same(inverse, np.linalg.pinv(a, rtol=1e-6), terms=10**8)
    assert linalg.matrix_rank(np.ones(4)) == 1
    with pytest.raises(UsageError, match="rtol"):
        linalg.pinv(a, rtol=-1)


def test_many_rows_do_not_swallow_the_rank():
    a = with_spectrum((200_000, 3), [1, 0.01, 0], "f4")
    assert linalg.matrix_rank(a) == 2


@pytest.mark.parametrize("ord", [None, "fro", "nuc", 0, 1, -1, 2, -2, 3, 0.5, np.inf, -np.inf, "x"])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((7,), None), ((9, 5), None), ((5, 9), (1, 0)), ((9, 5), -1), ((4, 5, 6), (2, 0)), ((2, 3, 4), None)],
)
@pytest.mark.parametrize(("dtype", "keepdims"), [("i1", False), ("c8", True)])
def test_norm(ord, shape, axis, dtype, keepdims):
    a = values(shape, dtype)
    try:
        wanted = np.linalg.norm(a, ord, axis, keepdims)
    except ValueError:
        with pytest.raises(UsageError):
            linalg.norm(a, ord, axis)
    else:
        assert_same(linalg.norm(da.from_array(a, 3), ord, axis, keepdims), wanted)


def test_randomized_complex_of_low_rank():
    a = with_spectrum((120, 90), [3, 2, 1], "c16")
    u, s, vh = dask.compute(*linalg.svd_compressed(da.from_array(a, 40), 3, n_power_iter=0, seed=0))
    assert np.linalg.norm(u * s @ vh - a) < 1e-14 * np.linalg.norm(a)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    ("spectrum", "dtype", "options"),
    [(1 / np.sqrt(np.arange(1, 151)), "f8", {}), (0.5 ** np.arange(150), "f4", {"n_power_iter": 4})],
)
def test_randomized_values_are_within_a_hundredth(spectrum, dtype, options, turned):
    a = with_spectrum((150, 200) if turned else (200, 150), spectrum, dtype)
    u, s, vh = dask.compute(*linalg.svd_compressed(da.from_array(a, 64), 5, seed=1, **options))
    assert (u.dtype, s.dtype, vh.dtype) == (dtype,) * 3
    np.testing.assert_allclose(s, spectrum[:5], rtol=0.01)
    np.testing.assert_allclose(u.T @ a @ vh.T, np.diag(s), atol=1e-5)
    assert (vh.sum(1) > 0).all()


@pytest.mark.parametrize("shape", [(4, 60), (60, 4), (0, 3), (30, 25)])
def test_randomized_shapes(shape):
    u, s, vh = linalg.svd_compressed(values(shape, "i1"), 5, n_power_iter=1, compute=True)
    k = min(5, *shape)
    assert [np.shape(x.compute()) for x in (u, s, vh)] == [(shape[0], k), (k,), (k, shape[1])]


def test_randomized_follows_the_seed_alone():
    a = values((300, 280))
    runs = []
    for seed, chunks, memory in ((1, 50, None), (1, (70, 33), "400kB"), (2, 50, None), (None, 50, None)):
        with budget(memory):
            runs.append(
                linalg.svd_compressed(da.from_array(a, chunks), 3, n_power_iter=0, seed=seed)[0].compute()
            )
    assert [np.allclose(u, runs[0], atol=1e-10) for u in runs] == [True, True, False, False]
    for seed in (np.random.RandomState, np.random.default_rng, da.random.RandomState, da.random.default_rng):
        assert (
            len({linalg.svd_compressed(a, 3, n_power_iter=0, seed=seed(i))[1].name for i in (1, 1, 2)}) == 2
        )


def test_randomized_reads_again_for_each_pass_and_resumes(tmp_path):
    x = store(tmp_path / "a", with_spectrum((1200, 900), 0.7 ** np.arange(60)), (100, 100))

    def write():
        results = linalg.svd_compressed(x - x.mean(0), 4, n_power_iter=1, seed=0)
        return daskblas.to_zarr_many(dict(zip((tmp_path / name for name in "usv"), results, strict=True)))

    with budget("3MB"):
        plan = daskblas.explain(*linalg.svd_compressed(x - x.mean(0), 4, n_power_iter=1, seed=0))
        with killed_at(3, tmp_path / "u"):
            write()
        report = write()
        assert write().tasks == 0
    assert plan.bytes_read == pytest.approx((1 + 4) * x.nbytes, rel=0.01)
    assert report.bytes_read < x.nbytes / 4
    np.testing.assert_allclose(
        load(tmp_path / "s"), np.linalg.svdvals(np.asarray(x - x.mean(0)))[:4], rtol=1e-6
    )


def test_bad_arguments():
    for options in ({"k": 0}, {"k": 1.5}, {"n_power_iter": -1}, {"iterator": "x"}, {"seed": "x"}):
        with pytest.raises(UsageError, match=next(iter(options))):
            linalg.svd_compressed(np.eye(3), **{"k": 1} | options)
    with pytest.raises(NotImplementedError, match="full_matrices"):
        linalg.svd(np.eye(2), full_matrices=True)
    with pytest.raises(ShapeError, match="Array must be 2D"):
        linalg.svd(np.ones(2))
    with pytest.raises(linalg.LinAlgError, match="NaN"):
        linalg.svd_compressed(np.full((50, 50), np.nan), 2)[1].compute()


def test_the_rank_of_a_list():
    assert [int(linalg.matrix_rank(x)) for x in ([1.0, 2.0], [0.0, 0.0])] == [1, 0]


@pytest.mark.filterwarnings("ignore:.*starting again")
@pytest.mark.parametrize("gram", [False, True])
def test_a_rerun_never_mixes_small_factors_with_other_signs(gram, tmp_path):
    a, thin_svd = values((600, 8)), from_r.thin_svd
    x = store(tmp_path / "a", a, (50, 8))

    def negated(r):  # as another LAPACK may give it
        u, s, vh = thin_svd(r)
        return -u, s, -vh

    def run(path):
        _, s, vh = linalg.svd(x, coerce_signs=False)
        u = daskblas.matmul(x, vh.T / s)
        daskblas.to_zarr(daskblas.gram(u.T) if gram else u, path, chunks=(50, 50 if gram else 8))

    for kill in (4, 10, 22, 34) if gram else (6, 10, 14):
        with budget("60kB"), dask.config.set(scheduler="sync"):
            with killed_at(kill):
                run(tmp_path / str(kill))
            with mock.patch.object(from_r, "thin_svd", negated):
                run(tmp_path / str(kill))
        found = load(tmp_path / str(kill))
        assert_same(found if gram else found @ found.T, a @ np.linalg.pinv(a), 100)
