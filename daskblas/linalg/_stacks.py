"""Stacks of matrices, for every routine that has the decorator `stacked`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import dask.array as da
import numpy as np

from daskblas.algorithms.stacks.kernels import KERNELS
from daskblas.algorithms.stacks.recipe import StackResult
from daskblas.algorithms.stacks.tasks import StackCall
from daskblas.cluster.machine import current_machine
from daskblas.core import grid as g
from daskblas.core.machine import Machine
from daskblas.engine.recipes import lazy_result
from daskblas.errors import BudgetError, ShapeError, UsageError
from daskblas.kernels.cpu.blas import flops_per_term
from daskblas.linalg._tall import working_dtype
from daskblas.operands.arguments import Argument, Chunks, argument

P = ParamSpec("P")
T = TypeVar("T")

_OWN_AXES = {"a": 2, "A": 2, "c": 2, "lu": 2, "b": 2, "piv": 1, "tol": 0, "atol": 0, "rtol": 0}
"""By parameter, how many axes it has in a call for one matrix. Those before them are the stack's."""
_PAIRS = {"c_and_lower": ("c", "lower"), "lu_and_piv": ("lu", "piv")}
_HINTS = {"precision"}  # small matrices gain nothing from these
_SHARE_OF_A_LARGE_MATRIX = 1 / 4  # of a task's memory, for the work on it
_MOST_FACTORED_AGAIN = 16  # rows; a larger matrix is factored once for a whole stack of right-hand sides


