import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import DtypeError, ShapeError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, folder, load, no_computing, presented, store, values

X = values((40, 300))


@settings(max_examples=settings.default.max_examples // 4)
@given(st.data(), st.sampled_from(["f8", "f4", "c16", "i2", "?"]), st.booleans(), st.booleans())
def test_they_equal_numpy(data, dtype, rowvar, correlates):
    n, options = data.draw(st.integers(30, 40)), {"rowvar": rowvar}
    shapes = data.draw(st.lists(st.sampled_from([(5, n), (2, n), (1, n), (n,)]), min_size=1, max_size=2))
    arrays = [values(shape if rowvar else shape[::-1], dtype, i) for i, shape in enumerate(shapes)]
    weights = {"fweights": np.arange(n) % 4, "aweights": np.abs(values(n))}
    if not correlates:
        options |= {"bias": data.draw(st.booleans()), "ddof": data.draw(st.sampled_from([None, 0, 3]))}
        options |= {name: w for name, w in weights.items() if data.draw(st.booleans())}
    name = "corrcoef" if correlates else "cov"
    wanted = getattr(np, name)(*arrays, **options)
    options |= {
        key: da.from_array(options[key], 7) for key in weights if key in options and data.draw(st.booleans())
    }
    with folder() as path:
        operands = [data.draw(presented(x, path / str(i))) for i, x in enumerate(arrays)]
        with no_computing():
            result = getattr(daskblas, name)(*operands, **options)
        daskblas.to_zarr(result, path / "out")
        assert_same(result.compute(), wanted)
        assert_same(load(path / "out"), wanted)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("name", ["cov", "corrcoef"])
def test_a_mean_of_a_million_spreads_does_no_harm(tmp_path, name, dtype):
    shifted = (X + 1e6).astype(dtype)
    wanted = getattr(np, name)(shifted.astype("f8") - 1e6)  # that subtraction is exact
    for x in (store(tmp_path / "x", shifted, (20, 75)), da.from_array(shifted, (20, 75)).map_blocks(np.copy)):
        with budget("300kB"):
            got = getattr(daskblas, name)(x, dtype=dtype).compute()
        np.testing.assert_allclose(got, wanted, rtol=0, atol={"f8": 1e-10, "f4": 1e-6}[dtype])
        assert got.dtype == dtype


@pytest.mark.long
@pytest.mark.parametrize("name", ["cov", "corrcoef"])
def test_a_killed_run_resumes(tmp_path, name):
    x = store(tmp_path / "x", X, (8, 20))

    def run():
        return daskblas.to_zarr(getattr(daskblas, name)(x), tmp_path / "out")

    with budget("24kB"):
        plan = daskblas.explain(getattr(daskblas, name)(x))
        with killed_at(20, within=tmp_path / "out"):
            run()
        assert run().tiles_skipped > 0
    assert plan.resumes == "by recipe"
    assert_same(load(tmp_path / "out"), getattr(np, name)(X))


@pytest.mark.parametrize("name", ["cov", "corrcoef"])
def test_one_triangle_is_computed_and_the_centred_matrix_is_not_stored(tmp_path, name):
    stored = zarr.create_array(tmp_path / "x", shape=(8000, 100_000), chunks=(1000, 1000), dtype="f4")
    with budget("400MB"):
        plan = daskblas.explain(getattr(daskblas, name)(stored))
    assert plan.flops == 8000 * 8001 * 100_000 and plan.scratch_bytes < stored.nbytes / 4


def test_correlations_stay_within_one_and_a_constant_has_none():
    x = np.vstack([np.outer(values(50), X[0]), np.full(300, 3.0)])
    got = daskblas.corrcoef(x).compute()
    assert np.abs(got[:-1, :-1]).min() > 1 - 1e-14 and np.abs(got[:-1, :-1]).max() == 1
    assert np.isnan(got[-1]).all() and np.isnan(got[:, -1]).all()


@pytest.mark.parametrize("name", ["cov", "corrcoef"])
def test_an_unknown_number_of_observations(name):
    x = da.from_array(X.T, (100, 25))
    with no_computing():
        result = getattr(daskblas, name)(x[x[:, 0] > 0], rowvar=False)
    assert_same(result, getattr(np, name)(X.T[X[0] > 0], rowvar=False))


def test_too_few_observations():
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        assert np.isinf(daskblas.cov(X[:2, :3], ddof=3).compute()).all()
    with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
        assert_same(daskblas.corrcoef(X[:2, :1]), np.full((2, 2), np.nan))
    assert daskblas.cov(X[:0]).compute().shape == daskblas.corrcoef(X[:0]).compute().shape == (0, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"y": np.ones((2, 2, 300))}, ShapeError, "y has 3 axes"),
        ({"y": np.ones(299)}, ShapeError, "y has 299 observations but m has 300"),
        ({"ddof": 1.5}, UsageError, "whole number"),
        ({"fweights": np.ones(3)}, ShapeError, r"fweights has shape \(3,\)"),
        ({"fweights": np.full(300, 0.5)}, UsageError, "whole numbers"),
        ({"aweights": -np.ones(300)}, UsageError, "cannot be negative"),
        ({"aweights": np.zeros(300)}, UsageError, "sum to zero"),
        ({"aweights": np.ones(300, complex)}, DtypeError, "must be real"),
        ({"dtype": int}, DtypeError, "cannot hold"),
    ],
)
def test_bad_arguments(options, error, message):
    with no_computing(), pytest.raises(error, match=message):
        daskblas.cov(X, **options)


def test_lazy_weights_are_checked_as_they_are_computed():
    result = daskblas.cov(X, aweights=da.arange(300, chunks=100) - 1)
    with pytest.raises(UsageError, match="aweights cannot be negative"):
        result.compute()
