import warnings

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import DtypeError, OverflowWarning, ShapeError, UsageError
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, budget, folder, load, no_computing, presented, store, values

A, B, W = values((48, 40)), values((40, 32), seed=1), values((40,), seed=2)


@st.composite
def problems(draw):
    """The arguments of an einsum, with diagonals, ellipses, axes that broadcast, and mixed dtypes."""
    lengths = {x: draw(st.sampled_from([2, 3, 4, 5, 7] * 4 + [1, 1, 0])) for x in "abcDE"}
    stack = draw(st.lists(st.integers(1, 3), max_size=2))
    dtypes = draw(
        st.sampled_from([["f8"], ["f4", "f8", "c16", "i4"], ["i8", "i4", "u1", "?"], ["?"], ["f4"]])
    )
    terms, arrays = [], []
    for seed in range(draw(st.sampled_from([2, 3, 1, 2, 4]))):
        letters = draw(st.lists(st.sampled_from("abcDE"), max_size=3))
        own = {x: draw(st.sampled_from([lengths[x]] * 7 + [1])) for x in dict.fromkeys(letters)}
        shape = [own[x] for x in letters]
        if draw(st.booleans()):
            at, part = draw(st.integers(0, len(letters))), stack[draw(st.integers(0, len(stack))) :]
            letters.insert(at, "...")
            shape[at:at] = [draw(st.sampled_from([n, n, 1])) for n in part]
        terms.append(letters)
        arrays.append(values(tuple(shape), draw(st.sampled_from(dtypes)), seed))
    used = sorted({x for term in terms for x in term})
    out = [x for x in draw(st.permutations(used)) if x == "..." or draw(st.booleans())]
    return terms, draw(st.sampled_from([out, out, None])), arrays


def spelled(terms, out, arrays, as_text):
    if as_text:
        return [",".join(map("".join, terms)) + ("" if out is None else "->" + "".join(out)), *arrays]
    lists = [[... if x == "..." else "DEabc".index(x) for x in term] for term in [*terms, out or []]]
    return [x for pair in zip(arrays, lists, strict=False) for x in pair] + lists[-1:] * (out is not None)


@settings(max_examples=2 * settings.default.max_examples)
@given(problems(), st.booleans(), st.booleans(), st.data())
def test_random_subscripts_equal_numpy(problem, as_text, to_store, data):
    terms, out, arrays = problem
    wanted = np.einsum(*spelled(terms, out, arrays, as_text))
    with folder() as path, warnings.catch_warnings(action="ignore", category=OverflowWarning):
        given = [data.draw(presented(x, path / str(i))) if x.ndim else x for i, x in enumerate(arrays)]
        with no_computing():
            result = daskblas.einsum(*spelled(terms, out, given, as_text))
        if to_store:
            daskblas.to_zarr(result, path / "out")
        got = load(path / "out") if to_store else result.compute()
    assert (result.shape, result.dtype) == (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "fc":
        scale = np.einsum(*spelled(terms, out, [np.abs(x.astype("c16")) for x in arrays], as_text))
        assert (np.abs(got - wanted) <= 100 * np.finfo(wanted.dtype).eps * scale).all()
    else:
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("tab,tcd->abcd", [(60, 6, 10), (60, 8, 6)]),
        ("tab,tab->ab", [(200, 12, 10)] * 2),
        ("bij,bjk,bk->ib", [(20, 18, 16), (20, 16, 14), (20, 14)]),
        ("iji,jk->ki", [(30, 20, 30), (20, 40)]),
        ("ijk,jl->il", [(40, 30, 20), (30, 40)]),
        ("i,j,k->kji", [(30,), (40,), (20,)]),
        ("iii", [(30, 30, 30)]),
    ],
)
def test_in_little_memory(tmp_path, subscripts, shapes):
    arrays = [values(shape, seed=i) for i, shape in enumerate(shapes)]
    stored = [store(tmp_path / str(i), x, (9, 5, 6)[: x.ndim]) for i, x in enumerate(arrays)]
    with budget("60kB"):
        result = daskblas.einsum(subscripts, *stored)
        plan, report = daskblas.explain(result), daskblas.to_zarr(result, tmp_path / "out")
    assert_same(load(tmp_path / "out"), np.einsum(subscripts, *arrays), 1000)
    assert plan.resumes == "by recipe" and plan.task_memory_bytes <= 60_000
    assert report.flops == plan.flops


def test_a_diagonal_reads_only_the_chunks_that_it_crosses(tmp_path):
    x = store(tmp_path / "x", full := np.round(64 * values((400, 400))), (50, 50))  # so that any sum is exact
    result = daskblas.einsum("ii,i->", x, np.ones(400))
    plan, report = daskblas.explain(result), daskblas.to_zarr(result, tmp_path / "out")
    assert load(tmp_path / "out") == np.trace(full)
    assert report.bytes_read == pytest.approx(full.nbytes / 8, rel=0.05)
    assert plan.bytes_read == pytest.approx(report.bytes_read, rel=0.05)


