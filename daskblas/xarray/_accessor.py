"""The accessor: each method names the dimensions, makes one call down, and labels the results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from numbers import Number
from types import EllipsisType
from typing import Any

import numpy as np
import xarray as xr

from daskblas import linalg, products, stencils
from daskblas.errors import ShapeError
from daskblas.storage.record import ATTRIBUTE
from daskblas.xarray import _pca
from daskblas.xarray._alignment import aligned
from daskblas.xarray._dimensions import (
    Axis,
    Dims,
    by_axis,
    dataset_of,
    dims_in,
    joined,
    labelled,
    matrix_of,
    values_of,
)


@xr.register_dataarray_accessor("daskblas")
class Accessor:
    """The routines of ``array.daskblas``, for a DataArray. Their results are lazy.

    Operands are matched by the names of their dimensions. Where two have the same labels in another order,
    the later one is reordered. Any other difference in labels raises `ShapeError`.

    Examples
    --------
    >>> import xarray as xr
    >>> import daskblas.xarray
    >>> a = xr.DataArray([1.0, 2.0], {"city": ["Oslo", "Rome"]})
    >>> b = xr.DataArray([10.0, 1.0], {"city": ["Rome", "Oslo"]})
    >>> float(a.daskblas.dot(b))
    21.0
    """

    def __init__(self, array: xr.DataArray) -> None:
        self._array = array

    def dot(self, *others: xr.DataArray, dim: Dims | EllipsisType | None = None) -> xr.DataArray:
        """The product of this array and `others`, summed over `dim`, as by `xarray.dot`.

        Parameters
        ----------
        *others : xarray.DataArray
            The other factors.
        dim : str, sequence of str or ``...``, optional
            The dimensions to sum over; with ``...``, all. By default, those that two or more factors have.

        Returns
        -------
        xarray.DataArray
            With the remaining dimensions, in the order in which they first appear, and their coordinates.
            Integers are summed in 64 bits, as Dask sums them.

        Raises
        ------
        ShapeError
            If no factor has a dimension of `dim`, or labels differ. `xarray.dot` would drop those labels.
        DtypeError, BudgetError
            As in `daskblas.einsum`.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> x = xr.DataArray(np.ones((5, 2)), dims=("time", "site"))
        >>> x.daskblas.dot(x.rename(site="other")).values
        array([[5., 5.],
               [5., 5.]])
        """
        factors = {f"factor {i}": x for i, x in enumerate((self._array, *others), 1)}
        arrays = aligned(factors)
        counts = Counter(name for x in arrays for name in x.dims)
        dims = list(counts)
        if dim is None:
            summed = [name for name in dims if counts[name] > 1]
        else:
            summed = dims if dim is ... else dims_in(dim, dims, "the product")
        kept = [name for name in dims if name not in summed]
        operands: list[Any] = []
        for name, x in zip(factors, arrays, strict=True):
            operands += [values_of(x, x.dims, name), list(map(dims.index, x.dims))]
        wide = None
        if summed and {x.dtype.kind for x in arrays} - {"b"} in ({"i"}, {"u"}, {"i", "u"}):
            wide = np.zeros(0, np.result_type(*(x.dtype for x in arrays))).sum().dtype
        values = products.einsum(*operands, list(map(dims.index, kept)), dtype=wide)
        coords = joined(Axis.of(x, [name for name in x.dims if name in kept]).coords for x in arrays)
        return xr.DataArray(xr.Variable(kept, values), coords)

    def svd(
        self, dim: Dims, k: int | None = None, *, new_dim: Hashable = "mode", seed: Any = 0
    ) -> xr.Dataset:
        """The thin SVD of the matrix whose rows run over `dim`, and whose columns over the rest.

        Parameters
        ----------
        dim : str or sequence of str
            The dimensions of the rows.
        k : int, optional
            Approximate only the `k` leading modes, by `daskblas.linalg.svd_compressed`.
        new_dim : str, default "mode"
            The name of the dimension that numbers the singular values, from 0.
        seed : int, default 0
            The seed of the randomized method, for `k`.

        Returns
        -------
        xarray.Dataset
            ``u`` (`dim`, `new_dim`), ``s`` (`new_dim`) and ``vh`` (`new_dim`, the other dimensions).

        Raises
        ------
        ShapeError
            If the array lacks a dimension of `dim`.
        UsageError
            If the array has a dimension or coordinate with the name of `new_dim` or of a result.
        DtypeError, BudgetError, LinAlgError
            As in `daskblas.linalg.svd`. NaN is an error, so stack the cells and drop the masked ones first.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> field = xr.DataArray(np.ones((4, 3, 3)), dims=("time", "lat", "lon"))
        >>> eofs = field.daskblas.svd("time")
        >>> eofs.vh.dims, round(float(eofs.s[0]), 6)
        (('mode', 'lat', 'lon'), 6.0)
        """
        a, rows, columns = matrix_of(self._array, dim, any_order=(k is None, k is None))
        u, s, vh = linalg.svd(a) if k is None else linalg.svd_compressed(a, k, seed=seed)
        modes = Axis.new(new_dim, len(s), self._array)
        return dataset_of(u=labelled(u, rows, modes), s=labelled(s, modes), vh=labelled(vh, modes, columns))

    def qr(self, dim: Dims, *, new_dim: Hashable = "mode") -> xr.Dataset:
        """The reduced QR of the matrix whose rows run over `dim`, and whose columns over the rest.

        Parameters
        ----------
        dim : str or sequence of str
            The dimensions of the rows.
        new_dim : str, default "mode"
            The name of the dimension that numbers the columns of Q, from 0.

        Returns
        -------
        xarray.Dataset
            ``q`` (`dim`, `new_dim`) and ``r`` (`new_dim`, the other dimensions).

        Raises
        ------
        ShapeError, UsageError
            As in `svd`.
        DtypeError, BudgetError, LinAlgError
            As in `daskblas.linalg.qr`.

        Examples
        --------
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> a = xr.DataArray([[3.0, 4.0]], dims=("term", "time"))
        >>> factors = a.daskblas.qr("time")
        >>> factors.q.dims, factors.r.values.round(6)
        (('time', 'mode'), array([[5.]]))
        """
        a, rows, columns = matrix_of(self._array, dim, any_order=(True, False))
        q, r = linalg.qr(a)
        modes = Axis.new(new_dim, len(r), self._array)
        return dataset_of(q=labelled(q, rows, modes), r=labelled(r, modes, columns))

    def lstsq(
        self,
        b: xr.DataArray,
        dim: Dims | None = None,
        *,
        rcond: float | None = None,
        new_dim: Hashable = "mode",
    ) -> xr.Dataset:
        """Fit `b` by least squares, with this array as the design matrix.

        Parameters
        ----------
        b : xarray.DataArray
            The observations. There is one fit for each point of its other dimensions.
        dim : str or sequence of str, optional
            The dimensions of the observations, which are those that the two arrays share.
        rcond : float, optional
            As in `daskblas.linalg.lstsq`.
        new_dim : str, default "mode"
            The name of the dimension that numbers the singular values, from 0.

        Returns
        -------
        xarray.Dataset
            ``solution`` (the other dimensions of this array, then those of `b`), ``residuals`` (the other
            dimensions of `b`), ``rank`` and the singular values ``s`` (`new_dim`).

        Raises
        ------
        ShapeError
            If the arrays share no dimension, or one that is not in `dim`, or their labels differ.
        UsageError
            As in `svd`.
        DtypeError, BudgetError, LinAlgError
            As in `daskblas.linalg.lstsq`.

        Examples
        --------
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> terms = {"term": ["level", "slope"]}
        >>> a = xr.DataArray([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]], terms, ("time", "term"))
        >>> fit = a.daskblas.lstsq(xr.DataArray([1.0, 3.0, 5.0], dims="time"))
        >>> round(float(fit.solution.sel(term="slope")), 6)
        2.0
        """
        a, b = aligned({"the array": self._array, "b": b})
        shared = [x for x in a.dims if x in b.dims]
        dims = shared if dim is None else dims_in(dims_in(dim, a.dims), b.dims, "b")
        if not shared:
            raise ShapeError(f"the array and b share no dimension: they have {a.dims} and {b.dims}")
        if others := [x for x in shared if x not in dims]:
            raise ShapeError(f"the array and b also share {others[0]!r}: add it to dim, or rename it in one")
        (design, _, terms), (observed, _, fits) = matrix_of(a, dims), matrix_of(b, dims, "b")
        x, residuals, rank, s = linalg.lstsq(design, observed, rcond=rcond)
        return dataset_of(
            solution=labelled(x, terms, fits),
            residuals=labelled(residuals, fits),
            rank=labelled(rank),
            s=labelled(s, Axis.new(new_dim, len(s), a, b)),
        )

    def pca(
        self,
        dim: Dims,
        k: int,
        *,
        weights: xr.DataArray | None = None,
        new_dim: Hashable = "mode",
        **options: Any,
    ) -> xr.Dataset:
        """The `k` leading principal components, or EOFs, with the samples along `dim`.

        Every point of the other dimensions is a feature. Those that are all NaN, such as land, stay NaN.

        Parameters
        ----------
        dim : str or sequence of str
            The dimensions of the samples.
        k : int
            How many components.
        weights : xarray.DataArray, optional
            What to multiply the features by, along some or all of their dimensions.
        new_dim : str, default "mode"
            The name of the dimension that numbers the components, from 0.
        **options
            ``center``, ``scale``, ``tol``, ``maxiter`` and ``method``, of `daskblas.linalg.pca`.

        Returns
        -------
        xarray.Dataset
            The attributes of `daskblas.linalg.PcaResult`, such as ``components`` (`new_dim`, the other
            dimensions) and ``scores`` (`dim`, `new_dim`). Compute or write it whole, to fit only once.

        Raises
        ------
        ShapeError, UsageError
            As in `svd`, or if `weights` has other dimensions or labels than the features.
        DtypeError, BudgetError, LinAlgError
            As in `daskblas.linalg.pca`. It counts rows and columns with the last dimension running fastest.

        Examples
        --------
        >>> import numpy as np
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> values = np.arange(3.0)[:, None, None] * [[3, np.nan], [0, 4]]
        >>> field = xr.DataArray(values, dims=("time", "y", "x"))
        >>> field.daskblas.pca("time", 1).components[0].values.round(6) + 0
        array([[0.6, nan],
               [0. , 0.8]])
        """
        return _pca.pca(self._array, dim, k, weights, new_dim, **options)

    def jacobi(
        self,
        steps: int,
        *,
        source: xr.DataArray | float | None = None,
        spacing: float | Mapping[Hashable, float] = 1.0,
        boundary: str | Mapping[Hashable, str] = "fixed",
        omega: float = 1.0,
        fixed: xr.DataArray | None = None,
    ) -> xr.DataArray:
        """Take Jacobi steps on a grid of one to three dimensions, as `daskblas.jacobi` does.

        Parameters
        ----------
        steps : int
            The number of steps, 0 or more.
        source : float or xarray.DataArray, optional
            f, to relax −∇²u = f. An array has some or all of the grid's dimensions, in any order.
        spacing : float or mapping, default 1.0
            The distance between cells: one number, or one for every dimension by its name. It is not taken
            from the coordinates.
        boundary : str or mapping, default "fixed"
            "fixed", "periodic" or "reflect": one kind, or such as ``{"lon": "periodic"}``, where the other
            dimensions are fixed.
        omega : float, default 1.0
            The damping.
        fixed : xarray.DataArray of bool, optional
            The cells that keep their value, with dimensions as for `source`.

        Returns
        -------
        xarray.DataArray
            The grid after the steps, with its name, dimensions, coordinates and attributes.

        Raises
        ------
        ShapeError
            If an argument has or names a dimension that the grid lacks, or its labels differ.
        DtypeError, UsageError, BudgetError
            As in `daskblas.jacobi`.

        Examples
        --------
        >>> import xarray as xr
        >>> import daskblas.xarray
        >>> u = xr.DataArray([0.0, 0.0, 4.0, 0.0], dims="lon")
        >>> u.daskblas.jacobi(1, boundary={"lon": "periodic"}).values
        array([0., 2., 0., 2.])
        """
        u = self._array
        options: dict[str, Any] = {"source": source, "fixed": fixed, "spacing": spacing, "boundary": boundary}
        fields = {x: options[x] for x in ("source", "fixed") if not isinstance(options[x], Number | None)}
        for name, field in zip(fields, aligned({"the grid": u, **fields})[1:], strict=True):
            dims_in(field.dims, u.dims, f"{name} has {field.dims}, but the grid")
            options[name] = values_of(field, u.dims, name)
        if isinstance(boundary, Mapping):
            options["boundary"] = dict.fromkeys(u.dims, "fixed") | dict(boundary)
        for name in ("spacing", "boundary"):
            options[name] = by_axis(options[name], u.dims, name)
        values = stencils.jacobi(values_of(u, u.dims, "the grid"), steps, omega=omega, **options)
        attributes = {key: value for key, value in u.attrs.items() if key != ATTRIBUTE}
        return xr.DataArray(xr.Variable(u.dims, values, attributes), u.coords, name=u.name)