def stacked(function: Callable[P, T]) -> Callable[P, T]:
    """Lets a routine for one matrix take stacks, whose leading axes broadcast as in NumPy.

    Small matrices go to the routine's entry in `KERNELS`, many to a task. Otherwise it is called for each.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def for_any_stack(*args: P.args, **kwargs: P.kwargs) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = _unpaired(bound.arguments)
        if all(_ndim(given[name]) <= own for name, own in _OWN_AXES.items() if name in given):
            return function(*args, **kwargs)
        return _Stack(function, given).results()

    return for_any_stack


def _unpaired(arguments: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        is_pair = name in _PAIRS and isinstance(value, tuple | list) and len(value) == 2
        found |= dict(zip(_PAIRS[name], value, strict=True)) if is_pair else {name: value}
    return found


def _ndim(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + (_ndim(value[0]) if value else 0)
    return len(getattr(value, "shape", None) or ())


class _Stack:
    """One call, with `given` arguments by name, of which some have leading axes."""

    def __init__(self, function: Callable[..., Any], given: dict[str, Any]) -> None:
        self.function, self.given, self.machine = function, given, current_machine()
        self.parameters = inspect.signature(function).parameters
        names = [x for x in given if x in _OWN_AXES and (_OWN_AXES[x] or _ndim(given[x]))]
        names = [x for x in names if given[x] is not None]
        self.arrays = {name: argument(given[name], name, self.machine) for name in names}
        # As in NumPy, only a b with one axis is a vector.
        self.axes = {name: min(_OWN_AXES[name], x.array.ndim) for name, x in self.arrays.items()}
        shapes = {name: x.operand().shape for name, x in self.arrays.items()}
        self.leading = {name: shape[: len(shape) - self.axes[name]] for name, shape in shapes.items()}
        self.own = {name: shape[len(shape) - self.axes[name] :] for name, shape in shapes.items()}
        try:
            self.shape = np.broadcast_shapes(*self.leading.values())
        except ValueError:
            listed = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
            raise ShapeError(f"the leading axes of the stacks do not broadcast: {listed}") from None

    def results(self) -> Any:
        if self.given.get("subset_by_value") is not None:
            raise UsageError(
                "subset_by_value takes no stack: its matrices may have unequal numbers of values"
            )
        # A call for one made-up matrix checks the arguments, and shows the form of the results.
        model = self._call({name: self._made_up(name) for name in self.arrays})
        found = self._arrays(list(model) if isinstance(model, tuple) else [model])
        return getattr(model, "_make", tuple)(found) if isinstance(model, tuple) else found[0]

    def _call(self, arrays: Mapping[str, Any]) -> Any:
        given = self.given | dict(arrays)
        given |= {name: tuple(given[x] for x in both) for name, both in _PAIRS.items() if both[0] in given}
        return self.function(**{name: given[name] for name in self.parameters})

    def _made_up(self, name: str) -> Any:
        array, own = self.arrays[name].array, self.own[name]
        if not _OWN_AXES[name]:
            return 1.0 if isinstance(self.given[name], da.Array) else np.min(self.given[name], initial=1)
        return da.zeros(own, dtype=array.dtype, chunks=array.chunks[array.ndim - len(own) :])

    def _arrays(self, models: list[da.Array]) -> list[da.Array]:
        sizes = [math.prod(own) for name, own in self.own.items() if _OWN_AXES[name]]
        if 0 in self.shape or not any(x.size for x in models):
            return [da.from_array(np.empty(self.shape + x.shape, x.dtype), -1) for x in models]
        if not any(sizes):
            return [da.broadcast_to(x, self.shape + x.shape) for x in models]
        if self._solves_with_one_matrix() and len(models) == 1 and models[0].shape[0] > _MOST_FACTORED_AGAIN:
            return [self._side_by_side()]
        if all(sizes) and (call := self._for_kernel(models)) is not None:
            try:
                found = stack_results(call, self._chunks(), self.machine)
            except BudgetError:
                if call.work_bytes < _SHARE_OF_A_LARGE_MATRIX * self.machine.memory:
                    raise  # it is the chunks that are too large
            else:
                return [
                    y[..., 0] if y.ndim > x.ndim + len(self.shape) else y
                    for x, y in zip(models, found, strict=True)
                ]
        return self._one_by_one()

    def _solves_with_one_matrix(self) -> bool:
        is_solve = self.axes.get("b") == 2 and self.function.__name__ != "eigh"
        return is_solve and all(math.prod(x) == 1 for name, x in self.leading.items() if name != "b")

    def _side_by_side(self) -> da.Array:
        """The solution for one matrix, with the whole stack of right-hand sides as its columns."""
        b, (n, k) = self.arrays["b"].array, self.own["b"]
        x = self._call(self._at((0,) * len(self.shape)) | {"b": da.moveaxis(b, -2, 0).reshape(n, -1)})
        return da.moveaxis(x.reshape(n, *self.shape, k), 0, -2)

    def _at(self, index: g.Shape) -> dict[str, Any]:
        """The arrays of one call."""
        found = {}
        for name, leading in self.leading.items():
            own = tuple(i * (n > 1) for i, n in zip(index[len(index) - len(leading) :], leading, strict=True))
            found[name] = (
                self.arrays[name].array[own] if _OWN_AXES[name] else np.asarray(self.given[name])[own]
            )
        return found

    def _one_by_one(self) -> list[da.Array]:
        self.given |= {name: np.asarray(self.given[name]) for name in self.arrays if not _OWN_AXES[name]}
        each = [self._call(self._at(index)) for index in np.ndindex(self.shape)]
        by_result = zip(*(x if isinstance(x, tuple) else (x,) for x in each), strict=True)
        return [_joined(arrays, self.shape) for arrays in by_result]

    def _for_kernel(self, models: list[da.Array]) -> StackCall | None:
        """None if the routine has no kernel, or that lacks a parameter which the caller has used."""
        if (routine := self.function.__name__) not in KERNELS or next(iter(self.axes.values())) < 2:
            return None
        (kernel, cubes), others = KERNELS[routine], self.given.keys() - self.arrays.keys() - _HINTS
        known = inspect.signature(kernel).parameters
        if any(self.given[x] is not self.parameters[x].default for x in others if x not in known):
            return None
        dtype = working_dtype(*(x for name, x in self.arrays.items() if _OWN_AXES[name] == 2))
        arrays, results = dict(self.arrays), [(x.shape, x.dtype) for x in models]
        if self.axes.get("b") == 1:  # a column for the kernel, and so for its first result
            arrays["b"] = replace(arrays["b"], array=arrays["b"].array[:, None])
            results[0] = (*models[0].shape, 1), models[0].dtype
        operands = {}
        for name, x in arrays.items():
            ones = (1,) * (len(self.shape) - len(self.leading[name]))
            operands[name] = x.operand().broadcast_to(ones + x.array.shape)
        (m, n), k = next(iter(self.own.values())), operands["b"].shape[-1] if "b" in operands else 0
        return StackCall(
            routine,
            kernel,
            self.shape,
            operands,
            {name: dtype if _OWN_AXES[name] == 2 else x.dtype for name, x in operands.items()},
            {name: np.asarray(self.given[name]).tolist() for name in others if name in known and name != "b"},
            tuple(results),
            round(flops_per_term(dtype) * m * n * (cubes * min(m, n) + k)),
        )

    def _chunks(self) -> Chunks:
        """Each leading axis is cut as in the largest array that has it."""
        arrays: list[Argument] = sorted(self.arrays.values(), key=lambda x: -x.array.size)
        each = [x.chunks[: len(self.leading[x.name])][::-1] for x in arrays]
        axes = enumerate(self.shape[::-1])
        return tuple(next(x[i] for x in each if i < len(x) and sum(x[i]) == n) for i, n in axes)[::-1]


def stack_results(call: StackCall, chunks: Chunks, machine: Machine) -> list[da.Array]:
    """The lazy results, with these `chunks` on the leading axes, or smaller ones if a task needs that."""
    nbytes = max(math.prod(shape) * dtype.itemsize for shape, dtype in call.results)
    if (
        smaller := g.halve(largest := tuple(map(max, chunks)), machine.memory // 8 // max(1, nbytes))
    ) != largest:
        chunks = tuple(tuple(map(len, g.spans(edges))) for edges in g.regular_grid(call.stack, smaller))
    return [
        lazy_result(StackResult(call, i), f"{call.routine}-stack", (*chunks, *((n,) for n in shape)), machine)
        for i, (shape, _) in enumerate(call.results)
    ]


def _joined(arrays: Sequence[da.Array], shape: g.Shape) -> da.Array:
    """The stack of this shape whose matrices are `arrays`, in C order."""
    if not shape:
        return arrays[0]
    step = len(arrays) // shape[0]
    return da.stack([_joined(arrays[i : i + step], shape[1:]) for i in range(0, len(arrays), step)])
