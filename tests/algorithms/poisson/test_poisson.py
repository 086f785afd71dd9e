import json
import os
import signal
import subprocess
import sys
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas import solve_poisson
from daskblas.algorithms.poisson import iteration as poisson
from daskblas.algorithms.poisson.checkpoints import Checkpoints
from daskblas.errors import LinAlgError, OutputExistsError, OverlapError, ShapeError, StoreError, UsageError
from daskblas.storage import claim
from tests.helpers import budget, folder, load, no_computing, presented, snapshot, store, values
from tests.stencil_reference import forced, poisson_solution, poisson_system

same_bits = np.testing.assert_array_equal
SHAPES = st.sampled_from([(40,), (16, 16), (7, 7, 7)]).flatmap(
    lambda most: st.tuples(*[st.integers(3, n) for n in most])
)


class Killed(Exception):
    pass


def killed_after(last):
    def callback(steps, residual):
        if steps >= last:
            raise Killed

    return callback


def residual_norm(x, *args, **options):
    a, b, free = poisson_system(x, *args, **options)
    return np.linalg.norm(b - a @ x[free])


@settings(max_examples=15)
@given(SHAPES, st.data())
def test_the_solution_and_the_residuals_are_scipys(shape, data):
    u, f, fixed = values(shape), values(shape, seed=1), values(shape, "?", seed=2)
    fixed[(0,) * len(shape)] = True
    fixed[(1,) * len(shape)] = False
    options = {
        "boundary": data.draw(st.tuples(*[st.sampled_from(["fixed", "periodic", "reflect"])] * len(shape))),
        "spacing": data.draw(st.sampled_from([0.1, (1, 2, 0.7)[: len(shape)]])),
    }
    if "fixed" not in options["boundary"] or data.draw(st.booleans()):
        options["fixed"] = fixed
    with folder() as path:
        forms = data.draw(presented(u, path / "u")), data.draw(presented(f, path / "f"))
        result = solve_poisson(*forms, rtol=1e-9, check_every=100, **options)
    x = result.x.compute()
    assert result.converged and len(result.residuals) == result.steps + 1
    np.testing.assert_allclose(x, poisson_solution(u, f, **options), atol=1e-5)
    wanted = [residual_norm(y, f, **options) for y in (u, x)]
    np.testing.assert_allclose(result.residuals[[0, -1]], wanted, rtol=1e-9, atol=1e-13 * wanted[0])
    assert wanted[1] <= 1e-9 * wanted[0]


def sine_problem(n):
    wave = np.sin(np.pi * np.linspace(0, 1, n))
    return np.outer(wave, wave), 2 * np.pi**2 * np.outer(wave, wave)


def test_steps_grow_with_the_side_and_the_error_is_of_second_order():
    errors = []
    for n in (33, 65, 129):
        exact, f = sine_problem(n)
        result = solve_poisson(np.zeros((n, n)), f, spacing=1 / (n - 1), rtol=1e-8)
        assert result.converged and result.steps < 7.5 * n
        errors.append(np.abs(result.x.compute() - exact).max())
    np.testing.assert_allclose(np.divide(errors[:-1], errors[1:]), 4, rtol=0.01)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_no_plan_and_no_length_of_rounds_changes_a_bit(dtype):
    u, f, fixed = values((50, 60), dtype), values((50, 60), seed=1), values((50, 60), "?", seed=2)
    options = {"fixed": fixed, "boundary": ("fixed", "periodic"), "rtol": 1e-30, "maxiter": 21}
    results = []
    for memory, plan, every in [
        (10**8, None, None),
        (40_000, None, 8),
        (10**5, (3, True, 2), 7),
        (10**5, (4, False, 2), 13),
    ]:
        with (
            budget(memory),
            forced(plan),
            pytest.warns(RuntimeWarning, match="after 21 steps.*raise maxiter"),
        ):
            results.append(solve_poisson(u, f, check_every=every, **options))
    for result in results:
        assert (result.converged, result.steps, result.x.dtype) == (False, 21, dtype)
        same_bits(result.x.compute(), results[0].x.compute())
        np.testing.assert_allclose(result.residuals, results[0].residuals, rtol=1e-12)


