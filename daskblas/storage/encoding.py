"""How a zarr array lies in its objects. zarr's own codecs do all but the commonest cases."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore, StorePath

from daskblas.core.grid import Shape
from daskblas.kernels.buffers import recycled
from daskblas.storage.compression import COMPRESSORS, decompress_into
from daskblas.storage.folder import Bytes

Document = dict[str, Any]
"""An array's metadata as JSON: zarr.json, or .zarray with .zattrs under "attributes"."""


def document_of(array: zarr.Array[Any]) -> Document:
    files = array.metadata.to_buffer_dict(default_buffer_prototype())
    return parse_document({key: buffer.to_bytes() for key, buffer in files.items()})


def parse_document(files: Mapping[str, Bytes]) -> Document:
    if "zarr.json" in files:
        return {"attributes": {}} | json.loads(bytes(files["zarr.json"]))
    attributes = json.loads(bytes(files.get(".zattrs") or b"{}"))
    return json.loads(bytes(files[".zarray"])) | {"attributes": attributes}


def document_files(document: Document) -> dict[str, bytes]:
    """The metadata objects, in the order to write them: the array appears with its attributes in place."""
    files = {"zarr.json": document}
    if document["zarr_format"] == 2:
        files = {".zattrs": document["attributes"], ".zarray": _without_attributes(document)}
    return {key: json.dumps(content).encode() for key, content in files.items()}


def _without_attributes(document: Document) -> Document:
    return {key: value for key, value in document.items() if key != "attributes"}


class Codec:
    """Turns one whole chunk into bytes and back, by way of a zarr array of that one chunk in memory."""

    def __init__(self, document: Document) -> None:
        array = zarr.Array.from_dict(StorePath(MemoryStore()), document)
        self._metadata = array.metadata
        self._key = array.metadata.encode_chunk_key((0,) * array.ndim)
        self.shape: Shape = array.shape
        self.dtype = np.dtype(array.dtype).newbyteorder("=")
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize
        self.axes: Shape = tuple(range(array.ndim))
        """The axes from the slowest in a plain chunk's bytes to the fastest."""
        self.plain: np.dtype[Any] | None = None
        """The stored dtype, if a chunk is nothing but its elements."""
        if document["zarr_format"] == 2:
            self.stages = len(document.get("filters") or ()) + bool(document.get("compressor"))
            self.axes = self.axes[::-1] if document["order"] == "F" else self.axes
            stored = np.dtype(array.dtype)
            compressor = (document.get("compressor") or {}).get("id")
        else:
            codecs = document["codecs"]
            self.stages = sum(codec["name"] != "bytes" for codec in codecs)
            big = codecs[0].get("configuration", {}).get("endian") == "big"
            stored = self.dtype.newbyteorder(">" if big else "<")
            compressor = codecs[-1]["name"].removeprefix("numcodecs.")
        self._places = tuple(np.argsort(self.axes).tolist())
        # A filter that takes differences would carry a NaN from the padding into the values.
        self._pads_with_zero = bool(document.get("filters")) or "delta" in json.dumps(document.get("codecs"))
        if self.stages == 0 and self.dtype.kind in "biufc":
            self.plain = stored
        is_common = self.stages == 1 and compressor in COMPRESSORS and self.dtype.kind in "biufc"
        self._compressor, self._stored = compressor if is_common else None, stored

    def _array(self, objects: dict[str, Any]) -> zarr.Array[Any]:
        config: Any = {"write_empty_chunks": True}
        return zarr.Array(zarr.AsyncArray(self._metadata, StorePath(MemoryStore(objects)), config))

    def decode(self, data: Bytes, index: tuple[slice, ...], out: NDArray[Any]) -> None:
        """out[...] = chunk[index]."""
        if self.plain is not None:
            if len(data) != self.nbytes:
                raise ValueError(f"it has {len(data)} bytes, not {self.nbytes}")
            self._pick(data, index, out)
            return
        if self._compressor is not None and self._decompressed(self._compressor, data, index, out):
            return
        prototype = default_buffer_prototype()
        array = self._array({self._key: prototype.buffer.from_array_like(np.frombuffer(data, "B"))})
        if out.ndim:
            array.get_basic_selection(index, out=prototype.nd_buffer.from_numpy_array(out))
        else:
            out[...] = array[()]

    def _pick(self, elements: Any, index: tuple[slice, ...], out: NDArray[Any]) -> None:
        stored = np.frombuffer(elements, self._stored).reshape([self.shape[axis] for axis in self.axes])
        np.copyto(out, stored.transpose(self._places)[index], casting="unsafe")

    def _decompressed(self, name: str, data: Bytes, index: tuple[slice, ...], out: NDArray[Any]) -> bool:
        ordered = out.transpose(self.axes)
        if (out.shape, out.dtype) == (self.shape, self._stored) and ordered.flags.c_contiguous:
            return decompress_into(name, data, ordered.reshape(-1).view(np.uint8))
        if is_done := decompress_into(name, data, elements := recycled((self.nbytes,), np.dtype(np.uint8))):
            self._pick(elements, index, out)
        return is_done

    def encode(self, values: NDArray[Any], fill_value: Any) -> Bytes:
        """The bytes of a chunk that begins with `values`; a chunk at the array's end is padded."""
        ordered = values.transpose(self.axes)
        is_stored_form = values.shape == self.shape and self.plain is not None and values.dtype == self.plain
        if is_stored_form and ordered.flags.c_contiguous:
            return ordered.reshape(-1).view(np.uint8).data
        stored = recycled(tuple(self.shape[axis] for axis in self.axes), self.plain or self.dtype)
        chunk = stored.transpose(self._places)
        if values.shape != self.shape:
            chunk[...] = np.zeros((), self.dtype) if self._pads_with_zero else fill_value
        chunk[tuple(map(slice, values.shape))] = values
        if self.plain is not None:
            return stored.reshape(-1).view(np.uint8).data
        objects: dict[str, Any] = {}
        self._array(objects)[...] = chunk
        return objects[self._key].as_numpy_array().data


