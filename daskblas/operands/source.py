"""`Source`: an array that a task can read by region. Each kind is a subclass, in a file under `sources/`."""

from __future__ import annotations

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from daskblas.core.grid import Box, Grid, Shape, lengths
from daskblas.core.layout import Footprint
from daskblas.core.units import Units

if TYPE_CHECKING:
    from daskblas.operands.expression import Operand

Inputs = Mapping[Any, Any]
"""The values of a task's dependencies, by key."""
Namer = Callable[["Source"], Any]
"""Gives the name by which a description refers to a source."""
ON_CLIENT = {"client": True}
"""The metadata of a dataclass field that is not sent with tasks. On a worker it is None."""


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


class Source(ABC):
    """An array that any task may read any box of, any number of times, with the same result.

    A subclass is a frozen dataclass with `eq=False`, and needs five members, as fields or as properties:

    - `token`, a string that tells it from every other source;
    - `dtype`, in native byte order;
    - `grid`, which cuts it into the parts that are best read at once, such as stored chunks;
    - `label`, which names it in `explain` and in errors;
    - `read`.

    `counting.py` is the shortest example. The other members have defaults. Give `footprints` for plans to
    count what reading costs, and `has_stamp` with `stamp` for a rerun to know it without reading it.
    A source that is computed from other operands subclasses `Derived`.
    """

    operands: tuple[Operand, ...] = ()
    """What it is computed from, if it `is_derived`."""
    is_derived: ClassVar[bool] = False
    is_sparse: ClassVar[bool] = False
    """Whether it is a sparse matrix, whose zeros stay zero in products and quotients."""

    if TYPE_CHECKING:

        @property
        def token(self) -> str: ...

        @property
        def grid(self) -> Grid: ...

        @property
        def dtype(self) -> np.dtype[Any]: ...

        @property
        def label(self) -> str: ...

    @abstractmethod
    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        """out[...] = self[box], for ascending ranges, with up to `lanes` requests in flight."""

    def lend(self, box: Box, inputs: Inputs) -> NDArray[Any] | None:
        """self[box] without a copy, which must not be written to; None if that cannot be had."""
        return None

    def stamp(self, boxes: Sequence[Box]) -> str | None:
        """A version of the values in `boxes`, like an ETag: it changes with them, and is found unread.

        Stored fingerprints hash it. With None, a run reads the source once more and hashes its values.
        """
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise `StoreError` if it is no longer what was opened."""

    @property
    def has_stamp(self) -> bool:
        """Whether `stamp` can be expected to give one."""
        return False

    @property
    def footprints(self) -> Sequence[Footprint]:
        """What reading it fetches."""
        return ()

    @property
    def piece_bytes(self) -> int:
        """The memory that `read` takes for each request in flight, beside what it fetches."""
        return 0

    @property
    def fetched_size(self) -> int:
        """The elements of the largest part that can only be fetched whole."""
        return 0

    @property
    def is_local(self) -> bool:
        """Whether reading it never waits on a network."""
        return True

    @property
    def weight(self) -> float:
        """About the bytes that reading it takes. An expression is cut as its heaviest source is."""
        return self.nbytes

    @property
    def order(self) -> Shape:
        """Its axes in memory, from slowest to fastest. A buffer in this order is filled fastest."""
        return tuple(range(len(self.shape)))

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        """The boxes of `operands` that reading `box` reads."""
        return ()

    def with_operands(self, operands: Iterable[Operand]) -> Self:
        """A derived source, computed from these instead."""
        return replace(self, operands=tuple(operands))  # type: ignore[type-var]

    @property
    def attachment(self) -> Any:
        """Data that is too large to send with every task. It goes once to each worker."""
        return None

    def attached(self, inputs: Inputs) -> Any:
        """`attachment`, inside a task."""
        return inputs.get(self.attachment_key, self.attachment)

    @property
    def attachment_key(self) -> str:
        return f"source-{self.token}"

    def keys(self, box: Box) -> Iterable[Any]:
        """The Dask keys whose values `read` needs in its `inputs` for `box`."""
        if self.fixed_keys is not None:
            return self.fixed_keys
        own = [self.attachment_key] * (self.attachment is not None)
        return [*own, *(key for operand, part in self.below(box) for key in operand.keys(part))]

    @cached_property
    def fixed_keys(self) -> tuple[Any, ...] | None:
        """`keys`, if they are the same for every box."""
        keys = [self.attachment_key] * (self.attachment is not None)
        for leaf in (leaf for operand in self.operands for leaf in operand.leaves):
            if leaf.source.fixed_keys is None:
                return None
            keys += leaf.source.fixed_keys
        return tuple(dict.fromkeys(keys))

    @cached_property
    def shape(self) -> Shape:
        return lengths(self.grid)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def units(self) -> tuple[Units, ...]:
        """`grid`, in a form that can be followed through slices, reshapes and lists of indices."""
        return tuple(map(Units.of, self.grid))

    @property
    def identity(self) -> Any:
        """`token`, and whatever else decides how it is read."""
        return self.token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.identity == other.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __getstate__(self) -> dict[str, Any]:
        """A task gets the fields but those marked `ON_CLIENT`, and no cached property."""
        own = fields(self)  # type: ignore[arg-type]
        return {f.name: None if f.metadata.get("client") else getattr(self, f.name) for f in own}
