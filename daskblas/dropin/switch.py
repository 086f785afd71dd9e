"""Turning `accelerate` on and off.

Dask's functions are not replaced: their code objects are swapped in place. So the switch also reaches names
that were imported from Dask earlier, and names imported while it is on go back to Dask afterwards.
"""

from __future__ import annotations

import inspect
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import dask.array as da
import numpy as np
import opt_einsum

from daskblas._compat.dropin import empty_chunk
from daskblas.dropin.calls import Call, Summary, caller, signature
from daskblas.dropin.contractions import contract
from daskblas.dropin.nesting import handled_by, handler
from daskblas.dropin.operands import arrays_in
from daskblas.dropin.routes import Route, dask_routes, numpy_route
from daskblas.errors import DaskblasError, DtypeError, LinAlgError, ShapeError, UsageError

_lock = threading.Lock()
_active: set[Acceleration] = set()
_changes = ExitStack()
_warned: dict[Any, Any] = {}


class Acceleration(AbstractContextManager["Acceleration"]):
    """What `accelerate` returns."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._calls = strict, Counter[Call]()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give Dask its functions back, unless another `accelerate` is still open."""
        with _lock:
            _active.discard(self)
            if not _active:
                _changes.close()

    def summary(self) -> Summary:
        """The calls that were taken and left while this was open, with the callers' lines and the reasons."""
        with _lock:
            return Summary(dict(self._calls))


def accelerate(*, strict: bool = False) -> Acceleration:
    """Make `@`, `dask.array`'s products and `dask.array.linalg` use daskblas, in this whole process.

    The functions of `numpy.linalg` on dask arrays use it too, with NumPy's arguments and defaults. Results
    have the chunks that Dask's would have. A call that daskblas cannot take, such as one on sparse or masked
    chunks, is left to Dask. If Dask refuses it too, the error is daskblas's, with Dask's as a note.

    Parameters
    ----------
    strict : bool, default False
        Raise where a call would be left to Dask, for as long as this is open.

    Returns
    -------
    Acceleration
        A context manager. Dask gets its functions back at the end of the `with` block, or when you call
        `close()` on it, unless another one is still open. Results that were built meanwhile stay valid.

        Its `summary()` lists the calls that were taken and left, with the caller's line and the reason, as
        text or as a table in a notebook. That has the counts `taken` and `left`, and the mapping `calls`.

    Raises
    ------
    DtypeError, ShapeError, BudgetError, UsageError
        With `strict`, from the call that would be left. The message gives the reason.

    Warns
    -----
    dask.array.PerformanceWarning
        When a call is left to Dask for a reason that you can mend: its chunks do not fit `daskblas.memory`,
        say, or the workers lack daskblas.

    Examples
    --------
    >>> import dask.array as da
    >>> import numpy as np
    >>> import daskblas
    >>> a = da.from_array(np.array([[4.0, 2.0], [2.0, 5.0]]), chunks=(1, 2))
    >>> with daskblas.accelerate() as acceleration:
    ...     lower = np.linalg.cholesky(a)
    ...     product = lower @ lower.T
    >>> product.compute()
    array([[4., 2.],
           [2., 5.]])
    >>> acceleration.summary()
    Calls: 2 taken by daskblas, 0 left to Dask
      taken  np.linalg.cholesky(float64[2, 2]) at ...
      taken  da.matmul(float64[2, 2], float64[2, 2]) at ...
    """
    with _lock:
        if not _active:
            for theirs, route in dask_routes():
                _changes.enter_context(_rerouted(theirs, partial(_either, route)))
            _changes.enter_context(_rerouted(da.Array.__array_function__, _numpy_function))
            _changes.enter_context(_rerouted(opt_einsum.contract, contract))
        _active.add(acceleration := Acceleration(bool(strict)))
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


def _numpy_function(
    theirs: Callable[..., Any], self: da.Array, func: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    def by_dask(*args: Any, **kwargs: Any) -> Any:
        return theirs(self, func, types, args, kwargs)

    if (route := numpy_route(func)) is None:
        return theirs(self, func, types, args, kwargs)
    is_plain_cholesky = func is np.linalg.cholesky and all(_has_plain_chunks(x) for x in args)
    return _either(route, _numpys_cholesky if is_plain_cholesky else by_dask, *args, **kwargs)


def _has_plain_chunks(x: Any) -> bool:
    return isinstance(x, da.Array) and type(empty_chunk(x)) is np.ndarray


def _numpys_cholesky(a: da.Array, /, *, upper: bool = False) -> da.Array:
    """Dask's own would be upper, and the triangle must not depend on whether the call fits the budget."""
    return da.linalg.cholesky(a, lower=not upper)


def _either(route: Route, theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """daskblas's result if it has one, or else Dask's."""
    if (outer := handler.get()) == "dask" or not route.applies(*args, **kwargs):
        return theirs(*args, **kwargs)
    try:
        with handled_by("daskblas"):
            result = route.take(args, kwargs)
    except (LinAlgError, Warning):  # the values have been looked at, or the user has asked for this error
        raise
    except Exception as error:
        if outer and not isinstance(error, DtypeError):
            raise
        refusal = error
    else:
        if not outer:
            _record(route, args, kwargs, None)
        return result
    with handled_by("dask"):
        return theirs(*args, **kwargs) if outer else _leave(route, refusal, theirs, args, kwargs)


def _leave(route: Route, refusal: Exception, theirs: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if isinstance(refusal, ShapeError) and route.would_load_in_vain((*args, *kwargs.values())):
        raise refusal
    is_ours = isinstance(refusal, DaskblasError)
    reason = str(refusal) if is_ours else f"{type(refusal).__name__}: {refusal}"
    if _record(route, args, kwargs, reason):
        error = refusal if isinstance(refusal, DaskblasError) else UsageError()
        error.args = (f"{route.name} would be left to Dask, which strict=True forbids: {reason}",)
        raise error from (None if is_ours else refusal)
    is_foreign = isinstance(refusal, DtypeError) or route.ours is None
    try:
        result = theirs(*args, **kwargs)
    except Exception as error:
        if is_foreign or not is_ours or isinstance(error, Warning):
            raise
        refusal.add_note(f"Dask refuses it too: {type(error).__name__}: {error}")
        raise refusal from None
    if not (is_foreign or isinstance(refusal, ShapeError | TypeError)):
        filename, lineno, _ = caller()
        message = f"daskblas leaves {route.name} to Dask: {reason}"
        warnings.warn_explicit(message, da.PerformanceWarning, filename, lineno, registry=_warned)
    return result


def _record(route: Route, args: Any, kwargs: Any, reason: str | None) -> bool:
    """Note the call in every open `Acceleration`, and return whether one of them is strict."""
    call = Call(signature(route.name, arrays_in((*args, *kwargs.values()))), caller(), reason)
    with _lock:
        for acceleration in _active:
            acceleration._calls[call] += 1
        return any(acceleration._strict for acceleration in _active)
