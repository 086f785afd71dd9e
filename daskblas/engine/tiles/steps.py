"""The tasks of a tile DAG: how a worker runs a step, skips it, or finds it done by an earlier attempt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskblas.core.meter import holding, phase
from daskblas.engine.graph import token_of
from daskblas.engine.tiles.store import StepContext, StepOutput, TileStore
from daskblas.errors import LinAlgError
from daskblas.operands.source import Inputs
from daskblas.storage.journal import Name, StoredTile, Vectors, read_note, write_note
from daskblas.storage.scratch import LostScratchError, digest_of

FAILED = "failed"
"""The number that a step which `may_fail` records in the place of raising, and that later ones pass on."""

_Written = tuple[dict[Name, StoredTile], Vectors]


@dataclass(repr=False, slots=True)
class StepCall:
    """function(ctx, *args), unless one of the numbers `unless` is true."""

    name: str
    function: Callable[..., None]
    args: tuple[Any, ...]
    unless: tuple[str, ...]
    ends_round: bool
    """Whether it writes the last of `unless` anew. If that skips it, it repeats the last writer's output."""
    may_fail: bool = False


def run_step(
    store: TileStore, step: StepCall, inputs: Inputs, *given: StepOutput | list[StepOutput]
) -> StepOutput:
    before = [output for x in given for output in (x if isinstance(x, list) else [x])]
    rests_on = consistent_digests(before)
    for flag in step.unless:
        if setter := next((x for x in before if np.any(x.vectors.get((flag, 0), False))), None):
            if step.ends_round and flag == step.unless[-1]:
                return replace(setter, name=step.name, rests_on=rests_on)
            return StepOutput(step.name, "skipped", rests_on, {}, {})
    ctx = StepContext(store, inputs, before, note=token_of(step.name, rests_on))
    written = _from_note(ctx) or (_attempted if step.may_fail else _computed)(ctx, step)
    return StepOutput(step.name, _digest(*written, *[ctx.note] * store.rewrites), rests_on, *written)


def _attempted(ctx: StepContext, step: StepCall) -> _Written:
    if (FAILED, 0) not in ctx.vectors:
        with suppress(LinAlgError), np.errstate(all="ignore"):
            return _computed(ctx, step)
    return {}, {(FAILED, 0): np.ones(1, bool)}


def _computed(ctx: StepContext, step: StepCall) -> _Written:
    if scratch := ctx.store.scratch:
        scratch.check_visible()
    with ctx.store.reading():
        try:
            with holding(ctx.nbytes):
                step.function(ctx, *step.args)
        except LostScratchError:  # another attempt may have finished meanwhile, and deleted what it read
            if written := _from_note(ctx):
                return written
            raise
    if scratch and ctx.store.resumes:
        write_note(scratch, ctx.note, ctx.new_tiles, ctx.new_vectors)
    if scratch and ctx.used_up:
        scratch.discard(ctx.used_up)
    return ctx.new_tiles, ctx.new_vectors


def _from_note(ctx: StepContext) -> _Written | None:
    """What an earlier attempt at this step wrote, if it finished."""
    scratch = ctx.store.scratch
    if not (scratch and ctx.store.resumes and (written := read_note(scratch, ctx.note))):
        return None
    tiles, vectors = written
    if ctx.store.rewrites:  # later steps may have deleted the tiles, so they are checked only when read
        handed_on = {tile.digest: tile for tile in ctx.tiles.values()}
        return {
            k: handed_on.get(x.digest, x._replace(salt=ctx.salt_for(k))) for k, x in tiles.items()
        }, vectors
    try:
        with phase("read"):
            for tile in tiles.values():
                tile.whole()
    except LostScratchError:
        return None
    return written


def consistent_digests(steps: Sequence[StepOutput]) -> dict[str, str]:
    """The steps' digests by name. Raises if they rest on two runs of one step that gave different values."""
    seen = {step.name: step.digest for step in steps}
    for step in steps:
        if any(seen.setdefault(name, digest) != digest for name, digest in step.rests_on.items()):
            raise LinAlgError(
                "a step of the factorisation was repeated and gave other values, on a worker that rounds "
                "differently or from an input that changed: run it again"
            )
    return {step.name: step.digest for step in steps}


def _digest(tiles: dict[Name, StoredTile], vectors: Vectors, *salt: str) -> str:
    return token_of(*salt, [tile.digest for tile in tiles.values()], list(map(digest_of, vectors.values())))


def collect(*steps: StepOutput) -> list[StepOutput]:
    """One dependency in the place of many. `finish_stage` still compares what they rest on."""
    consistent_digests(steps)
    return [replace(step, rests_on={}) for step in steps]


def only_vector(stage: StepOutput, label: str) -> StepOutput:
    return replace(
        stage, tiles={}, vectors={name: x for name, x in stage.vectors.items() if name[0] == label}
    )


def finish_stage(
    store: TileStore, name: str, label: str, last: Callable[[StepContext], None] | None, *steps: StepOutput
) -> StepOutput:
    """The tiles of the matrix `label` and all vectors, once the steps are known to fit together."""
    consistent_digests(steps)
    ctx = StepContext(store, {}, steps)
    if last is not None:
        last(ctx)
    tiles = {name: tile for name, tile in ctx.tiles.items() if name[0] == label}
    return StepOutput(name, _digest(tiles, ctx.vectors), {}, tiles, ctx.vectors)
