"""Which tier an operand gets, and what that costs in bytes, tasks and scratch."""

import tracemalloc
import warnings
from unittest import mock

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from distributed import get_worker

import daskblas
from daskblas import linalg
from daskblas.core.machine import LONGEST_TASK_SECONDS, Machine
from daskblas.engine.tiers.rewriting import expanded
from daskblas.operands.arguments import argument
from daskblas.operands.reading import read
from daskblas.operands.tracing.surface import trace
from tests.algorithms.gemm.test_planning import metadata_only
from tests.helpers import assert_same, budget, load, no_computing, store, values

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")

A = values((240, 60))
MASK = np.random.default_rng(0).random(240) < 0.8


def opaque(x):
    return x.map_blocks(np.copy)


def explained(*arrays):
    with no_computing(), warnings.catch_warnings(action="ignore", category=da.PerformanceWarning):
        return daskblas.explain(*arrays)


def like(x):
    return {"like": x} if isinstance(x, da.Array) else {}


def identity(x, k):
    return da.eye(240, 40, 60, k) if isinstance(x, da.Array) else np.eye(240, 60, k)


IN_THE_TASK = {
    "merge": lambda x: x.reshape(40, 6, 60).transpose(1, 0, 2).reshape(6, -1).T,
    "split": lambda x: x.reshape(240, 20, 3)[:, :, 1],
    "hstack": lambda x: np.hstack([x, np.ones((240, 1), **like(x))]),
    "block": lambda x: np.block([[x[:40], x[40:80]], [2 * x[80:], -x[80:]]]),
    "stack": lambda x: np.stack([x[:, 0], x[:, 7], x[:, 3] + 1], 1),
    "many parts": lambda x: np.concatenate([x[i : i + 4] * i for i in range(0, 240, 4)]),
    "mask": lambda x: x[MASK][:, MASK[:60]],
    "strides": lambda x: np.hstack([x[MASK][::2], 2 * x[MASK][::-2]])[::-3, 1::7],
    "slice and list": lambda x: x[::-1, [7, 2, 30]] + x.reshape(240, 3, 20)[:, 1, [0, 19, 3]],
    "list": lambda x: x[[3, 3, 1, 200, -1, 17]],
    "short sum": lambda x: x.reshape(240, 20, 3).sum(2),
    "short max": lambda x: x.reshape(80, 3, 60).max(1),
    "rows": lambda x: (x - x.mean(1, keepdims=True)) / x.std(1)[:, None],
    "broadcast": lambda x: np.broadcast_to(x[3], (50, 60)),
    "triangles": lambda x: np.tril(x, 3) + 2 * np.triu(x, 9),
    "eye": lambda x: x + identity(x, 5) - identity(x, -90),
    "arange": lambda x: x * np.arange(0, 6, 0.1, **like(x)),
    "outer": lambda x: np.outer(x[:, 0], x[0]),
    "thin": lambda x: np.exp(x[:, :3] @ x[:50, :3].T / 9) + x[:, :2].dot(x[:2, :50]),
    "cumsum": lambda x: np.cumsum(x, 1),
    "pad": lambda x: np.pad(x, 2, "edge"),
    "diag": lambda x: np.diag(x[0]),
}


@pytest.mark.parametrize("name", IN_THE_TASK)
def test_pure_operations_are_done_in_the_task(tmp_path, name):
    x, a = IN_THE_TASK[name](store(tmp_path / "a", A, (40, 20))), IN_THE_TASK[name](A)
    plan = explained(c := daskblas.gram(x))
    assert [(operand.tier, operand.scratch_bytes) for operand in plan.operands] == [(1, 0)]
    assert plan.resumes == "by recipe"
    report = daskblas.to_zarr(c, tmp_path / "c")
    assert_same(load(tmp_path / "c"), a.T @ a, len(a))
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert daskblas.to_zarr(daskblas.gram(x), tmp_path / "c").tasks == 0


def test_every_kind_of_source_reaches_a_cluster(tmp_path, client):
    x = store(tmp_path / "a", A, (40, 20))
    names = ["merge", "many parts", "mask", "short sum", "rows", "eye", "thin", "cumsum"]
    daskblas.to_zarr_many({tmp_path / name: IN_THE_TASK[name](x) for name in names})
    for name in names:
        assert_same(load(tmp_path / name), IN_THE_TASK[name](A))


