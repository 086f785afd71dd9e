import json
import subprocess
import sys
from unittest import mock

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.cli import main
from daskblas.core import grid as g
from daskblas.errors import BudgetError, DtypeError, OutputExistsError, ShapeError, UsageError
from daskblas.kernels.window import Blocking
from tests.helpers import assert_same, budget, folder, load, no_computing, presented, store, values
from tests.stencil_reference import forced, jacobi_steps, stencil_steps

KINDS = st.sampled_from(["fixed", "periodic", "reflect"])
SHAPES = st.sampled_from([(90,), (30, 30), (9, 9, 12)]).flatmap(
    lambda most: st.tuples(*[st.integers(1, n) for n in most])
)
PLANS = st.none() | st.tuples(st.integers(2, 6), st.booleans(), st.integers(2, 4))
same_bits = np.testing.assert_array_equal


def evaluated(x, path, stored):
    if not stored:
        return x.compute()
    daskblas.to_zarr(x, path / "out", chunks=tuple(g.ceil_div(n, 3) for n in x.shape))
    return load(path / "out")


@given(SHAPES, st.sampled_from(["f4", "f8"]), st.integers(0, 11), PLANS, st.booleans(), st.data())
def test_jacobi_has_the_bits_of_single_steps(shape, dtype, steps, plan, stored, data):
    u = values(shape, dtype)
    options = {
        "boundary": data.draw(st.tuples(*[KINDS] * len(shape))),
        "omega": data.draw(st.sampled_from([1, 0.8])),
        "spacing": data.draw(st.sampled_from([1, 0.3])),
    }
    arrays = {"source": values(shape, seed=1), "fixed": values(shape, "?", seed=2)}
    arrays = {name: x for name, x in arrays.items() if data.draw(st.booleans())}
    memory = data.draw(st.sampled_from([60_000, 10**8]))
    with folder() as path, budget(memory, data.draw(st.integers(1, 3))), forced(plan):
        forms = {name: data.draw(presented(x, path / name)) for name, x in (arrays | {"u": u}).items()}
        with no_computing():
            x = daskblas.jacobi(forms.pop("u"), steps, **options, **forms)
        got = evaluated(x, path, stored)
    assert got.dtype == u.dtype
    same_bits(got, jacobi_steps(u, steps, **options, **arrays))


@given(SHAPES, st.integers(0, 7), PLANS, st.booleans(), st.data())
def test_any_weights_correlate_as_in_scipy(shape, steps, plan, stored, data):
    sides = data.draw(st.tuples(*[st.integers(1, 5)] * len(shape)))
    u, weights = values(shape), values(sides, seed=1) * ~values(sides, "?", seed=2)
    boundary = data.draw(st.tuples(*[KINDS] * len(shape)))
    plan = plan and (plan[0], plan[1], 2)
    with folder() as path, budget(10**6):
        with forced(plan):
            x = daskblas.stencil(data.draw(presented(u, path / "u")), weights, steps, boundary=boundary)
            got = evaluated(x, path, stored)
        same_bits(got, daskblas.stencil(u, weights, steps, boundary=boundary).compute())
    assert_same(got, stencil_steps(u, weights, steps, boundary), terms=1 + 100 * steps)


@settings(max_examples=100)
@given(SHAPES, st.integers(1, 15), st.data())
def test_no_blocking_changes_a_bit(shape, steps, data):
    sides = data.draw(st.tuples(*[st.integers(1, 5)] * len(shape)))
    blocks = Blocking(
        data.draw(st.tuples(*[st.integers(1, 9)] * len(shape))), 2 * data.draw(st.integers(1, 4))
    )
    boundary = data.draw(st.tuples(*[KINDS] * len(shape)))
    u, weights = values(shape), values(sides, seed=1)
    with budget(10**8, workers=1):
        x = daskblas.stencil(u, weights, steps, boundary=boundary)
    wanted = x.compute()
    with (
        mock.patch("daskblas.kernels.stencil.blocking", return_value=blocks),
        mock.patch("daskblas.kernels.cpu.stencil.blocking", return_value=blocks),
        mock.patch("daskblas.kernels.window.blocking", return_value=blocks),
    ):
        same_bits(x.compute(), wanted)


@pytest.mark.parametrize("boundary", ["fixed", "periodic", "reflect"])
@pytest.mark.parametrize(("shape", "steps"), [((9000,), 131), ((150, 1100), 67), ((30, 21, 530), 19)])
def test_grids_of_many_cache_blocks(shape, steps, boundary):
    u = values(shape)
    same_bits(
        daskblas.jacobi(u, steps, boundary=boundary).compute(), jacobi_steps(u, steps, boundary=boundary)
    )