def test_one_pinned_cell_narrows_the_gap_until_it_converges():
    u, fixed = np.zeros((20, 20, 20)), np.zeros((20, 20, 20), bool)
    u[0, 0, 0] = fixed[0, 0, 0] = 1
    result = solve_poisson(u, boundary="reflect", fixed=fixed, rtol=1e-8, check_every=200)
    assert result.converged and result.steps < 7000  # with the first estimate it takes over 20,000
    np.testing.assert_allclose(result.x.compute(), 1, atol=1e-4)


@pytest.mark.parametrize("boundary", ["periodic", "reflect"])
def test_with_no_fixed_cell_the_source_must_sum_to_zero(boundary):
    u, f = np.ones((12, 16)), values((12, 16))
    result = solve_poisson(u, f - f.mean(), boundary=boundary, rtol=1e-9)
    x = result.x.compute()
    assert result.converged and residual_norm(x, f - f.mean(), boundary=boundary) < 1e-7
    assert x.mean() == pytest.approx(1)
    with pytest.warns(RuntimeWarning, match="did not converge.*sums to zero"):
        assert not solve_poisson(u, f + 1, boundary=boundary).converged


def test_single_precision_says_that_it_cannot_reach_rtol():
    with pytest.warns(RuntimeWarning, match="rounding in float32"):
        result = solve_poisson(np.zeros((20, 20), "f4"), 1, rtol=1e-12, check_every=200)
    assert not result.converged and "not converged" in repr(result)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_residuals_whose_squares_are_beyond_float64(scale):
    f = values((9, 9))
    result = solve_poisson(np.zeros((9, 9)), f * scale, rtol=1e-10)
    assert result.converged
    np.testing.assert_allclose(result.x.compute() / scale, poisson_solution(np.zeros((9, 9)), f), atol=1e-8)


def test_a_first_guess_that_solves_it_and_no_steps():
    assert solve_poisson(np.ones((5, 5), int)).converged
    with pytest.warns(RuntimeWarning, match="after 0 steps"):
        result = solve_poisson(u := values((5, 5)), maxiter=0)
    same_bits(result.x.compute(), u)


def test_nan_and_overflow_raise_and_leave_no_scratch(tmp_path):
    u = values((9, 9))
    u[4, 4] = np.nan
    with dask.config.set({"daskblas.scratch": str(tmp_path)}):
        with pytest.raises(LinAlgError, match="step 0: u or source holds NaN"):
            solve_poisson(u)
        with pytest.raises(LinAlgError, match="outgrew float32"):
            solve_poisson(np.zeros(200, "f4"), 1e36)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"rtol": 0}, UsageError, "rtol must be a positive"),
        ({"maxiter": 1.5}, UsageError, "maxiter must be an integer"),
        ({"check_every": 0}, UsageError, "check_every must be an integer, 1 or more"),
        ({"callback": 3}, UsageError, "callback must be a function"),
        ({"source": np.zeros(3)}, ShapeError, "source has shape"),
        ({"u": np.zeros((0, 3))}, ShapeError, "nothing to solve"),
    ],
)
def test_bad_input_is_refused_before_any_work(changes, error, message):
    with no_computing(), pytest.raises(error, match=message):
        solve_poisson(**{"u": np.zeros((4, 5))} | changes)


def test_a_lazy_source_is_computed_once_and_graphs_and_scratch_stay_flat(tmp_path):
    calls, graphs, stored, seen = [], [], [], []

    def counted(block):
        calls.append(block.size)
        return block

    def get(tasks, keys, **options):
        graphs.append(len(tasks))
        return dask.threaded.get(tasks, keys)

    def callback(*arguments):
        seen.append(arguments)
        stored.append(len(snapshot(tmp_path)))

    f = da.ones((40, 40), chunks=20).map_blocks(counted, meta=np.empty((0, 0)))
    with dask.config.set({"daskblas.scratch": str(tmp_path)}, scheduler=get):
        result = solve_poisson(np.zeros((40, 40)), f, check_every=20, callback=callback)
    assert sum(calls) == f.size and len(seen) > 5
    assert seen == [(k, result.residuals[k]) for k in range(20, result.steps + 1, 20)]
    assert len(set(graphs[1:])) == len(set(stored)) == 1 and not os.listdir(tmp_path)


