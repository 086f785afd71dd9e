"""The tasks of a TSQR above its leaves: joins on the way up, and coefficients on the way down."""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.tsqr import tasks
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core.predict import KernelCall
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of
from daskblas.kernels.finishes import Finish, Svd, settled


class LeafSpec(NamedTuple):
    key: Any
    address: int
    leaf: Task
    """Becomes the `Leaf`."""
    cost: Cost
    """Of reading and factoring it."""
    work: KernelCall | None = None
    factor: Callable[..., tasks.Factor] = tasks.factor_leaf
    sizes: tuple[int, int] | None = None
    """Its rows and the bytes of its R, if they are known."""


class _Node(NamedTuple):
    address: int
    factor: TaskRef
    children: tuple[_Node, ...] = ()


class TreeTasks:
    """Adds the first pass at once, and the rest on demand. Results that share `token` share those tasks."""

    def __init__(
        self,
        graph: Graph,
        token: str,
        leaves: Sequence[LeafSpec],
        levels_per_join: int,
        leaf_memory: int,
        join_memory: int,
    ) -> None:
        self._graph, self._token, self._leaves = graph, token, leaves
        self._joining = Tag(EAGER, join_memory, Cost())
        nodes = []
        for i, (key, address, leaf, cost, work, factor, sizes) in enumerate(leaves):
            tag = Tag(in_turn(i, len(leaves)), leaf_memory, cost, recycles=True, work=work)
            task = Task(None, factor, leaf)
            if sizes and len(leaves) > 1 and graph.is_worth_keeping(cost, sizes[1]):
                tag, r = graph.kept(token_of(key), tag, sizes[1], Task(None, tasks.r_of_leaf, leaf))
                task = Task(None, tasks.Factor, r, sizes[0])
            nodes.append(_Node(address, graph.add(key, tag, task.func, *task.args)))
        for level in itertools.count(1):
            if len(nodes) == 1:
                break
            groups: dict[int, list[_Node]] = defaultdict(list)
            for node in nodes:
                groups[node.address >> level * levels_per_join].append(node)
            nodes = [self._join((level, number), tuple(children)) for number, children in groups.items()]
        [self._root] = nodes

    def _join(self, place: tuple[int, int], children: tuple[_Node, ...]) -> _Node:
        if len(children) == 1:
            return children[0]
        key, addresses = (f"tsqr-join-{self._token}", *place), tuple(child.address for child in children)
        factor = self._graph.add(key, self._joining, tasks.join, addresses, *(c.factor for c in children))
        return _Node(addresses[0], factor, children)

    def finish(self, finish: Finish, tag: Tag, *small: Task) -> TaskRef:
        key = f"tsqr-finish-{self._token}"
        return self._graph.add(key, tag, tasks.finished, finish, self._root.factor, *small)

    def signed(self, finish: Finish, parts: TaskRef, dtype: np.dtype[Any], leaf_memory: int) -> TaskRef:
        """`parts`, once the long vectors of an SVD have been searched for the entries that decide signs."""
        if not (isinstance(finish, Svd) and finish.has_ones):
            return parts
        graph, count = self._graph, len(self._leaves)
        found = [
            graph.add(
                (f"tsqr-peaks-{self._token}", i),
                Tag(in_turn(i, count), leaf_memory, Cost()),
                tasks.leaf_peaks,
                spec.leaf,
                share,
            )
            for i, (spec, share) in enumerate(zip(self._leaves, self.shares(parts, True), strict=True))
        ]
        return graph.add(f"tsqr-signs-{self._token}", self._joining, settled, parts, dtype, *found)

    def shares(self, parts: TaskRef, unsigned_only: bool = False) -> list[Task]:
        """For each leaf, an argument that becomes its `Share` of the coefficients `parts[0]`."""
        graph, name = self._graph, f"tsqr-{'probe' if unsigned_only else 'down'}-{self._token}"
        light = replace(self._joining, cost=None)
        top = graph.add((name, 0), light, tasks.root_share, self._root.factor, parts, unsigned_only)
        if not unsigned_only:
            graph.witnesses.append(graph.add(f"tsqr-witness-{self._token}", light, tasks.witness, top).key)
        numbers = itertools.count(1)

        def below(node: _Node, share: Task) -> list[Task]:
            if not node.children:
                return [share]
            addresses, factors, _ = zip(*node.children, strict=True)
            handed = graph.add(
                (name, next(numbers)), self._joining, tasks.hand_down, addresses, share, *factors
            )
            return [x for i, child in enumerate(node.children) for x in below(child, _item(handed, i))]

        return below(self._root, _item(top, 0))


def _item(ref: Any, index: int) -> Task:
    return Task(None, operator.getitem, ref, index)
