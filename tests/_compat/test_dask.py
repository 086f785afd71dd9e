"""Without one of Dask's private names, the operations that need it are left to Dask, and stay right."""

import numpy as np
import pytest

import daskblas
from daskblas._compat import Private
from daskblas._compat import dask as private
from daskblas._compat.tasks import CONVERT_LEGACY_GRAPH
from daskblas.errors import OverlapError
from tests.helpers import assert_same, load, store, values

NAMES = [x for x in (*vars(private).values(), CONVERT_LEGACY_GRAPH) if isinstance(x, Private)]
each_name = pytest.mark.parametrize("name", NAMES, ids=lambda x: x.name)


def expression(x):
    y = np.stack([x[::-1, 2:].astype("f4"), np.clip(x.T[2:].T, 0, 1)]).sum(0)
    return np.pad((y - y.mean(0))[1:, [4, 0, 1]], 1)


@each_name
def test_the_installed_dask_has_it(name):
    assert name.value is not None


@each_name
def test_results_are_right_without_it(tmp_path, monkeypatch, name):
    monkeypatch.setitem(vars(name), "value", None)
    a = values((12, 8)).astype("f4").astype("f8")
    x, wanted = expression(store(tmp_path / "a", a, (5, 4))), expression(a)
    daskblas.to_zarr(daskblas.gram(x), tmp_path / "c")
    assert_same(load(tmp_path / "c"), wanted.T @ wanted, 100)
    assert daskblas.to_zarr(daskblas.gram(x), tmp_path / "c").tasks == 0


@each_name
def test_an_input_is_not_overwritten_without_it(tmp_path, monkeypatch, name):
    monkeypatch.setitem(vars(name), "value", None)
    x = store(tmp_path / "a", values((12, 8)), (5, 4))
    with pytest.raises(OverlapError):
        daskblas.to_zarr(daskblas.gram(x + 1), tmp_path / "a", overwrite=True)
