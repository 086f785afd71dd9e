"""Opening zarr arrays, writing results, and saying what that will cost."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import dask.array as da

from daskblas.algorithms.gemm.sharing import shared
from daskblas.cluster.budgets import with_budget_advice
from daskblas.cluster.machine import active_client
from daskblas.core.summary import Plan, Report
from daskblas.engine.write_run import WriteRun, plan_of
from daskblas.errors import UsageError
from daskblas.operands.arguments import stored_as_dask
from daskblas.operands.opened import warn, warn_if_packed
from daskblas.storage.locate import locate
from daskblas.storage.reader import StoredArray
from daskblas.storage.stores import for_writing

StorageOptions = Mapping[str, Any] | None


def from_zarr(
    url: Any,
    component: str | None = None,
    storage_options: StorageOptions = None,
    *,
    missing_chunks: Literal["fill", "raise"] = "fill",
) -> da.Array:
    """Open a zarr array, of version 2 or 3, as a dask array.

    Only the metadata is read now.

    Parameters
    ----------
    url : str, path or zarr store
        Where the array or its group lies. A path is literal text, never a pattern.
    component : str, optional
        The name of the array inside a group.
    storage_options : mapping, optional
        Options for fsspec, such as the endpoint and credentials for S3. They travel to the workers.
    missing_chunks : {"fill", "raise"}, default "fill"
        Whether a chunk that is not stored reads as the fill value, or raises `NotFoundError` when it is
        read. In a result of `to_zarr` it always raises.

    Returns
    -------
    dask.array.Array
        With the stored shape, dtype and chunks.

    Raises
    ------
    NotFoundError
        If there is no such array or bucket.
    AccessError
        If the store refuses the credentials.
    UnfinishedError
        If the array is the result of a run that has not finished.
    StoreError
        If the location holds a group, or metadata that cannot be used.
    UsageError
        If `url`, `component` or `missing_chunks` is not valid.

    Warns
    -----
    PackedDataWarning
        If the array has an attribute such as ``scale_factor``, since its values are read raw.

    Examples
    --------
    >>> import numpy as np
    >>> import zarr
    >>> import daskblas
    >>> _ = zarr.create_array("ones.zarr", data=np.ones((4, 6)), chunks=(2, 3))
    >>> x = daskblas.from_zarr("ones.zarr")
    >>> x.chunks
    ((2, 2), (3, 3))
    >>> float(x.sum().compute())
    24.0
    """
    if missing_chunks not in ("fill", "raise"):
        raise UsageError(f"missing_chunks must be 'fill' or 'raise', not {missing_chunks!r}")
    array = StoredArray.open(locate(url, component, storage_options), missing_chunks == "raise")
    warn_if_packed(array.folder, array.packing)
    return stored_as_dask(array)


def to_zarr(
    x: Any,
    url: Any,
    component: str | None = None,
    storage_options: StorageOptions = None,
    *,
    overwrite: bool = False,
    resume: bool = True,
    **create_array_options: Any,
) -> Report:
    """Compute an array into a zarr array, or a Dataset into a group, now, and report what that cost.

    If the output holds an unfinished run of the same computation on unchanged inputs, only what is
    missing is computed; if it holds the finished run, nothing is. Every check comes before the first
    change to the output.

    Parameters
    ----------
    x : array_like or xarray.Dataset
        A result of daskblas, or any dask, NumPy or zarr array, of any shape. A DataArray keeps its dimension
        names and attributes, but not its coordinates. A Dataset becomes a consolidated group, which
        `xarray.open_zarr` gives back whole; each variable is stored as its ``encoding`` says.
    url : str, path or zarr store
        Where to write. On a cluster, the client and all workers must see it.
    component : str, optional
        The name of the output inside a group at `url`. Groups that are missing are made, and consolidated
        ones are kept up to date.
    storage_options : mapping, optional
        Options for fsspec, such as the endpoint and credentials for S3. They travel to the workers.
    overwrite : bool, default False
        Replace whatever zarr array is there, and compute everything anew. A Dataset replaces the arrays with
        its variables' names, and those of a Dataset that `to_zarr` wrote there before.
    resume : bool, default True
        Go on from an earlier run of the same computation. If False, any array there is refused, and no
        input is read just so that a rerun can recognise it.
    **create_array_options
        Options for `zarr.create_array`, such as `chunks`, `shards`, `compressors` and `zarr_format`. By
        default the output has no compression, NaN as its fill value where the dtype has one, and the
        chunks of `x`, made smaller if one would take more than a quarter of a task's memory. For a Dataset,
        `chunks` and `shards` map the names of dimensions to lengths, and `attributes` are the group's.

    Returns
    -------
    Report
        The tasks, flops, bytes, requests and seconds that the run took.

    Raises
    ------
    OutputExistsError
        If another result is there and `overwrite` is False. Whatever `overwrite` is, if something is there
        that it does not replace, or another run is writing there.
    OverlapError
        If the output is, or overlaps, an input.
    BudgetError
        If a task would need more memory than it may use.
    StoreError
        If a store fails, or an input changes during the run.
    UsageError
        If the location or `create_array_options` cannot be used, or xarray cannot encode the Dataset.
    DtypeError
        If zarr cannot store the dtype of `x`, or the Dataset has a multi-index.

    See Also
    --------
    to_zarr_many : Write several results in one run.
    explain : Say what this will cost.

    Examples
    --------
    >>> import dask.array as da
    >>> import daskblas
    >>> x = da.ones((100, 3), chunks=(25, 3))
    >>> report = daskblas.to_zarr(daskblas.gram(x), "gram.zarr")
    >>> daskblas.from_zarr("gram.zarr")[0].compute()
    array([100., 100., 100.])

    The same call again finds the finished result:

    >>> daskblas.to_zarr(daskblas.gram(x), "gram.zarr").tasks
    0
    """
    with for_writing(url, active_client() is not None) as place:
        requests = [(x, place, component)]
        return WriteRun(
            requests, storage_options, overwrite, resume, create_array_options, shared
        ).to_the_end()


def to_zarr_many(
    results: Mapping[Any, Any],
    storage_options: StorageOptions = None,
    *,
    overwrite: bool = False,
    resume: bool = True,
    **create_array_options: Any,
) -> Report:
    """Compute several arrays into zarr arrays in one run, so that what they share is computed once.

    Parameters
    ----------
    results : mapping
        ``{url: array, ...}``, with each as for `to_zarr`.
    storage_options : mapping, optional
        Options for fsspec, for all outputs.
    overwrite : bool, default False
        Replace whatever zarr arrays are there, and compute everything anew.
    resume : bool, default True
        Go on from an earlier run of the same computation.
    **create_array_options
        Options for `zarr.create_array`, for all outputs.

    Returns
    -------
    Report
        What the whole run took.

    Raises
    ------
    UsageError
        If `results` is not a mapping.
    OverlapError
        If an output overlaps another, or an input.
    OutputExistsError, BudgetError, StoreError, DtypeError
        As for `to_zarr`.

    Examples
    --------
    >>> import numpy as np
    >>> import daskblas
    >>> q, r = daskblas.linalg.qr(np.random.default_rng(0).random((100, 3)))
    >>> report = daskblas.to_zarr_many({"q.zarr": q, "r.zarr": r})
    >>> daskblas.from_zarr("q.zarr").shape, daskblas.from_zarr("r.zarr").shape
    ((100, 3), (3, 3))
    """
    if not isinstance(results, Mapping):
        raise UsageError(f"results must map each location to its array, but is a {type(results).__name__}")
    requests = [(x, url, None) for url, x in results.items()]
    return WriteRun(requests, storage_options, overwrite, resume, create_array_options, shared).to_the_end()


@with_budget_advice
def explain(*arrays: Any, **create_array_options: Any) -> Plan:
    """Say what writing these arrays with `to_zarr` will cost on today's workers.

    Nothing is read or computed.

    Parameters
    ----------
    *arrays : array_like or xarray.Dataset
        The arrays, which are planned as one run, as by `to_zarr_many`.
    **create_array_options
        Options for `zarr.create_array`, as for `to_zarr`.

    Returns
    -------
    Plan
        The algorithm, its tasks, flops, bytes, requests and memory, and how each operand reaches the
        tasks. If the setting ``daskblas.rates`` names a file from ``daskblas bench``, also the time.

    Raises
    ------
    BudgetError
        If a task would need more memory than it may use.
    UsageError
        If `create_array_options` cannot be used.
    DtypeError
        If zarr cannot store the dtype of an array.

    Warns
    -----
    dask.array.PerformanceWarning
        For each small change that would save a pass over the data. The plan's `advice` has them too.

    Examples
    --------
    >>> import dask.array as da
    >>> import daskblas
    >>> a, b = da.ones((200, 300)), da.ones((300, 100))
    >>> plan = daskblas.explain(daskblas.matmul(a, b))
    >>> plan.flops == 2 * 200 * 300 * 100
    True
    >>> plan.resumes
    'by recipe'
    """
    plan = plan_of(arrays, create_array_options, shared)
    for advice in plan.advice:
        warn(advice, da.PerformanceWarning)
    return plan
