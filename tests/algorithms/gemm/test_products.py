import warnings

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import daskblas
from daskblas.errors import BudgetError, OverflowWarning
from tests.helpers import (
    assert_same,
    budget,
    folder,
    load,
    no_computing,
    ragged_chunks,
    regular_chunks,
    store,
    values,
)

pytestmark = pytest.mark.filterwarnings("ignore::daskblas.errors.OverflowWarning")

DTYPES = ["f8", "f4", "c8", "c16", "f2", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "?"]
budgets = st.builds(budget, st.sampled_from([None, "40kB", "100kB"]), st.sampled_from([1, 2, 7]))


def dressed(data, array, path):
    """`array` as one of the things that a user may pass."""
    kind = data.draw(st.sampled_from(["stored", "chunked", "lazy", "numpy"]))
    if kind == "stored":
        return store(path, array, data.draw(regular_chunks(array.shape)))
    if kind == "numpy":
        return array
    chunked = da.from_array(array, data.draw(ragged_chunks(array.shape)))
    return chunked if kind == "chunked" else chunked.map_blocks(np.copy)


def check_both_ways(data, routine, arrays, wanted):
    with folder() as path, data.draw(budgets):
        operands = [dressed(data, array, path / str(i)) for i, array in enumerate(arrays)]
        chunks = data.draw(regular_chunks(wanted.shape))

        def planned():
            with no_computing():
                result = routine(*operands)
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
            return result

        def or_with_the_named_budget(call):
            try:
                return call()
            except BudgetError as error:
                assert max(x.size for x in (*arrays, wanted)) * 16 > 8_000
                with dask.config.set({"daskblas.memory": error.needed}):
                    return call()

        result = or_with_the_named_budget(planned)
        assert_same(result.compute(), wanted)
        or_with_the_named_budget(lambda: daskblas.to_zarr(result, path / "out", chunks=chunks))
        assert_same(load(path / "out"), wanted)


@given(st.data())
def test_matmul_equals_numpy(data):
    signature = np.matmul.signature
    shapes = data.draw(
        hnp.mutually_broadcastable_shapes(signature=signature, max_dims=2, min_side=0, max_side=6)
    )
    a, b = (values(s, data.draw(st.sampled_from(DTYPES)), i) for i, s in enumerate(shapes.input_shapes))
    if np.result_type(a, b).kind in "fc":  # whole-range integers would overflow or cancel
        a, b = (x % 5 if x.dtype.kind in "iu" else x for x in (a, b))
    check_both_ways(data, daskblas.matmul, (a, b), np.asarray(a @ b))


@given(st.data(), st.tuples(*[st.integers(1, 90)] * 3), st.sampled_from(DTYPES))
def test_matrices_of_many_tiles(data, sizes, dtype):
    a, b = values(sizes[:2], dtype), values(sizes[1:], dtype, 1)
    check_both_ways(data, daskblas.matmul, (a, b), a @ b)


@given(st.data(), st.tuples(*[st.integers(0, 90)] * 2), st.sampled_from(DTYPES))
def test_symmetric_products(data, shape, dtype):
    a = values(shape, dtype)
    routine, wanted = data.draw(
        st.sampled_from(
            [
                (daskblas.gram, (a.conj() if a.dtype.kind == "c" else a).T @ a),
                (lambda x: daskblas.matmul(x, x.T), a @ a.T),
                (lambda x: daskblas.matmul(x, np.conj(x).T), a @ np.conj(a).T),
                (lambda x: daskblas.dot(x.T, x), a.T @ a),
            ]
        )
    )
    check_both_ways(data, routine, (a,), wanted)


