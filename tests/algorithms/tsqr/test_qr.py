import functools
import json
from contextlib import contextmanager
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.io
import zarr
from hypothesis import given, reject
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr import tasks as tsqr_tasks
from daskblas.errors import BudgetError, DtypeError, ShapeError, UsageError
from daskblas.kernels import householder
from daskblas.kernels.cpu.qr import CholeskyQr, factor_block, space_for
from daskblas.storage import local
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
    public_data,
    regular_chunks,
    store,
    values,
    with_spectrum,
)

HARD = with_spectrum((4000, 12), np.r_[np.logspace(0, -15, 9), 0, 0, 0])


@given(st.data(), st.integers(0, 700), st.integers(0, 14), st.booleans(), st.sampled_from(FLOATS))
def test_any_shape_chunking_and_budget(data, long, short, wide, dtype):
    a = values((short, long) if wide else (long, short), dtype)
    memory = data.draw(st.sampled_from([None, "1MB", "200kB"]))
    with folder() as path, budget(memory, data.draw(st.integers(1, 5))):
        x = data.draw(presented(a, path / "a"))
        options = data.draw(st.sampled_from([{}, {"chunks": data.draw(regular_chunks(a.shape))}]))
        try:
            with no_computing():
                q, r = linalg.qr(x)
            daskblas.to_zarr_many({path / "q": q, path / "r": r}, **options)
        except BudgetError:
            assert memory == "200kB" and a.nbytes > 30_000
            reject()
        k = min(a.shape)
        assert (q.shape, r.shape, q.dtype, r.dtype) == ((len(a), k), (k, a.shape[1]), dtype, dtype)
        assert_stable(a, load(path / "q"), r := r.compute())
        assert_stable(a, q.compute(), load(path / "r"))
        assert (np.triu(r) == r).all() and (r.diagonal() == abs(r.diagonal())).all()
        assert_same(linalg.qr(x, mode="r"), r)


@functools.lru_cache(2)
def singular_vectors(shape, kind):
    return [np.linalg.qr(values((n, min(shape)), kind, i))[0] for i, n in enumerate(shape)]


def quick_errors(a, q, r):
    """`qr_errors` for entries of ordinary size. Each 2-norm comes from the smaller Gram matrix."""
    a, q, r = (x.astype(np.result_type(x, "f8"), copy=False) for x in (a, q, r))
    matrices = q.conj().T @ q - np.eye(len(r)), a - q @ r, a
    grams = (x.conj().T @ x if len(x) > x.shape[1] else x @ x.conj().T for x in matrices)
    loss, residual, norm = (np.linalg.eigvalsh(gram)[-1] ** 0.5 for gram in grams)
    return np.array([loss, residual / (norm or 1)])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("digits", [0, 0.25, 0.5, 0.75, 1, "deficient", "zero"])
@pytest.mark.parametrize(("shape", "chunks"), [((6000, 40), (70, 25)), ((20_000, 70), -1), ((30, 900), 11)])
def test_stable_at_any_condition(dtype, digits, shape, chunks):
    k = min(shape)
    if isinstance(digits, str):
        a = values(shape, dtype) * (digits != "zero")
        a[:, 1::3], a[:, 5], a[2::3] = a[:, :1], 0, a[0]
        a[:, 1::3] = a[:, :1]
    else:
        u, v = singular_vectors(shape, np.result_type(dtype, "f8"))
        a = (u * (np.finfo(dtype).eps / 2) ** np.linspace(0, digits, k) @ v.conj().T).astype(dtype)
    with budget("40MB", workers=4):
        q, r = dask.compute(*linalg.qr(da.from_array(a, chunks)))
    if not (quick_errors(a, q, r) <= 50 * np.finfo(dtype).eps).all():  # only then do LAPACK's errors matter
        assert_stable(a, q, r)


