"""Keeping the retries, resources, workers and priorities with which a user has annotated an operand.

Dask drops a layer's annotations when it optimises an array. Like a tag, they survive as a field of the task.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.task_spec import GraphNode, Task

from daskblas._compat.tasks import CONVERT_LEGACY_GRAPH

_KEPT = "retries", "priority", "resources", "workers", "allow_other_workers"


class AnnotatedTask(Task):
    """Wraps a task of the user's. Unlike a `TaggedTask` it has no plan, and changes nothing on the worker."""

    annotations: Mapping[str, Any]
    __slots__ = ("annotations",)

    def __init__(
        self, key: Any, func: Callable[..., Any], /, *args: Any, annotations: Mapping[str, Any], **kwargs: Any
    ) -> None:
        super().__init__(key, func, *args, **kwargs)
        self.annotations = annotations

    @property
    def block_fusion(self) -> bool:
        return True

    def copy(self) -> AnnotatedTask:
        return AnnotatedTask(self.key, self.func, *self.args, annotations=self.annotations, **self.kwargs)


class _AnnotatedLayer(MaterializedLayer):
    original: Any
    """What it stands for, in which operands are traced."""

    def __reduce__(self) -> tuple[Any, ...]:
        return MaterializedLayer, (self.mapping, self.annotations, self.collection_annotations)


def with_annotations(graph: HighLevelGraph, spare: type) -> HighLevelGraph:
    """The same graph, in which the tasks of annotated layers carry that. Layers of the type `spare` stay."""
    layers = dict(graph.layers)
    for name, layer in graph.layers.items():
        kept = {key: value for key, value in (layer.annotations or {}).items() if key in _KEPT}
        if not kept or isinstance(layer, spare | _AnnotatedLayer):
            continue
        keys = {key for x in (name, *graph.dependencies[name]) for key in graph.layers[x].get_output_keys()}
        tasks = dict(layer)
        convert = CONVERT_LEGACY_GRAPH.value
        for key, task in (convert(tasks, keys) if convert else layer).items():
            if isinstance(task, Task):
                own = {word: value(key) if callable(value) else value for word, value in kept.items()}
                tasks[key] = AnnotatedTask(key, _same, task, annotations=own)
        layers[name] = _AnnotatedLayer(tasks, layer.annotations, layer.collection_annotations)
        layers[name].original = layer
    return HighLevelGraph(layers, graph.dependencies)


def _same(value: Any) -> Any:
    return value


def annotations_of(task: GraphNode) -> Mapping[str, Any]:
    """Also through the one-argument tasks that may wrap it."""
    while type(task) is Task and len(task.args) == 1:
        task = task.args[0]
    return task.annotations if isinstance(task, AnnotatedTask) else {}
