"""The runs whose stored state is kept in data/format-1.tar.xz, and the program that writes that archive.

The archive is the work of release 0.1.0 (32994b7). A test that fails on it has found a change that would
orphan users' results, so never write it again with later code. To add a case, check out the release, and run
this from the root of this repository:

    PYTHONPATH=/path/to/release python -P tests/format_1.py

It holds `inputs/`, and `<case>/<state>/` with the folders `out` and `scratch`. The states are:

finished  after the run
writing   what a kill leaves when half of the objects of the results are stored
working   what a kill leaves when half of the steps have their note, for runs that keep their scratch;
          `whole-flops` beside the folders is what the run took from start to end

No fingerprint may depend on how a CPU rounds, so arrays that count by value are exact. Nor do most witnesses:
they follow from the notes in scratch, or are of matrices that factor exactly. The other cases are marked
`rounds`, and the archive's `rounding` tells whether this machine is like the one that wrote it.

`norm` is missing because its results have no fingerprint.
"""

import hashlib
import io
import os
import shutil
import tarfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import dask
import dask.array as da
import h5py
import numpy as np
import scipy.linalg
import xarray as xr
import zarr
from threadpoolctl import threadpool_info

import daskblas
from daskblas import linalg
from daskblas.bench.servers import BUCKET, s3_server
from daskblas.storage.heartbeat import Heartbeat, HeartbeatThread
from daskblas.storage.local import LocalFolder
from tests.helpers import budget, folder, load, store, values, with_spectrum
from tests.stencil_reference import jacobi_steps, poisson_solution, stencil_steps

ARCHIVE = Path(__file__).parent / "data" / "format-1.tar.xz"
MODIFIED = 1_000_000_000
"""The time of every file, which is part of the fingerprint of a zarr array on disk."""
WEIGHTS = np.array([[0, 1, 0], [2, 1, 1], [0, 3, 0]]) / 8


def integers(shape, seed, least=-4, most=4):
    return np.random.default_rng(seed).integers(least, most, shape, endpoint=True).astype("f8")


def write_inputs(path):
    x, n = integers((128, 8), 0), 24
    order, noise = np.random.default_rng(0).permutation, values((n, n), seed=1)
    lower, upper = np.tril(integers((8, 8), 2, 1, 2), -1), np.triu(integers((8, 8), 3, 1, 4), 1)
    arrays = {
        "x": (x, (32, 4)),
        "y": (integers((128, 2), 4), (32, 2)),
        "a": (integers((12, 8), 5), (4, 4)),
        "b": (integers((8, 8), 6), (4, 4)),
        "z": (integers((12, 8), 7) + 1j * integers((12, 8), 8), (4, 4)),
        "cube": (integers((8, 4, 6), 9), (4, 2, 3)),
        "grid": (integers((16, 16), 10), (8, 8)),
        "broad": (integers((32, n), 11), (8, 8)),
        "low_rank": (with_spectrum((48, n), [8.0, 4.0, 2.0, 1.0]), (12, 12)),
        "rhs": (integers((32, 2), 12), (8, 2)),
        # Any way of pivoting chooses the same rows.
        "general": ((noise + 4 * n * np.eye(n))[order(n)], (8, 8)),
        "definite": (noise @ noise.T + n * np.eye(n), (8, 8)),
        # These factor without rounding.
        "exact_tall": (np.vstack([upper + 2 * np.eye(8), np.zeros((24, 8))]), (8, 4)),
        "exact_general": (((lower / 4 + np.eye(8)) @ (upper + 2 * np.eye(8)))[order(8)], (4, 4)),
        "exact_definite": ((lower + np.eye(8)) @ (lower + np.eye(8)).T, (4, 4)),
        "exact_diagonal": (np.diag(order(8) + 1.0), (4, 4)),
    }
    for name, (array, chunks) in arrays.items():
        store(path / name, array, chunks)
    encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 5.0, "_FillValue": -999, "chunks": (32, 4)}
    data = xr.Dataset({"t": (("row", "column"), x / 2)})
    data.to_zarr(path / "packed", encoding={"t": encoding}, zarr_format=2, consolidated=False)
    np.save(path / "c.npy", x)
    np.save(path / "fortran.npy", np.asfortranarray(x))
    with h5py.File(path / "x.h5", "w") as file:
        file.create_dataset("contiguous", data=x)
        file.create_dataset("chunked", data=x, chunks=(32, 4))


