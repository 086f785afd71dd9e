"""`to_zarr` of a Dataset."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.codecs import GzipCodec, ZstdCodec

import daskblas
from daskblas.errors import DtypeError, OutputExistsError, OverlapError, UnfinishedError, UsageError
from daskblas.storage.group import GroupOutput
from daskblas.storage.locate import locate
from tests.engine.test_resume import killed_at
from tests.helpers import budget, load, no_computing, snapshot, store, values

# zarr says that version 3 does not yet specify strings of fixed length, or consolidated metadata.
pytestmark = pytest.mark.filterwarnings("ignore:.*(V3 specification|format 3 specification)")
A = values((12, 6))


def opened(path, **options):
    """What xarray finds by the consolidated metadata, without the records."""
    dataset = xr.open_zarr(path, **{"consolidated": True} | options).load()
    for variable in dataset.variables.values():
        variable.attrs.pop("daskblas", None)
    return dataset


def simple(scale=1.0):
    variables = {"a": (("t", "x"), da.from_array(A, (6, 6)) * scale, {"units": "K"}), "b": ("x", A[0])}
    return xr.Dataset(variables, {"t": np.arange(12) * 10}, {"title": "simple"})


def rich():
    time = pd.date_range("2001-01-01", periods=12, freq="6h")
    lazy = da.from_array(np.where(A > 1, np.nan, A), ((5, 3, 4), (6,)))
    dataset = xr.Dataset(
        {
            "field": (("time", "site"), lazy, {"units": "m", "range": np.float32([0, 1]), "n": np.int8(3)}),
            "packed": (("time", "site"), lazy.round(1)),
            "complex": ("site", A[0] + 1j),
            "count": ("time", np.arange(12, dtype="i2")),
            "flag": ("time", da.from_array(A[:, 0] > 0, 5)),
            "seen": ("time", da.from_array(time.values, 5)),
            "note": ("site", np.array(["a", "", "é", "dd", "e", "f"], object)),
            "code": ("site", da.from_array(np.array(list("uvwxyz")), 4)),
            "total": da.from_array(A).sum(),
            "nothing": (("time", "none"), np.zeros((12, 0))),
        },
        {
            "time": ("time", time, {"axis": "T"}),
            "site": ["Oslo", "Rome", "Lima", "Baku", "Doha", "Apia"],
            "lead": ("site", pd.to_timedelta(np.arange(6), "h").as_unit("ns")),
            "model": xr.date_range("2000-02-28", periods=3, calendar="360_day", use_cftime=True),
            "height": ((), 2.0, {"units": "m"}),
            "source": "survey",
            "area": (("time", "site"), da.ones((12, 6), chunks=4)),
        },
        {"title": "rich", "version": np.int64(3), "nested": {"a": [1, 2]}},
    )
    dataset.packed.encoding = {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -999}
    dataset.time.encoding = {"units": "hours since 1990-01-01"}
    return dataset


@pytest.mark.parametrize("zarr_format", [3, pytest.param(2, marks=pytest.mark.long)])
def test_xarray_gives_a_dataset_back_whole(tmp_path, zarr_format):
    dataset = rich()
    daskblas.to_zarr(dataset, tmp_path, zarr_format=zarr_format)
    xr.testing.assert_identical(dataset, rich())
    found = opened(tmp_path)
    xr.testing.assert_allclose(found.packed, dataset.packed, atol=1e-12)
    xr.testing.assert_identical(found.drop_vars("packed"), dataset.drop_vars("packed"))
    xr.testing.assert_identical(opened(tmp_path, consolidated=False), found)
    assert load(tmp_path / "packed").dtype == "i2"
    assert found.time.encoding["units"] == "hours since 1990-01-01"
    assert xr.open_zarr(tmp_path).time.attrs == {"axis": "T"}
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert daskblas.to_zarr(dataset, tmp_path).tasks == 0
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_factors_are_one_run_as_explain_says(tmp_path):
    with budget("60kB"):
        q, r = daskblas.linalg.qr(store(tmp_path / "a", values((2000, 8)), (100, 8)))
        dataset = xr.Dataset({"q": (("row", "k"), q), "r": (("k", "column"), r)})
        with no_computing():
            plan = daskblas.explain(dataset)
        assert (plan.flops, plan.tasks) == ((bare := daskblas.explain(q, r)).flops, bare.tasks)
        report = daskblas.to_zarr(dataset, tmp_path / "out")
    assert report.bytes_read < 2.1 * 2000 * 8 * 8 + 20_000
    found = opened(tmp_path / "out")
    np.testing.assert_allclose(found.q.values @ found.r.values, values((2000, 8)), atol=1e-12)


@pytest.mark.long
def test_on_s3_from_a_cluster(s3, s3_folder, client):
    options = {"storage_options": s3.options}
    daskblas.to_zarr(simple().assign(c=("y", [1, 2])), s3_folder, "runs/1", **options)
    daskblas.to_zarr(simple(2), s3_folder, "runs/1", overwrite=True, **options)
    assert daskblas.to_zarr(simple(2), s3_folder, "runs/1", **options).tasks == 0
    xr.testing.assert_identical(opened(s3_folder, group="runs/1", **options), simple(2))
    xr.testing.assert_identical(opened(f"{s3_folder}/runs/1", **options), simple(2))
    assert locate(s3_folder, "runs/1", s3.options).names() == ["a", "b", "t", "zarr.json"]


@pytest.mark.parametrize("on_cluster", [False, pytest.param(True, marks=pytest.mark.long)])
def test_in_icechunk(tmp_path, request, on_cluster):
    icechunk = pytest.importorskip("icechunk")
    if on_cluster:
        request.getfixturevalue("client")
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))
    for dataset in (simple().assign(c=("y", [1, 2])), simple(2)):
        session = repository.writable_session("main")
        daskblas.to_zarr(dataset, session.store, overwrite=True)
        session.commit("write")
        xr.testing.assert_identical(
            opened(repository.readonly_session("main").store, consolidated=False), dataset
        )
    assert daskblas.to_zarr(dataset, repository.writable_session("main").store).tasks == 0


def steps_of_a_kill(write, reset):
    """Kills `write` at each of its changes in turn."""
    for step in range(1000):
        reset()
        try:
            with killed_at(step):
                write()
        except pytest.fail.Exception:  # it has got to the end
            assert step > 10
            return
        yield step


@pytest.mark.long
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_killed_run_never_opens_with_holes_and_resumes(tmp_path, zarr_format):
    out, tasks = tmp_path / "out", set()

    def write():
        return daskblas.to_zarr(simple(), out, zarr_format=zarr_format)

    for _ in steps_of_a_kill(write, lambda: shutil.rmtree(out, ignore_errors=True)):
        with suppress(FileNotFoundError):
            xr.testing.assert_identical(opened(out, consolidated=False), simple())
        tasks.add(write().tasks)
        xr.testing.assert_identical(opened(out), simple())
    assert 0 in tasks and len(tasks) > 2


@pytest.mark.long
def test_a_killed_overwrite_never_mixes_two_datasets(tmp_path):
    old, out = simple().assign(c=("y", [1, 2])).assign_coords(y=["p", "q"]), tmp_path / "out"
    new = simple(2).assign_coords(t=np.arange(12))
    daskblas.to_zarr(old, tmp_path / "old")

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)

    for _ in steps_of_a_kill(lambda: daskblas.to_zarr(new, out, overwrite=True), reset):
        with suppress(FileNotFoundError):
            assert opened(out).identical(old) or opened(out).identical(new)
        try:
            daskblas.to_zarr(new, out)
        except OutputExistsError:
            daskblas.to_zarr(new, out, overwrite=True)
        xr.testing.assert_identical(opened(out), new)


def test_an_unfinished_variable_is_refused(tmp_path):
    with killed_at(2, tmp_path / "a"):
        daskblas.to_zarr(simple(), tmp_path)
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path, "a")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (simple(2), "another computation"),
        (simple().assign_coords(t=np.arange(12)), "other values.* of 't'"),
        (simple().assign_coords(t=("t", np.arange(12) * 10, {"units": "s"})), "attributes.* of 't'"),
        (simple().drop_vars("b"), r"other variables \(a, b, t\)"),
        (simple().assign(c=1), "other variables"),
        (simple().rename_dims(x="y"), "dimension names"),
    ],
)
def test_another_dataset_needs_overwrite(tmp_path, other, message):
    daskblas.to_zarr(simple(), tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(OutputExistsError, match=message):
        daskblas.to_zarr(other, tmp_path)
    assert snapshot(tmp_path) == before
    daskblas.to_zarr(other, tmp_path, overwrite=True)
    xr.testing.assert_identical(opened(tmp_path), other)
    assert sorted(os.listdir(tmp_path)) == sorted([*other.variables, "zarr.json"])


def test_a_rerun_stores_new_attributes_and_lost_variables(tmp_path):
    daskblas.to_zarr(simple(), tmp_path)
    changed = simple().assign_attrs(title="new")
    changed.a.attrs["units"] = "°C"
    assert daskblas.to_zarr(changed, tmp_path).tasks == 0
    xr.testing.assert_identical(opened(tmp_path), changed)
    shutil.rmtree(tmp_path / "b"), shutil.rmtree(tmp_path / "t")
    daskblas.to_zarr(changed, tmp_path)
    xr.testing.assert_identical(opened(tmp_path), changed)
    with pytest.raises(OutputExistsError, match="already exists"):
        daskblas.to_zarr(changed, tmp_path, resume=False)


def test_overwrite_keeps_other_files_and_groups(tmp_path):
    simple(3).to_zarr(tmp_path)
    simple(4).to_zarr(tmp_path, group="other")
    (tmp_path / "notes.txt").write_text("mine")
    before = snapshot(tmp_path / "other")
    with killed_at(2, tmp_path / "a"):
        daskblas.to_zarr(simple(), tmp_path, overwrite=True)
    assert not opened(tmp_path).variables
    xr.testing.assert_identical(opened(tmp_path, group="other"), simple(4))
    daskblas.to_zarr(simple(), tmp_path, overwrite=True)
    xr.testing.assert_identical(opened(tmp_path), simple())
    xr.testing.assert_identical(opened(tmp_path, group="other"), simple(4))
    assert (tmp_path / "notes.txt").read_text() == "mine" and snapshot(tmp_path / "other") == before


def test_overwrite_can_change_the_version_of_zarr(tmp_path):
    for zarr_format in (3, 2, 3):
        daskblas.to_zarr(simple(zarr_format), tmp_path, zarr_format=zarr_format, overwrite=True)
        xr.testing.assert_identical(opened(tmp_path), simple(zarr_format))
        assert not list(tmp_path.rglob(".z*" if zarr_format == 3 else "zarr.json"))


def _link(path):
    daskblas.to_zarr(simple(), path)
    shutil.move(path / "t", path.parent / "elsewhere")
    (path / "t").symlink_to(path.parent / "elsewhere")


def _added_later(path):
    daskblas.to_zarr(simple(), path)
    daskblas.to_zarr(A, path, "mine")


def _files_in(path, name):
    zarr.create_group(path)
    (path / name).mkdir()
    (path / name / "0").write_text("mine")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: store(path, A, (4, 4)), "is an array"),
        (lambda path: daskblas.to_zarr(A, path / "a"), "files but no zarr group"),
        (lambda path: simple().assign(mine=1).to_zarr(path), "also holds mine"),
        (_added_later, "also holds mine"),
        (lambda path: simple().to_zarr(path, group="t"), "in the way"),
        (lambda path: simple().to_zarr(path, group="a"), "is a group"),
        (lambda path: _files_in(path, "t"), "in the way"),
        (lambda path: _files_in(path, "a"), "files but no zarr array"),
        (_link, "is a link"),
    ],
)
def test_overwrite_deletes_nothing_else(tmp_path, make, message):
    make(tmp_path / "out")
    before = snapshot(tmp_path)
    with pytest.raises(OutputExistsError, match=message):
        daskblas.to_zarr(simple(), tmp_path / "out", overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_array_added_later_does_not_turn_a_rerun_away(tmp_path):
    _added_later(tmp_path)
    assert daskblas.to_zarr(simple(), tmp_path).tasks == 0


def test_no_input_is_replaced(tmp_path):
    daskblas.to_zarr(simple(), tmp_path)
    before, found = snapshot(tmp_path), xr.open_zarr(tmp_path)
    for dataset in (found * 2, found[["a"]].rename(a="c"), xr.open_zarr(tmp_path, chunks=None)):
        with pytest.raises(OverlapError):
            daskblas.to_zarr(dataset, tmp_path, overwrite=True)
    with pytest.raises(OverlapError):
        daskblas.to_zarr_many({tmp_path: simple(), tmp_path / "c": A})
    assert snapshot(tmp_path) == before
    daskblas.to_zarr(found * 2, tmp_path, "twice")
    xr.testing.assert_equal(opened(tmp_path, group="twice"), simple() * 2)
    xr.testing.assert_identical(opened(tmp_path), simple())


def test_writing_needs_no_right_to_delete(tmp_path, monkeypatch):
    def refuse(self, keys):
        for key in keys:
            raise daskblas.errors.AccessError(f"cannot delete {key}")

    monkeypatch.setattr(type(locate(tmp_path)), "delete", refuse)
    for name in ("one", "two", "one"):
        report = daskblas.to_zarr(simple(), tmp_path, name)
        xr.testing.assert_identical(opened(tmp_path, group=name), simple())
    assert report.tasks == 0


def test_two_runs_do_not_share_a_group(tmp_path, monkeypatch):
    monkeypatch.setattr("daskblas.storage.claim.SECONDS_FOR_A_TIE", 0.0)
    rival = GroupOutput(locate(tmp_path), None, {})
    rival.prepare({}, ["z"], {}, overwrite=False, resume=True)
    with rival.claimed(), pytest.raises(OutputExistsError, match="another run"):
        daskblas.to_zarr(simple(), tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "message"),
    [
        (simple().stack(cell=["t", "x"]), {}, DtypeError, r"multi-index 'cell'.*reset_index\('cell'\)"),
        (simple().rename(a="../a"), {}, UsageError, "cannot be called"),
        (simple().rename(a="zarr.json"), {}, UsageError, "cannot be called"),
        (simple().rename(a=1), {}, UsageError, "cannot be called 1"),
        (simple().assign_attrs(when=pd.Timestamp(0)), {}, UsageError, "cannot encode.*attribute"),
        (simple().assign(c=("y", np.array([{}, 1], object))), {}, UsageError, "cannot encode.*'c'"),
        (simple(), {"dimension_names": ["t"]}, UsageError, "goes by its dimensions"),
        (simple(), {"chunks": {"z": 1}}, UsageError, "names 'z'"),
        (simple(), {"chunks": (1, 2, 3)}, UsageError, "must map the names"),
        (simple(), {"zarr_format": 4}, UsageError, "2 or 3"),
    ],
)
def test_what_cannot_be_stored_is_refused_first(tmp_path, dataset, options, error, message):
    with pytest.raises(error, match=message):
        daskblas.to_zarr(dataset, tmp_path / "out", **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    "dataset",
    [simple().stack(cell=["t", "x"]).reset_index("cell"), simple().drop_vars(["a", "b"]), xr.Dataset()],
)
def test_levels_alone_coordinates_alone_and_nothing(tmp_path, dataset):
    daskblas.to_zarr(dataset, tmp_path)
    xr.testing.assert_identical(opened(tmp_path), dataset)
    assert daskblas.to_zarr(dataset, tmp_path).tasks == 0


def test_options_outrank_the_encoding(tmp_path):
    dataset = simple().assign(c=da.ones(()))
    dataset.a.encoding = {"chunks": (3, 2), "compressors": [ZstdCodec(level=2)]}
    dataset.t.encoding = {"compressors": [GzipCodec()]}
    cases = {
        "own": ({}, (3, 2), None, (6,)),
        "named": ({"chunks": {"x": 3, "t": -1}, "shards": {"x": 6}}, (12, 3), (12, 6), (3,)),
        "tuple": ({"chunks": (4, 2), "attributes": {"title": "given"}}, (4, 2), None, (2,)),
    }
    for name, (options, chunks, shards, of_b) in cases.items():
        daskblas.to_zarr(dataset, tmp_path / name, **options)
        group = zarr.open_group(tmp_path / name)
        assert (group["a"].chunks, group["a"].shards, group["b"].chunks) == (chunks, shards, of_b)
        assert group["a"].compressors == (ZstdCodec(level=2),) and not group["b"].compressors
        xr.testing.assert_equal(opened(tmp_path / name), dataset)
    assert group.attrs["title"] == "given"
    # gzip notes the time in its header.
    stamped = bytearray((tmp_path / "own/t/c/0").read_bytes())
    stamped[4] ^= 1
    (tmp_path / "own/t/c/0").write_bytes(stamped)
    assert daskblas.to_zarr(dataset, tmp_path / "own").tasks == 0


@pytest.mark.parametrize(
    "source", ["v2", *(pytest.param(x, marks=pytest.mark.long) for x in ("v3", "netcdf"))]
)
def test_the_encoding_of_another_format_does_not_get_in_the_way(tmp_path, source):
    path = tmp_path / "in"
    if source == "netcdf":
        simple().to_netcdf(path, encoding={"a": {"zlib": True, "chunksizes": (4, 3)}})
    else:
        simple().to_zarr(path, zarr_format=int(source[1]))
    with xr.open_dataset(path, engine="netcdf4" if source == "netcdf" else "zarr") as dataset:
        for zarr_format in (2, 3):
            with warnings.catch_warnings(action="error", category=daskblas.errors.PackedDataWarning):
                daskblas.to_zarr(dataset.isel(t=0), tmp_path / str(zarr_format), zarr_format=zarr_format)
            xr.testing.assert_identical(opened(tmp_path / str(zarr_format)), simple().isel(t=0))


def test_a_newer_marker_is_not_guessed_at(tmp_path):
    (tmp_path / ".daskblas-unfinished.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(daskblas.errors.StoreError, match="upgrade daskblas"):
        daskblas.to_zarr(simple(), tmp_path, overwrite=True)


@pytest.mark.long
def test_xarray_is_optional(tmp_path):
    program = "import sys, daskblas.cli; daskblas.to_zarr([1.0], 'out'); assert 'xarray' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::daskblas.errors.PackedDataWarning")
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "stale", [{"scale_factor": 0.5, "missing_value": 0}, {"units": "days since 2000-1-1"}]
)
def test_a_rerun_removes_attributes(tmp_path, zarr_format, stale):
    new = xr.Dataset({"v": ("t", np.arange(4)), "label": ("t", np.arange(4))}).chunk(2)
    old = new.assign(v=new.v.assign_attrs(stale)).set_coords("label").assign_attrs(status="draft")
    for x in (old, new):
        daskblas.to_zarr(x, tmp_path / "set", zarr_format=zarr_format)
        daskblas.to_zarr(x.v, tmp_path / "array", "v", zarr_format=zarr_format)
    xr.testing.assert_identical(opened(tmp_path / "set"), new)
    xr.testing.assert_identical(opened(tmp_path / "array", consolidated=False), new[["v"]])


def test_attributes_that_are_not_xarrays_are_not_lost(tmp_path):
    daskblas.to_zarr(da.ones(4), tmp_path / "array")
    zarr.open_array(tmp_path / "array").attrs["note"] = "mine"
    daskblas.to_zarr(da.ones(4), tmp_path / "array", attributes={"units": "K"})
    assert set(zarr.open_array(tmp_path / "array").attrs) == {"note", "units", "daskblas"}
    zarr.create_group(tmp_path / "group", attributes={"note": "mine"})
    with pytest.raises(OutputExistsError, match=r"attributes that the Dataset lacks \(note\)"):
        daskblas.to_zarr(simple(), tmp_path / "group")
