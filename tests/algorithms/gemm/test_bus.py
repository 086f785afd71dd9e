"""What a product on a GPU moves across the bus, and what it leaves to the host."""

import threading

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special

import daskblas
from daskblas.kernels import buffers
from daskblas.kernels.gemm import GemmKernel
from daskblas.operands import reading, rings
from daskblas.operands.on_device import LOOPS
from daskblas.storage.local import LocalFolder
from tests.helpers import assert_same, budget, load, store, values
from tests.standin import device

G = np.random.default_rng(0).integers(0, 3, (768, 2048), dtype="i1")
MEAN, SCALE = G.mean(0, dtype="f4"), G.std(0, dtype="f4")


@pytest.fixture(autouse=True)
def _one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def on_host(monkeypatch):
    """The sizes of the arrays that the host gets by arithmetic."""
    sizes, evaluate = [], reading._evaluate

    def evaluating(operand, leaves, out):
        sizes.append(out.size)
        evaluate(operand, leaves, out)

    monkeypatch.setattr(reading, "_evaluate", evaluating)
    return sizes


def written(c, path):
    plan, report = daskblas.explain(c), daskblas.to_zarr(c, path)
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert report.requests == pytest.approx(plan.requests, rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes and not report.retries
    return plan


def times_the_bound(gpu, plan, result):
    return (gpu.counts["bytes_in"] + gpu.counts["bytes_out"]) / (plan.lower_bound_bytes + result.nbytes)


@pytest.mark.parametrize(("memory", "fits"), [("8MB", True), ("1MB", False)])
def test_a_product_moves_little_more_than_its_bound(fake_gpu, on_host, tmp_path, memory, fits):
    a, b = values((576, 768)), values((768, 576), seed=1)
    with budget(memory, workers=1):
        c = daskblas.matmul(store(tmp_path / "a", a, (64, 32)), store(tmp_path / "b", b, (32, 64)))
        plan = written(c, tmp_path / "c")
    assert_same(load(tmp_path / "c"), a @ b, terms=768)
    assert (plan.tasks == 1) == fits and times_the_bound(fake_gpu, plan, c) <= 1.5
    assert not on_host and fake_gpu.peak <= 2 * plan.task_memory_bytes


@pytest.mark.parametrize(("memory", "fits"), [("8MB", True), ("2MB", False)])
def test_genotypes_cross_as_they_are_stored(fake_gpu, on_host, tmp_path, memory, fits):
    x, wanted = ((g - MEAN) / SCALE for g in (store(tmp_path / "g", G, (128, 256)), G))
    with budget(memory, workers=1):
        plan = written(c := daskblas.matmul(x, x.T), tmp_path / "c")
    assert_same(load(tmp_path / "c"), wanted @ wanted.T, terms=2048)
    assert (plan.tasks == 1) == fits and fake_gpu.counts["bytes_in"] <= 1.05 * plan.bytes_read
    # Square tiles of a symmetric result read √2 times the bound at best, so only one tile comes near it.
    assert not fits or times_the_bound(fake_gpu, plan, c) <= 1.5
    assert not on_host and fake_gpu.peak <= 2 * plan.task_memory_bytes


P = MEAN[:96].astype("f8") / 2
ON_DEVICE = {
    "cast": lambda g, xp: g.astype("f4"),
    "widened": lambda g, xp: g,
    "frequencies": lambda g, xp: (g - 2 * P) / xp.sqrt(2 * P * (1 - P)),
    "gaps": lambda g, xp: xp.where((g < 1) | (g == 2), P, g) ** 2,
    "wrapping": lambda g, xp: -(g * 100) / 3,
    "logarithm": lambda g, xp: xp.log1p(g * np.float32(0.5)) + xp.maximum(g, 1),
    "complex": lambda g, xp: xp.conj(g * (1 + 2j)) - P,
    "both ways": lambda g, xp: g[::-1] * P[:40, None] - g,
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_an_expression_is_evaluated_on_the_device(gpu, on_host, tmp_path, name):
    b = values((96, 24))
    x, wanted = (
        ON_DEVICE[name](store(tmp_path / "g", G[:40, :96], (16, 32)), da),
        ON_DEVICE[name](G[:40, :96], np),
    )
    for i, c in enumerate([daskblas.matmul(x, b), daskblas.matmul(b.T, x.T).T]):
        written(c, tmp_path / str(i))
        assert_same(
            load(tmp_path / str(i)).astype(np.result_type(wanted, "f4")),
            (wanted @ b).astype(np.result_type(wanted, "f4")),
            terms=96,
        )
    assert not on_host


@pytest.mark.parametrize("name", sorted(LOOPS.keys() - {"where"}))
def test_each_function_gives_numpys_values(gpu, on_host, name):
    function, a = (
        getattr(np, name),
        np.arange(1, 13, dtype="f8" if "d" in LOOPS[name] else "i4").reshape(3, 4),
    )
    wanted, x = (function(*[y, 3][: function.nin]) for y in (a, da.from_array(a, 2)))
    assert_same(daskblas.matmul(x, np.eye(4)).compute(), wanted @ np.eye(4))
    assert not on_host


@pytest.mark.parametrize(
    ("expression", "largest"),
    [
        (lambda g, p: g * scipy.special.erf(p), 96),
        (lambda g, p: scipy.special.erf(g * p) + 1, 40 * 96),
        (lambda g, p: (g * p).astype("i2") - p, 40 * 96),
        (lambda g, p: (g < 300) * p, 40 * 96),
    ],
)
def test_the_host_evaluates_what_a_gpu_lacks(gpu, on_host, tmp_path, expression, largest):
    g, p, b = store(tmp_path / "g", G[:40, :96], (16, 32)), store(tmp_path / "p", P, (32,)), values((96, 24))
    written(daskblas.matmul(expression(g, p), b), tmp_path / "c")
    assert_same(load(tmp_path / "c"), expression(G[:40, :96], P) @ b, terms=96)
    assert 0 < max(on_host) <= largest


def test_tasks_pass_their_pinned_buffers_on(fake_gpu, tmp_path, monkeypatch):
    pinned, pin = [], device.PinnedMemory.__init__
    monkeypatch.setattr(device.PinnedMemory, "__init__", lambda self, size: pinned.append(pin(self, size)))
    monkeypatch.setattr(buffers, "_SECONDS_KEPT", 10)
    x = store(tmp_path / "a", values((256, 256)), (32, 32))
    with budget("100kB", workers=1):
        plan = written(daskblas.matmul(x, x[::-1]), tmp_path / "c")
    assert len(pinned) < plan.tasks


def test_strips_are_stored_while_the_device_works(fake_gpu, tmp_path, monkeypatch):
    a, b = values((768, 128)), values((128, 256), seed=1)
    stored, put, accumulate, terms = threading.Event(), LocalFolder._put, GemmKernel.accumulate, []

    def putting(folder, key, *args):
        put(folder, key, *args)
        if key.startswith("c/"):
            stored.set()

    def accumulating(kernel, c, strip, *args):
        terms.append(c.size * strip.shape[2])
        assert sum(terms) < a.size * b.shape[1] or stored.wait(60)
        accumulate(kernel, c, strip, *args)

    monkeypatch.setattr(LocalFolder, "_put", putting)
    monkeypatch.setattr(GemmKernel, "accumulate", accumulating)
    with budget("3MB", workers=1):
        c = daskblas.matmul(store(tmp_path / "a", a, (64, 64)), store(tmp_path / "b", b, (64, 64)))
        assert written(c, tmp_path / "c").tasks == 1
    assert_same(load(tmp_path / "c"), a @ b, terms=128)
    assert fake_gpu.counts["bytes_streamed_out"] == fake_gpu.counts["bytes_out"] == c.nbytes


def test_one_task_reads_on_several_cores(fake_gpu, tmp_path, monkeypatch):
    together, get_into = threading.Barrier(2, timeout=60), LocalFolder.get_into

    def getting(folder, *args):
        together.wait()
        return get_into(folder, *args)

    x = store(tmp_path / "a", a := values((64, 32)), (32, 32))
    monkeypatch.setattr(rings, "cpu_count", lambda: 2)
    monkeypatch.setattr(LocalFolder, "get_into", getting)
    with budget("10MB", workers=1):
        assert_same(daskblas.matmul(x, x.T).compute(), a @ a.T)