@pytest.mark.parametrize(
    "draw", [lambda: da.random.default_rng(1).normal, lambda: da.random.RandomState(1).normal]
)
def test_seeded_random_numbers_are_drawn_in_the_task(tmp_path, draw):
    x = draw()(size=(90, 30), chunks=20)
    assert explained(daskblas.gram(x)).operands[0].tier == 1
    daskblas.to_zarr(daskblas.gram(x), tmp_path)
    assert_same(load(tmp_path), x.compute().T @ x.compute())
    assert daskblas.to_zarr(daskblas.gram(draw()(size=(90, 30), chunks=20)), tmp_path).tasks == 0
    with pytest.raises(daskblas.errors.OutputExistsError):
        daskblas.to_zarr(daskblas.gram(draw()(1, size=(90, 30), chunks=20)), tmp_path)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.map_blocks(np.random.normal, meta=x._meta),
        lambda x: x.map_blocks(np.empty_like),
        lambda x: x.map_blocks(lambda block: block),
        lambda x: da.empty_like(x),
        lambda x: da.frompyfunc(abs, 1, 1)(x).astype(float),
        lambda x: da.reduction(x[:, :, None], lambda b, **_: b.sum(**_), np.sum, 2, dtype=float),
    ],
)
def test_other_functions_are_left_to_dask(tmp_path, function):
    assert explained(function(store(tmp_path, A, (40, 20)))).resumes == "by content"


@pytest.mark.parametrize("kind", ["sum", "prod", "min", "max", "any", "all", "mean", "var", "std"])
@pytest.mark.parametrize("dtype", ["f4", "c16", "i1", "u1", "?"])
def test_reductions_agree_with_numpy(tmp_path, kind, dtype):
    a = values((21, 3, 10), dtype)
    if a.dtype.kind in "fc":
        a[::4, 0, 1], a[:, :, 2] = np.nan, np.nan
    x, wide, results = store(tmp_path / "a", a, (8, 2, 4)), a.astype("f8" if dtype == "f4" else dtype), {}
    for name in {kind, f"nan{kind}"} - {"nanany", "nanall"}:
        options = {"ddof": 1} if kind == "var" else {}
        for axis in (0, 1, (0, 2)):
            with warnings.catch_warnings(action="ignore"):
                results[tmp_path / f"{name}{axis}"] = [
                    getattr(np, name)(y, axis, **options) for y in (x, wide)
                ]
    assert not [b for x, _ in results.values() for b in expanded([trace(x)])[0].blocks]
    report = daskblas.to_zarr_many({path: x for path, (x, _) in results.items()})
    assert report.resumes == "by recipe"
    for path, (x, wanted) in results.items():
        assert load(path).dtype == x.dtype
        np.testing.assert_allclose(load(path), wanted.astype(x.dtype), rtol=3e-7 if dtype == "f4" else 1e-12)


@pytest.mark.parametrize("memory", ["300kB", "1GB"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_stays_hermitian_in_whatever_form_its_operands_come(tmp_path, memory, axis):
    a = values((120, 40), "c16")
    x, z = (y - y.mean(axis, keepdims=True) for y in (store(tmp_path, a, (25, 40)), a))
    with budget(memory):
        assert_same(daskblas.gram(x), z.conj().T @ z)
        assert_same(daskblas.matmul(x, x.conj().T), z @ z.conj().T)


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x[:, da.argtopk(x.var(0), 10)],
        lambda x: x[da.from_array(np.arange(100)[::-1], 30)],
        lambda x: da.histogram2d(x[:, 0], x[:, 1], bins=9, range=((-3, 3), (-3, 3)))[0],
        lambda x: x.map_blocks(lambda b: b.sum(1, keepdims=True)).sum(1)[:, None],
        lambda x: (2 * x.map_blocks(lambda b: b[:1, :1])).max(keepdims=True),
        lambda x: da.topk(x, 3, 0) + 1,
        lambda x: x[None, [3, 1, 7]][0] + x[[5, 4, 0], None][:, 0],
        lambda x: da.bincount((x[:, 0] > 0).astype(int), minlength=2)[None],
    ],
)
def test_blocks_that_only_dask_sees_need_not_be_what_they_claim(tmp_path, expression):
    x = expression(store(tmp_path / "a", A, (40, 20)))
    daskblas.to_zarr(x, tmp_path / "x")
    assert_same(load(tmp_path / "x"), x.compute())


