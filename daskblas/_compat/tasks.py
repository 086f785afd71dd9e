"""Private names of Dask that concern single tasks."""

from __future__ import annotations

from daskblas._compat import Private

CONVERT_LEGACY_GRAPH = Private(
    "dask._task_spec:convert_legacy_graph", "tasks that are written as tuples are left to Dask as they are"
)
