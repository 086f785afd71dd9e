"""Each private name of another library is there today, and daskblas imports and works without any one."""

import importlib
import pkgutil
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest

import daskblas
from daskblas import _compat
from tests.helpers import assert_same, load, store, values

MODULES = [
    importlib.import_module(f"daskblas._compat.{m.name}") for m in pkgutil.iter_modules(_compat.__path__)
]
NAMES = {x.name: x for module in MODULES for x in vars(module).values() if isinstance(x, _compat.Private)}


@pytest.mark.parametrize("name", NAMES)
def test_without_a_name_there_is_one_warning_and_a_right_product(name, monkeypatch, tmp_path):
    private = NAMES[name]
    assert private.value is not None
    monkeypatch.delitem(vars(private), "value")
    monkeypatch.setitem(vars(private), "name", f"{name}_renamed")
    with pytest.warns(RuntimeWarning, match="_renamed, so ") as caught:
        assert private.value is None
        x = (store(tmp_path / "a", a := values((12, 8), "f4"), (4, 4))[1:] + 1).astype("f8")
        daskblas.to_zarr(daskblas.gram(da.hstack([x, x])), tmp_path / "out")
    assert sum("_renamed" in str(x.message) for x in caught) == 1
    assert_same(load(tmp_path / "out"), (wide := np.hstack([a[1:] + 1] * 2).astype("f8")).T @ wide, 11)


def test_importing_daskblas_looks_none_of_them_up():
    code = "import gc, daskblas, daskblas.cli; from daskblas._compat import Private as P\n"
    code += "assert not [x.name for x in gc.get_objects() if type(x) is P and 'value' in vars(x)]"
    subprocess.run([sys.executable, "-c", code], check=True)