def rounding():
    """A digest of the kernels that BLAS chose for this CPU and of what they give. daskblas has no part."""
    kernels = {
        (x["internal_api"], x.get("architecture")) for x in threadpool_info() if x["user_api"] == "blas"
    }
    hasher = hashlib.sha256(repr(sorted(map(str, kernels))).encode())
    for m, n in [(12, 8), (64, 8), (48, 20)]:
        a = integers((m, n), 0) / 7
        for x in (a.T @ a, a @ a[:n], *scipy.linalg.lapack.dgeqrt(8, a)[:2], *np.linalg.svd(a)):
            hasher.update(x.tobytes())
    return hasher.hexdigest().encode()


class Inputs:
    """The inputs as daskblas is given them. Attributes are the zarr arrays on disk."""

    def __init__(self, path, stack, server=None):
        self.path, self._stack, self._server = path, stack, server

    def __getattr__(self, name):
        return daskblas.from_zarr(self.path / name)

    def numpy(self, name):
        return load(self.path / name)

    def by_zarr(self, name):
        return zarr.open_array(self.path / name, mode="r")

    def by_dask(self, name):
        return da.from_zarr(str(self.path / name))

    def on_s3(self, name):
        """Under a fixed key: the endpoint is no part of a fingerprint, and ETags follow the content."""
        server, key = self._server(), f"{BUCKET}/format-1/{name}"
        if not (filesystem := server.filesystem()).exists(key):
            for file in files_in(self.path / name):
                filesystem.pipe_file(f"{key}/{file}", (self.path / name / file).read_bytes())
        return daskblas.from_zarr(f"s3://{key}", storage_options=server.options)

    def decoded(self):
        return xr.open_zarr(self.path / "packed", consolidated=False)["t"]

    def mapped(self, name):
        return np.load(self.path / f"{name}.npy", mmap_mode="r")

    def hdf5(self, name):
        return self._stack.enter_context(h5py.File(self.path / "x.h5", "r"))[name]

    def ones(self, n):
        return da.ones(n)

    def squares(self, n):
        return da.from_array(np.arange(float(n)), n // 2).map_blocks(lambda block: block * block)


class Values:
    """The same inputs as NumPy arrays, read without daskblas."""

    def __init__(self, path):
        self.path = path

    def numpy(self, name):
        return load(self.path / name)

    __getattr__ = by_zarr = by_dask = on_s3 = numpy
    ones = staticmethod(np.ones)

    def decoded(self):
        return self.x / 2

    def mapped(self, name):
        return self.x

    hdf5 = mapped

    def squares(self, n):
        return np.arange(float(n)) ** 2


@dataclass(frozen=True)
class Case:
    """`routine` should give what `reference` gives, an array or several, for the same `arguments`."""

    routine: Callable
    reference: Callable
    arguments: Callable
    memory: int = 1_000_000
    keeps_scratch: bool = False
    options: dict = field(default_factory=dict)
    rounds: bool = False
    """Whether its witness depends on the CPU, so that another one may have to start again."""
    is_witness_partial: bool = False
    """Whether the release's witness left out a factor, so that its tiles cannot be trusted to fit."""

    def run(self, inputs, out):
        results = several(self.routine(*several(self.arguments(inputs))))
        if len(results) == 1:
            return daskblas.to_zarr(results[0], out / "0", **self.options)
        return daskblas.to_zarr_many({out / str(i): x for i, x in enumerate(results)}, **self.options)

    def wanted(self, inputs):
        return several(self.reference(*several(self.arguments(inputs))))

    @property
    def states(self):
        return ["finished", "writing"] + ["working"] * self.keeps_scratch


@dataclass(frozen=True)
class Poisson:
    """Its `out` is a checkpoint. It is killed while it writes the state of its third round."""

    arguments: Callable
    memory = 1_000_000
    keeps_scratch = False
    states = ("finished", "writing")

    def run(self, inputs, out, callback=None):
        options = {"rtol": 1e-12, "check_every": 20, "checkpoint": out, "callback": callback}
        return daskblas.solve_poisson(*self.arguments(inputs), **options)

    def wanted(self, inputs):
        return poisson_solution(*self.arguments(inputs))


def several(results):
    return list(results) if isinstance(results, tuple) else [results]


def gram(a):
    return a.conj().T @ a


def qr(a):
    q, r = np.linalg.qr(a)
    signs = np.sign(r.diagonal())
    return q * signs, signs[:, None] * r


def svd(a, keep=None):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    signs = np.sign(vh.sum(1))
    return (u * signs)[:, :keep], s[:keep], (signs[:, None] * vh)[:keep]


def eigh(a, **options):
    w, v = scipy.linalg.eigh(a, **options)
    return w, v * np.sign(v[abs(v).argmax(0), np.arange(len(w))])


def lstsq(a, b):
    x, _, rank, s = np.linalg.lstsq(a, b)
    return x, np.atleast_1d(((a @ x - b) ** 2).sum(0)), rank, s


def alike(
    name, arguments, *, module=scipy.linalg, memory=1_000_000, keeps_scratch=False, rounds=False, **keywords
):
    """A routine that `module` has under the same name."""
    ours = getattr(linalg, name, None) or getattr(daskblas, name)
    routine, reference = (lambda *args, f=f: f(*args, **keywords) for f in (ours, getattr(module, name)))
    return Case(routine, reference, arguments, memory, keeps_scratch, rounds=rounds)


OPERANDS = {
    "zarr": lambda i: i.x,
    "s3": lambda i: i.on_s3("x"),
    "numpy": lambda i: i.numpy("x"),
    "zarr-array": lambda i: i.by_zarr("x"),
    "dask-from-zarr": lambda i: i.by_dask("x"),
    "sliced": lambda i: i.x[120:8:-2, 1:7],
    "turned": lambda i: i.cube[:, 1].T[1:].T,
    "element-wise": lambda i: np.sqrt(abs(i.x) + 1) * 2.5 - i.x[::-1].astype("f4"),
    "xarray": lambda i: i.decoded(),
    "centred": lambda i: i.x - i.x.mean(0),
    "standardised": lambda i: (i.x - i.x.mean(0)) / i.x.std(0),
    "rows-centred": lambda i: i.x - i.x.mean(1)[:, None],
    "plus-ones": lambda i: i.x + i.ones(8),
    "minus-vector": lambda i: i.x - np.arange(8.0),
    "plus-mapped-blocks": lambda i: i.x + i.squares(8),
    "memmap-c": lambda i: i.mapped("c"),
    "memmap-fortran": lambda i: i.mapped("fortran"),
    "hdf5-contiguous": lambda i: i.hdf5("contiguous"),
    "hdf5-chunked": lambda i: i.hdf5("chunked"),
}
_NOT_UNDER_QR = {"zarr-array", "dask-from-zarr", "turned", "rows-centred", "plus-ones", "s3", "sliced"}

# Budgets that send these matrices through scratch. Their inputs are zarr arrays, because the notes of a run
# on a NumPy array are named after Dask's token for it, which another version of Dask need not give.
_QR = {"memory": 18_000, "keeps_scratch": True}
_JACOBI = {"memory": 31_000, "keeps_scratch": True}
_SQUARE = {"memory": 16_000, "keeps_scratch": True}

CASES = {
    **{
        f"gram-{name}": Case(daskblas.gram, gram, operand, options={"chunks": (2, 4)})
        for name, operand in OPERANDS.items()
    },
    **{
        f"qr-{name}": Case(linalg.qr, qr, operand, options={"chunks": (32, 8)}, rounds=True)
        for name, operand in OPERANDS.items()
        if name not in _NOT_UNDER_QR
    },
    "gram-complex": Case(daskblas.gram, gram, lambda i: i.z),
    "matmul": alike("matmul", lambda i: (i.a, i.b), module=np),
    "matmul-stacked": alike("matmul", lambda i: (i.cube, i.b[:6]), module=np),
    "matmul-of-matmul": Case(
        lambda a, b: daskblas.matmul(daskblas.matmul(a, b) + 1, a.T),
        lambda a, b: (a @ b + 1) @ a.T,
        lambda i: (i.a, i.b),
    ),
    "gemm": Case(
        lambda a, b, c: daskblas.gemm(a, b, c, alpha=2, beta=0.5),
        lambda a, b, c: 2 * a @ b + 0.5 * c,
        lambda i: (i.a, i.numpy("b"), i.x[:12]),
    ),
    "dot": alike("dot", lambda i: (i.a, i.b[0]), module=np),
    "tensordot": alike("tensordot", lambda i: (i.cube, i.a), module=np, axes=([0], [1])),
    "vdot": alike("vdot", lambda i: (i.z, i.a), module=np),
    "copy": Case(lambda a: a, np.copy, lambda i: i.a),
    "copy-numpy-v2": Case(
        lambda a: a, np.copy, lambda i: i.numpy("a"), options={"chunks": (4, 4), "zarr_format": 2}
    ),
    "copy-sharded": Case(
        lambda a: a, np.copy, lambda i: i.a.T * 2, options={"chunks": (2, 2), "shards": (4, 4)}
    ),
    "qr-r": Case(lambda a: linalg.qr(a, mode="r"), lambda a: qr(a)[1], lambda i: i.x),
    "qr-exact": Case(linalg.qr, qr, lambda i: i.exact_tall),
    "qr-wide": Case(linalg.qr, qr, lambda i: i.a.T, rounds=True),
    "qr-tiles": Case(linalg.qr, qr, lambda i: i.broad, **_QR),
    "svd": Case(linalg.svd, svd, lambda i: i.x, rounds=True),
    "svd-wide": Case(linalg.svd, svd, lambda i: i.a.T, rounds=True),
    "svd-tiles": Case(linalg.svd, svd, lambda i: i.broad, **_JACOBI),
    "svdvals": alike("svdvals", lambda i: i.x),
    "svd_compressed": Case(
        lambda a: linalg.svd_compressed(a, 3, n_power_iter=1, seed=0),
        lambda a: svd(a, 3),
        lambda i: i.low_rank,
        is_witness_partial=True,
    ),
    "lstsq": Case(linalg.lstsq, lstsq, lambda i: (i.x, i.y)),
    "lstsq-wide": Case(linalg.lstsq, lstsq, lambda i: (i.a.T, i.b[0]), rounds=True),
    "lstsq-tiles": Case(linalg.lstsq, lstsq, lambda i: (i.broad, i.rhs), **_JACOBI),
    "pinv": alike("pinv", lambda i: i.a, return_rank=True, rounds=True),
    "pinv-tiles": alike("pinv", lambda i: i.broad, return_rank=True, **_JACOBI),
    "matrix_rank": alike("matrix_rank", lambda i: i.low_rank, module=np.linalg),
    "eigh": Case(linalg.eigh, eigh, lambda i: i.exact_diagonal),
    "eigvalsh": alike("eigvalsh", lambda i: i.exact_diagonal),
    "eigh-tiles": Case(linalg.eigh, eigh, lambda i: i.definite, **_JACOBI),
    "eigvalsh-tiles": alike("eigvalsh", lambda i: i.definite, **_JACOBI),
    "cholesky-in-memory": alike("cholesky", lambda i: i.exact_definite, lower=True),
    "cholesky": alike("cholesky", lambda i: i.definite, **_SQUARE),
    "cho_solve": Case(
        lambda a, b: linalg.cho_solve(linalg.cho_factor(a), b),
        np.linalg.solve,
        lambda i: (i.definite, i.broad[:24]),
        **_SQUARE,
    ),
    "solve_triangular": alike("solve_triangular", lambda i: (i.definite, i.broad[:24]), trans=1, **_SQUARE),
    "lu-in-memory": alike("lu", lambda i: i.exact_general),
    "lu": alike("lu", lambda i: i.general, **_SQUARE),
    "lu_factor": alike("lu_factor", lambda i: i.general, **_SQUARE),
    "lu_solve": Case(
        lambda a, b: linalg.lu_solve(linalg.lu_factor(a), b),
        np.linalg.solve,
        lambda i: (i.general, i.broad[:24]),
        **_SQUARE,
    ),
    "solve-gen": alike("solve", lambda i: (i.general, i.broad[:24]), **_SQUARE),
    "solve-pos": alike("solve", lambda i: (i.definite, i.broad[:24]), assume_a="pos", **_SQUARE),
    "inv": alike("inv", lambda i: i.general, **_SQUARE),
    "slogdet": alike("slogdet", lambda i: i.general, module=np.linalg, **_SQUARE),
    "stencil": Case(
        lambda u: daskblas.stencil(u, WEIGHTS, 3, boundary="periodic"),
        lambda u: stencil_steps(u, WEIGHTS, 3, "periodic"),
        lambda i: i.grid,
    ),
    "jacobi": Case(
        lambda u, f, fixed: daskblas.jacobi(u, 3, source=f, spacing=0.5, omega=0.75, fixed=fixed),
        lambda u, f, fixed: jacobi_steps(u, 3, f, 0.5, omega=0.75, fixed=fixed),
        lambda i: (i.grid, i.grid.T, i.grid > 3),
    ),
}

CHECKPOINTS = {
    "poisson": Poisson(lambda i: (i.numpy("grid"), i.grid.T)),
    "poisson-lazy-source": Poisson(lambda i: (i.grid, i.squares(16))),
}


def files_in(path):
    return sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())