def test_a_large_result_stays_in_its_store():
    with mock.patch.object(poisson, "_LARGEST_LOADED", 0):
        result = solve_poisson(np.zeros((9, 9)), 1, rtol=1e-10)
    assert daskblas.explain(result.x).bytes_read >= result.x.nbytes
    np.testing.assert_allclose(result.x.compute(), poisson_solution(np.zeros((9, 9)), 1), atol=1e-8)


def test_a_killed_process_goes_on_from_its_checkpoint(tmp_path):
    f = store(tmp_path / "f", values((30, 30)), (10, 10))
    script = """if True:
        import os, signal, numpy, daskblas
        from daskblas.storage.output import Output
        finish = Output.finish
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        Output.finish = lambda output: die() if "state-61" in str(output.folder) else finish(output)
        u, f = numpy.zeros((30, 30)), daskblas.from_zarr("f")
        daskblas.solve_poisson(u, f, checkpoint="kept", check_every=20)
    """
    environment = os.environ | {"DASK_DASKBLAS__SCRATCH": str(tmp_path / "scratch")}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert run.returncode == -signal.SIGKILL
    u, seen = np.zeros((30, 30)), []
    options = {"checkpoint": tmp_path / "kept", "check_every": 20, "callback": lambda k, _: seen.append(k)}
    with budget(30_000):
        resumed = solve_poisson(u, f, **options)
    whole = solve_poisson(u, f, check_every=20)
    assert seen[0] == 60 and resumed.steps == whole.steps
    same_bits(resumed.x.compute(), whole.x.compute())
    np.testing.assert_allclose(resumed.residuals, whole.residuals, rtol=1e-12)
    seen.clear()
    assert solve_poisson(u, f, **options).steps == whole.steps and not seen
    assert solve_poisson(u, f, rtol=1e-9, **options).converged and seen[0] == whole.steps + 20


def test_checkpoint_format_1(tmp_path):
    """Written here as docs/formats.md says; the fingerprint is that of this very problem."""
    u, kept = np.zeros(5), tmp_path / "kept"
    document = {
        "format": 1,
        "fingerprint": "18096db9782791d45b544e26a558d2910c17cfb77a36eae74f693766caf1e8d9",
        "gap": 1 - 0.5**0.5,
        "restart": 0,
        "scale": 1.0,
        "residuals": [123.0],
    }
    zarr.create_array(str(kept / "state-1"), data=np.array([[0, 1.0, 1, 1, 0], u]))
    (kept / "daskblas-checkpoint.json").write_text(json.dumps(document))
    result = solve_poisson(u, 2.0, rtol=1e-12, checkpoint=kept)
    assert result.residuals[0] == 123 and result.residuals[1] == pytest.approx(6**0.5)
    np.testing.assert_allclose(result.x.compute(), [0, 3, 4, 3, 0])

    written = json.loads((kept / "daskblas-checkpoint.json").read_text())
    assert written.keys() == document.keys() and written["residuals"] == result.residuals.tolist()
    assert sorted(os.listdir(kept)) == ["daskblas-checkpoint.json", f"state-{result.steps + 1}"]
    same_bits(load(kept / f"state-{result.steps + 1}")[1], result.x.compute())
    for text, message in [(json.dumps(document | {"format": 2}), "newer daskblas"), ("{", "damaged")]:
        (kept / "daskblas-checkpoint.json").write_text(text)
        with pytest.raises(StoreError, match=message):
            solve_poisson(u, 2.0, checkpoint=kept)