@dataclass(frozen=True)
class ShardIndex:
    """The table of (offset, length) by inner chunk at one end of a shard."""

    codec: Codec
    nbytes: int
    at_start: bool


class Encoding:
    """An array's objects and, within them, the chunks that can be fetched on their own."""

    def __init__(self, document: Document) -> None:
        array = zarr.Array.from_dict(StorePath(MemoryStore()), document)
        self.shape: Shape = array.shape
        self.canonical = structure_of(document_of(array))
        """The structure with every default spelled out, whoever wrote the metadata."""
        self.layout = json.dumps(json.loads(self.canonical) | {"shape": None}, sort_keys=True)
        """That without the shape, which an append changes."""
        self.key = array.metadata.encode_chunk_key
        self.object = self.chunk = Codec(_one_chunk(document, _object_shape(document)))
        self.dtype = self.object.dtype
        self.fill_value = np.zeros((), self.dtype) if array.fill_value is None else array.fill_value
        self.index: ShardIndex | None = None
        codecs = document.get("codecs", ())
        if len(codecs) == 1 and codecs[0]["name"] == "sharding_indexed":
            sharding = codecs[0]["configuration"]
            self.chunk = Codec(_one_chunk(document | {"codecs": sharding["codecs"]}, sharding["chunk_shape"]))
            counts = [n // m for n, m in zip(self.object.shape, self.chunk.shape, strict=True)]
            table = {"data_type": "uint64", "fill_value": 0, "codecs": sharding["index_codecs"]}
            codec = Codec(_one_chunk(document | table, [*counts, 2]))
            nbytes = len(codec.encode(np.zeros(codec.shape, codec.dtype), 0))
            self.index = ShardIndex(codec, nbytes, sharding.get("index_location") == "start")


def is_regular(document: Document) -> bool:
    return document["zarr_format"] == 2 or document["chunk_grid"]["name"] == "regular"


def structure_of(document: Document) -> str:
    """All of the metadata but the attributes, as canonical text."""
    return json.dumps(_without_attributes(document), sort_keys=True)


@lru_cache(maxsize=256)
def encoding_of(structure: str) -> Encoding:
    return Encoding(json.loads(structure))


def _object_shape(document: Document) -> list[int]:
    if document["zarr_format"] == 2:
        return document["chunks"]
    return document["chunk_grid"]["configuration"]["chunk_shape"]


def _one_chunk(document: Document, shape: list[int]) -> Document:
    if document["zarr_format"] == 2:
        return document | {"shape": shape}
    grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
    return {k: v for k, v in document.items() if k != "dimension_names"} | {
        "shape": shape,
        "chunk_grid": grid,
    }
