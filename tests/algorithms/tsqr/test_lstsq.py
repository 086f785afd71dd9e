import re

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import daskblas
from daskblas import linalg
from daskblas.cli import main
from daskblas.errors import ShapeError
from tests.helpers import (
    FLOATS,
    assert_same,
    assert_stable,
    budget,
    folder,
    load,
    no_computing,
    presented,
    public_data,
    store,
    values,
    with_spectrum,
)

pytestmark = pytest.mark.filterwarnings("ignore:a has rank")

NIST = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius", *(f"Wampler{i}" for i in range(1, 6))]


def solved(a, b, chunks=100, **options):
    return dask.compute(*linalg.lstsq(da.from_array(a, chunks), b, **options))


@given(st.data(), st.integers(0, 500), st.integers(0, 10), st.booleans(), st.sampled_from(FLOATS))
def test_any_shape_rank_and_chunking(data, long, short, wide, dtype):
    shape = (short, long) if wide else (long, short)
    spectrum = np.linspace(1, 2, data.draw(st.integers(0, min(shape))))
    a = with_spectrum(shape, spectrum, dtype)
    if dtype in ("f4", "c8") and 0 < (rank := len(spectrum)) < min(shape):  # rounding has made the rank full
        part = with_spectrum((max(shape), rank), spectrum, dtype)[:, np.arange(min(shape)) % rank]
        a = part if shape[0] >= shape[1] else part.T
    b = values(
        (len(a), *data.draw(st.sampled_from([(), (1,), (3,)]))), data.draw(st.sampled_from([dtype, "f4"]))
    )
    with folder() as path, budget(data.draw(st.sampled_from([None, "700kB"])), data.draw(st.integers(1, 5))):
        operands = data.draw(presented(a, path / "a")), data.draw(presented(b, path / "b"))
        with no_computing():
            lazy = linalg.lstsq(*operands)
        x, residuals, rank, s = dask.compute(*lazy)
        daskblas.to_zarr(lazy[0], path / "x")
        assert_same(load(path / "x"), x)
    assert [(y.shape, y.dtype) for y in lazy] == [(y.shape, y.dtype) for y in (x, residuals, rank, s)]
    assert_same(x, np.linalg.lstsq(a, b.astype(dtype), rcond=1e-3)[0], terms=10**4)
    assert_same(residuals, np.atleast_1d((abs(a @ x - b) ** 2).sum(0)), terms=10**4)
    assert_same(s, np.linalg.svdvals(a))
    assert rank == len(spectrum)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("rows", [30, 300_000])
