import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.algorithms.spectral import band_tasks, lanczos
from daskblas.errors import ShapeError, UsageError
from tests.algorithms.spectral.test_blocked import (
    KINDS,
    PUBLIC,
    _in_one_thread,  # noqa: F401
    assert_near_lapack,
    norm,
    on_tiles,
    public,
    spectrum,
    tiles_of,
)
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


def hermitian(w, dtype="f8"):
    q = np.linalg.qr(values((len(w), len(w)), np.result_type(dtype, "f8")))[0]
    a = (q * w @ q.conj().T).astype(dtype)
    return (a + a.conj().T) / 2


def errors(a, w, v):
    a, v = (x.astype(np.result_type(x, "f8")) for x in (a, v))
    return np.array([norm(a @ v - v * w) / (norm(a) or 1), norm(v.conj().T @ v - np.eye(len(w)))])


def assert_eigh(a, w, v, subset=(0, None)):
    wanted = scipy.linalg.eigh(a, driver="evd")
    assert_near_lapack(errors(a, w, v), errors(a, *wanted), a.dtype)
    np.testing.assert_allclose(
        w, wanted[0][slice(*subset)], rtol=0, atol=50 * np.finfo(a.dtype).eps * norm(a)
    )
    assert (w[:-1] <= w[1:]).all()
    eps = np.finfo(a.dtype).eps
    assert (v.real.max(0) >= abs(v).max(0) * (1 - 3 * eps**0.5)).all()


@settings(max_examples=25)
@given(st.data(), st.integers(1, 30), st.booleans(), st.sampled_from(FLOATS))
def test_any_chunking_triangle_and_subset(data, n, lower, dtype):
    a = hermitian(values(n), dtype)
    lo = data.draw(st.integers(0, n - 1))
    subset = data.draw(st.sampled_from([None, [lo, n - 1], (0, lo)]))
    half = np.where(np.tri(n, dtype=bool) if lower else np.tri(n, dtype=bool).T, a, np.nan)
    with folder() as path:
        x = data.draw(presented(half, path / "a"))
        with no_computing():
            lazy = linalg.eigh(x, lower=lower, subset_by_index=subset)
        w, v = dask.compute(*lazy)
        assert [(y.shape, y.dtype) for y in lazy] == [(y.shape, y.dtype) for y in (w, v)]
        assert_eigh(a, w, v, (subset[0], subset[1] + 1) if subset else (0, n))
        daskblas.to_zarr(linalg.eigvalsh(x, lower=lower, subset_by_index=subset), path / "w")
        assert_same(load(path / "w"), w)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", KINDS)
def test_tiles_are_stable_for_any_spectrum(kind, dtype):
    a, lower = hermitian(spectrum(kind, 75, dtype) * (-1) ** np.arange(75), dtype), dtype in ("f4", "c16")
    with tiles_of(19, 75, dtype):
        for method in ("auto", "jacobi"):
            assert_eigh(
                a, *on_tiles(*linalg.eigh(np.tril(a) if lower else np.triu(a), lower=lower, method=method))
            )