@given(st.data(), st.sampled_from(["f8", "c16", "i4"]))
def test_tensordot_equals_numpy(data, dtype):
    sides = st.lists(st.integers(0, 5), max_size=2)
    rows, inner, cols = data.draw(sides), data.draw(sides), data.draw(sides)
    left = data.draw(st.permutations(range(len(rows + inner))))
    right = data.draw(st.permutations(range(len(inner + cols))))
    a, b = values(rows + inner, dtype).transpose(left), values(inner + cols, dtype, 1).transpose(right)
    axes = [left.index(len(rows) + i) for i in range(len(inner))], [right.index(i) for i in range(len(inner))]
    check_both_ways(data, lambda x, y: daskblas.tensordot(x, y, axes), (a, b), np.tensordot(a, b, axes))


@given(st.data(), st.tuples(*[st.integers(0, 50)] * 3), st.sampled_from(["f8", "f4", "c16", "i8"]))
def test_gemm_equals_numpy(data, sizes, dtype):
    m, k, n = sizes
    c_shape = data.draw(st.sampled_from([(m, n), (n,), (m, 1), ()]))
    a, b, c = values((m, k), dtype), values((k, n), dtype, 1), values(c_shape, dtype, 2)
    factors = st.sampled_from([1, -3, 2] if dtype == "i8" else [1, -0.5, 2j])
    alpha, beta = data.draw(factors), data.draw(factors)
    wanted = alpha * (a @ b) + beta * c
    check_both_ways(data, lambda *x: daskblas.gemm(*x, alpha=alpha, beta=beta), (a, b, c), wanted)


@pytest.mark.parametrize("refused", ["the product", "the output"])
def test_the_budget_that_a_refusal_names_gives_the_right_product(tmp_path, refused):
    a = values((90, 90))
    x = store(tmp_path / "a", a, (90, 90) if refused == "the product" else (10, 10))

    def write():
        daskblas.to_zarr(daskblas.matmul(x, x), tmp_path / "c", chunks=(90, 90))

    with budget("40kB"), pytest.raises(BudgetError) as caught:
        write()
    with budget(caught.value.needed):
        write()
    assert_same(load(tmp_path / "c"), a @ a)


def test_gemm_does_not_read_c_when_beta_is_zero():
    a = values((4, 4))
    assert_same(daskblas.gemm(a, a, np.full((4, 4), np.nan), alpha=2), 2 * a @ a)


@pytest.mark.parametrize("alpha", [2.0, 1 + 1j])
def test_scaled_hermitian_product(tmp_path, alpha):
    a = values((60, 30), "c16")
    x = store(tmp_path, a, (10, 10))
    with budget("50kB"):
        assert_same(daskblas.gemm(x, x.conj().T, alpha=alpha), alpha * a @ a.conj().T)


@pytest.mark.parametrize(
    "shapes",
    [((), ()), ((), (3, 2)), ((4,), (4,)), ((2, 3, 4), (4,)), ((4,), (2, 4, 3)), ((2, 3, 4), (5, 4, 2))],
)
def test_dot(shapes):
    a, b = (values(shape, "c16", i) for i, shape in enumerate(shapes))
    assert_same(daskblas.dot(da.from_array(a, 2), da.from_array(b, 3)), np.dot(a, b))


@pytest.mark.parametrize(
    "shapes", [((12,), (12,)), ((3, 4), (3, 4)), ((3, 4), (4, 3)), ((), (1,)), ((0,), (0,))]
)
@pytest.mark.parametrize("dtype", ["c16", "i4", "?"])
def test_vdot(shapes, dtype):
    a, b = (values(shape, dtype, i) for i, shape in enumerate(shapes))
    assert_same(daskblas.vdot(da.from_array(a, 2), da.from_array(b, 3)), np.vdot(a, b))


@pytest.mark.parametrize("dtype", [np.longdouble, np.clongdouble, ">f8"])
def test_dtypes_that_blas_lacks(dtype):
    a = values((9, 7), dtype)
    assert_same(daskblas.gram(da.from_array(a, 4)), a.conj().T @ a)