def test_an_array_that_is_sliced_away_is_no_dependency():
    x = da.concatenate([da.from_array(A, 80).map_blocks(np.copy), da.ones((9, 60)).map_blocks(np.copy)])
    (c := daskblas.gram(x[:240])).dask.validate()
    assert_same(c, A.T @ A)


def test_a_reduction_of_ones_own_keeps_its_meaning(tmp_path):
    x = da.reduction(store(tmp_path / "a", A, (10, 20)), np.sum, np.sum, 0, dtype=float, combine=np.max)
    daskblas.to_zarr(x, tmp_path / "x")
    assert_same(load(tmp_path / "x"), x.compute())


def test_a_variance_is_accurate_beside_a_large_mean(tmp_path):
    a = (1e4 + values((4000, 3))).astype("f4")
    daskblas.to_zarr(store(tmp_path / "a", a, (100, 3)).var(0), tmp_path / "v")
    np.testing.assert_allclose(load(tmp_path / "v"), a.astype(float).var(0), rtol=1e-6)


@pytest.mark.parametrize(
    "keep",
    [lambda x: x[80:120], lambda x: x[[81, 200, 85, 119]], lambda x: x[MASK & (np.arange(240) // 40 == 2)]],
)
def test_dropped_chunks_are_not_read(tmp_path, keep):
    x = store(tmp_path / "a", A, (40, 20))
    daskblas.to_zarr(x, tmp_path / "strict")
    for row in (0, 1, 3, 4):
        for column in range(3):
            (tmp_path / f"strict/c/{row}/{column}").unlink()
    y = keep(da.concatenate([daskblas.from_zarr(tmp_path / "strict") + 1, x], 1).reshape(240, 2, 60)).sum(1)
    assert_same(daskblas.gram(y), keep(2 * A + 1).T @ keep(2 * A + 1))


def test_summed_calls_are_read_once_and_never_stored(tmp_path):
    zarr.create_array(tmp_path, shape=(131072, 4096, 2), chunks=(4096, 1024, 2), dtype="i1", compressors=None)
    g = daskblas.from_zarr(tmp_path)
    with budget("500MB"):
        plan = explained(daskblas.gram(g.sum(2), dtype="f4"))
    assert plan.bytes_read == pytest.approx(g.nbytes, rel=0.01)
    assert plan.bytes_written < 0.21e9 and plan.operands[0].scratch_bytes == 0


def test_the_lower_bound_counts_the_real_inputs(tmp_path):
    x, y = metadata_only(tmp_path / "x", (20000, 60), (2000, 60)), np.zeros(20000)
    for design in (da.hstack([x, da.ones((20000, 1))]), da.hstack([opaque(x), da.ones((20000, 1))])):
        assert explained(linalg.lstsq(design, y)[0]).lower_bound_bytes >= x.nbytes


@pytest.fixture
def field(tmp_path):
    a = values((48, 12, 40), "f4")
    a[:, values((12, 40), "?")] = np.nan
    coordinates = {"time": pd.date_range("2000", periods=48, freq="MS"), "lat": np.linspace(-60, 60, 12)}
    data = xr.Dataset({"t": (("time", "lat", "lon"), a)}, coordinates)
    data.chunk(time=24, lat=6, lon=20).to_zarr(tmp_path / "t", encoding={"t": {"compressors": None}})
    return xr.open_zarr(tmp_path / "t").t


@pytest.mark.parametrize("centred", ["never", "before", "after"])
@pytest.mark.parametrize("lazy", [False, True])
def test_monthly_anomalies_take_one_pass_and_their_means_one_more(tmp_path, field, lazy, centred):
    def anomalies(t):
        climatology = t.groupby("time.month").mean()
        x = (
            t.groupby("time.month")
            - (climatology if lazy else climatology.compute())
            + np.cos(t.lat).astype("f4")
        )
        x = (x - x.mean("time") if centred == "before" else x).stack(cell=("lat", "lon")).isel(cell=sea)
        return (x - x.mean("time") if centred == "after" else x).data

    sea = field[0].notnull().values.ravel()
    plan = explained(s := linalg.svdvals(anomalies(field)))
    assert plan.operands[0].passes == 1 + lazy
    report = daskblas.to_zarr(s, tmp_path / "s")
    assert [plan.bytes_read, report.bytes_read] == pytest.approx([(1 + lazy) * field.nbytes] * 2, rel=0.05)
    assert report.tasks < 12 and not plan.advice
    assert_same(load(tmp_path / "s"), np.linalg.svdvals(anomalies(field.compute())))


def test_all_reductions_of_one_call_share_a_pass(tmp_path):
    x = store(tmp_path / "a", values((2400, 60)), (400, 20))
    z = (x - x.mean(0)) / np.sqrt((x**2).sum(0)) + abs(x).max()
    report = daskblas.to_zarr_many({tmp_path / "z": daskblas.gram(z), tmp_path / "v": x.var(0)})
    assert report.bytes_read == pytest.approx(2 * x.nbytes, rel=0.01)
    assert_same(load(tmp_path / "z"), z.compute().T @ z.compute(), 2400)


@pytest.mark.parametrize(
    "consumer",
    [
        lambda x: daskblas.dot(x, np.ones(60)),
        lambda x: daskblas.dot(x.T, da.exp(daskblas.dot(x, np.ones(60) / 60))),
        lambda x: daskblas.gram(x[:, :30]),
        lambda x: linalg.lstsq(da.hstack([x[:, :9], da.ones((4800, 1), chunks=120)]), np.arange(4800.0))[0],
    ],
)
def test_an_operand_that_is_read_once_is_never_staged(tmp_path, consumer):
    x = store(tmp_path / "a", values((4800, 60)), (120, 60))
    with budget("600kB"):
        plan = explained(c := consumer(opaque(x)))
        daskblas.to_zarr(c, tmp_path / "c")
        assert_same(load(tmp_path / "c"), consumer(x).compute(), 4800)
    assert "scratch" not in plan.algorithm
    assert max((operand.tier, operand.scratch_bytes) for operand in plan.operands) == (3, 0)


def test_streamed_blocks_do_not_pile_up_on_a_cluster(tmp_path, client):
    def held(block):
        blocks = [key for key in get_worker().data if key[0].startswith("held")]
        return np.full_like(block, len(blocks))

    x = da.zeros((6400, 30), chunks=(100, 30)).map_blocks(held, meta=np.empty((0, 0)))
    with budget("300kB"):
        assert daskblas.to_zarr(daskblas.dot(x, np.eye(30)[0]), tmp_path / "c").operands[0].tier == 3
    assert load(tmp_path / "c").max() <= 12


def test_an_operand_is_staged_below_its_cast(tmp_path):
    x = opaque(store(tmp_path / "a", values((40, 20, 30), "f4"), (10, 10, 10)))
    weighted = ((x - np.float32(1)) * np.linspace(1, 2, 30)).reshape(40, -1)[:, np.arange(600) % 7 > 0]
    with budget("150kB"):
        plan = explained(*(results := linalg.svd_compressed(weighted, 2, n_power_iter=1, seed=0)))
        got = results[1].compute()
    assert weighted.dtype == "f8" and max(operand.scratch_bytes for operand in plan.operands) == x.nbytes
    assert_same(got, linalg.svd_compressed(weighted.compute(), 2, n_power_iter=1, seed=0)[1].compute())


def test_a_shuffle_that_would_read_too_often_is_staged(tmp_path):
    a, order = values((240, 240)), np.random.default_rng(0).permutation(240)
    x = store(tmp_path / "a", a @ a.T + np.eye(240), (20, 20))
    with budget("300kB"):
        with pytest.warns(da.PerformanceWarning, match="sort its lists"):
            plan = daskblas.explain(c := linalg.cholesky(x[order][:, order]))
        assert_same(c.compute(), np.linalg.cholesky(x.compute()[order][:, order]).T, 10**6)
    assert plan.operands[0].tier == 3 and "too often" in plan.operands[0].why


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda x: daskblas.matmul(opaque(x), x.T), "'copy' is not known to be pure"),
        (lambda x: linalg.svdvals((z := x - x.mean(0)) / z.std(0)), "wait for each other"),
        (lambda x: daskblas.from_function(lambda *box: A[box], A.shape, float), "give from_function a token"),
    ],
)
def test_explain_warns_of_a_pass_that_could_be_saved(tmp_path, make, advice):
    x = store(tmp_path / "a", values((2400, 20)), (100, 20))
    with budget("200kB"), pytest.warns(da.PerformanceWarning, match=advice):
        plan = daskblas.explain(make(x))
    assert advice in str(plan) and "tier" in plan._repr_html_()