@pytest.mark.parametrize(("boundary", "mode"), [("periodic", "wrap"), ("reflect", "reflect")])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_boundaries_are_scipys_modes(boundary, mode, dtype):
    u, weights = values((12, 17), dtype), values((4, 5), seed=1)
    wanted = scipy.ndimage.correlate(u, weights, mode=mode)
    assert_same(daskblas.stencil(u, weights, 1, boundary=boundary).compute(), wanted)


def test_spacing_by_axis_boundaries_by_dict_and_operands_that_broadcast():
    u, column, row = values((14, 9)), values((14, 1), seed=1), values((9,), "?", seed=3)
    got = daskblas.jacobi(u, 6, source=column, spacing=(0.5, 2), boundary={-1: "reflect"}, fixed=row)
    assert_same(got.compute(), jacobi_steps(u, 6, column, (0.5, 2), ("fixed", "reflect"), fixed=row))
    same_bits(daskblas.jacobi(u, 3, source=2).compute(), jacobi_steps(u, 3, source=2))


@pytest.mark.parametrize(
    ("dtype", "result"), [("i1", "f8"), ("u8", "f8"), ("?", "f8"), ("f2", "f4"), (">f4", "f4")]
)
def test_other_dtypes_become_floats(dtype, result):
    u = values((7, 8), dtype)
    got = daskblas.jacobi(u, 3).compute()
    assert got.dtype == result
    same_bits(got, jacobi_steps(u.astype(result), 3))


def test_the_result_has_the_inputs_chunks_and_a_name_of_its_own():
    before = values((12, 10))
    u = da.from_array(before.copy(), ((5, 7), (1, 9)))
    x = daskblas.jacobi(u, 4)
    assert x.chunks == u.chunks and x.name == daskblas.jacobi(u, 4).name
    changes = [{}, {"omega": 0.5}, {"boundary": "reflect"}, {"source": 1}, {"source": 1, "spacing": 2}]
    changes += [{"fixed": before > 0}, {"source": before > 0}]
    assert len({x.name} | {daskblas.jacobi(u, 5, **change).name for change in changes}) == 1 + len(changes)
    same_bits(daskblas.jacobi(x, 3).compute(), jacobi_steps(before, 7))
    same_bits(u.compute(), before)
    assert daskblas.jacobi(np.zeros((0, 4)), 3).compute().shape == (0, 4)


def test_nan_spreads_no_further_than_in_single_steps():
    u = values((20, 20))
    u[0, 0] = u[9, 9] = np.nan
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
    for got in (daskblas.jacobi(u, 3), daskblas.stencil(u, cross, 3)):
        same_bits(np.isnan(got.compute()), np.isnan(jacobi_steps(u, 3)))


def test_ten_steps_on_nine_tiles_take_a_task_for_each_tile(tmp_path):
    u = store(tmp_path / "u", values((300, 300)), (100, 100))
    with budget(700_000):
        x = daskblas.jacobi(u, 10)
        assert daskblas.explain(x).tasks <= 9
    assert len(x.dask.cull({(x.name, *i) for i in np.ndindex(3, 3)})) <= 2 * 9


@pytest.mark.parametrize("boundary", ["fixed", "periodic", "reflect"])
def test_a_halo_deeper_than_the_array(boundary):
    u, weights = values((4, 3)), np.abs(values((11, 9), seed=1)) / 80
    x = da.from_array(u, 2)
    same_bits(daskblas.jacobi(x, 501, boundary=boundary).compute(), jacobi_steps(u, 501, boundary=boundary))
    assert_same(
        daskblas.stencil(x, weights, 3, boundary=boundary).compute(), stencil_steps(u, weights, 3, boundary)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"steps": -1}, UsageError, "steps must be an integer, 0 or more, not -1"),
        ({"steps": 2.5}, UsageError, "steps must be an integer"),
        ({"steps": True}, UsageError, "steps must be an integer"),
        ({"source": np.zeros((4, 4))}, ShapeError, r"source has shape \(4, 4\).*\(4, 5\)"),
        ({"source": 1j}, DtypeError, "source has dtype complex128"),
        ({"fixed": np.zeros((2, 4, 5), bool)}, ShapeError, "fixed has shape"),
        ({"fixed": np.zeros((4, 5))}, DtypeError, "fixed has dtype float64, but must hold booleans"),
        ({"boundary": "wrap"}, UsageError, "'fixed', 'periodic' or 'reflect', not 'wrap'"),
        ({"boundary": ("fixed",)}, ShapeError, "boundary has 1 entries but u has 2"),
        ({"boundary": {2: "fixed"}}, ShapeError, "boundary names the axes"),
        ({"spacing": 0}, UsageError, "spacing must be a positive"),
        ({"spacing": (1, np.nan)}, UsageError, "spacing must be a positive"),
        ({"u": np.zeros(4, "f4"), "source": 1, "spacing": 1e-30}, UsageError, "beyond float32"),
        ({"omega": "fast"}, UsageError, "omega must be a positive"),
        ({"u": np.zeros((2,) * 4)}, ShapeError, "u has 4 dimensions"),
        ({"u": 1.0}, ShapeError, "u has 0 dimensions"),
        ({"u": np.zeros(4, complex)}, DtypeError, "u has dtype complex128"),
        ({"u": np.ma.zeros(4)}, DtypeError, "masked"),
        ({"u": da.arange(4)[da.arange(4) > 1]}, ShapeError, "compute_chunk_sizes"),
        ({"weights": [1, 2, 1]}, ShapeError, r"weights has shape \(3,\), but needs 2 dimensions"),
        ({"weights": [[1, 2], [1]]}, ShapeError, "rows differ"),
        ({"weights": [[np.inf]]}, UsageError, "weights must be finite"),
        ({"weights": [[1j]]}, DtypeError, "weights has dtype"),
    ],
)
def test_bad_input_is_refused_before_any_work(changes, error, message):
    function = daskblas.stencil if "weights" in changes else daskblas.jacobi
    with no_computing(), pytest.raises(error, match=message):
        function(**{"u": np.zeros((4, 5)), "steps": 1} | changes)