KINDS_OF_BLOCK = {
    "plain": (lambda a: a, CholeskyQr),
    "scaled": (lambda a: a * np.geomspace(1e-6, 1e6, 24), CholeskyQr),
    "correlated": (lambda a: a + 30 * a[:, :1] + 5, CholeskyQr),
    "ill-conditioned": (lambda a: a @ with_spectrum((24, 24), np.geomspace(1, 1e-5, 24)), CholeskyQr),
    "fitted": (
        lambda a: np.hstack([a[:, :5], a[:, :5] @ values((5, 19), a.dtype) + 1e-3 * a[:, 5:]]),
        CholeskyQr,
    ),
    "few values": (lambda a: np.where(np.arange(24) == 0, 0.1, 0.3 * (a.real > 0) + 0.01), CholeskyQr),
    "outliers": (
        lambda a: a * np.where(np.arange(len(a)) % 1999 == 7, 1e6, 1)[:, None],
        householder.HouseholderQr,
    ),
    "deficient": (lambda a: np.hstack([a[:, :23], a[:, :1]]), householder.HouseholderQr),
    "tiny": (lambda a: a * np.finfo(a.dtype).tiny ** 0.6, CholeskyQr),
    "huge": (lambda a: a * np.finfo(a.dtype).max ** 0.6, CholeskyQr),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS_OF_BLOCK)
def test_cholesky_qr_is_used_only_where_it_is_as_good(dtype, kind):
    change, method = KINDS_OF_BLOCK[kind]
    a = change(values((8000, 24), dtype)).astype(dtype)
    block, q = (
        factor_block([a[:, :5], a[:, 5:]], np.empty(space_for(*a.shape, a.dtype), dtype)),
        np.empty_like(a),
    )
    block.times(np.eye(24, dtype=dtype), q)
    assert type(block) is method
    scale = abs(a).max(0)
    assert_stable(a / scale, q, block.r / scale)


@pytest.mark.parametrize("name", ["ash219", "lp_afiro", "Ragusa16", "w156", "west0067"])
def test_public_matrices(name):
    a = scipy.io.mmread(public_data(f"mtx/{name}.mtx")).toarray() + 0.0
    assert_stable(a, *dask.compute(*linalg.qr(da.from_array(a, 10))))
    assert linalg.matrix_rank(da.from_array(a, 10)) == np.linalg.matrix_rank(a)


def test_the_bits_do_not_depend_on_the_cluster(tmp_path):
    x, found = store(tmp_path, HARD, (70, 5)), []
    for cluster in (("100kB", 1), ("300kB", 7), (None, 2)):
        with budget(*cluster):
            q, r = linalg.qr(x)
            found.append((q.compute().tobytes(), linalg.qr(x, mode="r").compute().tobytes()))
            assert (q.name, r.name) == tuple(y.name for y in linalg.qr(x))
    assert len(set(found)) == 1


@contextmanager
def another_kernel(*during):
    """LAPACK works in other panels, and so rounds differently, inside these tasks."""

    def switched(function):
        def wrapped(*args):
            with mock.patch.object(householder, "_panel_width", lambda n: 1):
                return function(*args)

        return wrapped

    changes = {name: switched(getattr(tsqr_tasks, name)) for name in during}
    with mock.patch.multiple(tsqr_tasks, **changes), dask.config.set(scheduler="sync"):
        yield


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("during", [["long_tile"], ["split"], ["factor_leaf", "join"]])
def test_a_second_pass_on_another_kernel_is_reconciled(dtype, during):
    a = with_spectrum((4000, 12), np.r_[np.logspace(0, -15, 9), 0, 0, 0], dtype) * np.logspace(
        0, 5, 12, dtype="f4"
    )
    with budget("400kB"), another_kernel(*during):
        q, r = dask.compute(*linalg.qr(da.from_array(a, (200, 12))))
    assert_stable(a, q, r)
    assert (abs(a - q @ r).max(0) <= 100 * np.finfo(dtype).eps * np.linalg.norm(a, axis=0)).all()


def test_another_kernel_that_cannot_be_reconciled_raises(tmp_path):
    x = store(tmp_path / "a", HARD, (500, 12))
    with budget("400kB"), another_kernel("long_tile"), pytest.raises(linalg.LinAlgError, match="one kind"):
        daskblas.to_zarr(linalg.qr(x)[0], tmp_path / "q", chunks=(333, 12))


def test_an_input_that_changes_between_the_passes(tmp_path, monkeypatch):
    x, finished = store(tmp_path, HARD, (500, 12)), tsqr_tasks.apply_to_r

    def changing(*args):
        zarr.open_array(tmp_path)[7, 7] = 1
        return finished(*args)

    monkeypatch.setattr(tsqr_tasks, "apply_to_r", changing)
    with pytest.raises(linalg.LinAlgError, match="did it change"):
        linalg.qr(x)[0].compute()


