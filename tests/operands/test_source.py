"""A new kind of source needs only the five members that `Source` names."""

from dataclasses import dataclass

import numpy as np
import pytest

import daskblas
from daskblas.operands.sliceable import as_dask
from daskblas.operands.source import Source
from tests.helpers import assert_same, budget, load


@dataclass(frozen=True, eq=False)
class Hilbert(Source):
    token: str
    grid: tuple

    dtype = np.dtype(float)
    label = "a Hilbert matrix"

    def read(self, box, out, inputs, lanes):
        out[...] = 1 / (np.add.outer(*box) + 1)


@pytest.mark.parametrize("memory", [None, "100kB"])
def test_the_least_source_is_read_in_the_task_and_known_again(tmp_path, memory):
    x = as_dask(Hilbert("hilbert 90", ((0, 30, 60, 90),) * 2), "hilbert", 45)
    a = 1 / (np.add.outer(range(90), range(90)) + 1)
    with budget(memory):
        [operand] = daskblas.to_zarr(daskblas.gram(x[::-1, 3:]), tmp_path).operands
        assert daskblas.to_zarr(daskblas.gram(x[::-1, 3:]), tmp_path).tasks == 0
    assert operand.tier == 1 and "a Hilbert matrix" in operand.why
    assert_same(load(tmp_path), a[:, 3:].T @ a[:, 3:], 90)
    assert_same(x.compute(), a)