def test_the_diagonal_of_blocks_that_are_not_square():
    assert_same(daskblas.einsum("ii->i", da.from_array(A[:40], (25, 7))), np.diag(A))


def test_weights_are_applied_by_the_tasks_of_one_product(tmp_path):
    x = store(tmp_path / "x", A, (8, 8))
    with budget("20kB"):
        plan = daskblas.explain(daskblas.einsum("it,t,jt->ij", x, W, x))
    assert (plan.flops, plan.scratch_bytes) == (2 * 48 * 48 * 40, 0)
    assert plan.algorithm.count("gemm") == 1 and "copy" not in plan.algorithm


def test_one_array_twice_gives_one_triangle():
    x = da.from_array(A, 16)
    assert daskblas.explain(daskblas.einsum("ti,tj", x, x)).algorithm.startswith("syrk")


def test_the_order_is_the_cheapest_unless_a_path_is_given():
    def flops(**options):
        result = daskblas.einsum("ij,jk,k", A, B, B[0], **options)
        assert_same(result, A @ B @ B[0])
        return daskblas.explain(result).flops

    assert flops() == flops(optimize=False) == flops(optimize=("optimal", 10**6)) == 2 * (40 * 32 + 48 * 40)
    assert flops(optimize=["einsum_path", (0, 1), (0, 1)]) == 2 * (48 * 40 * 32 + 48 * 32)
    assert flops(optimize=[(0, 1, 2)]) == 2 * (48 * 40 * 32 + 48 * 32)


def test_a_killed_run_resumes(tmp_path):
    a, b = store(tmp_path / "a", A, (8, 8)), store(tmp_path / "b", B, (8, 8))

    def run():
        return daskblas.to_zarr(daskblas.einsum("ij,jk,lk,j->li", a, b, b, W), tmp_path / "out")

    with budget("12kB"):
        with killed_at(20, within=tmp_path / "out"):
            run()
        assert run().tiles_skipped > 0
        assert run().tasks == 0
    assert_same(load(tmp_path / "out"), np.einsum("ij,jk,lk,j->li", A, B, B, W), 1000)


@pytest.mark.long
def test_on_a_cluster(client, tmp_path):
    x = store(tmp_path / "x", cube := values((20, 20, 30)), (8, 6, 10))
    result = daskblas.einsum("iik,abk,b->ia", x, x, W[:20])
    daskblas.to_zarr(result, tmp_path / "out")
    for got in (load(tmp_path / "out"), result.compute()):
        assert_same(got, np.einsum("iik,abk,b->ia", cube, cube, W[:20]), 1000)


def test_on_a_gpu(gpu, tmp_path):
    x = store(tmp_path / "x", cube := values((20, 12, 30)), (8, 6, 10))
    for subscripts in ("tab,tab->ab", "tab,tcb->acb", "tab,tcd,tab->cd"):
        count = subscripts.count(",") + 1
        assert_same(daskblas.einsum(subscripts, *[x] * count), np.einsum(subscripts, *[cube] * count), 1000)


def test_chunks_follow_the_operands_but_stay_small():
    x = da.ones((100, 64, 96), chunks=(10, 64, 48))
    assert daskblas.einsum("tab,tb->ab", x, x[:, 0]).chunks == ((64,), (48, 48))
    assert np.prod(daskblas.einsum("tab,tcd->abcd", x, x).chunksize) * 8 <= 2**25


@pytest.mark.parametrize(
    "subscripts", ["ti,tj->ij", "ti,ti->t", "ti,tj->ti", "ti,tj,ti->j", "ti->i", "ti->it"]
)
def test_unknown_chunk_sizes_stay_lazy(subscripts):
    x, count = da.from_array(A, 16), subscripts.count(",") + 1
    with no_computing():
        result = daskblas.einsum(subscripts, *[x[x[:, 0] > 0]] * count)
    assert_same(result.compute(), np.einsum(subscripts, *[A[A[:, 0] > 0]] * count), 1000)


