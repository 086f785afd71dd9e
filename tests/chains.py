"""Random chains of the operations that an operand may be made of, on a dask array and on NumPy's alike."""

import math

import dask.array as da
import h5py
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from daskblas.cluster.machine import active_client
from tests.helpers import regular_chunks, store

REDUCTIONS = ["sum", "mean", "var", "std", "min", "max", "nansum", "nanmean", "nanstd", "nanmax"]


def counts(shape, dtype, seed):
    real, imaginary = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    return (real + 1j * imaginary if dtype == "c16" else real).astype(dtype)


def double(x):
    return x.astype(np.result_type(x.dtype, "f8"))


@st.composite
def starts(draw, path, shape):
    """An array from any kind of source, with its values."""
    kind = draw(st.sampled_from(["zarr", "zarr", "zarr", "numpy", "hdf5", "random", "ones", "opaque"]))
    chunks, number = draw(regular_chunks(shape)), len(list(path.iterdir()))
    a = counts(shape, draw(st.sampled_from(["f8", "f8", "f4", "i1", "c16"])), number)
    if kind == "numpy":
        return da.from_array(a, chunks), a
    if kind == "random":
        x = da.random.default_rng(number).integers(-3, 4, shape, chunks=chunks)
        return x, x.compute(scheduler="sync")
    if kind == "ones":
        return da.full(shape, 2.0, chunks=chunks), np.full(shape, 2.0)
    if kind == "hdf5":
        with h5py.File(path / f"{number}.h5", "w") as file:
            file.create_dataset(
                "a", data=a, chunks=draw(st.sampled_from([None, tuple(map(min, chunks, shape))]))
            )
        dataset = h5py.File(path / f"{number}.h5")["a"]
        # Dask cannot send a dataset to a cluster, as it must if a later step is left to it.
        return (
            da.from_array(dataset, chunks)
            if active_client() is None
            else store(path / str(number), a, chunks)
        ), a
    x = store(path / str(number), a, chunks)
    return (x.map_blocks(np.copy) if kind == "opaque" else x), a


def _slice(draw, path, x, a):
    index = draw(hnp.basic_indices(a.shape, allow_newaxis=a.ndim < 3))
    is_usable = np.ndim(a[index]) and a[index].size and x[index].shape == a[index].shape
    return (x[index], a[index]) if is_usable else (x, a)


def _axis(draw, a):
    return draw(st.integers(0, a.ndim - 1))


def _transpose(draw, path, x, a):
    axes = draw(st.permutations(range(a.ndim)))
    return x.transpose(axes), a.transpose(axes)


def _rechunk(draw, path, x, a):
    return x.rechunk(draw(regular_chunks(a.shape))), a


def _reshape(draw, path, x, a):
    axis, shape = _axis(draw, a), a.shape
    if a.ndim > 1 and draw(st.booleans()):
        axis = min(axis, a.ndim - 2)
        shape = (*shape[:axis], -1, *shape[axis + 2 :])
    elif a.ndim < 4:
        factor = draw(st.sampled_from([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0]))
        shape = (*shape[:axis], factor, -1, *shape[axis + 1 :])
    return x.reshape(shape), a.reshape(shape)


def _take(draw, path, x, a):
    axis = _axis(draw, a)
    n, rng = a.shape[axis], np.random.default_rng(draw(st.integers(0, 99)))
    mask = rng.random(n) < 0.7
    mask[rng.integers(n)] = True
    index = (slice(None),) * axis + (
        draw(st.sampled_from([mask, rng.permutation(n), rng.integers(-n, n, n + 3)])),
    )
    if axis and draw(st.booleans()):
        index = (draw(st.sampled_from([slice(None, None, -1), slice(1, None)][: len(a)])), *index[1:])
    return x[index], a[index]


