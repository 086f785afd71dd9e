"""Turning `accelerate` on and off.

Each of Dask's functions keeps its identity and gets another body. So names that were imported from Dask
earlier follow the switch too, and those imported meanwhile go back to Dask afterwards.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas.dropin.conventions import BY_NUMPY_FUNCTION
from daskblas.errors import BudgetError, DtypeError
from daskblas.kernels.cuda.backend import is_device_array

_PRODUCTS = "matmul", "dot", "tensordot", "vdot"
_FACTORISATIONS = (
    *("qr", "tsqr", "sfqr", "svd", "svd_compressed", "compression_matrix", "lstsq", "norm"),
    *("cholesky", "lu", "solve", "solve_triangular", "inv"),
)

_lock = threading.Lock()
_active: set[Acceleration] = set()
_changes = ExitStack()


class Acceleration:
    """What `accelerate` returns."""

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give Dask its functions back, unless another `accelerate` is still open."""
        with _lock:
            _active.discard(self)
            if not _active:
                _changes.close()


def accelerate() -> Acceleration:
    """Make `@`, `dask.array`'s products and `dask.array.linalg` use daskblas, in this whole process.

    That lasts until the end of a `with` block, or until `close()` is called on the result. `numpy.linalg` on
    dask arrays gets NumPy's conventions. Arrays that daskblas does not support are left to Dask.

    >>> with accelerate():
    ...     (da.ones((2, 3)) @ da.ones((3, 2))).name.split("-")[0]
    'matmul'
    """
    with _lock:
        if not _active:
            for name in _PRODUCTS:
                _changes.enter_context(
                    _rerouted(getattr(da, name), partial(_product, getattr(products, name)))
                )
            for name in _FACTORISATIONS:
                _changes.enter_context(
                    _rerouted(getattr(da.linalg, name), partial(_either, getattr(linalg, name)))
                )
            _changes.enter_context(_rerouted(da.Array.__array_function__, _numpy_function))
        _active.add(acceleration := Acceleration())
    return acceleration


def _body(*args: Any, _daskblas_route: Any, **kwargs: Any) -> Any:
    return _daskblas_route(*args, **kwargs)


@contextmanager
def _rerouted(function: Any, route: Callable[..., Any]) -> Iterator[None]:
    """While it lasts, function(...) is route(the function as it was, ...)."""
    code, keywords = function.__code__, function.__kwdefaults__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = keywords
    body = _body.__code__.replace(co_name=code.co_name, co_freevars=code.co_freevars)
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {**(keywords or {}), "_daskblas_route": partial(route, original)}
    function.__code__ = body
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = code, keywords
        del function.__signature__


def _is_supported(value: Any) -> bool:
    """Subclasses of NumPy's array, and other kinds of array, have rules of their own."""
    chunk = value._meta if isinstance(value, da.Array) else value
    if type(chunk) is np.ndarray or is_device_array(chunk):
        return chunk.dtype.kind in "biufc"
    return isinstance(chunk, np.generic) or not hasattr(chunk, "shape")


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if all(map(_is_supported, (*args, *kwargs.values()))):
        try:
            return ours(*args, **kwargs)
        except DtypeError:
            pass
    return theirs(*args, **kwargs)


def _product(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _either(ours, theirs, *args, **kwargs)
    except BudgetError as error:
        warnings.warn(f"daskblas leaves a product to Dask: {error}", da.PerformanceWarning, stacklevel=3)
        return theirs(*args, **kwargs)


def _numpy_function(
    theirs: Callable[..., Any], self: da.Array, func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    ours = BY_NUMPY_FUNCTION.get(func)
    if ours is not None and all(map(_is_supported, (*args, *kwargs.values()))):
        result = ours(*args, **kwargs)
        if result is not NotImplemented:
            return result
    return theirs(self, func, types, args, kwargs)