def test_large_stacked_matrices():
    a, b = values((3, 60, 70)), values((3, 70, 50), seed=1)
    assert_same(daskblas.matmul(da.from_array(a, (3, 30, 70)), b), a @ b)


def test_nan_and_infinity_spread_as_in_numpy():
    a, b = values((20, 20)), values((20, 20), seed=1)
    a[3, 4], a[7, 1], b[4] = np.nan, np.inf, 0
    assert_same(daskblas.matmul(da.from_array(a, 6), b), a @ b)


@pytest.mark.parametrize(
    ("shapes", "chunks"),
    [
        (((12, 8), (8, 10)), (((5, 7), (3, 5)), ((4, 4), (1, 9)))),
        (((6, 4, 5), (6, 5, 3)), (2, 3)),
        (((1, 4, 5), (6, 5, 3)), (2, 4)),
        (((5,), (6, 5, 3)), (2, 4)),
    ],
)
def test_chunks_are_those_of_dask(shapes, chunks):
    a, b = (da.from_array(values(s), c) for s, c in zip(shapes, chunks, strict=True))
    assert daskblas.matmul(a, b).chunks == da.matmul(a, b).chunks
    assert daskblas.dot(a, b).chunks == da.dot(a, b).chunks


def test_names_follow_recipe_and_plan(tmp_path):
    a = store(tmp_path, values((64, 64)), (8, 8))
    name = daskblas.matmul(a, a).name
    assert daskblas.matmul(daskblas.from_zarr(tmp_path), a).name == name
    others = [daskblas.matmul(a, a.T), daskblas.matmul(a, a, dtype="f4"), daskblas.matmul(a + 1, a)]
    others += [daskblas.matmul(a + 1.5, a), daskblas.gemm(a, a, alpha=2), daskblas.gemm(a, a, alpha=3)]
    with budget("20kB"):
        others.append(daskblas.matmul(a, a))
    assert len({name, *(x.name for x in others)}) == 1 + len(others)


def test_results_work_in_any_expression(tmp_path):
    a = values((30, 30))
    x = store(tmp_path, a, (8, 8))
    with budget("30kB"):
        c, d = daskblas.matmul(x, x), daskblas.gram(x)
        assert_same((c + d).sum(axis=0)[::2], (a @ a + a.T @ a).sum(axis=0)[::2])
        assert_same(daskblas.matmul(c.T / 2, d), (a @ a).T / 2 @ (a.T @ a))
        assert_same(xr.DataArray(c, dims=("i", "j")).mean("i").values, (a @ a).mean(0))
        assert_same(c.compute(scheduler="processes"), a @ a)
        c[0] = 0
        daskblas.to_zarr(c, tmp_path.with_suffix(".out"))
        assert_same(load(tmp_path.with_suffix(".out")), np.vstack([np.zeros(30), (a @ a)[1:]]))


def test_inputs_are_not_modified():
    a, c = values((20, 20), "c16"), values((20, 20), "c16", 1)
    x, y = (da.from_array(v, 10).persist() for v in (a, c))
    daskblas.gemm(x, x.conj().T, y, beta=3).compute()
    assert_same(x, a)
    assert_same(y, c)


@pytest.mark.parametrize("wrap", [list, zarr.array, xr.DataArray, np.asmatrix])
def test_kinds_of_operand(wrap):
    a = values((5, 5))
    assert_same(daskblas.matmul(wrap(a), wrap(a)), a @ a)


@pytest.mark.parametrize("chunk", [1, 7, 64, 100, 200])
def test_small_integers_wrap_like_numpy_for_every_chunking(chunk):
    genotypes = np.full((3, 200), 2, np.int8)
    g = da.from_array(genotypes, (2, chunk))
    with pytest.warns(OverflowWarning, match="8- and 16-bit integers wrap") as caught:
        assert_same(daskblas.matmul(g, g.T), genotypes @ genotypes.T)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert_same(daskblas.matmul(g, g.T, dtype="int64"), np.full((3, 3), 800))