@contextmanager
def opened(root, case, scratch, server):
    """The `Inputs` under `root`, with the settings of `case`. `server()` gives an S3 server.

    A zarr array on disk is known by its absolute path, so `root` passes for /format-1 wherever it lies.
    """
    identity, prefix = LocalFolder.identity.fget, root.resolve().as_posix()
    moved = property(lambda self: identity(self).replace(prefix, "/format-1", 1))
    with (
        mock.patch.object(LocalFolder, "identity", moved),
        budget(case.memory),
        dask.config.set({"scheduler": "sync", "daskblas.scratch": str(scratch), "daskblas.device": "cpu"}),
        ExitStack() as stack,
    ):
        yield Inputs(root / "inputs", stack, server)


def history(root, case, server):
    """Each path that a run stores, with the files that a kill just before would leave. Last comes its end.

    Also what the run returns.
    """
    put, lock, place, moments = LocalFolder._put, threading.Lock(), root / "running", []

    def look(path):
        moments.append((path, {name: (place / name).read_bytes() for name in files_in(place)}))

    def watched(self, key, *args):
        with lock:
            look(Path(self.path, key).relative_to(place))
            put(self, key, *args)

    def anonymous(self):
        return Heartbeat(self.name, "elsewhere", "0" * 16, 4711, 1.0, float(MODIFIED))

    with (
        mock.patch.object(LocalFolder, "_put", watched),
        mock.patch.object(HeartbeatThread, "beat", anonymous),
        opened(root, case, place / "scratch", server) as inputs,
    ):
        report = case.run(inputs, place / "out")
    look(Path("end"))
    shutil.rmtree(place)
    return moments, report


