"""Variables of groups, arrays of any shape, `eigh` and `poisson`, and messages in the command's terms."""

import json
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

import daskblas
from daskblas.cli import main
from daskblas.cli.messages import in_flags
from tests.engine.test_resume import killed_at
from tests.helpers import assert_same, load, snapshot, store, values

pytestmark = pytest.mark.filterwarnings("ignore:.*format 3 specification")
CUBE, DESIGN, GRID = values((4, 20, 3)), values((20, 2), seed=1), values((12, 10), seed=2)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives a command line's status, its JSON, and its lines on standard error."""
    monkeypatch.chdir(tmp_path)
    group = zarr.create_group("group")
    group.create_array("sst", data=CUBE, chunks=(2, 7, 3), dimension_names=["lat", "time", "lon"])
    group.create_array("design", data=DESIGN, dimension_names=["time", "term"])
    store("cube", CUBE, (2, 7, 3))
    store("u", GRID, (6, 5), dimension_names=["y", "x"])

    def command(line):
        status, printed = main([*line.split(), "--json"]), capsys.readouterr()
        return status, json.loads(printed.out or "null"), printed.err.splitlines()

    return command


def dims_of(path):
    return zarr.open_array(path).metadata.dimension_names


def test_svd_of_a_variable_by_its_named_dimensions(run):
    line = "svd group --variable sst --rows time --center --u out/u --s out/s --vh out/vh"
    assert run(line)[0] == 0 and run(line)[1]["tasks"] == 0
    assert [dims_of(f"out/{x}") for x in ("u", "s", "vh")] == [
        ("time", "mode"),
        ("mode",),
        ("mode", "lat", "lon"),
    ]
    found = np.einsum("tk,k,kyx->ytx", load("out/u"), load("out/s"), load("out/vh"))
    assert_same(found, CUBE - CUBE.mean(1, keepdims=True), terms=1000)


def test_qr_by_the_numbers_of_axes(run):
    assert run("qr cube --rows 2,1 --q q --r r")[0] == 0
    assert_same(np.einsum("xtk,ky->ytx", load("q"), load("r")), CUBE, terms=1000)


def test_lstsq_fits_every_cell(run):
    assert run("lstsq group group x --variable design --variable sst --rows time --residuals res")[0] == 0
    x, residuals, *_ = np.linalg.lstsq(DESIGN, CUBE.transpose(1, 0, 2).reshape(20, -1))
    assert dims_of("x") == ("term", "lat", "lon")
    assert_same(load("x"), x.reshape(2, 4, 3))
    assert_same(load("res"), residuals.reshape(4, 3))


def test_without_rows_an_array_is_a_stack_of_matrices(run):
    assert run("svd cube --center --s s")[0] == 0
    assert_same(load("s"), np.linalg.svdvals(CUBE - CUBE.mean(1, keepdims=True)))


@pytest.mark.parametrize("zarr_format", [pytest.param(2, marks=pytest.mark.long), 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -999},
        {"dtype": "i1", "scale_factor": 0.04, "add_offset": -4.0, "_Unsigned": "true", "_FillValue": -1},
        {"dtype": "f4", "_FillValue": 1e20},
        {"missing_value": -9.0, "_FillValue": None},
    ],
)
def test_a_variable_is_decoded_as_by_xarray(run, zarr_format, encoding):
    dataset = xr.Dataset({"a": (("y", "x"), np.where(GRID > 1, np.nan, GRID))})
    dataset.to_zarr("packed", zarr_format=zarr_format, encoding={"a": encoding})
    assert run("jacobi packed out --variable a --steps 0")[::2] == (0, [])
    assert_same(load("out"), xr.open_zarr("packed").a.values)
    assert dims_of("out") == ("y", "x")


def test_solve_with_a_stored_factor(run):
    store("a", GRID.T @ GRID, (4, 4)), store("b", GRID[0], (4,))
    assert run("cholesky a factor")[0] == run("solve factor b x --assume-a cholesky")[0] == 0
    assert_same(GRID.T @ GRID @ load("x"), GRID[0], terms=10_000)


@pytest.mark.parametrize("line", ["solve f b x --assume-a cholesky", "gp f b --factored --weights x"])
@pytest.mark.parametrize(("made", "used"), [("--lower", ""), ("", "--lower")])
def test_a_factor_in_the_other_triangle_is_refused(run, line, made, used):
    a = 2 * np.eye(10)
    a[9, 8] = a[8, 9] = 1  # far from the first chunk
    store("a", a, (4, 4)), store("b", GRID[0], (4,))
    run(f"cholesky a f {made}")
    status, _, [message] = run(f"{line} {used}")
    assert (status, "--lower" in message, Path("x").exists()) == (1, True, False)
    assert run(f"{line} {made}")[0] == 0
    assert_same(a @ load("x"), GRID[0])


def test_pca_decodes_a_variable(run):
    dataset = xr.Dataset({"a": (("y", "x"), np.where(np.arange(10) == 3, np.nan, GRID))})
    dataset.to_zarr("packed", encoding={"a": {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -999}})
    assert run("pca packed --variable a -k 2 --mean out")[::2] == (0, [])
    assert_same(load("out"), xr.open_zarr("packed").a.values.mean(0))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("a", ["a.h5ad", "a.h5ad --variable X", "a.zarr", "a.zarr --variable X", "a.zarr/X"])
def test_any_command_takes_a_sparse_matrix(run, a):
    cells = anndata.AnnData(scipy.sparse.csr_matrix(dense := GRID * (GRID > 0)))
    cells.write_h5ad("a.h5ad"), cells.write_zarr("a.zarr")
    assert run(f"matmul u --transpose-a {a.split()[0]} out {a.partition(' ')[2]}")[0] == 0
    assert_same(load("out"), GRID.T @ dense)