def test_dtypes():
    ones = np.ones((3, 300), "i1")
    assert_same(daskblas.einsum("ij,kj,k->i", ones, ones, ones[:, 0], dtype="i8"), np.full(3, 900))
    with pytest.warns(OverflowWarning) as caught:
        assert_same(daskblas.einsum("ij,kj,kl", ones, ones, ones), np.einsum("ij,kj,kl", ones, ones, ones))
    assert len(caught) == 1
    unsafe = {"dtype": "i4", "casting": "unsafe"}
    assert_same(
        daskblas.einsum("ij,jk->i", 3 * A, 3 * B, **unsafe), np.einsum("ij,jk->i", 3 * A, 3 * B, **unsafe)
    )
    # The partial product, 90,000, is beyond half precision.
    large, small = np.full(2, 300, "f2"), np.full(2, 2**-10, "f2")
    result = daskblas.einsum("i,i,i", large, large, small, optimize=[(0, 1), (0, 1)])
    assert_same(result, np.float16(180_000 / 2**10), 1)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (["ij"], {}, UsageError, "at least one array"),
        (["ij,jk", A], {}, UsageError, "for 2 arrays, but there are 1"),
        (["i1", A], {}, UsageError, "'1' where a letter"),
        (["i..j", A], {}, UsageError, "'.' where a letter"),
        (["ij->i->j", A], {}, UsageError, "'-' where a letter"),
        (["...i...", A], {}, UsageError, "only once"),
        (["...i->i", A], {}, UsageError, "need '...' too"),
        (["ij->k", A], {}, UsageError, "'k' but no operand"),
        (["ij->ii", A], {}, UsageError, "'i' more than once"),
        ([A, "ij"], {}, UsageError, "integers from 0 up"),
        ([A, [0, -1]], {}, UsageError, "integers from 0 up"),
        (["i", A], {}, ShapeError, "operand 0 has 2 axes, but its subscripts name 1"),
        (["ijk...", A], {}, ShapeError, "name 3"),
        (["ij,ij", A, B], {}, ShapeError, "axis 0 of operand 1 has length 40, but the subscript 'i' has 48"),
        (["ii", A[:1]], {}, ShapeError, "length 40"),
        (["...,...", A, B], {}, ShapeError, "'...' has 48"),
        (["i", np.array(["a"])], {}, DtypeError, "operand 0 has dtype"),
        (["ij", A], {"dtype": "f4"}, DtypeError, "casting='safe' forbids"),
        (["ij", A], {"casting": "any"}, UsageError, "casting must be"),
        (["ij", A], {"order": "X"}, UsageError, "order must be"),
        (["ij", A], {"optimize": "best"}, UsageError, "optimize must be"),
        (["ij,jk", A, B], {"optimize": [(0, 2)]}, UsageError, "some of 2 arrays"),
        (["ij,jk", A, B], {"optimize": [(0,)]}, UsageError, "leaves 2"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with no_computing(), pytest.raises(error, match=message):
        daskblas.einsum(*arguments, **options)


@given(st.lists(st.integers(0, 9), min_size=3, max_size=7), st.booleans(), st.booleans())
def test_multi_dot_equals_numpy(lengths, first_is_vector, last_is_vector):
    arrays = [values(lengths[i : i + 2], "c16", i) for i in range(len(lengths) - 1)]
    arrays[0] = values(lengths[1]) if first_is_vector else da.from_array(arrays[0], 4)
    arrays[-1] = values(lengths[-2]) if last_is_vector else arrays[-1]
    assert_same(daskblas.linalg.multi_dot(arrays), np.linalg.multi_dot(list(map(np.asarray, arrays))), 10**4)


def test_multi_dot_takes_the_cheapest_order():
    lengths = 30, 35, 15, 5, 10, 20, 25
    arrays = [values(lengths[i : i + 2]) for i in range(6)]
    # (A·(B·C))·((D·E)·F)
    terms = 35 * 15 * 5 + 30 * 35 * 5 + 5 * 10 * 20 + 5 * 20 * 25 + 30 * 5 * 25
    assert daskblas.explain(daskblas.linalg.multi_dot(arrays)).flops == 2 * terms


@pytest.mark.parametrize(
    ("arrays", "message"),
    [([A], "at least two"), ([A, W, B], r"arrays\[1\] has shape"), ([A, B, B], r"arrays\[2\] has 40 rows")],
)
def test_multi_dot_refuses(arrays, message):
    with pytest.raises(UsageError, match=message):
        daskblas.linalg.multi_dot(arrays)


@pytest.mark.parametrize(
    "subscripts", ["tab,tab->ab", "tab,ab->tb", "tab,ab->ta", "ab,tab->bt", "tab,tb->ab"]
)
def test_batch_axes_in_any_place(tmp_path, subscripts):
    lengths = {"t": 500, "a": 300, "b": 4}
    arrays = [values([lengths[x] for x in term]) for term in subscripts.split("->")[0].split(",")]
    stored = [store(tmp_path / str(i), x, x.shape) for i, x in enumerate(arrays)]
    assert_same(daskblas.einsum(subscripts, *stored), np.einsum(subscripts, *arrays), 1000)