def is_object(path):
    return not path.name.startswith(".") and path.suffix != ".json"


def states_of(root, case, server):
    moments, report = history(root, case, server)
    objects = [(path, files) for path, files in moments if path.parts[0] == "out" and is_object(path)]
    if isinstance(case, Poisson):
        objects = [(path, files) for path, files in objects if path.parts[1] == "state-61"]
    notes = [files for path, files in moments if path.suffix == ".json" and len(path.stem) == 32]
    assert bool(notes) == case.keeps_scratch, "the budget does not give the plan that the case is for"
    states = {"finished": moments[-1][1], "writing": objects[len(objects) // 2][1]}
    if notes:
        states["working"] = notes[len(notes) // 2] | {"whole-flops": str(report.flops).encode()}
    return states


def write_archive():
    with folder() as root, folder() as objects, s3_server(str(objects)) as server:
        root = root.resolve()
        write_inputs(root / "inputs")
        members = {name: (root / name).read_bytes() for name in files_in(root)}
        for name in members:
            os.utime(root / name, (MODIFIED, MODIFIED))
        members["rounding"] = rounding()
        for name, case in (CASES | CHECKPOINTS).items():
            for state, files in states_of(root, case, lambda: server).items():
                members |= {f"{name}/{state}/{key}": data for key, data in files.items()}
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), MODIFIED
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    write_archive()
    print(f"wrote {ARCHIVE} with {Path(daskblas.__file__).parent}")