def test_a_slice_of_a_product_is_pushed_into_its_plan(tmp_path):
    x = store(tmp_path / "a", values((240, 200)), (40, 40))
    c, a = daskblas.gemm(x, x[::-1].T, x[:, :1], beta=2), x.compute()
    report = daskblas.to_zarr(c[50:70, 3::2][:, :10] + 1, tmp_path / "c")
    assert report.flops == 2 * 20 * 19 * 200
    assert_same(load(tmp_path / "c"), (a @ a[::-1].T + 2 * a[:, :1])[50:70, 3:23:2] + 1)


@pytest.mark.parametrize("wide", [False, True])
def test_a_slice_of_singular_vectors_is_pushed_into_their_plan(tmp_path, wide):
    x = store(tmp_path / "a", values((2400, 40)), (400, 40))
    u, s, vh = linalg.svd(x.T if wide else x)
    long = vh.T if wide else u
    whole, report = explained(long), daskblas.to_zarr(long[:, 2:5] * s[2:5], tmp_path / "u")
    assert whole.flops - report.flops == 2 * 2400 * (40 + wide) * 37
    assert report.bytes_read == pytest.approx(2 * x.nbytes, rel=0.01)
    assert_same(load(tmp_path / "u"), long.compute()[:, 2:5] * s.compute()[2:5])