@pytest.mark.parametrize("form", ["rows", "inner", "both", "vector"])
def test_unknown_chunk_sizes_stay_lazy(form):
    a, w = values((40, 6)), values((6, 3), seed=1)
    x = da.from_array(a, (4, 4))
    kept, wanted = x[x[:, 0] > 0], a[a[:, 0] > 0]
    product = {
        "rows": lambda matmul, k: matmul(k, w),
        "inner": lambda matmul, k: matmul(k.T, k),
        "both": lambda matmul, k: matmul(k, k.T),
        "vector": lambda matmul, k: matmul(k[:, 1], k),
    }[form]
    with no_computing():
        result = product(daskblas.matmul, kept)
    assert_same(result.compute(), product(np.matmul, wanted))


def test_unknown_chunk_sizes_that_cannot_be_paired(tmp_path):
    x = da.from_array(values((40, 6)), (10, 6))
    kept = x[x[:, 0] > 0]
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        daskblas.matmul(kept.T, np.ones((20, 2)))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        daskblas.matmul(kept.T, x[x[:, 1] > 1]).compute()
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        daskblas.to_zarr(daskblas.matmul(kept, kept.T), tmp_path / "c")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: daskblas.matmul(da.ones((3, 4), chunks=1), da.ones((1, 2), chunks=1)),
            "b has 1 rows but a has 4",
        ),
        (lambda: daskblas.matmul(np.ones((2, 3, 3)), np.ones((4, 3, 3))), "do not broadcast"),
        (lambda: daskblas.matmul(2, np.ones(3)), "a is a scalar"),
        (lambda: daskblas.dot(np.ones(3), np.ones(1)), "axis 0 of b has length 1"),
        (lambda: daskblas.vdot(np.ones(3), np.ones(4)), "3 elements"),
        (lambda: daskblas.gram(np.ones(3)), "must be a matrix"),
        (lambda: daskblas.tensordot(np.ones(3), np.ones(3), 2), "axes must be"),
        (lambda: daskblas.tensordot(np.eye(3), np.eye(3), ([0, 0], [0, 1])), "distinct"),
        (lambda: daskblas.tensordot(np.eye(3), np.eye(3), -1), "axes must be"),
        (lambda: daskblas.gemm(np.eye(3), np.eye(3), np.eye(2), beta=1), "c has shape"),
        (lambda: daskblas.gemm(np.eye(3), np.eye(3), beta=1), "no c"),
    ],
)
def test_bad_shapes(call, message):
    with no_computing(), pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("operand", "options", "message"),
    [
        (np.array([["a"]]), {}, "dtype <U1"),
        (np.array([[None]]), {}, "dtype object"),
        (np.zeros((1, 1), "m8[s]"), {}, "timedelta"),
        (np.ma.masked_all((2, 2)), {}, "masked"),
        (da.ma.masked_less(da.eye(2), 1), {}, "masked"),
        ("a.zarr", {}, "not a str"),
        (np.eye(2), {"dtype": "int64"}, "cannot be cast"),
        (np.eye(2) * 1j, {"dtype": "f8"}, "cannot be cast"),
        (np.eye(2), {"dtype": "nonsense"}, "not a NumPy dtype"),
    ],
)
def test_bad_types(operand, options, message):
    with no_computing(), pytest.raises(TypeError, match=message):
        daskblas.matmul(operand, operand, **options)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"daskblas.memory": "lots"}, "daskblas.memory"),
        ({"daskblas.memory": -1}, "daskblas.memory"),
        ({"daskblas.workers": 0}, "daskblas.workers"),
        ({"array.query-planning": True}, "query-planning"),
    ],
)
def test_bad_settings(setting, message):
    with da.core.config.set(setting), pytest.raises(ValueError, match=message):
        daskblas.matmul(np.eye(2), np.eye(2))
