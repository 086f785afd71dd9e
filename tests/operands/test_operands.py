"""What is read again inside tasks, and what is computed once. Several of these pin Dask's internals."""

import itertools
import pickle
import warnings

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import daskblas
from daskblas.core.grid import whole
from daskblas.errors import PackedDataWarning, StoreError
from daskblas.operands.reading import read
from daskblas.operands.tracing.surface import trace
from tests.helpers import assert_same, budget, folder, load, regular_chunks, store, values

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def read_without_dask(x):
    operand = trace(x)
    assert not operand.blocks
    out = np.empty(x.shape, x.dtype)
    read(operand, whole(x.shape), out, {})
    return out


@given(st.data(), hnp.array_shapes(max_dims=3, max_side=9))
def test_any_chain_of_views_is_read_in_the_task(data, shape):
    wanted = values(shape)
    with folder() as path:
        x = store(path / "in", wanted, data.draw(regular_chunks(shape)))
        for step in data.draw(st.lists(st.sampled_from(["slice", "turn", "rechunk", "add"]), max_size=4)):
            if step == "slice":
                index = data.draw(hnp.basic_indices(x.shape, allow_newaxis=True))
                if wanted[index].size and x[index].shape == wanted[index].shape:
                    x, wanted = x[index], wanted[index]
            elif step == "turn":
                axes = data.draw(st.permutations(range(x.ndim)))
                x, wanted = x.transpose(axes), wanted.transpose(axes)
            elif step == "rechunk":
                x = x.rechunk(data.draw(regular_chunks(x.shape)))
            else:
                x, wanted = x * 2 + x, wanted * 2 + wanted
        if all(map(all, x.chunks)):
            assert_same(read_without_dask(x), wanted)
        daskblas.to_zarr(x, path / "out")
        assert_same(load(path / "out"), wanted)
        assert_same(x.compute(), wanted)


@pytest.mark.parametrize(
    "opener", [daskblas.from_zarr, da.from_zarr, lambda p: da.from_zarr(p, inline_array=True)]
)
@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x.T[1:9:2, ::-1],
        lambda x: x.swapaxes(0, 1)[3, None],
        lambda x: ((x - 1) / 3).astype("f4"),
        lambda x: np.where(x > 0, x, 0.5).clip(0, 1),
        lambda x: np.nan_to_num(np.sqrt(abs(x))).round(2),
        lambda x: (x * 1j).conj().imag + x[0] - x[:, :1],
        lambda x: scipy.special.expit(x) - x[2, 3],
    ],
)
def test_allowed_expressions(tmp_path, opener, expression):
    a = values((12, 10))
    store(tmp_path, a, (5, 4))
    assert_same(read_without_dask(expression(opener(str(tmp_path)))), expression(a))


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x.map_blocks(np.transpose, axes=(1, 0)),
        lambda x: x.map_blocks(np.cumsum, axis=0),
        lambda x: x.map_blocks(np.add, np.arange(4.0)),
        lambda x: da.map_blocks(np.add, x, x[:4, :4]),
        lambda x: da.blockwise(np.negative, "ji", x, "ij", dtype=float),
        lambda x: x.blocks[::-1],
        lambda x: x[[5, 1, 2, 7]].T @ np.ones((4, 8)),
        lambda x: da.concatenate([x[4:], x[:4]]),
        lambda x: da.add(x, 1, where=x > 0, out=x * 0),
        lambda x: x.T.ravel().reshape(8, 8),
    ],
)
def test_lookalikes_keep_the_meaning_that_dask_gives_them(tmp_path, expression):
    x = expression(store(tmp_path, values((8, 8)), (4, 4)))
    assert_same(daskblas.matmul(x, np.eye(8)), x.compute())


def test_a_long_chain_is_cut_rather_than_expanded(tmp_path):
    wanted = values((6, 6))
    x = store(tmp_path, wanted, (3, 3))
    for _ in range(200):
        x = (x + x) / 2
    assert_same(daskblas.gram(x), wanted.T @ wanted)


@pytest.mark.parametrize("memory", [None, "30kB"])
@pytest.mark.parametrize("write", [False, True])
def test_an_impure_operand_is_computed_once(tmp_path, memory, write):
    made = {}

    def noise(block, block_id):
        assert block_id not in made
        made[block_id] = np.random.default_rng().standard_normal(block.shape)
        return made[block_id]

    x = da.zeros((64, 64), chunks=8).map_blocks(noise, meta=np.empty((0, 0)))
    with budget(memory):
        c = daskblas.matmul(x - x.mean(0), x.T + 1)
        assert ("scratch" in daskblas.explain(c).algorithm) == bool(memory)
        got = daskblas.to_zarr(c, tmp_path / "c") and load(tmp_path / "c") if write else c.compute()
    a = np.block([[made[i, j] for j in range(8)] for i in range(8)])
    assert_same(got, (a - a.mean(0)) @ (a.T + 1))


