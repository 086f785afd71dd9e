"""Turning `accelerate` on and off.

Dask's functions are not replaced: their code objects are swapped in place. So the switch also reaches names
that were imported from Dask earlier, and names imported while it is on go back to Dask afterwards.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import dask.array as da
import numpy as np

from daskblas import linalg, products
from daskblas._compat.dropin import empty_chunk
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


class Acceleration(AbstractContextManager["Acceleration"]):
    """What `accelerate` returns."""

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

    The functions of `numpy.linalg` on dask arrays use it too, with NumPy's arguments and defaults. Arrays
    that daskblas does not support, such as those with sparse or masked chunks, are left to Dask.

    Returns
    -------
    Acceleration
        A context manager. Dask gets its functions back at the end of the `with` block, or when you call
        `close()` on it, unless another one is still open. Results that were built meanwhile stay valid.

    Warns
    -----
    dask.array.PerformanceWarning
        When a product is left to Dask because its chunks do not fit `daskblas.memory`.

    Examples
    --------
    >>> import dask.array as da
    >>> import numpy as np
    >>> import daskblas
    >>> a = da.from_array(np.array([[4.0, 2.0], [2.0, 5.0]]), chunks=(1, 2))
    >>> with daskblas.accelerate():
    ...     lower = np.linalg.cholesky(a)
    ...     product = lower @ lower.T
    >>> product.compute()
    array([[4., 2.],
           [2., 5.]])
    """
    with _lock:
        if not _active:
            for theirs, route in _routes():
                _changes.enter_context(_rerouted(theirs, route))
        _active.add(acceleration := Acceleration())
    return acceleration


def _routes() -> Iterator[tuple[Any, Callable[..., Any]]]:
    """Dask's functions, each with what is called in its place."""
    for name in _PRODUCTS:
        yield getattr(da, name), partial(_product, getattr(products, name))
    for name in _FACTORISATIONS:
        if hasattr(da.linalg, name):  # Dask does not document them all, and what it drops needs no route
            yield getattr(da.linalg, name), partial(_either, getattr(linalg, name))
    yield da.Array.__array_function__, _numpy_function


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
    chunk = empty_chunk(value) if isinstance(value, da.Array) else value
    if type(chunk) is np.ndarray or is_device_array(chunk):
        return chunk.dtype.kind in "biufc"
    return isinstance(chunk, np.generic) or not hasattr(value, "shape")


def _either(ours: Callable[..., Any], theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if all(map(_is_supported, (*args, *kwargs.values()))):
        with suppress(DtypeError):
            return ours(*args, **kwargs)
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
