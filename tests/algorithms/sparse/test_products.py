"""Products with a sparse factor, against NumPy on the dense matrix."""

import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from tests.helpers import assert_same, budget, folder, load, presented, store, values
from tests.sparse_helpers import lazy, presented_sparse, sprinkled, stored


def row(x, seed=1):
    return np.random.default_rng(seed).random(x.shape[1]) + 1


def column(x, seed=2):
    return np.random.default_rng(seed).random((x.shape[0], 1)) + 1


def some(n, seed=3):
    return np.random.default_rng(seed).integers(0, n, n + 2)


STEPS = {
    "transpose": lambda x: x.T,
    "slice": lambda x: x[1:, :-1],
    "reverse": lambda x: x[::-1, ::-1],
    "mask rows": lambda x: x[np.arange(x.shape[0]) % 5 != 2],
    "list rows": lambda x: x[some(x.shape[0])],
    "list columns": lambda x: x[:, some(x.shape[1])],
    "scale rows": lambda x: x / column(x),
    "scale columns": lambda x: row(x) * x,
    "square": lambda x: x**2,
    "log1p": lambda x: np.log1p(abs(x)),
    "rechunk": lambda x: x.rechunk(5) if isinstance(x, da.Array) else x,
}
SHIFTS = {
    "none": lambda x: x,
    "centre": lambda x: x - row(x),
    "standardise": lambda x: (x - row(x)) / row(x, 5),
    "both ways": lambda x: 3 * (column(x) - (x - row(x)) * column(x, 6)),
    "outer": lambda x: x - np.outer(column(x), row(x)),
    "clip": lambda x: np.clip(abs(x) - row(x), -1.5, 0.1),
    "then select": lambda x: (x - row(x))[:, some(x.shape[1])][::2],
}


def ways(plan):
    return " ".join(x.why for x in plan.operands)


@st.composite
def worked_on(draw, path, dtype):
    """A lazy sparse operand and its values."""
    shape = draw(st.tuples(st.integers(6, 40), st.integers(6, 30)))
    a = sprinkled(shape, draw(st.sampled_from([0.05, 0.3, 0.99])), dtype, draw(st.integers(0, 9)))
    x = draw(presented_sparse(a, path))
    x = x if isinstance(x._meta, np.ndarray) else daskblas.operands.sparse.arrays.with_dense_blocks(x)
    steps = [STEPS[name] for name in draw(st.lists(st.sampled_from(list(STEPS)), max_size=3))]
    for step in [*steps, SHIFTS[draw(st.sampled_from(list(SHIFTS)))]]:
        x, a = step(x), step(a)
    return x, a


@given(st.data(), st.sampled_from(["f8", "c16", "i8"]), st.sampled_from(["60kB", "1GB"]))
def test_any_sparse_operand_times_anything(data, dtype, memory):
    with folder() as path, budget(memory, 3):
        x, a = data.draw(worked_on(path / "a", dtype))
        kind = data.draw(st.sampled_from(["right", "left", "vector", "gram", "outer gram", "sparse"]))
        if kind in ("gram", "outer gram"):
            x, a = (x, a) if kind == "gram" else (x.T, a.T)
            result, wanted = daskblas.gram(x), a.conj().T @ a
        elif kind == "sparse":
            b = sprinkled((a.shape[1], 17), 0.3, seed=4)
            result, wanted = daskblas.matmul(x, data.draw(presented_sparse(b, path / "b"))), a @ b
        else:
            b = values({"right": (a.shape[1], 7), "left": (2, 3, len(a)), "vector": a.shape[1:]}[kind])
            y = data.draw(presented(b, path / "b"))
            result, wanted = (
                (daskblas.matmul(y, x), b @ a) if kind == "left" else (daskblas.matmul(x, y), a @ b)
            )
        assert "made dense" not in ways(plan := daskblas.explain(result)) and "sparse" in plan.algorithm
        if data.draw(st.booleans()):
            daskblas.to_zarr(result, path / "c", chunks=(4,) * result.ndim)
            result = load(path / "c")
        assert_same(result, wanted, 10_000)