def test_packed_values_in_hdf5_are_refused(run):
    with h5py.File("a.nc", "w") as file:
        file.create_dataset("a", data=np.ones((3, 3), "i2")).attrs["scale_factor"] = 0.1
    status, _, [message] = run("svd a.nc --variable a --s s")
    assert (status, "packed values" in message) == (1, True)


def test_a_source_is_transposed_to_the_dimensions_of_the_grid(run):
    store("f", GRID.T**2, (5, 6), dimension_names=["x", "y"])
    assert run("jacobi u out --steps 2 --source f")[0] == 0
    assert_same(load("out"), daskblas.jacobi(GRID, 2, source=GRID**2).compute())


def test_eigh(run):
    a = GRID.T @ GRID
    store("a", np.triu(a), (4, 4))
    assert run("eigh a --upper --w w --v v")[0] == 0
    assert_same(load("w"), np.linalg.eigvalsh(a))
    assert_same(load("v") * load("w") @ load("v").T, a)
    assert run("eigh a --w low --subset-by-index 0,2")[0] == 0
    assert_same(load("low"), np.sort(np.diag(a))[:3])
    store("b", 2 * np.eye(len(a)), (4, 4))
    assert run("eigh a --b b --w halves --subset-by-value 0,inf")[0] == 0
    assert_same(load("halves"), np.sort(np.diag(a)) / 2)


def test_poisson(run, tmp_path):
    store("f", GRID**2, (6, 5))
    line = "poisson u x --source f --spacing 0.5 --boundary fixed,periodic --rtol 1e-11"
    status, plan, [note] = run(line + " --explain")
    assert (status, plan["flops"] > 0, "plain Jacobi" in note, Path("x").exists()) == (0, True, True, False)
    status, outcome, errors = run(line)
    assert (status, outcome["converged"], errors, dims_of("x")) == (0, True, [], ("y", "x"))
    x = load("x")
    laplacian = (x[2:] + x[:-2] + (np.roll(x, 1, 1) + np.roll(x, -1, 1) - 4 * x)[1:-1]) / 0.25
    np.testing.assert_allclose(-laplacian, GRID[1:-1] ** 2, atol=1e-8)
    before = snapshot(tmp_path)
    assert run(line) == (0, outcome, []) and snapshot(tmp_path) == before
    for other in (line.replace("0.5", "2"), line.replace("1e-11", "1e-12")):
        assert "pass --overwrite" in run(other)[2][0] and snapshot(tmp_path) == before


def test_poisson_that_falls_short_fails_and_goes_on(run):
    line = "poisson u x --checkpoint state --check-every 5 --maxiter"
    for is_rerun in (False, True):
        status, outcome, [*warnings, error] = run(f"{line} 10")
        assert is_rerun or warnings[0].endswith("raise --maxiter")
        assert (status, outcome["converged"], outcome["steps"]) == (1, False, 10) and "--maxiter" in error
    with killed_at(2, Path("x").resolve()):
        run(f"{line} 500")
    assert run(f"{line} 500")[0] == 0
    assert_same(load("x"), daskblas.solve_poisson(GRID, check_every=5, maxiter=500).x)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "svd group --s s",
            "design, sst), and it is no CSR or CSC matrix: name one in the path or with --variable",
        ),
        ("svd u --s group", "add the name of an array to the path"),
        ("svd u --variable sst --s s", "0 of the inputs are groups, but --variable names sst"),
        ("svd group --variable ice --s s", "no zarr array at"),
        ("svd group/sst --rows depth --s s", "--rows names 'depth', but the axes of A are lat, time, lon"),
        ("svd group/sst --rows time,1 --s s", "--rows names an axis twice"),
        ("svd u", "name at least one output: --u, --s, --vh"),
        ("svd u -k 0 --s s", "error: -k must be"),
        ("svd u -k 1 --seed -1 --s s", "error: --seed must be"),
        ("lstsq group/design group/sst x --rows 0", "pairs time (20 long) of A with lat (4) of B"),
        ("lstsq u u x --rcond nan", "error: --rcond must be"),
        ("eigh group/design --w w", "must be square"),
        ("matmul u u c --transpose-a --dtype big", "error: --dtype 'big' is not"),
        ("jacobi u x --steps -1", "error: --steps must be"),
        ("jacobi u x --steps 1 --spacing 1e-200", "square of --spacing"),
        ("jacobi u x --steps 1 --boundary open", "error: --boundary must be"),
        ("jacobi u x --steps 1 --fixed u", "error: --fixed has dtype"),
        ("poisson u x --check-every 0", "error: --check-every must be"),
        ("poisson u x --rtol -1", "error: --rtol must be"),
        ("poisson u cube --checkpoint state", "pass --overwrite"),
        ("poisson u u --overwrite --checkpoint state", "overlaps the input"),
        ("poisson u x --checkpoint x/state", "OUT and --checkpoint overlap"),
    ],
)
def test_a_refusal_names_the_flag_and_changes_nothing(run, tmp_path, line, message):
    before = snapshot(tmp_path)
    status, printed, [error] = run(line)
    assert (status, printed) == (1, None) and message in error
    assert snapshot(tmp_path) == before


def test_paths_and_plain_words_in_messages_stay():
    flags = ["--steps", "--check-every", "--assume-a", "--lower"]
    kept = "/data/daskblas.memory and /data/overwrite=True/check_every take 3 steps"
    assert in_flags(kept, flags) == kept
    assert in_flags("set daskblas.scratch, or use assume_a='pos' (with lower=True)", flags) == (
        "set DASK_DASKBLAS__SCRATCH, or use --assume-a 'pos' (with --lower)"
    )
    assert in_flags("lower daskblas.memory, or stop", flags) == "lower --memory, or stop"
