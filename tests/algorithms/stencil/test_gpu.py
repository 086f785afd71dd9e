"""Stencils on the CUDA back end. The stand-in runs the CUDA source itself."""

from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.kernels.cuda import stencil as cuda_stencil
from daskblas.kernels.cuda.stencil import device_blocking
from daskblas.kernels.window import Blocking
from tests import standin
from tests.helpers import assert_same, budget, load, store, values
from tests.stencil_reference import forced, jacobi_steps, poisson_solution, stencil_steps

pytestmark = pytest.mark.skipif(not standin.rawkernel.COMPILER, reason="the stand-in needs g++")

KINDS = st.sampled_from(["fixed", "periodic", "reflect"])
SHAPES = st.sampled_from([(300,), (20, 40), (6, 10, 12)]).flatmap(
    lambda most: st.tuples(*[st.integers(1, n) for n in most])
)
PLANS = st.none() | st.tuples(st.integers(2, 6), st.booleans(), st.integers(2, 3))
same_bits = np.testing.assert_array_equal


def on_cpu():
    return dask.config.set({"daskblas.device": "cpu"})


def small_blocks(data, shape):
    """Grids as small as a test's fit one block, so impose smaller ones."""
    sides = tuple(data.draw(st.integers(-(-n // 2), n)) // (2 if len(shape) == 3 else 1) or 1 for n in shape)
    plan = Blocking(sides, data.draw(st.integers(1, 2 if len(shape) == 3 else 4)))
    return mock.patch.object(cuda_stencil, "device_blocking", lambda *_: plan)


@settings(max_examples=30)
@given(SHAPES, st.sampled_from(["f4", "f8"]), st.integers(0, 9), PLANS, st.data())
def test_jacobi_has_the_bits_of_single_steps(gpu, shape, dtype, steps, plan, data):
    u = values(shape, dtype)
    options = {
        "boundary": data.draw(st.tuples(*[KINDS] * len(shape))),
        "omega": data.draw(st.sampled_from([1, 0.8])),
        "spacing": data.draw(st.sampled_from([1, 0.3])),
    }
    arrays = {"source": values(shape, seed=1), "fixed": values(shape, "?", seed=2)}
    options |= {name: x for name, x in arrays.items() if data.draw(st.booleans())}
    with budget(10**7, 1), forced(plan if len(shape) < 3 else None), small_blocks(data, shape):
        same_bits(daskblas.jacobi(u, steps, **options).compute(), jacobi_steps(u, steps, **options))


@settings(max_examples=25)
@given(SHAPES, st.sampled_from(["f4", "f8"]), st.integers(1, 7), PLANS, st.data())
def test_any_weights_give_the_bits_of_the_host(gpu, shape, dtype, steps, plan, data):
    sides = data.draw(st.tuples(*[st.integers(1, 7 if len(shape) < 3 else 4)] * len(shape)))
    u, weights = values(shape, dtype), values(sides, seed=1) * ~values(sides, "?", seed=2)
    boundary = data.draw(st.tuples(*[KINDS] * len(shape)))
    with budget(10**7, 1), forced(plan and (*plan[:2], 2)):
        got = daskblas.stencil(u, weights, steps, boundary=boundary).compute()
    with on_cpu():
        same_bits(got, daskblas.stencil(u, weights, steps, boundary=boundary).compute())


@pytest.mark.parametrize("shape", [(6000,), (70, 300), (12, 12, 70)])
def test_grids_of_several_blocks_with_padded_rows(gpu, shape):
    u, options = values(shape), {"boundary": ("reflect", "periodic", "fixed")[: len(shape)], "source": 0.5}
    with budget(10**7, 1):
        same_bits(daskblas.jacobi(u, 7, **options).compute(), jacobi_steps(u, 7, **options))


def test_tiny_floats_are_not_flushed_to_zero(gpu):
    u = np.r_[1e-36, np.zeros(30)].astype("f4")
    wanted = jacobi_steps(u, 20)
    assert 0 < wanted[20] < np.finfo("f4").tiny
    same_bits(daskblas.jacobi(u, 20).compute(), wanted)


def test_tiny_residuals_are_not_flushed_to_zero(gpu):
    u, f, options = np.zeros(20, "f4"), np.full(20, 1e-39, "f4"), {"rtol": 1e-2, "check_every": 10}
    got = daskblas.solve_poisson(u, f, **options)
    with on_cpu():
        wanted = daskblas.solve_poisson(u, f, **options)
    assert 0 < wanted.residuals[-1] < np.finfo("f4").tiny and got.steps == wanted.steps
    np.testing.assert_allclose(got.residuals, wanted.residuals, rtol=1e-12)


@pytest.mark.parametrize(("shape", "boundary"), [((40,), "fixed"), ((12, 9), ("fixed", "periodic"))])
def test_poisson_takes_the_steps_of_the_host(gpu, shape, boundary):
    u, f, mask = values(shape), values(shape, seed=1), values(shape, "?", seed=2)
    options = {"boundary": boundary, "fixed": mask, "rtol": 1e-8, "check_every": 45}
    with forced((16, True, 2)):
        got = daskblas.solve_poisson(u, f, **options)
    with on_cpu():
        wanted = daskblas.solve_poisson(u, f, **options)
    assert got.converged and got.steps == wanted.steps
    same_bits(got.x.compute(), wanted.x.compute())
    np.testing.assert_allclose(got.residuals, wanted.residuals, rtol=1e-12)
    np.testing.assert_allclose(got.x, poisson_solution(u, f, 1.0, boundary, mask), atol=1e-6)


def test_a_tile_crosses_once_for_many_launches_of_many_steps(fake_gpu, tmp_path):
    u = values((60, 50))
    with budget(10**7, 1):
        x = daskblas.jacobi(store(tmp_path / "u", u, u.shape), 40)
        plan, report = daskblas.explain(x), daskblas.to_zarr(x, tmp_path / "x")
    same_bits(load(tmp_path / "x"), jacobi_steps(u, 40))
    assert 1 < fake_gpu.counts["launches"] <= 10
    assert fake_gpu.counts["bytes_out"] == u.nbytes <= fake_gpu.counts["bytes_in"] < 1.2 * u.nbytes
    assert fake_gpu.peak <= 2 * plan.task_memory_bytes + 4000 and report.flops == plan.flops


def test_a_grid_larger_than_the_device(tmp_path):
    u = values((160, 160))
    with standin.installed(u.nbytes) as gpu, dask.config.set({"daskblas.device": "gpu"}):
        daskblas.to_zarr(daskblas.jacobi(store(tmp_path / "u", u, (16, 16)), 3), tmp_path / "x")
    same_bits(load(tmp_path / "x"), jacobi_steps(u, 3))
    assert gpu.counts["launches"] > 4


def test_a_stencil_too_wide_for_shared_memory_runs_on_the_host(fake_gpu):
    u, weights = values((70, 70)), values((61, 61))
    assert_same(daskblas.stencil(u, weights, 1), stencil_steps(u, weights, 1), 61**2)
    assert not fake_gpu.counts


@given(st.lists(st.integers(0, 12), min_size=1, max_size=3), st.sampled_from([2560, 5120]))
def test_a_region_fits_shared_memory(radius, cells):
    if plan := device_blocking(tuple(radius), cells):
        assert np.prod(np.add(plan.shape, 2 * plan.steps * np.array(radius))) <= cells
    else:
        assert len(radius) == 3 and np.prod(2 * np.array(radius[:2]) + 1) * 32 > cells


def test_cupy_chunks_in_and_out(gpu):
    u = values((20, 20))
    x = daskblas.jacobi(da.from_array(gpu.put(u), 8, asarray=False), 3).compute()
    assert isinstance(x, gpu.cupy.ndarray)
    same_bits(x.get(), jacobi_steps(u, 3))