@pytest.mark.parametrize("then", [lambda q: q, lambda q: q + 0])
def test_resuming_on_another_cluster_and_on_another_kernel(tmp_path, then):
    x = store(tmp_path / "a", HARD, (100, 12))

    def write(name):
        q, r = linalg.qr(x)
        report = daskblas.to_zarr_many({tmp_path / name / "q": then(q), tmp_path / name / "r": r})
        assert_stable(HARD, load(tmp_path / name / "q"), load(tmp_path / name / "r"))
        return report

    for name in ("same", "other"):
        with budget("150kB"), killed_at(25, tmp_path / name):
            write(name)
    assert "witness" in json.loads((tmp_path / "same/q/zarr.json").read_text())["attributes"]["daskblas"]
    with budget("300kB", workers=3):
        assert write("same").tiles_skipped > 0
        assert write("same").tasks == 0
        with another_kernel("factor_leaf"), pytest.warns(RuntimeWarning, match="starting again"):
            assert write("other").tiles_skipped == 0


@pytest.mark.parametrize(("mode", "passes"), [("r", 1), ("reduced", 2)])
@pytest.mark.parametrize("chunks", [(1000, 20), (130, 7), (9, 20)])
@pytest.mark.parametrize("centred", [False, True])
def test_passes_and_plan(tmp_path, mode, passes, chunks, centred):
    x = store(tmp_path / "a", values((chunks[0] * (9000 // chunks[0]), 20)), chunks)
    stored = x.npartitions * chunks[0] * chunks[1] * 8
    with budget("2MB", workers=3):
        results = linalg.qr((x - x.mean(0)) * np.arange(20) if centred else x, mode=mode)
        results = [results] if mode == "r" else results
        with no_computing():
            plan = daskblas.explain(*results)
        report = daskblas.to_zarr_many({tmp_path / str(i): y for i, y in enumerate(results)})
    assert [plan.bytes_read, report.bytes_read] == pytest.approx([(passes + centred) * stored] * 2, rel=0.01)
    assert (report.tasks, report.flops) == (plan.tasks, plan.flops)
    assert report.task_memory_bytes <= plan.task_memory_bytes <= 2e6
    assert "scratch" not in plan.algorithm


def test_a_large_lazy_operand_is_computed_once(tmp_path):
    calls = []
    x = da.from_array(HARD, (100, 12)).map_blocks(lambda b: calls.append(1) or b * len(calls), meta=HARD[:0])
    with budget("200kB"), dask.config.set(scheduler="sync"):
        q, r = linalg.qr(x)
        report = daskblas.to_zarr_many({tmp_path / "q": q, tmp_path / "r": r, tmp_path / "a": x})
    assert "scratch" in report.algorithm and len(calls) == x.npartitions
    assert_stable(*(load(tmp_path / name) for name in "aqr"))


@pytest.mark.parametrize("unknown", ["rows", "columns", "both"])
@pytest.mark.parametrize("chunks", [(4, 9), (50, 4)])
def test_unknown_sizes(unknown, chunks):
    a = values((300, 9), "c16")
    x, rows, columns = da.from_array(a, chunks), (a[:, 0].real > 0) & (np.arange(300) > 60), np.arange(9) != 3
    if unknown != "columns":
        x, a = x[da.from_array(rows, chunks[0])], a[rows]
    if unknown != "rows":
        x, a = x[:, da.from_array(columns, chunks[1])], a[:, columns]
    with no_computing():
        q, r = linalg.qr(x)
    assert_stable(a, q.compute(), r.compute())


def test_unknown_sizes_are_checked_as_the_tasks_run():
    x = da.from_array(values((4000, 9)), (2000, 9))
    with budget("100kB"), pytest.raises(BudgetError, match=r"block \d of a has 2000 rows"):
        linalg.qr(x[x[:, 0] > -9], mode="r").compute()
    with pytest.raises(ShapeError, match="shorter one"):
        linalg.qr(x[x[:, 0] > 3.5], mode="r").compute()


def test_dasks_other_names():
    a = values((5, 12))
    for routine in (linalg.tsqr, linalg.sfqr):
        assert_stable(a, *dask.compute(*routine(da.from_array(a, 4))))
    u, s, vh = dask.compute(*linalg.tsqr(a, compute_svd=True))
    assert_same(vh @ vh.T, np.eye(12))
    assert_same(u * s @ vh[:5], a)


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("routine", [lambda x: linalg.qr(x, mode="r"), linalg.svdvals, linalg.pinv])
def test_a_bad_entry_is_located(tmp_path, bad, word, turned, routine):
    a = values((900, 16))
    a[617, 4] = bad
    where = "row 4, column 617" if turned else "row 617, column 4"
    x = store(tmp_path, a.T if turned else a, (450, 450))
    with pytest.raises(np.linalg.LinAlgError, match=f"a has {word} at {where}:"):
        routine(x).compute()


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_extreme_scales(scale):
    a = values((900, 6))
    q, r = dask.compute(*linalg.qr(da.from_array(a * scale, 100)))
    assert_stable(a, q, r / scale)
    with pytest.raises(linalg.LinAlgError, match="too large for float32"):
        linalg.qr(np.full((900, 2), 1e38, "f4"), mode="r").compute()


def test_bad_arguments():
    with pytest.raises(ShapeError, match=r"a has shape \(3,\)"):
        linalg.qr(np.ones(3))
    with pytest.raises(UsageError, match="'complete'"):
        linalg.qr(np.eye(2), mode="complete")
    with pytest.raises(DtypeError, match="<U1"):
        linalg.qr([["a"]])
    assert [linalg.qr(np.eye(2, dtype=t), mode="r").dtype for t in ("?", "i1", "f2")] == ["f8", "f8", "f4"]
    x = da.ones((3000, 500), chunks=(20, 20))
    with budget("100kB"), no_computing(), pytest.raises(BudgetError, match="work on the tiles") as caught:
        linalg.qr(x)
    with budget(2 * caught.value.needed):
        linalg.qr(x)


def test_on_a_cluster_from_s3_to_s3(client, s3, s3_folder):
    x = store(f"{s3_folder}/a", HARD, (500, 12), storage_options=s3.options)
    with budget("500kB"):
        results = dict(zip((f"{s3_folder}/q", f"{s3_folder}/r"), linalg.qr(x), strict=True))
        daskblas.to_zarr_many(results, s3.options)
        assert_stable(HARD, *dask.compute(*results.values()))
    assert_stable(HARD, *(load(url, storage_options=s3.options) for url in results))


@pytest.mark.parametrize("memory", ["300kB", "600kB", "1MB", "2MB", "3MB"])
def test_r_from_a_call_of_its_own_fits_q(tmp_path, memory):
    a = values((8000, 20))
    a[:, 1] = a[:, 0]
    x = store(tmp_path, a, (500, 7))
    with budget(memory):
        assert_stable(a, daskblas.linalg.qr(x)[0].compute(), daskblas.linalg.qr(x, mode="r").compute())


@pytest.mark.parametrize(("chunks", "columns"), [((8192, 32), 32), ((9001, 32), 32), ((600, 256), 512)])
def test_a_matrix_too_large_for_the_page_cache_bypasses_it(tmp_path, monkeypatch, chunks, columns):
    a, direct, read_uncached = values((2 * chunks[0], columns)), [], local._read_uncached
    x = store(tmp_path, a, chunks)
    wanted = linalg.qr(x, mode="r").compute()
    monkeypatch.setattr(
        local, "_read_uncached", lambda *args: direct.append(read_uncached(*args)) or direct[-1]
    )
    assert np.array_equal(linalg.qr(x, mode="r").compute(), wanted) and not direct
    monkeypatch.setattr(local, "_host_bytes", lambda: a.nbytes)
    assert np.array_equal(linalg.qr(x, mode="r").compute(), wanted) and direct and not any(direct)
    monkeypatch.setattr(local, "_is_cached", lambda *args: False)
    assert np.array_equal(linalg.qr(x, mode="r").compute(), wanted)
    if not any(direct):
        pytest.skip("this file system has no direct I/O")
    assert all(direct[len(direct) // 2 :])


@pytest.mark.parametrize("flag", [local._RWF_DONTCACHE, 2**29], ids=["known", "refused"])
def test_a_q_too_large_for_the_page_cache(tmp_path, monkeypatch, flag):
    monkeypatch.setattr(local, "_host_bytes", lambda: 0)
    monkeypatch.setattr(local, "_RWF_DONTCACHE", flag)
    q, r = linalg.qr(HARD)
    daskblas.to_zarr(q, tmp_path, chunks=(900, 12))
    assert_stable(HARD, load(tmp_path), r.compute())
