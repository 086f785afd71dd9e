import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.algorithms.pca.bands import DenseBands
from daskblas.algorithms.pca.sparse_bands import GatheredBands, bands_of
from daskblas.cli import main
from daskblas.core.machine import Machine
from daskblas.errors import LinAlgError
from daskblas.linalg import pca
from daskblas.operands.tracing.surface import trace
from tests.algorithms.pca.reference import assert_fit, exact
from tests.helpers import budget, load

TALL, WIDE = (600, 80), (80, 600)
LONG = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("ignore:Writing zarr v2 data")


def counts(shape, dtype="f4", seed=0):
    """About a tenth is not zero, more in some blocks."""
    rng = np.random.default_rng(seed)
    rows, columns = (rng.integers(0, 4, n) for n in shape)
    return rng.poisson(0.03 + (rows[:, None] == columns) * 0.3 * 1.8**columns).astype(dtype)


def stored(path, a, layout="csr"):
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(getattr(scipy.sparse, f"{layout}_matrix")(a))
    cells.write_h5ad(path) if path.suffix == ".h5ad" else cells.write_zarr(path)
    return daskblas.open_matrix(path, "X")


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr("daskblas.algorithms.pca.bands.DenseBands.read", None)
    monkeypatch.setattr("daskblas.operands.sparse.form.Band.dense", None)


@pytest.mark.parametrize("method", ["covariance", pytest.param("tsqr", marks=LONG), "krylov"])
@pytest.mark.parametrize(
    ("shape", "layout"), [(TALL, "csr"), (WIDE, "csc"), (TALL, "csc"), pytest.param(WIDE, "csr", marks=LONG)]
)
def test_every_method_with_awkward_columns(tmp_path, method, shape, layout):
    a = counts(shape)
    a[:, 3], a[:, 4], a[:, 5] = np.nan, 0, 0.1
    a[:, 6:9] += 1e6
    a[17, 8] = 0
    options = {"scale": True, "weights": np.linspace(1, 2, shape[1])}
    with budget("4MB", workers=3):
        fit = pca(stored(tmp_path / "a.zarr", a, layout), 3, method=method, maxiter=25, **options)
        assert "sparse bands" in daskblas.explain(fit.components).algorithm
        assert not assert_fit(fit, a, 3, **options)["components"][:, 4:6].any()


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.tuples(st.integers(20, 90), st.integers(20, 90)),
    st.sampled_from(["csr", "csc", "coo", "blocks"]),
    st.sampled_from(["f4", "i2"]),
    st.booleans(),
    st.booleans(),
)
def test_any_sparse_operand(shape, kind, dtype, center, scale):
    a = counts(shape, dtype)
    if kind == "blocks":
        x = da.from_array(a, (17, 40)).map_blocks(scipy.sparse.csr_matrix)
    else:
        x = scipy.sparse.csr_array(a).asformat(kind)
    assert_fit(pca(x, 2, center=center, scale=scale), a, 2, center=center, scale=scale)


@pytest.mark.long
@pytest.mark.parametrize("method", ["covariance", "krylov"])
@pytest.mark.parametrize(("shape", "layout"), [(TALL, "csr"), (WIDE, "csc")])
def test_complex(method, shape, layout):
    a = counts(shape, "f8") * np.exp(1j * np.arange(shape[1])) + 1j * counts(shape, seed=1)
    assert_fit(pca(scipy.sparse.csr_array(a).asformat(layout), 3, method=method), a, 3)


@pytest.mark.parametrize("center", [False, True])
def test_normalised_selected_and_shifted_counts_stay_sparse(tmp_path, never_dense, center):
    a, genes = counts(TALL, "f8"), np.arange(80) % 5 > 0
    depth, shift = a.sum(1, keepdims=True) + 1, np.linspace(-1, 1, 64)

    def prepared(x):
        return np.log1p(x / depth * 100)[:, genes] - shift

    fit = pca(prepared(stored(tmp_path / "a.h5ad", a)), 3, center=center, method="covariance")
    assert_fit(fit, prepared(a), 3, center=center)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("shape", [(60, 20), (20, 60)])
