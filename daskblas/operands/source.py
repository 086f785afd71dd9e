"""What every kind of source offers. A new kind is one subclass, in a file of its own under `sources/`."""

from __future__ import annotations

import hashlib
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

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


def digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()


class Source(ABC):
    """An array that a task can read by region. Subclasses are frozen dataclasses with `eq=False`.

    `token` tells it from any other source, `dtype` is native, and `grid` cuts it into the parts that are
    best read at once. Reading must be repeatable: any task may read any box, any number of times.
    """

    is_derived: ClassVar[bool] = False

    if TYPE_CHECKING:

        @property
        def token(self) -> str: ...

        @property
        def grid(self) -> Grid: ...

        @property
        def dtype(self) -> np.dtype[Any]: ...

    @abstractmethod
    def read(self, box: Box, out: NDArray[Any], inputs: Inputs, lanes: int) -> None:
        """out[...] = self[box], for ascending ranges, with up to `lanes` requests in flight."""

    @property
    @abstractmethod
    def label(self) -> str:
        """What it is, for `explain` and for errors."""

    def lend(self, box: Box, inputs: Inputs) -> NDArray[Any] | None:
        """self[box], for reading only, if that needs no copy."""
        return None

    @property
    def footprints(self) -> Sequence[Footprint]:
        """What reading it fetches."""
        return ()

    @property
    def piece_bytes(self) -> int:
        """The memory that one lane of `read` takes beside what it fetches."""
        return 0

    @property
    def fetched_size(self) -> int:
        """The elements of the largest part that can only be had whole."""
        return 0

    @property
    def weight(self) -> float:
        """About the bytes behind it. An expression is cut as its heaviest source is."""
        return self.nbytes

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest in which a buffer takes it without transposing."""
        return tuple(range(len(self.shape)))

    @property
    def is_local(self) -> bool:
        """Whether no request for it waits on a network."""
        return True

    @property
    def has_stamp(self) -> bool:
        """Whether `stamp` can be expected to give one."""
        return False

    def stamp(self, boxes: Sequence[Box]) -> str | None:
        """What changes whenever the values in `boxes` do, found without reading them.

        Stored fingerprints hash it. With None the source is known by its content.
        """
        return None

    def check_unchanged(self) -> None:  # noqa: B027
        """Raise `StoreError` if it is no longer what was opened."""

    @property
    def attachment(self) -> Any:
        """What is too large to travel with every task. It goes once to each worker."""
        return None

    def attached(self, inputs: Inputs) -> Any:
        return inputs.get(self.attachment_key, self.attachment)

    @property
    def attachment_key(self) -> str:
        return f"source-{self.token}"

    def keys(self, box: Box) -> Iterable[Any]:
        """The Dask keys that reading `box` needs."""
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

    @property
    def operands(self) -> tuple[Operand, ...]:
        """What it is computed from: see `Derived`."""
        return ()

    def with_operands(self, operands: Sequence[Operand]) -> Source:
        return self

    def below(self, box: Box) -> Iterable[tuple[Operand, Box]]:
        """The boxes of `operands` that reading `box` reads."""
        return ()

    @cached_property
    def shape(self) -> Shape:
        return lengths(self.grid)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def units(self) -> tuple[Units, ...]:
        """`grid`, in the form that follows an index."""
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
        """A task gets the fields, but for those that are marked as the client's."""
        return {
            f.name: None if f.metadata.get("client") else getattr(self, f.name)
            for f in fields(self)  # type: ignore[arg-type]
        }


ON_CLIENT = {"client": True}
"""The metadata of a field that does not travel with tasks."""