def test_a_budget_below_a_few_chunks_is_refused_with_the_amount(tmp_path):
    u = store(tmp_path / "u", values((200, 200)), (100, 100))
    with budget(50_000), pytest.raises(BudgetError, match=r"one chunk of u is 80\.0 kB"):
        daskblas.jacobi(u, 5)


def test_a_second_run_computes_only_the_missing_tiles(tmp_path):
    before = values((120, 120))
    u, out = store(tmp_path / "u", before, (20, 20)), tmp_path / "out"
    for plan in (None, (2, True, 6), (2, False, 6)):
        with budget(50_000), forced(plan):
            whole = daskblas.to_zarr(daskblas.jacobi(u, 5), out, overwrite=True)
            (out / "c" / "0" / "1").unlink()
            rest = daskblas.to_zarr(daskblas.jacobi(u, 5), out)
            assert rest.tiles_skipped > 0 and 0 < rest.flops < whole.flops / 3
            same_bits(load(out), jacobi_steps(before, 5))
    assert daskblas.to_zarr(daskblas.jacobi(u, 5), out).tasks == 0
    for other in (daskblas.jacobi(u, 6), daskblas.jacobi(u, 5, boundary="reflect")):
        with pytest.raises(OutputExistsError, match="another computation"):
            daskblas.to_zarr(other, out)


def test_the_command(tmp_path, capsys):
    arrays = {"u": values((20, 30)), "f": values((20, 30), seed=1), "m": values((20, 30), "?")}
    for name, array in arrays.items():
        store(tmp_path / name, array, (8, 8))
    u, f, m, out = (str(tmp_path / name) for name in ("u", "f", "m", "out"))
    command = ["jacobi", u, out, "--steps", "7", "--source", f, "--fixed", m, "--json", "--omega", "0.9"]
    command += ["--spacing", "0.5,2", "--boundary", "periodic,fixed"]

    def figures(*more):
        assert main([*command, *more]) == 0
        return json.loads(capsys.readouterr().out)

    plan = figures("--explain")
    assert not (tmp_path / "out").exists()
    assert figures()["flops"] == plan["flops"] > 0 == figures()["tasks"]
    wanted = jacobi_steps(arrays["u"], 7, arrays["f"], (0.5, 2), ("periodic", "fixed"), 0.9, arrays["m"])
    assert_same(load(out), wanted)
    assert main(["jacobi", u, out, "--steps", "-1"]) == 1
    assert capsys.readouterr().err == "daskblas: error: --steps must be an integer, 0 or more, not -1\n"


def test_numba_is_imported_by_the_first_task_and_loads_its_code_from_disk():
    daskblas.jacobi(np.zeros(5), 1).compute()
    script = """if True:
        import sys
        sys.modules["sparse"] = None  # dask.array imports it if it can, and it imports Numba
        import daskblas
        x = daskblas.jacobi([0.0, 0.0, 1.0], 1)
        assert "numba" not in sys.modules
        x.compute()
        from daskblas.kernels.cpu.stencil_loops import sweep
        assert sweep.stats.cache_hits and not sweep.stats.cache_misses and sweep.targetoptions["nogil"]
    """
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
