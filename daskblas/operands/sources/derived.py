"""The base class of the sources that are computed from other operands, such as a concatenation."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np

from daskblas.core.grid import Grid, largest
from daskblas.core.layout import Footprint
from daskblas.operands.expression import Operand
from daskblas.operands.layouts import layout_of
from daskblas.operands.source import Namer, Source, digest
from daskblas.storage.lanes import for_each

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Derived(Source):
    """It reads its `operands` piece by piece, so that its memory does not grow with the box.

    A subclass gives `grid`, `label` and `read` like any source, and also `describe`, `below`, `footprints`
    and `piece_bytes`. It is read only into buffers of its own dtype.
    """

    operands: tuple[Operand, ...] = field()

    is_derived = True
    _SENT: ClassVar[tuple[str, ...]] = ("token", "grid", "dtype", "is_local", "order", "piece_bytes")
    """Cached properties that are sent with tasks, which would otherwise work them out again."""

    @abstractmethod
    def describe(self, name_of: Namer) -> list[Any]:
        """As JSON. Stored fingerprints hash this, so its form must not change (docs/formats.md)."""

    @cached_property
    def token(self) -> str:
        return digest(self.describe(lambda source: source.identity))[:32]

    @property
    def operand(self) -> Operand:
        """The first, which for most subclasses is the only one."""
        return self.operands[0]

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return self.operand.dtype

    @cached_property
    def is_local(self) -> bool:
        return all(leaf.source.is_local for x in self.operands for leaf in x.leaves)

    @cached_property
    def fetched_size(self) -> int:
        return max((x.main.source.fetched_size for x in self.operands if x.main), default=0)

    @cached_property
    def weight(self) -> float:
        return sum(x.main.source.weight for x in self.operands if x.main)

    def each(self, action: Callable[[T], object], pieces: Iterable[T], lanes: int) -> None:
        """Call `action` on every piece: several at a time if that hides the wait for a network."""
        for_each(action, pieces, 1 if self.is_local else lanes)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._SENT}


def by_pieces(operand: Operand, pieces: Grid | None = None) -> Sequence[Footprint]:
    """The footprints of an operand that is read piece by piece."""
    return [f.cut(pieces or operand.pieces) for f in operand.footprints]


def reading_bytes(operand: Operand, buffers: int, pieces: Grid | None = None) -> int:
    """The memory for reading a piece, with this many buffers of its size."""
    size = math.prod(largest(pieces or operand.pieces))
    beside = layout_of(operand, "", operand.dtype).reading_bytes(size, 1)
    return math.ceil(buffers * size * operand.dtype.itemsize + beside)
