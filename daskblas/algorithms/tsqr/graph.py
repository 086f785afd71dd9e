"""The graph of a TSQR: R on the way up a tree, and Q·C, for small coefficients C, on the way down.

    [A₁]   [Q₁   ]   [R₁]   [Q₁   ]
    [A₂] = [   Q₂] · [R₂] = [   Q₂] · Q₁₂ · R

The way down factors each node again, which is cheaper than storing its Q. Only leaves may keep theirs.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task, TaskRef

from daskblas.algorithms.tsqr import tasks
from daskblas.algorithms.tsqr.from_r import FromR, with_signs
from daskblas.cluster.tags import EAGER, Tag, in_turn
from daskblas.core import grid as g
from daskblas.core.summary import Cost
from daskblas.engine.graph import Graph, token_of

_LARGE_FACTOR_BYTES = 2**21


class WantedOutput(NamedTuple):
    """Output `number` of a `FromR`; if `long`, Q times that, or with `transposed` the transpose of that."""

    number: int
    dtype: np.dtype[Any]
    long: bool = False
    transposed: bool = False


class LeafTask(NamedTuple):
    key: Any
    address: int
    """Its place among the leaves of the `ReductionTree`."""
    leaf: Task
    """An argument that becomes the `TsqrLeaf`."""
    tag: Tag
    factor: Callable[..., tasks.RFactor]
    rows: int = 0
    r_bytes: int = 0
    """If these two are given, its R may be stored for a rerun."""
    factored: TaskRef | None = None
    """A `FactoredLeaf` to take R from. Other results on the same leaves then take it from there too."""


class _Subtree(NamedTuple):
    address: int
    r: TaskRef
    children: Sequence[_Subtree] = ()


class TsqrGraph:
    """Adds the first pass at once, and the rest on demand. Results that share `token` share those tasks."""

    def __init__(
        self, graph: Graph, token: str, leaves: Sequence[LeafTask], levels_per_join: int, join_memory: int
    ) -> None:
        self._graph, self._token, self._leaves = graph, token, leaves
        self._joining = Tag(EAGER, join_memory, Cost())
        # Aᵢ = Qᵢ·Rᵢ
        nodes, level = [self._factor(leaf) for leaf in leaves], 0
        while len(nodes) > 1:
            # [R₁; …; Rₖ] = Q₁…ₖ·R
            level += 1
            parents = [(node.address >> level * levels_per_join, node) for node in nodes]
            groups = itertools.groupby(parents, operator.itemgetter(0))
            nodes = [self._join((level, number), [node for _, node in group]) for number, group in groups]
        [self._root] = nodes

    def _factor(self, leaf: LeafTask) -> _Subtree:
        graph, tag, task = self._graph, leaf.tag, Task(None, leaf.factor, leaf.leaf)
        is_worth_keeping = graph.is_worth_keeping(tag.cost or Cost(), leaf.r_bytes)
        if leaf.factored is not None:
            tag, task = self._joining, Task(None, tasks.r_of_factored, leaf.factored)
        if leaf.rows and len(self._leaves) > 1 and is_worth_keeping:
            tag, r = graph.kept(token_of(leaf.key), tag, leaf.r_bytes, _item(task, 0))
            task = Task(None, tasks.RFactor, r, leaf.rows)
        return _Subtree(leaf.address, graph.add(leaf.key, tag, task.func, *task.args))

    def _join(self, place: tuple[int, int], children: Sequence[_Subtree]) -> _Subtree:
        if len(children) == 1:
            return children[0]
        addresses, factors, _ = zip(*children, strict=True)
        r = self._graph.add(
            (f"tsqr-join-{self._token}", *place), self._joining, tasks.join, addresses, *factors
        )
        return _Subtree(addresses[0], r, children)

    def outputs(self, from_r: FromR, tag: Tag, small: Sequence[tasks.NamedOperand]) -> TaskRef:
        """What `from_r` makes of R and the `small` operands."""
        graph, key = self._graph, f"tsqr-finish-{self._token}"
        inputs = [graph.inputs([(x.operand, g.whole(x.operand.shape))]) for x in small]
        values = [Task(None, tasks.read_small, *pair) for pair in zip(small, inputs, strict=True)]
        return graph.add(key, tag, tasks.apply_to_r, from_r, self._root.r, *values)

    def signed(self, from_r: FromR, outputs: TaskRef, dtype: np.dtype[Any], leaf_memory: int) -> TaskRef:
        """`outputs`, once the long vectors of an SVD have been searched for the entries that decide signs."""
        if not from_r.has_ones:
            return outputs
        graph, found = self._graph, []
        for i, c in enumerate(self.coefficients(outputs, unsigned_only=True)):
            key, tag = (
                (f"tsqr-peaks-{self._token}", i),
                Tag(in_turn(i, len(self._leaves)), leaf_memory, Cost()),
            )
            found.append(graph.add(key, tag, tasks.leaf_peaks, self._leaves[i].leaf, c))
        return graph.add(f"tsqr-signs-{self._token}", self._joining, with_signs, outputs, dtype, *found)

    def add_witness(self, outputs: TaskRef) -> None:
        """Let a rerun tell whether it has the same factors as the run before."""
        root = Task(None, tasks.root_coefficients, self._root.r, outputs, False)
        key, tag = f"tsqr-witness-{self._token}", replace(self._joining, cost=None)
        self._graph.witnesses.append(self._graph.add(key, tag, tasks.witness, root).key)

    def coefficients(self, outputs: TaskRef, unsigned_only: bool = False) -> list[Task]:
        """For each leaf, an argument that becomes the Cᵢ with (Q·C)ᵢ = Qᵢ·Cᵢ. C is the first of `outputs`."""
        graph, name = self._graph, f"tsqr-{'probe' if unsigned_only else 'down'}-{self._token}"
        numbers, place = itertools.count(1), {leaf.address: i for i, leaf in enumerate(self._leaves)}
        # Large coefficients are made only just ahead of the first tile that needs them.
        is_large = not unsigned_only and self._leaves[0].r_bytes >= _LARGE_FACTOR_BYTES
        args = tasks.root_coefficients, self._root.r, outputs, unsigned_only
        top = graph.add((name, 0), replace(self._joining, cost=None), *args)
        if not unsigned_only:
            self.add_witness(outputs)

        def below(node: _Subtree, c: Any) -> list[Task]:
            if not node.children:
                return [c]
            # [C₁; …; Cₖ] = Q₁…ₖ·C
            addresses, factors, _ = zip(*node.children, strict=True)
            turn = in_turn(place[node.address] - 1, len(place)) if is_large else EAGER
            tag = replace(self._joining, priority=turn)
            split = graph.add((name, next(numbers)), tag, tasks.split, addresses, c, *factors)
            return [x for i, child in enumerate(node.children) for x in below(child, _item(split, i))]

        return below(self._root, top)


def _item(ref: Any, index: int) -> Task:
    return Task(None, operator.getitem, ref, index)