@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("shift", [0, 1])
def test_an_empty_row_stays_zero_on_any_bands(tmp_path, monkeypatch, layout, shape, is_dense, shift):
    if is_dense:
        monkeypatch.setattr("daskblas.algorithms.pca.graph.bands_of", DenseBands.choices)
    a = counts(shape, "f8")
    a[5] = 0
    x = stored(tmp_path / "a.h5ad", a, layout)
    z = da.log1p(x / x.sum(1, keepdims=True) * 1e4)
    wanted = np.log1p(a / np.maximum(a.sum(1, keepdims=True), 1) * 1e4)
    assert_fit(pca(z - z.mean(0) if shift else z, 2).persist(), wanted - shift * wanted.mean(0), 2)


def test_a_variance_that_underflows_is_an_error():
    a = counts(TALL, "f8")
    a[:, 0] *= 1e-170
    with pytest.raises(LinAlgError, match="variance of a column of a underflows"):
        pca(scipy.sparse.csr_array(a), 2, scale=True, method="covariance").components.compute()


def test_a_shift_of_each_row(tmp_path):
    a = counts(TALL, "f8")
    shift = a.mean(1, keepdims=True)
    assert_fit(pca(stored(tmp_path / "a.zarr", a) - shift, 3), a - shift, 3)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_transform_and_nan(layout):
    a = counts(TALL)
    fit = pca(scipy.sparse.csr_array(a), 3).persist()
    new = scipy.sparse.csr_array(a[:50]).asformat(layout)
    np.testing.assert_allclose(fit.transform(new), exact(a, 3)["scores"][:50], atol=1e-3)
    a[41, 7] = np.nan
    x = scipy.sparse.csr_array(a).asformat(layout)
    for lazy in (fit.transform(x), pca(x, 3).components):
        with pytest.raises(LinAlgError, match="NaN at row 41, column 7"):
            lazy.compute()


def test_rows_gathered_from_columns_fit_however_skewed(tmp_path):
    a = np.zeros((4000, 50), "f4")
    a[:300] = 1 + np.arange(50)
    x, memory = stored(tmp_path / "a.zarr", a, "csc"), 200_000
    [bands] = (x for x in bands_of(trace(x), Machine(memory, 2)) if isinstance(x, GatheredBands))
    assert 0 < bands._gathered(range(4000), {}).nnz * 8 <= memory / 5
    found = [band.values for band in bands.read(range(4000), {}, False, "krylov")]
    np.testing.assert_array_equal(scipy.sparse.vstack(found).toarray(), a)


def test_no_task_needs_the_whole_indptr(tmp_path, monkeypatch):
    a = counts(TALL)
    with budget("4MB"):
        scores = pca(stored(tmp_path / "a.h5ad", a), 2, method="covariance").scores
    monkeypatch.setattr("daskblas.operands.sparse.form.SparseForm.offsets", None)
    np.testing.assert_allclose(scores, exact(a, 2)["scores"], atol=1e-3)


def test_the_command(tmp_path, capsys):
    stored(tmp_path / "a.h5ad", a := counts(TALL))
    outputs = [f"--{name}={tmp_path / name}" for name in ("scores", "explained-variance", "std")]
    assert main(["pca", str(tmp_path / "a.h5ad"), "--variable=X", "-k", "3", "--scale", *outputs]) == 0
    assert "pca" in capsys.readouterr().out
    wanted = exact(a, 3, scale=True)
    np.testing.assert_allclose(load(tmp_path / "scores"), wanted["scores"], atol=1e-3)
    np.testing.assert_allclose(load(tmp_path / "explained-variance"), wanted["explained_variance"], rtol=1e-4)
    np.testing.assert_allclose(load(tmp_path / "std"), wanted["scale"])
