"""The inputs of the workloads: what they hold, and how they are stored."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import dask.array as da
import numpy as np
import zarr
from zarr.codecs import ZstdCodec

from daskblas.core.grid import Shape
from daskblas.errors import OutputExistsError
from daskblas.operands.source import digest
from daskblas.storage.folder import Stamp
from daskblas.storage.locate import locate
from daskblas.storage.remote import redact

Encoding = Literal["raw", "zstd", "sharded"]
_CHUNKS_PER_SHARD = 4  # along each axis
_MARK = "daskblas-bench"


@dataclass(frozen=True)
class Input:
    """`kind`, the shape and the chunks determine the values. A `small` one is used as a NumPy array."""

    kind: str
    values: Callable[[], da.Array]
    small: bool = False

    def name(self) -> str:
        x = self.values()
        sizes = ["x".join(map(str, lengths)) for lengths in (x.shape, x.chunksize)]
        return f"{self.kind}-{sizes[0]}-in-{sizes[1]}"

    def open(self, url: str, options: dict[str, Any] | None) -> Any:
        return da.from_zarr(url, storage_options=options)

    def write(
        self, folder: str, options: dict[str, Any] | None, encoding: Encoding, empty: bool = False
    ) -> str:
        """Store it with zarr alone, unless it is there intact, and give its URL. `empty` omits chunks."""
        x, url = self.values(), f"{folder}/{self.name()}-{encoding}.zarr"
        place = locate(url, None, options)
        objects = place.listing()  # first, since its errors name the place and the cause
        try:
            found = zarr.open_array(url, mode="r", storage_options=options)
            state = found.attrs.get(_MARK)
        except FileNotFoundError:
            state = "absent"
        except (ValueError, TypeError, KeyError, AttributeError):  # zarr's, for metadata that it cannot parse
            state = None
        if state is None:
            raise OutputExistsError(
                f"{redact(url)} is damaged or was not made by daskblas bench: move it, or change --data"
            )
        if state != "absent" and state == _seal(found, objects):
            return url
        shards = None
        if encoding == "sharded":
            shards = tuple(
                c * min(n, _CHUNKS_PER_SHARD) for c, n in zip(x.chunksize, x.numblocks, strict=True)
            )
        array = zarr.create_array(
            url,
            shape=x.shape,
            dtype=x.dtype,
            chunks=x.chunksize,
            shards=shards,
            compressors=None if encoding == "raw" else ZstdCodec(),
            attributes={_MARK: "unfinished"},
            overwrite=state != "absent",
            storage_options=options,
        )
        if encoding != "raw":  # with the digits of measured data, since noise would not compress
            x = x.astype("f4").astype(x.dtype)
        if not empty:
            da.store(x.rechunk(shards or x.chunksize), array, lock=False)
            array.attrs[_MARK] = _seal(array, place.listing())
        return url


def _seal(array: zarr.Array[Any], objects: dict[str, Stamp]) -> str:
    """It changes with the layout, and with any chunk that is written, lost or added."""
    chunks = sorted(item for item in objects.items() if item[0].startswith("c/"))
    return digest([array.shape, array.chunks, array.shards, str(array.dtype), chunks])


def gaussian(shape: Shape, chunks: Shape, seed: int = 0) -> Input:
    return Input(f"gaussian{seed}", lambda: da.random.default_rng(seed).standard_normal(shape, chunks=chunks))


def _definite_block(block_info: Any) -> Any:
    info = block_info[None]
    (i, j), shape = info["chunk-location"], info["chunk-shape"]
    x = np.random.default_rng([min(i, j), max(i, j)]).standard_normal(shape if i <= j else shape[::-1])
    if i == j:
        return (x + x.T) / 2**0.5 + 4 * info["shape"][0] ** 0.5 * np.eye(len(x))
    return x if i < j else x.T.copy()


def definite(n: int, chunk: int) -> Input:
    """Symmetric Gaussian entries, with a diagonal that outweighs the spectrum's edge of 2·√n."""
    chunks = da.core.normalize_chunks(chunk, (n, n))
    return Input("definite", lambda: da.map_blocks(_definite_block, chunks=chunks, meta=np.empty((0, 0))))


def regression(rows: int, columns: int, chunk: int, hard: bool = False) -> tuple[Input, Input]:
    """A with Gaussian columns scaled down to 1e-3, and b = A·1 + noise.

    If `hard`, they go down to 1e-12 and are mixed by a rotation.
    """

    def a() -> da.Array:
        x = gaussian((rows, columns), (chunk, columns)).values()
        if not hard:
            return x * np.geomspace(1, 1e-3, columns)
        rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((columns, columns)))[0]
        return x.map_blocks(np.matmul, np.geomspace(1, 1e-12, columns)[:, None] * rotation, dtype=float)

    def b() -> da.Array:
        return a().sum(1) + 1e-6 * gaussian((rows,), (chunk,), seed=1).values()

    kind = "hard" if hard else "tall"
    return Input(kind, a), Input(f"sums-of-{columns}-{kind}", b)


def genotypes(shape: Shape, chunks: Shape) -> tuple[Input, Input]:
    """Counts from 0 to 2 as int8; and the mean and the deviation of each column, as two rows."""

    def counts() -> da.Array:
        return da.random.default_rng(0).integers(0, 3, shape, dtype=np.int8, chunks=chunks)

    def moments() -> da.Array:
        return da.stack([counts().mean(0, dtype="f4"), counts().std(0, dtype="f4")])

    return Input("genotypes", counts), Input(f"moments-of-{shape[0]}-in-{chunks[0]}", moments, small=True)