def _join(draw, path, x, a):
    axis, stacks = _axis(draw, a), a.ndim < 3 and draw(st.booleans())
    shape = a.shape if stacks else (*a.shape[:axis], draw(st.integers(1, 6)), *a.shape[axis + 1 :])
    pairs = draw(st.permutations([(x, a), draw(starts(path, shape)), *[(-x, -a)] * draw(st.booleans())]))
    join = np.stack if stacks else np.concatenate
    return join([y for y, _ in pairs], axis), join([b for _, b in pairs], axis)


def _combine(draw, path, x, a):
    y, b = draw(starts(path, tuple(draw(st.sampled_from([n, n, 1])) for n in a.shape)))
    return (x * y, a * b) if draw(st.booleans()) else (x - y, a - b)


def _reduce(draw, path, x, a):
    function, axis = getattr(np, draw(st.sampled_from(REDUCTIONS))), _axis(draw, a)
    x, a = double(x), double(a)
    if a.dtype.kind == "c" and function in (np.min, np.max, np.nanmax):  # rounding would decide their ties
        return x, a
    if a.ndim > 1 and draw(st.booleans()):
        return function(x, axis), function(a, axis)
    axes = draw(st.sampled_from([axis, axis, tuple({0, axis}), None]))
    return x - function(x, axes, keepdims=True), a - function(a, axes, keepdims=True)


def _count(draw, path, x, a):
    axis = _axis(draw, a)
    return (x.sum(axis), a.sum(axis)) if a.ndim > 1 and a.dtype.kind == "i" else (x, a)


def _broadcast(draw, path, x, a):
    return (da.broadcast_to(x, (2, *a.shape)), np.broadcast_to(a, (2, *a.shape))) if a.ndim < 3 else (x, a)


def _square(draw, path, x, a):
    if a.ndim == 1:
        return (da.outer(x, x + 1), np.outer(a, a + 1)) if a.size < 40 else (x, a)
    k, kind = draw(st.integers(-2, 2)), draw(st.sampled_from(["tril", "triu", "eye", "thin"]))
    if kind == "eye" and a.shape[-1] == a.shape[-2]:
        return x + da.eye(a.shape[-1], min(4, a.shape[-1]), k=k), a + np.eye(a.shape[-1], k=k)
    if kind == "thin" and a.ndim == 2 and len(a) < 40:
        y, b = double(x[:, :2]), double(a[:, :2])
        return y @ y.T, b @ b.T
    return (np.tril(x, k), np.tril(a, k)) if kind == "tril" else (np.triu(x, k), np.triu(a, k))


def _other(draw, path, x, a):
    axis = _axis(draw, a)
    function = draw(
        st.sampled_from(
            [
                lambda v: np.roll(v, 2, axis),
                lambda v: np.repeat(v, 2, axis),
                lambda v: np.cumsum(v, axis),
                lambda v: np.pad(v, 1),
                lambda v: np.flip(v, axis),
                lambda v: v + np.arange(v.shape[-1], like=v if isinstance(v, da.Array) else None),
                lambda v: v.map_blocks(np.copy) if isinstance(v, da.Array) else v,
            ]
        )
    )
    return function(x), function(a)


STEPS = [_slice, _transpose, _rechunk, _reshape, _reshape, _take, _take, _join, _combine, _reduce, _reduce]
STEPS += [_count, _broadcast, _square, _other]


@st.composite
def matrices(draw, path):
    """A matrix at the end of such a chain, and its values."""
    x, a = draw(starts(path, draw(hnp.array_shapes(min_dims=2, max_dims=3, min_side=2, max_side=12))))
    for step in draw(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5)):
        if a.size < 3000 and x.npartitions < 200:
            x, a = step(draw, path, x, a)
    shape = (math.prod(a.shape[:-1]), a.shape[-1])
    index = tuple(slice(None, None, draw(st.sampled_from([1, 1, 1, 2, -1, -3]))) for _ in shape)
    return x.reshape(shape)[index], a.reshape(shape)[index]
