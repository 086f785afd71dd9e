import itertools
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.linalg
import zarr
from hypothesis import strategies as st

import daskblas


def values(shape, dtype="f8", seed=0):
    """Random values; integers cover their whole range."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.2)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    real = rng.standard_normal(shape)
    return np.asarray(real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def store(path, array, chunks, **options):
    """Write `array` with zarr itself, and open it with daskblas."""
    options = {"compressors": None, "config": {"write_empty_chunks": True}} | options
    zarr.create_array(str(path), shape=array.shape, dtype=array.dtype, chunks=chunks, **options)[...] = array
    return daskblas.from_zarr(path, storage_options=options.get("storage_options"))


def load(path, **options):
    return zarr.open_array(str(path), mode="r", **options)[...]


def assert_same(got, wanted, terms=100):
    """Equal shapes and dtypes; equal integers; floats within the rounding of a sum of `terms` products."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, wanted)
        return
    scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=4 * terms**0.5 * np.finfo(wanted.dtype).eps * scale)


def budget(memory, workers=2):
    return dask.config.set({"daskblas.memory": memory, "daskblas.workers": workers})


def no_computing():
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    return dask.config.set(scheduler=refuse)


@contextmanager
def folder():
    with tempfile.TemporaryDirectory() as path:
        yield Path(path)


def snapshot(path):
    """Every file below `path`, with its content."""
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


@st.composite
def ragged_chunks(draw, shape):
    """Any chunking, with empty chunks now and then."""
    cuts = [sorted(draw(st.lists(st.integers(0, n), max_size=3))) for n in shape]
    return tuple(
        tuple(b - a for a, b in itertools.pairwise([0, *inner, n]))
        for inner, n in zip(cuts, shape, strict=True)
    )


def regular_chunks(shape):
    return st.tuples(*[st.integers(max(1, n // 5), n + 1) for n in shape])


FLOATS = ["f4", "f8", "c8", "c16"]


def with_spectrum(shape, spectrum, dtype="f8", seed=0):
    """A matrix with these singular values, and random singular vectors."""
    kind = "c16" if np.dtype(dtype).kind == "c" else "f8"
    u, v = (np.linalg.qr(values((n, len(spectrum)), kind, seed + i))[0] for i, n in enumerate(shape))
    return ((u * spectrum) @ v.conj().T).astype(dtype)


def qr_errors(a, q, r):
    """‖QᴴQ − I‖ and ‖A − QR‖/‖A‖, found in double precision."""
    a, q, r = (x.astype(np.result_type(x, "f8")) for x in map(np.asarray, (a, q, r)))
    if not a.size:
        return np.zeros(2)
    loss = np.linalg.norm(q.conj().T @ q - np.eye(q.shape[1]), 2)
    return np.array([loss, np.linalg.norm(a - q @ r, 2) / (np.linalg.norm(a, 2) or 1)])


def assert_stable(a, q, r):
    """Within 10 times LAPACK's errors, or 100 unit roundoffs."""
    lapack = qr_errors(a, *scipy.linalg.qr(a, mode="economic")) if a.size else 0
    errors = qr_errors(a, q, r)
    assert (errors <= np.maximum(10 * lapack, 50 * np.finfo(q.dtype).eps)).all(), (errors, lapack)


def public_data(name):
    path = Path(os.environ.get("DASKBLAS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"), name)
    if not path.exists():
        pytest.skip("DASKBLAS_TEST_DATA does not name a folder with the public data sets")
    return path


@st.composite
def presented(draw, a, path):
    """`a` in one of the forms that an operand can take."""
    kind = draw(st.sampled_from(["stored", "turned", "numpy", "blocks", "lazy"])) if a.size else "numpy"
    if kind == "stored":
        return store(path, a, draw(regular_chunks(a.shape)))
    if kind == "turned":
        return store(path, a.T, draw(regular_chunks(a.T.shape))).T
    if kind == "numpy":
        return a
    x = da.from_array(a, draw(ragged_chunks(a.shape)))
    return x.map_blocks(np.copy) if kind == "lazy" else x
