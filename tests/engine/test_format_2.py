"""What was stored with records of format 2 is read, known again and resumed. format_2.py has the cases."""

import json
import tarfile

import fsspec
import pytest
import xarray as xr

import daskblas
from daskblas.errors import OutputExistsError, UnfinishedError
from tests.engine.test_format_1 import MODIFIED, times, unpack
from tests.format_2 import ARCHIVE, CASES, FIXED_PLACE, A, dataset, write
from tests.helpers import assert_same
from tests.xarray.test_datasets import opened


@pytest.fixture(scope="module")
def members():
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def assert_right(case, out):
    if case.startswith("dataset"):
        xr.testing.assert_identical(opened(out), dataset(A @ A.T))
    else:
        assert_same(daskblas.from_zarr(out), A @ A.T)


@pytest.mark.parametrize("case", CASES)
def test_a_finished_result_is_read_and_known_again(members, tmp_path, case):
    unpack(members, f"{case}/finished/", tmp_path)
    assert_right(case, tmp_path)
    assert write(case, tmp_path).tasks == 0
    assert set(times(tmp_path).values()) == {MODIFIED}
    with pytest.raises(OutputExistsError, match="another computation"):
        daskblas.to_zarr(dataset(A @ A.T) if case.startswith("dataset") else A @ A.T, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_is_completed(members, tmp_path, case):
    unpack(members, f"{case}/writing/", tmp_path)
    with pytest.raises(UnfinishedError):
        daskblas.from_zarr(tmp_path, "gram" if case.startswith("dataset") else None)
    chunks = [name for name in times(tmp_path) if name[-1].isdigit()]
    write(case, tmp_path)
    assert_right(case, tmp_path)
    assert len(chunks) > 1 and {times(tmp_path)[name] for name in chunks} == {MODIFIED}
    assert not list(tmp_path.rglob(".daskblas-*"))


@pytest.mark.parametrize("case", ["dataset-2", "dataset-3"])
def test_overwrite_knows_the_variables_of_a_stored_dataset(members, tmp_path, case):
    unpack(members, f"{case}/finished/", tmp_path)
    daskblas.to_zarr(other := xr.Dataset({"b": 1}), tmp_path, overwrite=True)
    xr.testing.assert_identical(opened(tmp_path), other)


def test_a_record_that_another_library_has_rewritten_in_place_still_counts(members):
    stored = fsspec.get_mapper(FIXED_PLACE)
    stored.update(
        {name.removeprefix("placed/"): x for name, x in members.items() if name.startswith("placed/")}
    )
    stored["zarr.json"] = json.dumps(json.loads(stored["zarr.json"]), indent=2).encode()
    try:
        assert write("array-3", FIXED_PLACE).tasks == 0
    finally:
        stored.clear()
