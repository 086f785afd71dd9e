"""A span for each routine of a run, below a span `daskblas`, below the user's own if there is one.

A lazy array loses its annotations on the way to the scheduler, so they are made there. Plugins hear of a
graph only after Dask has put its tasks into spans; this steps in just before.
"""

from __future__ import annotations

import uuid
from collections.abc import Iterable
from typing import Any

from daskblas._compat.distributed import harmless
from daskblas.cluster.calls import ANNOTATION
from daskblas.cluster.tags import tag_of
from daskblas.dashboard.activity import routine_of

_ROOT = "daskblas"


def add_spans(scheduler: Any) -> None:
    if (extension := scheduler.extensions.get("spans")) is None:
        return
    observe = extension.observe_tasks

    def observe_tasks(tss: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        states = list(tss)
        with harmless("make spans"):
            _annotate(states, uuid.uuid4().hex)
        return observe(states, *args, **kwargs)

    extension.observe_tasks = observe_tasks


def _annotate(states: list[Any], graph: str) -> None:
    """Dask makes a span when it first meets its id. The first task of a group decides for all of it."""
    seen = set()
    for state in states:
        if state.group.span_id or state.group in seen:
            continue
        seen.add(state.group)
        if (tag := tag_of(state.run_spec)) is None:
            continue
        outer = (state.annotations or {}).get("span") or {"name": (), "ids": ()}
        run = (state.annotations or {}).get(ANNOTATION, graph)
        names, ids = tuple(outer["name"]), tuple(outer["ids"])
        for name in [_ROOT] if tag.cost is None else [_ROOT, routine_of(state.prefix.name)]:
            names += (name,)
            ids += (str(uuid.uuid5(uuid.NAMESPACE_OID, f"{run} {ids} {name}")),)
        state.annotations = (state.annotations or {}) | {"span": {"name": names, "ids": ids}}
