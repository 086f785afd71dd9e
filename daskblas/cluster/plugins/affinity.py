"""Moving the tiles that stay on one worker between a stencil's passes, when workers join, leave or lag."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from daskblas.cluster.memory import RESOURCE
from daskblas.cluster.plugins.base import AFFINITY
from daskblas.cluster.tags import tag_of


@dataclass
class _Chain:
    """The tasks of one tile, in order: its passes, and what cuts halos from them."""

    tasks: list[Any]
    memory: int = 0


class Affinities:
    """Which worker has which tiles of one graph."""

    def __init__(self, tasks: Iterable[Any]) -> None:
        placed = [task for task in tasks if task.worker_restrictions and AFFINITY in (task.annotations or {})]
        self._tiles: dict[str, list[_Chain]] = {}
        tags = {task: tag for task in placed if (tag := tag_of(task.run_spec)) is not None}
        tile_of: dict[Any, _Chain] = {}
        # A task belongs to the tile whose pass it reads. Halos, which are not metered, link no tiles.
        for task in sorted(tags, key=lambda task: (tags[task].cost is None, task.priority)):
            beside = (x for x in task.dependencies if x.worker_restrictions == task.worker_restrictions)
            before = (tile_of[x] for x in beside if x in tile_of and tags[x].cost is not None)
            if (tile := next(before, None)) is None:
                tile = _Chain([])
                self._tiles.setdefault(next(iter(task.worker_restrictions)), []).append(tile)
            tile.tasks.append(task)
            tile.memory, tile_of[task] = max(tile.memory, tags[task].memory), tile
        self._last = [task for task in tags if not any(x in tags for x in task.dependents)]

    @property
    def is_live(self) -> bool:
        return any(task.state in ("waiting", "no-worker", "queued", "processing") for task in self._last)

    def rebalance(self, scheduler: Any, slowness: Callable[[str], float]) -> None:
        """Move tiles from the worker that takes longest over a pass, for as long as another is quicker."""

        def pass_time(address: str, more: int = 0) -> float:
            if (worker := scheduler.workers.get(address)) is None:
                return math.inf
            return math.ceil((len(self._tiles.get(address, ())) + more) / worker.nthreads) * slowness(address)

        while scheduler.running and self._tiles:
            giver = max(self._tiles, key=pass_time)
            tile, longest = self._tiles[giver][-1], pass_time(giver)
            quicker = [w for w in scheduler.running if pass_time(w.address, 1) < longest]
            takers = [w for w in quicker if self._has_room(w, tile, scheduler.workers.get(giver))]
            if not takers:
                return
            taker = min((w.address for w in takers), key=lambda address: (pass_time(address, 1), address))
            self._tiles.setdefault(taker, []).append(self._tiles[giver].pop())
            if not self._tiles[giver]:
                del self._tiles[giver]
            for task in tile.tasks:
                if task.annotations is not None:
                    task.worker_restrictions, task.annotations[AFFINITY] = {taker}, True

    def _has_room(self, taker: Any, tile: _Chain, giver: Any) -> bool:
        """It can run the tile's tasks; and it can hold the tile, or ends up no fuller than `giver` was."""
        asked = tile.tasks[0].resource_restrictions or {}
        if any(taker.resources.get(name, 0) < amount for name, amount in asked.items()):
            return False
        count, offered = len(self._tiles.get(taker.address, ())) + 1, taker.resources.get(RESOURCE, 0)
        # At rest a tile takes at most half of what its task does, which holds it before and after a pass.
        if giver is None or (count / 2 + taker.nthreads) * tile.memory <= offered:
            return True
        return count * giver.resources.get(RESOURCE, 0) <= len(self._tiles[giver.address]) * offered
