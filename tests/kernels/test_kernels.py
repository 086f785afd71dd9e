import itertools
import threading

import numpy as np
import pytest
import threadpoolctl

from daskblas.kernels import buffers, integers
from daskblas.kernels.buffers import recycled
from daskblas.kernels.cpu import blas
from daskblas.kernels.cpu.threads import blas_threads_at_most
from tests.helpers import assert_same, values

LAYOUTS = [
    np.ascontiguousarray,
    np.asfortranarray,
    lambda x: np.pad(x, 2)[2:-2, 2:-2],
    lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    lambda x: x[::-1].copy()[::-1],
]


@pytest.mark.parametrize("dtype", "fdFD")
@pytest.mark.parametrize(("m", "n", "k"), [(5, 4, 3), (1, 4, 3), (5, 1, 3), (5, 4, 1), (1, 1, 1), (2, 2, 0)])
def test_blas_accumulates_in_place_for_every_layout(dtype, m, n, k):
    a, b, start = values((m, k), dtype), values((n, k), dtype, 1), values((m, n), dtype, 2)
    for first, second in itertools.product(LAYOUTS, repeat=2):
        c = LAYOUTS[2](start)
        blas.gemm(c, first(a), second(b), alpha=2)
        assert_same(c, start + 2 * a @ b.T)
    for layout, hermitian in itertools.product(LAYOUTS, {False, dtype in "FD"}):
        c = np.zeros((m, m), dtype)
        blas.syrk(c, layout(a), hermitian=hermitian)
        assert_same(c, np.tril(a @ (a.conj() if hermitian else a).T))


def test_blas_refuses_what_it_would_corrupt():
    a, frozen = np.ones((3, 3)), np.zeros((3, 3))
    frozen.flags.writeable = False
    for c, b in [(frozen, a), (np.zeros((3, 3), order="F"), a), (np.zeros((3, 3)), a.astype("f4"))]:
        with pytest.raises(ValueError, match="must"):
            blas.gemm(c, a, b)


def test_blas_releases_the_gil():
    """Python code sees the product half done."""
    a, c = np.ones((1500, 3000)), np.zeros((1500, 1500))
    worker, seen = threading.Thread(target=blas.gemm, args=(c, a, a)), set()
    with blas_threads_at_most(1):
        worker.start()
        while worker.is_alive():
            seen.add(c[0, 0])
    assert seen - {0, 3000}


@pytest.mark.parametrize("bits", [11, 12, 13, 25, 26, 27, 31, 40, 62])
@pytest.mark.parametrize("sign", [1, -1])
def test_integers_are_exact_on_both_sides_of_each_float_limit(bits, sign):
    a = np.full((2, 3), 2**bits - 1)
    c = np.zeros((2, 2), np.int64)
    integers.accumulate(c, a, sign * a)
    assert_same(c, a @ (sign * a).T)


def test_the_most_negative_integer_is_not_taken_for_a_small_one():
    a, c = np.array([[np.iinfo("i8").min, 1]]), np.zeros((1, 1), "i8")
    integers.accumulate(c, a, np.array([[3, 5]]))
    assert_same(c, a @ [[3], [5]])


def test_the_thread_limit_is_put_back_by_the_last_task():
    def threads():
        return {x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"}

    with threadpoolctl.threadpool_limits(2):
        first, second = blas_threads_at_most(1), blas_threads_at_most(2)
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert threads() == {1}
        assert threads() == {2}


def test_a_buffer_is_used_again_only_when_its_last_view_is_gone():
    shape, dtype = (1024, 1024), np.dtype("f8")
    view = recycled(shape, dtype).T[3:5].data
    other = recycled(shape, dtype)
    assert not np.shares_memory(other, np.asarray(view))
    other[...] = 7
    del other
    assert (recycled(shape, dtype) == 7).all()
    recycled((2048, 1024), dtype)
    assert [len(memory) for memory in buffers._spare] == [2**24]


def test_small_buffers_are_recycled_beside_large_ones():
    dtype = np.dtype("f8")
    recycled((1024, 1024), dtype)[...] = 7
    recycled((256, 256), dtype)[...] = 8
    assert (recycled((256, 256), dtype) == 8).all() and (recycled((1024, 1024), dtype) == 7).all()
    recycled((1100, 1024), dtype)
    assert not buffers._small
