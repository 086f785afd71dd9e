"""What TSQR leaves to a GPU, by the stand-in's counters."""

import dask
import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr.tasks import NamedOperand
from daskblas.algorithms.tsqr.tree import trees
from daskblas.kernels import householder
from daskblas.kernels.cpu import qr as host_qr
from tests.helpers import assert_same, assert_stable, budget, load, store, values, with_spectrum

HARD = with_spectrum((6000, 12), np.r_[np.logspace(0, -15, 9), 0, 0, 0])


@pytest.fixture
def idle_host(fake_gpu, monkeypatch):
    """The GPU, beside a host that may not gather, check, factor or join."""

    def refuse(*args, **kwargs):
        raise AssertionError("the host did the GPU's work")

    monkeypatch.setattr(host_qr, "gather", refuse)
    monkeypatch.setattr(NamedOperand, "check_finite", refuse)
    monkeypatch.setattr(householder, "call", refuse)
    with dask.config.set({"daskblas.device": "gpu"}):
        yield fake_gpu


@pytest.mark.parametrize("memory", ["3MB", "100MB"])
@pytest.mark.parametrize("dtype", ["f8", "i1"])
@pytest.mark.parametrize("mode", ["r", "reduced"])
def test_the_matrix_crosses_the_bus_once_a_pass(idle_host, tmp_path, mode, dtype, memory):
    a = values((40_000, 24), dtype)
    with budget(memory, workers=1), dask.config.set(scheduler="sync"):
        results = linalg.qr(store(tmp_path / "a", a, (1000, 10)), mode=mode)
        outputs = (
            {tmp_path / "r": results}
            if mode == "r"
            else {tmp_path / "q": results[0], tmp_path / "r": results[1]}
        )
        plan, report = daskblas.explain(*outputs.values()), daskblas.to_zarr_many(outputs)
    counts = idle_host.counts
    bound = a.nbytes if mode == "r" else 2 * a.nbytes + a.size * 8
    assert counts["bytes_in"] + counts["bytes_out"] <= 1.25 * bound
    assert counts["bytes_streamed"] == len(outputs) * a.nbytes
    assert idle_host.peak <= 2 * plan.task_memory_bytes and report.flops == plan.flops
    q, r = np.linalg.qr(a.astype(float))
    assert_same(load(tmp_path / "r"), np.sign(r.diagonal())[:, None] * r, len(a))
    assert mode == "r" or np.allclose(load(tmp_path / "q"), q * np.sign(r.diagonal()))


def test_least_squares_gathers_and_widens_on_the_device(idle_host, tmp_path):
    a, b = values((40_000, 24), "f4"), values((40_000,), "f4", 1)
    x = linalg.lstsq(store(tmp_path / "a", a.T, (24, 1000)).T, store(tmp_path / "b", b, (3000,)))[0]
    assert_same(x.compute(), np.linalg.lstsq(a, b)[0])
    assert idle_host.counts["bytes_in"] + idle_host.counts["bytes_out"] <= 1.05 * (a.nbytes + b.nbytes)


def test_blocks_are_large_unless_the_tree_is_the_released_one():
    chunks = tuple(range(0, 2**24 + 1, 2**12))
    assert 2**27 <= np.diff(next(trees(chunks, 128, on_gpu=True)).edges).min() * 128 * 8 <= 2**28
    assert list(trees(chunks, 128, False, on_gpu=True)) == list(trees(chunks, 128, False))


def test_the_bits_do_not_depend_on_which_joins_are_in_a_leaf(gpu, tmp_path):
    a, found = np.tile(HARD, (12, 1)), set()
    x = store(tmp_path, a, (500, 12))
    for workers in (1, 8):
        with budget("100MB", workers):
            q, r = (factor.compute() for factor in linalg.qr(x))
        found.add((q.tobytes(), r.tobytes()))
    assert len(found) == 1
    assert_stable(a, q, r)


@pytest.mark.parametrize("bad", [np.nan, np.inf, complex(0, np.nan)])
def test_bad_entries(gpu, bad):
    a, b = values((3000, 5), np.result_type(bad)), values((3000, 2), np.result_type(bad), 1)
    b[2999, 0] = bad
    with budget("200kB"):
        x = linalg.lstsq(da.from_array(a, 200), b)[0].compute()
        with pytest.raises(linalg.LinAlgError, match="at row 2999, column 0"):
            linalg.svdvals(da.from_array(b, 200)).compute()
    assert np.isnan(x[:, 0]).all()
    assert_same(x[:, 1], np.linalg.lstsq(a, b[:, 1])[0])


def test_constant_columns_are_dependent_in_the_tallest_blocks(gpu):
    a = np.full((2**20, 3), [0.1, 0.7, 1.0])
    a[:, 2] = values(len(a))
    with pytest.warns(match="rank 2"):
        linalg.lstsq(da.from_array(a, (2**16, 3)), a[:, 2])[0].compute()


def test_an_expression_is_evaluated_on_the_device(idle_host, tmp_path):
    a, mean = values((40_000, 24), "i1"), values((24,))
    s = linalg.svdvals((store(tmp_path, a, (1000, 24)) - mean) / 3)
    assert_same(s.compute(), np.linalg.svd((a - mean) / 3, compute_uv=False))
    assert idle_host.counts["bytes_in"] + idle_host.counts["bytes_out"] <= 1.25 * a.nbytes
