"""Opening zarr arrays, writing results, and saying what that will cost."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Literal

import dask.array as da
import numpy as np

from daskblas.algorithms.gemm.sharing import shared
from daskblas.cluster.budgets import advise, with_budget_advice
from daskblas.cluster.machine import (
    active_client,
    check_some_worker_fits,
    current_machine,
    refuse_asynchronous,
)
from daskblas.cluster.run import Totals, run
from daskblas.core.grid import Shape, halve
from daskblas.core.machine import Machine
from daskblas.core.meter import Meter, metering
from daskblas.core.summary import Plan, Report, report_of
from daskblas.engine.identity import ChangedInputError, Identity, digests_now, watched_in, watchers
from daskblas.engine.recipes import Recipe, recipe_of
from daskblas.engine.writing import WriteGraph, journal_of
from daskblas.errors import BudgetError, LinAlgError, OverlapError, StoreError, UsageError
from daskblas.operands.arguments import Argument, argument, stored_as_dask
from daskblas.operands.opened import warn, warn_if_packed
from daskblas.operands.upstream import everything_read, opened_arrays
from daskblas.storage.encoding import structure_of
from daskblas.storage.halting import halting_threads
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import locate
from daskblas.storage.output import Output, OutputChangedError, new_document
from daskblas.storage.partials import partials_in
from daskblas.storage.reader import StoredArray
from daskblas.storage.scratch import LostScratchError
from daskblas.storage.stores import for_writing
from daskblas.storage.writer import MismatchedTilesError, Writer

StorageOptions = Mapping[str, Any] | None
_MOST_LOSSES = 3  # in scratch; one more attempt follows, which does without the partial results


def from_zarr(
    url: Any,
    component: str | None = None,
    storage_options: StorageOptions = None,
    *,
    missing_chunks: Literal["fill", "raise"] = "fill",
) -> da.Array:
    """Open the zarr array (v2 or v3) at a path, URL or zarr store as a dask array of its stored chunks.

    `component` names an array inside a group; `storage_options` go to fsspec. A chunk that is not stored
    reads as the fill value, or raises with `missing_chunks="raise"`; in a daskblas result it always raises.

    Raises `NotFoundError`, `AccessError`, `UnfinishedError` for a result whose run has not finished, and
    `StoreError` for a group.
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
    """Compute any array into a zarr array, now, and report what it cost.

    If the output holds an unfinished run of the same computation on unchanged inputs, only what is
    missing is computed; if it holds the finished one, nothing is. Anything else there, or anything at all
    with `resume=False`, raises `OutputExistsError` unless `overwrite=True`, which computes everything anew.
    An output that another run is writing raises `OutputExistsError` even then, and one that is an input
    `OverlapError`. Every check comes before the first change to the array.

    `create_array_options` (`chunks`, `shards`, `compressors`, `zarr_format`, ...) go to `zarr.create_array`.
    By default the array has the chunks of `x`, no compression, and NaN as its fill value.
    """
    with for_writing(url, active_client() is not None) as place:
        return _write([(x, place, component)], storage_options, overwrite, resume, create_array_options)


def to_zarr_many(
    results: Mapping[Any, Any],
    storage_options: StorageOptions = None,
    *,
    overwrite: bool = False,
    resume: bool = True,
    **create_array_options: Any,
) -> Report:
    """`to_zarr` for `{url: array, ...}` in one run, so that what the arrays share is computed once."""
    if not isinstance(results, Mapping):
        raise UsageError(f"results must map each location to its array, but is a {type(results).__name__}")
    requests = [(x, url, None) for url, x in results.items()]
    return _write(requests, storage_options, overwrite, resume, create_array_options)