@pytest.mark.parametrize(("name", "dtype"), [*zip(PUBLIC, (FLOATS[1:] + FLOATS[:1]) * 2, strict=True)])
def test_public_matrices(name, dtype):
    a = public(name, dtype)
    a = a if a.shape[0] == a.shape[1] else a.T @ a
    a = a + a.conj().T
    with tiles_of(max(8, len(a) // 4 + 1), len(a), a.dtype):
        assert_eigh(a, *dask.compute(*linalg.eigh(a)))


@pytest.mark.parametrize("side", [16, 400])
def test_jacobi_finds_the_small_values_of_a_badly_scaled_matrix(side):
    units = np.random.default_rng(0).permutation(np.logspace(0, -6, 64))
    a = with_spectrum((64, 64), np.linspace(1, 3, 64)) * units
    wanted, _, _, scales, *_ = scipy.linalg.lapack.dgejsv(a, joba=0, jobu=3, jobv=3)
    with tiles_of(side, 64, "f8"):
        s, w = on_tiles(linalg.svdvals(a, method="jacobi"), linalg.eigvalsh(a.T @ a, method="jacobi"))
    np.testing.assert_allclose([s, w[::-1] ** 0.5], [wanted * scales[0] / scales[1]] * 2, rtol=1e-13)


def test_tiles_give_what_lapack_gives():
    a = hermitian(np.arange(70.0), "c16")
    w, v = dask.compute(*linalg.eigh(a, subset_by_index=[20, 45]))
    with tiles_of(18, 70, "c16"):
        assert_same(on_tiles(linalg.eigvalsh(a, subset_by_index=[20, 45]))[0], w)
        assert_same(on_tiles(linalg.eigh(a, subset_by_index=[20, 45])[1])[0], v, terms=1e6)
        assert_eigh(0 * a, *on_tiles(*linalg.eigh(0 * a)))


@pytest.mark.parametrize(
    ("w", "dtype", "subset"),
    [
        (values(400), "f8", (397, 399)),
        (0.8 ** np.arange(400), "f4", (394, 398)),
        (np.r_[[-3.0] * 6, np.zeros(394)], "c8", (1, 3)),
        (np.r_[-1e9, -1e9, np.ones(398)] * 1e100, "c16", (0, 3)),
    ],
)
def test_a_few_pairs_at_one_end_are_found_by_lanczos(w, dtype, subset, tmp_path, monkeypatch):
    monkeypatch.setattr(lanczos, "passes_worth_trying", lambda *_: 100)
    monkeypatch.setattr(band_tasks, "first_panel", None)
    a = hermitian(w, dtype)
    with budget(lanczos.lanczos_bytes(400, 22, a.itemsize)):
        w, v = linalg.eigh(a, subset_by_index=subset)
        report = daskblas.to_zarr_many({tmp_path / "w": w, tmp_path / "v": v})
    assert "through scratch" in report.algorithm
    assert report.flops < 14 * 400**3 * (4 if a.dtype.kind == "c" else 1)
    assert_eigh(a, load(tmp_path / "w"), load(tmp_path / "v"), (subset[0], subset[1] + 1))


def test_where_lanczos_fails_the_reduction_takes_over(monkeypatch):
    monkeypatch.setattr(lanczos, "passes_worth_trying", lambda *_: 2)
    a = hermitian(values(300, seed=3))
    with budget("1.6MB"):
        assert_eigh(a, *on_tiles(*linalg.eigh(a, subset_by_index=[299, 299])), (299, 300))


def test_lanczos_is_tried_for_no_longer_than_a_reduction_takes():
    a = da.ones((6000, 6000), chunks=1000)
    with budget("500MB"):
        few, every = (daskblas.explain(linalg.eigvalsh(a, subset_by_index=x)) for x in ([0, 9], None))
    assert "Lanczos" in few.algorithm and "Lanczos" not in every.algorithm
    assert few.flops < 2 * every.flops


def test_chunks_of_the_other_triangle_need_not_exist(tmp_path):
    a = hermitian(values(80))
    store(tmp_path, a, (10, 10))
    for i, j in zip(*np.triu_indices(8, 1), strict=True):
        (tmp_path / f"c/{i}/{j}").unlink()
    for memory in ("200kB", "1GB"):
        with budget(memory):
            w = linalg.eigvalsh(daskblas.from_zarr(tmp_path, missing_chunks="raise"))
            assert_same(w, np.linalg.eigvalsh(a))


def test_bad_input():
    with pytest.raises(ShapeError, match="must be square"):
        linalg.eigh(np.ones((2, 3)))
    for subset in ([1, 0], [0, 3], [-1, 1], [0.0, 1], 2):
        with pytest.raises(UsageError, match="subset_by_index"):
            linalg.eigh(np.eye(3), subset_by_index=subset)
    with pytest.raises(linalg.LinAlgError, match="row 1, column 0"):
        linalg.eigvalsh([[1, 0], [np.inf, 1]]).compute()
    with pytest.raises(linalg.LinAlgError, match="too large for float32"):
        linalg.eigvalsh(np.full((9, 9), 1e38, "f4")).compute()
    assert [x.compute().shape for x in linalg.eigh(np.ones((0, 0)))] == [(0,), (0, 0)]