def test_an_impure_broadcast_operand_has_one_value_in_all_outputs(tmp_path):
    counter = itertools.count(1)
    shift = da.zeros(6, chunks=6).map_blocks(lambda b: b + next(counter), meta=np.empty(0))
    x = store(tmp_path / "x", np.zeros((6, 6)), (3, 3)) + shift
    daskblas.to_zarr_many({tmp_path / "a": x, tmp_path / "b": daskblas.matmul(x, np.eye(6)) * 1})
    assert next(counter) == 2
    assert_same(load(tmp_path / "a"), load(tmp_path / "b"))


def test_a_staged_operand_is_fresh_each_time(tmp_path):
    store(tmp_path, np.ones((64, 64)), (8, 8))
    with budget("30kB"):
        c = daskblas.gram(daskblas.from_zarr(tmp_path).map_blocks(np.copy))
    assert c[0, 0].compute() == 64
    zarr.open_array(tmp_path)[...] = 2
    assert c[0, 0].compute() == 256


def test_scratch_is_removed_by_to_zarr_and_missed_by_a_worker_that_cannot_see_it(tmp_path):
    x, scratch = da.ones((64, 64), chunks=8).map_blocks(np.copy), tmp_path / "scratch"
    with budget("30kB"), dask.config.set({"daskblas.scratch": str(scratch)}):
        c = daskblas.gram(x)
        daskblas.to_zarr(c, tmp_path / "c")
    assert not list(scratch.iterdir())
    sent, [own] = cloudpickle.loads(cloudpickle.dumps(c)), scratch.iterdir()
    own.rename(tmp_path / "elsewhere")
    with pytest.raises(StoreError, match=r"cannot see it: set daskblas\.scratch"):
        sent.compute()


@pytest.mark.parametrize("memory", [None, "20kB"])
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda b: b[:-1], ValueError),
        (lambda b: b * 1j, TypeError),
        (lambda b: np.ma.masked_less(b, 2), TypeError),
    ],
)
def test_blocks_that_belie_their_array(memory, function, error):
    x = da.ones((48, 48), chunks=8).map_blocks(function, meta=np.empty((0, 0)))
    with budget(memory), pytest.raises(error, match="block"):
        daskblas.gram(x).compute()


def test_results_survive_pickling(tmp_path):
    a = values((20, 20))
    c = pickle.loads(pickle.dumps(daskblas.gram(store(tmp_path / "a", a, (6, 6)) - a[0])))
    daskblas.to_zarr(c, tmp_path / "c")
    assert_same(load(tmp_path / "c"), (a - a[0]).T @ (a - a[0]))


@pytest.fixture(params=[2, 3])
def packed(tmp_path, request):
    a = values((12, 10)).round(1)
    a[2, 3] = np.nan
    encoding = {"dtype": "i2", "scale_factor": 0.1, "add_offset": 5.0, "_FillValue": -999, "chunks": (5, 4)}
    data = xr.Dataset({"t": (("y", "x"), a), "plain": (("y", "x"), a)})
    data.to_zarr(tmp_path / "d.zarr", encoding={"t": encoding}, zarr_format=request.param)
    return tmp_path / "d.zarr"


@pytest.mark.parametrize("name", ["t", "plain"])
def test_xarray_decoding_happens_in_the_task(packed, name):
    lazy, wanted = xr.open_zarr(packed)[name], xr.open_zarr(packed, chunks=None)[name].values
    assert_same(read_without_dask((lazy - 1).fillna(0).T[2:].data), np.nan_to_num(wanted - 1).T[2:])
    with warnings.catch_warnings(action="error", category=PackedDataWarning):
        assert_same(daskblas.gram(lazy), wanted.T @ wanted)
        unchunked = daskblas.gram(xr.open_zarr(packed, chunks=None)[name][1::2, 3:])
    assert daskblas.explain(unchunked).lower_bound_bytes > 0
    assert_same(unchunked, wanted[1::2, 3:].T @ wanted[1::2, 3:])


@pytest.mark.parametrize(
    "opener",
    [
        lambda path: daskblas.from_zarr(path, "t"),
        lambda path: da.from_zarr(str(path), "t").map_blocks(np.copy),
        lambda path: zarr.open_array(path, path="t"),
        lambda path: xr.open_zarr(path, mask_and_scale=False).t,
    ],
)
def test_packed_data_opened_raw_warns(packed, opener):
    with pytest.warns(PackedDataWarning, match="scale_factor, add_offset"):
        daskblas.gram(opener(packed), dtype="f8")
