"""A matrix behind a link is read once, if its Q can wait in memory."""

import pickle
from unittest import mock

import dask
import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.algorithms.tsqr import tasks
from daskblas.storage.writer import Writer
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, assert_stable, budget, load, store, values, with_spectrum

HARD = with_spectrum((8000, 20), np.r_[np.logspace(0, -15, 17), 0, 0, 0])


@pytest.fixture
def x(s3, s3_folder):
    return store(f"{s3_folder}/a", HARD, (1000, 20), storage_options=s3.options)


@pytest.mark.parametrize(("memory", "passes"), [("1.5MB", 2), ("20MB", 1)])
@pytest.mark.parametrize(("order", "chunks"), [(1, (1000, 20)), (-1, (700, 20))])
def test_one_pass_gives_the_bits_of_two(x, tmp_path, memory, passes, order, chunks):
    with budget(memory):
        q, r = linalg.qr(x)
        outputs = dict([(tmp_path / "q", q), (tmp_path / "r", r)][::order])
        plan = daskblas.explain(*outputs.values(), chunks=chunks)
        report = daskblas.to_zarr_many(outputs, chunks=chunks)
        assert np.array_equal(load(tmp_path / "q"), q.compute())
    assert_stable(HARD, load(tmp_path / "q"), load(tmp_path / "r"))
    assert min(2, round(report.bytes_read / HARD.nbytes)) == passes
    assert (report.tasks, report.flops) == (plan.tasks, plan.flops)
    assert report.bytes_read == pytest.approx(plan.bytes_read, rel=0.05)
    assert report.task_memory_bytes <= plan.task_memory_bytes


def test_other_routines_share_the_pass_and_other_factorisations_keep_nothing(x, tmp_path):
    with budget("20MB"):
        results = linalg.svdvals(x), linalg.qr(x)[0], linalg.svd(x)[0], linalg.qr(2 * x)[0]
        report = daskblas.to_zarr_many({tmp_path / str(i): y for i, y in enumerate(results)})
    assert report.bytes_read == pytest.approx(3 * HARD.nbytes, rel=0.05)
    assert_same(load(tmp_path / "0"), np.linalg.svd(HARD, compute_uv=False))


def test_a_rerun_reads_only_for_the_tiles_that_are_missing(x, tmp_path):
    def write():
        with budget("20MB", 8), dask.config.set(scheduler="sync"):
            return daskblas.to_zarr_many(
                dict(zip([tmp_path / "q", tmp_path / "r"], linalg.qr(x), strict=True))
            )

    with killed_at(12, tmp_path):
        write()
    report = write()
    assert report.tiles_skipped and report.bytes_read < HARD.nbytes
    assert_stable(HARD, load(tmp_path / "q"), load(tmp_path / "r"))


@pytest.mark.parametrize("a", [HARD, values(HARD.shape)], ids=["Householder", "Cholesky"])
def test_a_kept_q_can_move_to_another_worker(s3, s3_folder, tmp_path, monkeypatch, a):
    def moved(*args):
        buffers = []
        data = pickle.dumps(factor(*args), 5, buffer_callback=buffers.append)
        return pickle.loads(data, buffers=[bytes(buffer.raw()) for buffer in buffers])

    factor = tasks.factor_for_both_passes
    monkeypatch.setattr(tasks, "factor_for_both_passes", moved)
    q, r = linalg.qr(store(f"{s3_folder}/a", a, (1000, 20), storage_options=s3.options))
    assert "Q waits" in daskblas.to_zarr_many({tmp_path / "q": q, tmp_path / "r": r}).algorithm
    assert_stable(a, load(tmp_path / "q"), load(tmp_path / "r"))


def test_rows_of_a_kept_q_are_stored_while_the_next_are_made(x, tmp_path):
    parts, write_parts = [], Writer.write_parts

    def writing(writer, given, *lanes):
        write_parts(writer, (parts.append(part[0][0]) or part for part in given), *lanes)

    with budget("20MB", 1), mock.patch.object(Writer, "write_parts", writing):
        q, r = linalg.qr(x)
        daskblas.to_zarr(q, tmp_path / "q", chunks=(700, 20))
        assert_stable(HARD, load(tmp_path / "q"), r.compute())
    assert len(parts) > 2 and sorted(row for rows in parts for row in rows) == list(range(8000))
