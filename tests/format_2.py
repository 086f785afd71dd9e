"""The runs whose stored state is kept in data/format-2.tar.xz, and the program that wrote that archive.

The archive is the work of the first code with records of format 2. A test that fails on it has found a change
that would orphan users' results, so never write it again with later code.

It holds `<case>/finished/`, and `<case>/writing/`, which is what a kill leaves before the last two chunks.
The inputs are exact, and known by their values.
"""

import io
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import dask
import fsspec
import numpy as np
import xarray as xr

import daskblas
from daskblas.storage.heartbeat import Heartbeat, HeartbeatThread
from daskblas.storage.local import LocalFolder
from tests.helpers import budget, folder, snapshot

ARCHIVE = Path(__file__).parent / "data" / "format-2.tar.xz"
FIXED_PLACE = "memory://format-2/array"
"""A record names its place. The archive's `placed/` was written at this one, which is the same everywhere."""
A = np.arange(32.0).reshape(8, 4) % 5
CASES = ["array-2", "array-3", "dataset-2", "dataset-3"]


def dataset(gram):
    coords = {"i": np.arange(8) * 10, "time": np.datetime64("2001-01-01", "ns"), "j": np.arange(8.0)}
    return xr.Dataset(
        {"gram": (("i", "j"), gram, {"units": "m2"}), "sums": ("i", A.sum(1))}, coords, {"a": 1}
    )


def write(case, out):
    kind, zarr_format = case.split("-")
    with budget("1MB", workers=1), dask.config.set(scheduler="sync"):
        gram = daskblas.matmul(A, A.T.copy())
        x = dataset(gram) if kind == "dataset" else dataset(gram).gram
        return daskblas.to_zarr(x, out, chunks=(2, 8), zarr_format=int(zarr_format))


@contextmanager
def _before_each_chunk(out, states):
    put = LocalFolder._put

    def watched(self, key, *args):
        if key.startswith("c/") or key[0].isdigit():
            states.append(snapshot(out))
        put(self, key, *args)

    def anonymous(self):
        return Heartbeat(self.name, "elsewhere", "0" * 16, 4711, 1.0, 1e9)

    with (
        mock.patch.object(LocalFolder, "_put", watched),
        mock.patch.object(HeartbeatThread, "beat", anonymous),
    ):
        yield


def write_archive():
    members = {}
    for case in CASES:
        with folder() as out, _before_each_chunk(out, states := []):
            write(case, out)
            for state, files in {"finished": snapshot(out), "writing": states[-2]}.items():
                members |= {f"{case}/{state}/{path.relative_to(out)}": x for path, x in files.items()}
    write("array-3", FIXED_PLACE)
    members |= {f"placed/{key}": data for key, data in fsspec.get_mapper(FIXED_PLACE).items()}
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    write_archive()
