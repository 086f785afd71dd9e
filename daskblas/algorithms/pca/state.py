"""What a fit knows between passes, and how a rerun finds it again."""

from __future__ import annotations

import io
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from daskblas.algorithms.pca.moments import Standard
from daskblas.errors import StoreError
from daskblas.kernels.householder import Matrix
from daskblas.storage.partials import discard_partials, load_partial, partials_in, save_partial
from daskblas.storage.scratch import Scratch


def _none() -> Matrix:
    return np.empty(0)


@dataclass(frozen=True, repr=False)
class State:
    next_round: int = 0
    passes: int = 0
    is_done: bool = False
    accuracy: float = np.inf
    totals: Matrix = field(default_factory=_none)
    """`Moments.totals` of all features."""
    values: Matrix = field(default_factory=_none)
    """The leading eigenvalues of MᴴM, descending."""
    vectors: Matrix = field(default_factory=_none)

    # A `Standard`, unless the plan is transposed: then each band has its own.
    centre: Matrix = field(default_factory=_none)
    factor: Matrix = field(default_factory=_none)
    variance: Matrix = field(default_factory=_none)
    missing: Matrix = field(default_factory=_none)

    # Block Krylov: what to multiply next, or nothing if that would not help; a basis, and its product.
    block: Matrix = field(default_factory=_none)
    basis: Matrix = field(default_factory=_none)
    image: Matrix = field(default_factory=_none)

    @property
    def standard(self) -> Standard:
        return Standard(self.centre, self.factor, self.variance, self.missing)

    @property
    def nbytes(self) -> int:
        return sum(getattr(x, "nbytes", 0) for x in vars(self).values())

    def __sizeof__(self) -> int:
        return self.nbytes

    def packed(self) -> Matrix:
        file = io.BytesIO()
        for x in fields(self):
            np.save(file, getattr(self, x.name), allow_pickle=False)
        return np.frombuffer(file.getbuffer(), np.uint8)

    @classmethod
    def unpacked(cls, packed: Matrix) -> State:
        file = io.BytesIO(packed.data)
        arrays: list[Any] = [np.load(file, allow_pickle=False) for _ in fields(cls)]
        return cls(*(x if x.ndim else x.item() for x in arrays))


@dataclass(frozen=True)
class Checkpoints:
    """The latest state of a run, as a partial result. A finished one serves any plan for the problem."""

    scratch: Scratch
    problem: str
    plan: str
    rounds: int

    def _name(self, next_round: int, is_done: bool = False) -> str:
        return f"pca-{self.problem}-" + ("done" if is_done else f"{self.plan}-{next_round}")

    def latest(self, rests_on: str) -> State:
        """It is looked up by a task, so that the loss of a worker costs no more than that of the client."""
        kept = partials_in(self.scratch)
        for name in [self._name(0, True), *map(self._name, range(self.rounds, 0, -1))]:
            with suppress(StoreError):
                if name in kept:
                    return State.unpacked(load_partial(self.scratch, name, rests_on))
        return State()

    def save(self, state: State, before: State, rests_on: str) -> None:
        with suppress(StoreError):  # only a rerun needs it, and this worker may not see the scratch
            save_partial(self.scratch, self._name(state.next_round, state.is_done), state.packed(), rests_on)
            discard_partials(self.scratch, [self._name(before.next_round)])
