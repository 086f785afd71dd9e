"""The one interface to the kernels, and the way back from a GPU to the host."""

import numpy as np
import pytest

from daskblas.kernels import integers
from daskblas.kernels.backend import HOST, Backend
from daskblas.kernels.cuda.backend import Cuda, or_on_host
from daskblas.kernels.dispatch import current_backend, run_on
from tests.helpers import assert_same, values
from tests.standin import arrays


@pytest.fixture
def cuda(fake_gpu):
    return run_on("gpu", 1, current_backend)


def test_a_gpu_has_no_kernel_that_the_host_lacks():
    assert {name for name in vars(Cuda) if not name.startswith("_")} - set(vars(Backend)) == {"get_into"}


def test_a_new_kernel_runs_on_the_host_until_a_gpu_takes_it(cuda, monkeypatch):
    def scal(gpu, x, alpha):
        return gpu.get(gpu.put(x) * alpha) + 100 if len(x) > 2 else NotImplemented

    monkeypatch.setattr(Backend, "scal", staticmethod(lambda x, alpha: alpha * x), raising=False)
    assert cuda.scal(np.ones(3), 2).tolist() == [2] * 3
    monkeypatch.setattr(Cuda, "scal", or_on_host(scal), raising=False)
    assert cuda.scal(np.ones(3), 2).tolist() == [102] * 3
    assert cuda.scal(np.ones(2), alpha=2).tolist() == [2] * 2


@pytest.mark.parametrize("dtype", ["i1", "i8"])
def test_a_gpu_reduces_only_contiguous_integers(cuda, monkeypatch, dtype):
    """CuPy would give any other array to a single block of threads."""
    contiguous = []
    for name in ("min", "max", "any"):
        reduce = getattr(arrays.ndarray, name)
        monkeypatch.setattr(arrays.ndarray, name, lambda x, f=reduce: contiguous.append(x.flags.forc) or f(x))
    a = values((9, 8), dtype).T
    with cuda.resident(got := np.zeros((4, 6), "i8")) as c:
        integers.accumulate(c, cuda.put(a)[2:6], cuda.put(a)[:6])
    np.testing.assert_array_equal(got, a[2:6].astype("i8") @ a[:6].T)
    assert contiguous and all(contiguous)


def test_lapack_names_the_minor_at_which_a_gpu_fails(cuda, fake_gpu):
    assert cuda.potrf(np.diag([1.0, 2.0, -1.0])) == 3
    assert fake_gpu.counts["bytes_in"]


@pytest.mark.parametrize(("rank", "padding"), [(4, None), (3, None), (3, 1e-300)])
def test_both_back_ends_give_the_same_lu(cuda, rank, padding):
    a = values((9, 4)) * (np.arange(4) < rank)
    for got, wanted in zip(cuda.getrf(a, padding), HOST.getrf(a, padding), strict=True):
        assert_same(got.astype(float), wanted.astype(float))


@pytest.mark.parametrize("rows", [[0], [9, 8]])
def test_both_back_ends_keep_the_q_of_every_block(cuda, rows):
    for backend in (HOST, cuda):
        blocks = [values((m, 4), seed=m) for m in rows]
        spaces = backend.geqrf_spaces(rows, 4, blocks[0].dtype, True)
        factors = [backend.geqrf([a], space, True) for a, space in zip(blocks, spaces, strict=True)]
        for a, qr in zip(blocks, factors, strict=True):
            qr.times(qr.r, product := np.empty_like(a))
            assert_same(product, a)
