"""The tile DAG as the author of a new algorithm meets it, and the step names that stored notes rest on."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pytest

import daskblas
from daskblas import linalg
from daskblas.algorithms.gemm.update import product
from daskblas.cluster.machine import current_machine
from daskblas.engine.tiles.decomposition import Method, TiledResults
from daskblas.engine.tiles.matrix import TileMatrix
from daskblas.engine.tiles.plan import TilePlan
from daskblas.linalg._square import given, square
from tests.helpers import assert_same, budget, load, store, values


@dataclass(frozen=True)
class Shifted(Method):
    """I + 2·A·A as the adjoint of its adjoint, and the trace of A."""

    label = "Shifted"

    def build(self, dag, wanted, a):
        if wanted == "x":
            return product(dag, "x", a.adjoint, a.adjoint, TileMatrix.identity(a.grid[0]), 2).adjoint
        diagonal = [a[i, i] for i in a.rows]
        dag.add("trace", _trace, diagonal, reads=diagonal, writes=["trace"])
        return "trace"


def _trace(ctx, tiles):
    ctx.record(trace=sum(ctx.read(tile).trace() for tile in tiles))


def test_a_new_method_gets_its_order_and_its_plan_from_what_it_declares(tmp_path):
    a = values((100, 100), "c16")
    with budget("1MB"):
        machine = current_machine()
        x = square(store(tmp_path / "a", a, (25, 25)), "a", machine)
        results = TiledResults("shifted", Shifted(), [given(x)], a.dtype, machine)
        outputs = {tmp_path / "x": results.matrix("x", a.shape)}
        outputs[tmp_path / "trace"] = results.vector("trace", (), a.dtype)
        plan, report = daskblas.explain(*outputs.values()), daskblas.to_zarr_many(outputs)
    assert_same(load(tmp_path / "x"), np.eye(100) + 2 * a @ a)
    assert_same(load(tmp_path / "trace"), a.trace())
    for figure in ("tasks", "flops", "bytes_read", "bytes_written", "requests"):
        assert getattr(plan, figure) == pytest.approx(getattr(report, figure), rel=0.05)


def test_padding_adds_tiles_of_zeros():
    a = TileMatrix("a", ((0, 2), (0, 2))).with_rows((0, 2, 4))
    assert [tile.name for tile in a.column(0)] == [("a", 0, 0), ("zero",)]


@pytest.mark.parametrize(
    ("routine", "rows", "digest"),
    [("cholesky", 1, "9cee6bbc"), ("lu", 3, "e29f57aa"), ("lu", 18, "70b393a6")],
)
def test_steps_keep_the_labels_and_reads_under_which_notes_are_stored(routine, rows, digest, monkeypatch):
    """A step's note is named by these. The stored runs of test_format_1.py have too few tiles to show all."""
    plan = TilePlan(tuple(range(0, 19, rows)), tuple(range(19)), (1,), 0, 1, 10**4)
    monkeypatch.setattr(f"daskblas.algorithms.{routine}.graph.plan_{routine}", lambda *_: plan)
    x = linalg.cholesky(np.eye(18)) if routine == "cholesky" else linalg.lu_factor(np.eye(18))[0]
    tasks = dict(x.dask)

    def before(key):
        refs = [arg.key for arg in tasks[key].args if type(arg).__name__ == "TaskRef"]
        found = (step for ref in refs for step in (before(ref) if "collect" in ref[0] else [ref]))
        return list(dict.fromkeys(found))

    [end] = [key for key in tasks if isinstance(key, str) and "-seal-" in key]
    costly = [step for step in before(end) if "-sort-" not in step[0]]  # a rerun may copy L again
    steps = [[(key[0].split("-")[1], *key[1:]) for key in (step, *before(step))] for step in costly]
    assert hashlib.sha256(repr(steps).encode()).hexdigest()[:8] == digest