@with_budget_advice
def explain(*arrays: Any, **create_array_options: Any) -> Plan:
    """What writing these arrays with `to_zarr`, on today's workers, will cost. Reads and computes nothing.

    The plan says how each operand reaches the tasks. Where a small change would save a pass, that is in the
    plan's `advice` and in a `dask.array.PerformanceWarning`. If the setting `daskblas.rates` names a file
    from `daskblas bench`, the plan also predicts the time.
    """
    machine, jobs = current_machine(), []
    for number, value in enumerate(arrays):
        x = argument(value, "x", machine)
        recipe = recipe_of(x)
        document = new_document(recipe.shape, recipe.dtype, _default_chunks(x, machine), create_array_options)
        writer = Writer(LocalFolder("."), structure_of(document), run=str(number))
        jobs.append((recipe, writer, np.ones([len(edges) - 1 for edges in writer.grid], bool)))
    plan = WriteGraph(jobs, machine, share=shared).timed_plan()
    for advice in plan.advice:
        warn(advice, da.PerformanceWarning)
    return plan


def _default_chunks(x: Argument, machine: Machine) -> Shape:
    """The array's own, made regular, and smaller if a task could not hold a few of them."""
    return halve(tuple(max(1, *sizes) for sizes in x.chunks), machine.memory // 4 // max(1, x.array.itemsize))


def _write(
    requests: Sequence[tuple[Any, Any, str | None]],
    storage_options: StorageOptions,
    overwrite: bool,
    resume: bool,
    options: Mapping[str, Any],
    losses: int = 0,
) -> Report:
    refuse_asynchronous("to_zarr")
    start, machine = time.perf_counter(), current_machine()
    with metering(Meter()) as meter:
        arguments = [argument(x, "x", machine) for x, _, _ in requests]
        recipes = list(map(recipe_of, arguments))
        outputs = [Output(locate(url, None, storage_options), component) for _, url, component in requests]
        _refuse_overlaps(arguments, outputs)
        for x, recipe, output in zip(arguments, recipes, outputs, strict=True):
            chunks = _default_chunks(x, machine)
            output.prepare(recipe.shape, recipe.dtype, chunks, options, overwrite=overwrite, resume=resume)
        jobs = [(r, o.writer, o.missing) for r, o in zip(recipes, outputs, strict=True)]
        resumes = all(output.is_resuming for output in outputs) and not all(x.is_done for x in outputs)
        partials = (
            partials_in(journal_of(x.writer.run for x in outputs))
            if resumes and losses < _MOST_LOSSES
            else ()
        )
        try:
            work = WriteGraph(jobs, machine, partials, shared)
        except BudgetError as error:
            nbytes = sum(x.array.nbytes for x in arguments)
            advise(error, partial(explain, *(x.array for x in arguments), **options), nbytes)
            raise
        check_some_worker_fits(work.plan.task_memory_bytes)
        try:
            counts = _carry_out(work, recipes, outputs, Identity(recipes, machine, by_content=resume))
        except LostScratchError:
            if losses > _MOST_LOSSES:
                raise
            goes_on = all(output.can_resume for output in outputs)
            return _write(requests, storage_options, not goes_on, resume or goes_on, options, losses + 1)
        except OutputChangedError:
            return _write(requests, storage_options, overwrite, resume, options)
        except MismatchedTilesError as error:
            if overwrite:
                raise
            warn(f"{error}: starting again", RuntimeWarning)
            return _write(requests, storage_options, True, resume, options)
    counts.update(meter.snapshot())
    return report_of(work.plan, counts, counts.attempts, time.perf_counter() - start, work.tiles_skipped)


def _carry_out(work: WriteGraph, recipes: list[Recipe], outputs: list[Output], inputs: Identity) -> Totals:
    for recipe, output in zip(recipes, outputs, strict=True):
        is_known = output.folder.takes_any_key or not watched_in(recipe)  # else no ledger can be kept
        output.identify(
            inputs.of(recipe, output.fingerprint) if is_known else None, partial(digests_now, recipe)
        )
    unfinished = [output for output in outputs if not output.is_done]
    if not unfinished:
        _remove_earlier_scratch(outputs)
        return Totals()
    ledgers = [
        (r, x.ledger)
        for r, x in zip(recipes, outputs, strict=True)
        if not x.is_done and watched_in(r) and x.folder.takes_any_key
    ]
    needed = work.needed.get_all_external_keys() if ledgers else ()
    watching = {key: watcher for key, watcher in watchers(ledgers).items() if key in needed}
    with ExitStack() as claims:
        # In one order for all, so that two runs with the same outputs do not each hold some.
        for output in sorted(unfinished, key=lambda output: output.folder.token):
            claims.enter_context(output.claimed())
        if work.scratch is not None and work.needs_scratch:
            work.scratch.root.check_writable()
        if work.scratch is None or not all(output.is_resuming for output in outputs):
            _remove_earlier_scratch(outputs)
        # The records name the scratch folder, so they come first: else no rerun could find it.
        for output in unfinished:
            output.begin()
        with _scratch_of(work, unfinished), halting_threads() if active_client() is None else nullcontext():
            for upload in work.uploads:
                upload()
            with _unless_changed(inputs, unfinished):
                changes, counts = (
                    run(work.graph, work.keys, work.tags, watching) if work.keys else ([], Totals())
                )
            for output in unfinished:
                output.folder.merge(changes)
                output.finish()
    return counts


def _remove_earlier_scratch(outputs: list[Output]) -> None:
    """Remove the scratch of the run that was here before, for a run that does not take it over.

    Even a finished run may have left some, if it was killed or its store failed at the very end.
    """
    runs = [output.earlier.get("run") for output in outputs]
    if all(runs) and any(x.is_resuming or not x.earlier.get("complete") for x in outputs):
        journal_of(map(str, runs)).remove_if_unused()


@contextmanager
def _unless_changed(inputs: Identity, outputs: list[Output]) -> Iterator[None]:
    """Raises if an input changes within the block, also in the place of whatever error that has led to."""
    try:
        try:
            yield
        except Exception as error:
            # An error of a store names its place, and that store may not answer now.
            if not isinstance(error, StoreError):
                inputs.check_unchanged()
            raise
        inputs.check_unchanged()
    except ChangedInputError:
        for output in outputs:
            output.abandon()
        raise


@contextmanager
def _scratch_of(work: WriteGraph, outputs: list[Output]) -> Iterator[None]:
    """It is removed afterwards, unless the run has failed and a rerun can go on from it."""
    if (scratch := work.scratch) is None:
        yield
        return
    with nullcontext() if work.needs_scratch else suppress(StoreError):
        scratch.create()
    try:
        yield
    except BaseException as error:
        is_final = isinstance(error, MismatchedTilesError | LinAlgError | ChangedInputError)
        if work.keeps_scratch and not is_final and all(output.can_resume for output in outputs):
            scratch.release()
        else:
            scratch.remove()
        raise
    scratch.remove()


def _refuse_overlaps(arguments: Sequence[Argument], outputs: Sequence[Output]) -> None:
    for first, second in itertools.permutations(outputs, 2):
        if first.folder.holds(second.folder):
            raise OverlapError(f"the outputs {first.folder} and {second.folder} overlap")
    graphs = [x.array.dask for x in arguments]
    # Searching every task is slow, and is needed only where something could be deleted.
    hints = {str(output.folder).rsplit("/", 1)[-1] for output in outputs if output.existing is not None}
    arrays, folders = everything_read(graphs, hints) if hints else (opened_arrays(graphs), [])
    for output in outputs:
        clashes = [array.folder for array in arrays if output.overlaps(array)]
        clashes += [
            folder for folder in folders if output.existing is not None and output.folder.holds(folder)
        ]
        if clashes:
            raise OverlapError(
                f"the output {output.folder} is or overlaps the input {clashes[0]}: write elsewhere"
            )