def test_an_intercept_beside_one_hot_columns(dtype, rows):
    groups = np.eye(3)[np.random.default_rng(0).integers(0, 3, rows)]
    a = np.column_stack([np.ones(rows), groups, 100 * values(rows, seed=1)])
    b = a @ [1, 1, 2, 3, 0.01] + values(rows, seed=2)
    x, _, rank, _ = solved(a.astype(dtype), b.astype(dtype), chunks=rows // 3)
    assert rank == 4
    assert_same(x, np.linalg.lstsq(a, b)[0].astype(dtype), terms=10**4)


def test_small_singular_values_are_true():
    s = solved(with_spectrum((400, 4), [1, 1e-4, 1e-8, 1e-12]), values(400))[3]
    np.testing.assert_allclose(s, [1, 1e-4, 1e-8, 1e-12], rtol=1e-3)


def test_the_norm_is_least_in_the_unscaled_variables():
    column = values(400)
    x, _, rank, _ = solved(np.outer(column, [1, 1e-8, 1e3]), column)
    assert rank == 1
    np.testing.assert_allclose(x, np.array([1, 1e-8, 1e3]) / (1 + 1e6), rtol=1e-12)


@pytest.mark.parametrize("shape", [(400, 4), (4, 400)])
def test_rcond_is_numpys(shape):
    a, b = with_spectrum(shape, [1, 0.1, 1e-6, 1e-9]), values(shape[0])
    for rcond, wanted in ((1e-3, 2), (0.5, 1), (2, 0), (-1, 4), (0, 4)):
        x, _, rank, _ = solved(a, b, rcond=rcond)
        assert rank == wanted
        np.testing.assert_allclose(x, np.linalg.pinv(a, max(rcond, 0)) @ b, rtol=1e-4)


def nist(name):
    text = public_data(f"nist/{name}.dat").read_text()
    certified = {int(i): float(value) for i, value in re.findall(r"^\s+B(\d+)\s+(\S+)", text, re.MULTILINE)}
    y, *x = np.loadtxt(text.splitlines()[60:]).T
    columns = [np.ones_like(y), *x] if len(x) > 1 else [x[0] ** power for power in certified]
    return np.column_stack(columns), y, np.array(list(certified.values()))


def digits(x, certified):
    return -np.log10(max(np.max(abs(x / certified - 1)), 1e-15))


@pytest.mark.parametrize("name", NIST)
def test_nist(name):
    a, b, certified = nist(name)
    third = -(-len(a) // 3)
    dasks = digits(
        da.linalg.lstsq(da.from_array(a, (third, -1)), da.from_array(b, third))[0].compute(), certified
    )
    for chunks in (-1, (third, -1), (5, 2), (1, -1), (len(a) // 2, 3)):
        x, _, rank, _ = solved(a, b, chunks)
        assert rank == len(certified)
        assert digits(x, certified) >= (6.5 if name == "Filip" else dasks - 1)


def test_one_pass_for_everything(tmp_path):
    a, b = store(tmp_path / "a", values((9000, 20)), (500, 20)), store(tmp_path / "b", values(9000), (1000,))
    with budget("1MB", workers=3):
        results = linalg.lstsq(a, b)
        report = daskblas.to_zarr_many({tmp_path / str(i): x for i, x in enumerate(results)})
        assert report.bytes_read == pytest.approx(daskblas.explain(*results).bytes_read, rel=0.01)
    assert report.bytes_read == pytest.approx(a.nbytes + b.nbytes, rel=0.02)


def test_rows_of_unknown_number():
    a, b = values((300, 4)), values(300, seed=1)
    x, y = da.from_array(a, (30, 3)), da.from_array(b, 30)
    assert_same(linalg.lstsq(x[y > 0], y[y > 0])[0], np.linalg.lstsq(a[b > 0], b[b > 0])[0])
    with pytest.raises(ShapeError, match="differ in their rows"):
        linalg.lstsq(x[y > 0], y[y > 1])[0].compute()
    assert_same(linalg.lstsq(x[y > 0].T, b[:4])[0].compute(), np.linalg.lstsq(a[b > 0].T, b[:4])[0])


def test_bad_input():
    with pytest.raises(ShapeError, match="b has 4 rows but a has 5"):
        linalg.lstsq(np.ones((5, 2)), np.ones(4))
    for shape in ((5, 2), (5, 9)):
        with pytest.raises(linalg.LinAlgError, match="b has NaN at row 3"):
            solved(values(shape), np.array([1, 1, 1, np.nan, 1]))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a, b = values((200, 30)), values(200, seed=1)
    store("a", a, (50, 30)), store("b", b, (50,))
    assert main(["qr", "a", "--q", "q", "--r", "r"]) == 0
    assert_stable(a, load("q"), load("r"))
    assert main(["svd", "a", "--center", "--s", "s"]) == 0
    assert_same(load("s"), np.linalg.svdvals(a - a.mean(0)))
    assert main(["svd", "a", "-k", "2", "--u", "u", "--s", "s", "--vh", "vh", "--overwrite"]) == 0
    np.testing.assert_allclose(load("u").T @ a @ load("vh").T, np.diag(load("s")), atol=1e-10)
    assert main(["lstsq", "a", "b", "x", "--rank", "rank"]) == 0
    assert_same(load("x"), np.linalg.lstsq(a, b)[0])
    assert load("rank") == 30
    capsys.readouterr()
    assert [main(["qr", "a"]), main(["qr", "b", "--r", "z"]), main(["qr", "a", "--q", "z", "--r", "z"])] == [
        1
    ] * 3
    assert len(capsys.readouterr().err.splitlines()) == 3


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("rows", [1500, 3000, 10_000, 16_384, 70_000])
@pytest.mark.parametrize("constant", [1, 0.1, 0.3])
def test_constant_columns_have_rank_one(rows, constant, dtype):
    b = values(rows, dtype) + 1
    x, _, rank, _ = dask.compute(*daskblas.linalg.lstsq(np.full((rows, 10), constant, dtype), b))
    assert rank == 1
    np.testing.assert_allclose(x, b.mean() / constant / 10, rtol=1e-3)
