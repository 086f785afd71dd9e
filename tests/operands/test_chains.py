"""Whatever an operand is made of, and however it is cut, every routine sees the matrix that NumPy has."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import daskblas
from daskblas.errors import BudgetError
from daskblas.linalg import aslinearoperator, qr, solve, svdvals
from tests.chains import double, matrices
from tests.helpers import budget, folder, load

pytestmark = pytest.mark.filterwarnings("ignore::dask.array.PerformanceWarning")


def _ridge(gram, x):
    n = x.shape[1]
    return gram(x) + (1 + (abs(x) ** 2).sum()) * np.eye(n), np.arange(n) + 1.0


ROUTINES = {
    "copy": (lambda x: x, lambda a: a),
    "gram": (lambda x: daskblas.gram(double(x)), lambda a: a.conj().T @ a),
    "product": (
        lambda x: daskblas.matmul(x[:30], x[::-1].T, dtype=double(x).dtype),
        lambda a: a[:30] @ a[::-1].T,
    ),
    "svdvals": (lambda x: svdvals(double(x)), lambda a: np.linalg.svd(a, compute_uv=False)),
    "solve": (
        lambda x: solve(*_ridge(daskblas.gram, double(x[:, :12])), assume_a="pos"),
        lambda a: np.linalg.solve(*_ridge(lambda b: b.conj().T @ b, a[:, :12])),
    ),
    "qr": (lambda x: daskblas.matmul(*qr(double(x))), lambda a: a),
    "operator": (
        lambda x: aslinearoperator(double(x)) @ np.eye(x.shape[1], 2),
        lambda a: a @ np.eye(a.shape[1], 2),
    ),
    "jacobi": (lambda x: daskblas.jacobi(double(x).real, 2), lambda a: daskblas.jacobi(a.real, 2).compute()),
}


def check_a_chain(data, memory, workers):
    ours, theirs = ROUTINES[data.draw(st.sampled_from(list(ROUTINES)))]
    with folder() as path:
        (path / "in").mkdir()
        x, a = data.draw(matrices(path / "in"))
        wanted, got = theirs(double(a)), None
        while got is None:
            with budget(memory, workers), suppress(BudgetError):
                result = ours(x)
                daskblas.to_zarr(result, path / "out")
                assert daskblas.to_zarr(ours(x), path / "out").tasks == 0
                got = load(path / "out"), np.asarray(result)
            memory *= 4
            assert memory < 10**10
    for values in got:
        np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-11 * max(1, np.abs(wanted).max()))


@given(st.data(), st.sampled_from([15_000, 60_000, 10**9]), st.integers(1, 3))
def test_any_chain_of_operations(data, memory, workers):
    check_a_chain(data, memory, workers)


@settings(max_examples=settings().max_examples // 5)
@given(st.data(), st.sampled_from([30_000, 10**8]))
def test_any_chain_of_operations_on_a_cluster(client, data, memory):
    check_a_chain(data, memory, 2)