@pytest.mark.parametrize("dtype", ["f8", "c8"])
@pytest.mark.parametrize("with_gram", [False, True])
def test_products_of_one_operand_share_their_pass(tmp_path, dtype, with_gram):
    a, b, v = values((2400, 40), dtype), values((2400, 3), dtype, 1), values(2400, dtype, 2)
    x, h = store(tmp_path / "a", a, (400, 20)), a.conj().T
    results = {
        "b": (daskblas.matmul(x.conj().T, b), h @ b),
        "v": (daskblas.dot(v, x.conj()), h @ v),
        "turned": (daskblas.matmul(2 * b.T, x.conj()), 2 * (h @ b).T),
    } | ({"gram": (daskblas.gram(x), h @ a)} if with_gram else {})
    report = daskblas.to_zarr_many({tmp_path / name: pair[0] for name, pair in results.items()})
    assert report.bytes_read == pytest.approx(x.nbytes, rel=0.02)
    for name, (_, wanted) in results.items():
        assert_same(load(tmp_path / name), wanted, 2400)


def test_normal_equations_and_two_routines_on_one_matrix_take_one_pass(tmp_path):
    x, y = store(tmp_path / "a", a := values((2400, 40)), (400, 20)), values(2400, seed=1)
    report = daskblas.to_zarr(linalg.solve(daskblas.gram(x), daskblas.dot(x.T, y)), tmp_path / "x")
    assert_same(load(tmp_path / "x"), np.linalg.lstsq(a, y)[0])
    plan = explained(linalg.svdvals(x), linalg.qr(x, mode="r"))
    assert [report.bytes_read, plan.bytes_read] == pytest.approx([x.nbytes] * 2, rel=0.02)