def test_a_checkpoint_of_anything_else_is_refused_and_kept(tmp_path):
    u, kept = store(tmp_path / "u", values((9, 9)), (5, 5)), tmp_path / "kept"
    solve_poisson(u, 1, checkpoint=kept)
    before = snapshot(tmp_path)
    for changes in ({"source": 2}, {"spacing": 2}, {"boundary": ("fixed", "reflect")}, {"u": u + 1}):
        with pytest.raises(OutputExistsError, match="another problem"):
            solve_poisson(**{"u": u, "source": 1, "checkpoint": kept} | changes)
    with pytest.raises(OutputExistsError, match="another problem"):
        solve_poisson(u.map_blocks(np.flipud), 1, checkpoint=kept)
    for place in (tmp_path, tmp_path / "u", tmp_path / "u" / "c"):
        with pytest.raises(OverlapError):
            solve_poisson(u, 1, checkpoint=place, overwrite=True)
    with pytest.raises(OutputExistsError, match="holds files but no checkpoint"):
        solve_poisson(np.zeros(4), checkpoint=tmp_path / "u", overwrite=True)
    with budget(50), pytest.raises(UsageError, match="a task may use"):
        solve_poisson(u, 2, checkpoint=kept, overwrite=True)
    assert snapshot(tmp_path) == before
    x = solve_poisson(u, 2, rtol=1e-10, checkpoint=kept, overwrite=True).x
    np.testing.assert_allclose(x.compute(), poisson_solution(u.compute(), 2), atol=1e-8)


@pytest.mark.parametrize("second", [{"source": 1}, {"source": 2, "overwrite": True}])
def test_a_second_run_at_a_checkpoint_is_refused(tmp_path, monkeypatch, second):
    monkeypatch.setattr(claim, "SECONDS_FOR_A_TIE", 0)
    u, refused = np.zeros((9, 9)), []

    def intrude(steps, residual):
        if not refused:
            with pytest.raises(OutputExistsError, match=r"another run .* is writing"):
                solve_poisson(u, checkpoint=tmp_path, **second)
            refused.append(steps)

    result = solve_poisson(u, 1, rtol=1e-10, check_every=10, checkpoint=tmp_path, callback=intrude)
    assert refused == [10] and result.converged
    np.testing.assert_allclose(result.x.compute(), poisson_solution(u, 1), atol=1e-8)


def test_a_checkpoint_that_changes_before_it_is_claimed_is_kept(tmp_path, monkeypatch):
    u, claimed = np.zeros((9, 9)), Checkpoints.claimed

    def overtaken(checkpoints):
        monkeypatch.undo()
        solve_poisson(u, 2, rtol=1e-10, checkpoint=tmp_path)
        return claimed(checkpoints)

    monkeypatch.setattr(Checkpoints, "claimed", overtaken)
    with pytest.raises(OutputExistsError, match="has just written"):
        solve_poisson(u, 1, checkpoint=tmp_path)
    monkeypatch.setattr(Checkpoints, "claimed", None)  # a finished one is only read
    x = solve_poisson(u, 2, rtol=1e-10, checkpoint=tmp_path).x
    np.testing.assert_allclose(x.compute(), poisson_solution(u, 2), atol=1e-8)


def test_an_input_that_changes_during_the_run_is_an_error(tmp_path):
    f = store(tmp_path / "f", values((30, 30)), (10, 10))

    def change(steps, residual):
        zarr.open_array(str(tmp_path / "f"))[0, 0] = steps

    with pytest.raises(StoreError, match="changed during the run"):
        solve_poisson(np.zeros((30, 30)), f, callback=change)


def test_on_a_cluster_with_a_checkpoint_on_s3(client, s3, s3_folder):
    exact, f = sine_problem(200)
    options = {"spacing": 1 / 199, "checkpoint": s3_folder, "storage_options": s3.options, "check_every": 300}
    with pytest.raises(Killed):
        solve_poisson(np.zeros_like(f), f, callback=killed_after(300), **options)
    with forced((100, True, 2)):
        result = solve_poisson(np.zeros_like(f), f, **options)
    assert result.converged and np.abs(result.x.compute() - exact).max() < 1e-4
    assert len(s3.filesystem().ls(s3_folder, refresh=True)) == 2
