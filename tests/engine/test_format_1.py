"""What the first release stored is still read, known again and resumed. format_1.py has the cases."""

import json
import os
import tarfile
import warnings
from functools import cache

import numpy as np
import pytest

import daskblas
from daskblas.errors import OutputExistsError, UnfinishedError
from tests.format_1 import (
    ARCHIVE,
    CASES,
    CHECKPOINTS,
    MODIFIED,
    Values,
    files_in,
    is_object,
    opened,
    rounding,
)
from tests.helpers import budget

# A run warns when it starts again.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def members():
    with tarfile.open(ARCHIVE) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def unpack(members, prefix, path):
    for name, data in members.items():
        if name.startswith(prefix):
            file = path / name.removeprefix(prefix)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
            os.utime(file, (MODIFIED, MODIFIED))


@pytest.fixture(scope="module")
def root(members, tmp_path_factory):
    path = tmp_path_factory.mktemp("format-1")
    unpack(members, "inputs/", path / "inputs")
    return path


@pytest.fixture
def restored(members, root, tmp_path, request):
    """Puts a state of a case into `tmp_path`, and opens the inputs."""

    def restore(name, state):
        unpack(members, f"{name}/{state}/", tmp_path)
        case = (CASES | CHECKPOINTS)[name]
        return opened(root, case, tmp_path / "scratch", lambda: request.getfixturevalue("s3"))

    return restore


def times(path):
    return {name: (path / name).stat().st_mtime for name in files_in(path)}


def records(out):
    found = []
    for path in sorted(out.iterdir()):
        is_v2 = (path / ".zattrs").exists()
        document = json.loads((path / (".zattrs" if is_v2 else "zarr.json")).read_text())
        record = (document if is_v2 else document["attributes"])["daskblas"]
        found.append(json.loads(record) if isinstance(record, str) else record)  # a run that started again
    return found


def assert_close(got, wanted):
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-10 * max(1, np.abs(wanted).max()))


@cache
def reference(name, root):
    return (CASES | CHECKPOINTS)[name].wanted(Values(root / "inputs"))


def assert_right(name, root, out):
    for path, wanted in zip(sorted(out.iterdir()), reference(name, root), strict=True):
        assert_close(daskblas.from_zarr(path).compute(), wanted)


def test_the_archive_holds_these_cases_and_no_others(members):
    stored = {tuple(name.split("/")[:2]) for name in members if not name.startswith(("inputs/", "rounding"))}
    assert stored == {(name, state) for name, case in (CASES | CHECKPOINTS).items() for state in case.states}


@pytest.mark.parametrize("name", CASES)
def test_a_finished_result_is_read_and_known_again(name, restored, root, tmp_path):
    case, out = CASES[name], tmp_path / "out"
    with restored(name, "finished") as inputs:
        assert_right(name, root, out)
        before = times(out)
        assert case.run(inputs, out).tasks == 0
    assert times(out) == before


@pytest.mark.parametrize(("name", "state"), [(name, x) for name in CASES for x in CASES[name].states[1:]])
def test_a_killed_run_is_completed(name, state, members, restored, root, tmp_path):
    case, out = CASES[name], tmp_path / "out"
    with restored(name, state) as inputs:
        with pytest.raises(UnfinishedError):
            daskblas.from_zarr(out / "0")
        before = records(out)
        with warnings.catch_warnings(record=True) as caught:
            if case.is_witness_partial or (case.rounds and rounding() != members["rounding"]):
                warnings.filterwarnings("always", ".*round differently: starting again", RuntimeWarning)
            rest = case.run(inputs, out)
        assert_right(name, root, out)
        after = records(out)
        assert all(x["complete"] for x in after)
        pairs = list(zip(before, after, strict=True))
        same_factors = all(old["witness"] == new["witness"] for old, new in pairs if old.get("witness"))
        started_again = any(issubclass(x.category, RuntimeWarning) for x in caught)
        assert same_factors == all(old["run"] == new["run"] for old, new in pairs) == (not started_again)
        if started_again:  # a new run has today's form of the fingerprint
            assert case.run(inputs, out).tasks == 0
        else:
            assert all(old["fingerprint"] == new["fingerprint"] for old, new in pairs)
        assert not list(out.glob("*/.daskblas-claim-*"))
        assert all(file.name == "daskblas-scratch.json" for file in tmp_path.glob("scratch/*/*"))
        if state == "working":
            assert 0 < rest.flops < int((tmp_path / "whole-flops").read_text())
        elif case.keeps_scratch:  # every step has its note
            assert rest.flops == 0 < rest.tasks


@pytest.mark.parametrize("name", ["matmul", "qr-exact", "cholesky", "copy", "stencil"])
def test_the_objects_of_a_killed_run_are_not_written_again(name, restored, tmp_path):
    with restored(name, "writing") as inputs:
        objects = [path for path in (tmp_path / "out/0").rglob("*") if path.is_file() and is_object(path)]
        CASES[name].run(inputs, tmp_path / "out")
    assert any(path.stat().st_mtime == MODIFIED for path in objects)


@pytest.mark.parametrize("state", ["finished", "writing"])
def test_another_computation_is_refused(state, restored, tmp_path):
    with restored("gram-centred", state) as inputs, pytest.raises(OutputExistsError, match="another comp"):
        CASES["gram-standardised"].run(inputs, tmp_path / "out")


@pytest.mark.parametrize("state", ["finished", "writing"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_goes_on(name, state, restored, root, tmp_path):
    case, out, seen = CHECKPOINTS[name], tmp_path / "out", []
    with restored(name, state) as inputs:
        residuals, before = (
            json.loads((out / "daskblas-checkpoint.json").read_text())["residuals"],
            times(out),
        )
        result = case.run(inputs, out, lambda steps, _: seen.append(steps))
        assert result.converged
        assert_close(result.x.compute(), reference(name, root))
    assert result.residuals[: len(residuals)].tolist() == residuals
    if state == "finished":
        assert not seen and times(out) == before
    else:
        assert seen[0] == len(residuals) - 1 + 20 > 20


def test_a_result_of_a_matrix_with_many_columns_is_known_again(tmp_path):
    """Its blocks are taller now, and the fingerprint has their tree."""
    released = "75843167bf85f12d94794466fd7c2ec830c74a656212c54d8b8abd2c884a27be"
    with budget("400MB"):
        s = daskblas.linalg.svdvals(np.eye(24000, 384, dtype="f4"))
        daskblas.to_zarr(s, tmp_path)
        document = json.loads((tmp_path / "zarr.json").read_text())
        assert released not in document["attributes"]["daskblas"]
        document["attributes"]["daskblas"] = {
            "format": 1,
            "complete": True,
            "run": "0",
            "fingerprint": released,
        }
        (tmp_path / "zarr.json").write_text(json.dumps(document))
        assert daskblas.to_zarr(s, tmp_path).tasks == 0