@pytest.mark.parametrize(
    ("shape", "routine"),
    [((2**20, 2**14), daskblas.gram), ((2**27, 1024), linalg.svdvals), ((2**17, 2**17), linalg.cholesky)],
)
def test_no_task_of_a_long_job_takes_more_than_a_few_minutes(tmp_path, shape, routine):
    with budget("8GB"):
        c = routine(
            metadata_only(tmp_path, shape, (2**15 if shape[1] == 1024 else 4096, min(4096, shape[1])))
        )
    flops = [task.tag.cost.flops for task in c.dask.layers[c.name].values() if task.tag.cost]
    assert sum(flops) > 10 * max(flops)
    assert max(flops) / Machine.flops_per_second <= LONGEST_TASK_SECONDS


def test_an_operands_annotations_hold(tmp_path, client):
    def fails_once(block, marker):
        if not marker.exists():
            marker.touch()
            raise OSError("only once")
        [task] = get_worker().state.executing
        return block * (task.priority[0] == -7 and task.resource_restrictions == {"DASKBLAS_MEMORY": 3})

    for finish in (
        lambda c: c.compute(),
        lambda c: daskblas.to_zarr(c, tmp_path / "c") and load(tmp_path / "c"),
    ):
        (marker := tmp_path / "failed").unlink(missing_ok=True)
        x = da.from_array(A, 120)
        with dask.annotate(retries=2, priority=7, resources={"MEMORY": 3}):
            x = x.map_blocks(fails_once, marker, meta=x._meta)
        assert_same(finish(daskblas.gram(x + 1)), (A + 1).T @ (A + 1))


@pytest.mark.parametrize("kind", ["climatology", "centred", "product", "read once", "slice"])
def test_a_large_numpy_array_does_not_travel_in_the_graph(client, tmp_path, kind):
    field, means = values((24, 40_000)), values((12, 40_000), seed=1)
    stored, lazy = store(tmp_path / "x", field, (24, 2000)), da.from_array(means, (4, 2000))
    months, turned = np.arange(24) % 12, means.reshape(600, 800)

    def centred(x):
        return x - x.mean(1, keepdims=True)

    with budget("3MB"):
        result, wanted, uploaded = {
            "climatology": lambda: (daskblas.gram((stored - lazy[months]).T), field - means[months], 1),
            "centred": lambda: (
                daskblas.gram(centred(stored - lazy[months]).T),
                centred(field - means[months]),
                1,
            ),
            "product": lambda: (daskblas.matmul(turned, turned.T), turned, 1),
            "read once": lambda: (daskblas.gram(lazy.T), means, 0),
            "slice": lambda: (
                daskblas.gram((stored - lazy[months])[:, :4000].T),
                (field - means[months])[:, :4000],
                0.1,
            ),
        }[kind]()
        plan = daskblas.explain(result)
        with mock.patch.object(client, "get", wraps=client.get) as get:
            get.__self__ = client
            with dask.config.set(scheduler=get):
                report = daskblas.to_zarr(result, tmp_path / "out")
    assert_same(load(tmp_path / "out"), wanted @ wanted.T, terms=40_000)
    assert plan.scratch_bytes == pytest.approx(uploaded * means.nbytes, abs=0.02 * means.nbytes)
    assert report.bytes_written == pytest.approx(plan.bytes_written, rel=0.05)
    assert (len(cloudpickle.dumps(get.call_args.args[0])) < means.nbytes / 12) == bool(uploaded)


def test_a_longer_matrix_takes_no_more_memory(tmp_path):
    def memory(files):
        x = da.concatenate([npy] * files)
        return explained(linalg.qr(x, mode="r")).task_memory_bytes

    npy = argument(
        np.memmap(tmp_path / "x", "f8", "w+", shape=(2**19, 128)), "x", Machine(500_000_000, 2)
    ).array
    with budget("500MB"):
        assert memory(40) <= 1.01 * memory(4)


def test_a_tasks_copy_of_a_long_mask_stays_packed(tmp_path):
    a = values(200_000)
    [operand] = expanded([trace(store(tmp_path / "a", a, (10_000,))[a > -1])])
    sent, out = cloudpickle.loads(cloudpickle.dumps(operand)), np.empty(20_000)
    tracemalloc.start()
    read(sent, (range(30_000, 90_000, 3),), out, {})
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (out == a[a > -1][30_000:90_000:3]).all()
    assert kept < 100_000
