"""The run behind `to_zarr`: check the outputs, plan, claim them, compute, and mark them finished."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from daskblas.cluster.budgets import advise
from daskblas.cluster.calls import announce, one_run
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
from daskblas.engine.datasets import Labelled, encoded, is_xarray, with_labels
from daskblas.engine.identity import ChangedInputError, Identity, digests_now, watched_in, watchers
from daskblas.engine.recipes import Recipe, recipe_of
from daskblas.engine.writing import WriteGraph, journal_of
from daskblas.errors import BudgetError, LinAlgError, OverlapError, StoreError
from daskblas.operands.arguments import Argument, argument
from daskblas.operands.opened import warn
from daskblas.operands.upstream import everything_read, opened_arrays
from daskblas.storage.encoding import structure_of
from daskblas.storage.folder import Folder
from daskblas.storage.group import GroupOutput
from daskblas.storage.halting import halting_threads
from daskblas.storage.labels import Labels
from daskblas.storage.local import LocalFolder
from daskblas.storage.locate import locate
from daskblas.storage.output import Output, OutputChangedError, for_each_output, format_for, new_document
from daskblas.storage.partials import partials_in
from daskblas.storage.scratch import LostScratchError
from daskblas.storage.writer import MismatchedTilesError, Writer

_MOST_LOSSES = 3  # in scratch; one more attempt follows, which does without the partial results


def plan_of(arrays: Sequence[Any], options: Mapping[str, Any], share: Any) -> Plan:
    """What writing `arrays` to new outputs would cost. `share` is as for `WriteGraph`."""
    wanted: list[tuple[Any, Mapping[str, Any]]] = []
    for value in arrays:
        if is_xarray(value, "Dataset"):
            dataset = encoded(value, options, format_for(LocalFolder("."), options, None), current_machine())
            wanted += [(x.values, x.options) for x in dataset.computed.values()]
        else:
            wanted.append((value.values if isinstance(value, Labelled) else value, options))
    return _plan_of(wanted, share)


def _plan_of(wanted: Sequence[tuple[Any, Mapping[str, Any]]], share: Any) -> Plan:
    machine, jobs = current_machine(), []
    for number, (value, options) in enumerate(wanted):
        recipe = recipe_of(x := argument(value, "x", machine))
        document = new_document(recipe.shape, recipe.dtype, _default_chunks(x, machine), options)
        writer = Writer(LocalFolder("."), structure_of(document), run=str(number))
        jobs.append((recipe, writer, np.ones([len(edges) - 1 for edges in writer.grid], bool)))
    beside = None if machine.shares_scratch else LocalFolder(".")
    return WriteGraph(jobs, machine, share=share, beside=beside).timed_plan()


class _Wanted(NamedTuple):
    """An array and where it goes. The rest is for `Output.prepare`."""

    x: Argument
    output: Output
    options: Mapping[str, Any]
    labels: Labels | None
    variables: list[str] | None = None


@dataclass(repr=False)  # `storage_options` may hold secrets
class WriteRun:
    """One call of `to_zarr`. Each request is an array or a Dataset, a location and a component.

    `options` go to `zarr.create_array`, and `share` to `WriteGraph`.
    """

    requests: Sequence[tuple[Any, Any, str | None]]
    storage_options: Mapping[str, Any] | None
    overwrite: bool
    resume: bool
    options: Mapping[str, Any]
    share: Any

    def to_the_end(self) -> Report:
        """Make attempts until one succeeds, or fails in a way that another would not mend."""
        refuse_asynchronous("to_zarr")
        with one_run("to_zarr", self.storage_options):
            return self._attempts()

    def check(self) -> None:
        """Raise what the run would before it looks at its inputs, and change nothing."""
        self._plan(current_machine(), use_partials=False)

    def _attempts(self) -> Report:
        losses = 0
        while True:
            try:
                return self._attempt(use_partials=losses < _MOST_LOSSES)
            except OutputChangedError:
                continue
            except LostScratchError:
                if losses > _MOST_LOSSES:
                    raise
                losses += 1
            except MismatchedTilesError as error:
                if self.overwrite:
                    raise
                warn(f"{error}: starting again", RuntimeWarning)
                self.overwrite, losses = True, 0

    def _attempt(self, use_partials: bool) -> Report:
        start, machine = time.perf_counter(), current_machine()
        with metering(Meter()) as meter:
            work, recipes = self._plan(machine, use_partials)
            inputs = Identity(recipes, machine, by_content=self.resume)
            for recipe, output in zip(recipes, self._outputs, strict=True):
                # A store that takes only zarr's keys can keep no log of blocks.
                is_known = output.folder.takes_any_key or not watched_in(recipe)
                fingerprint = inputs.of(recipe, output.fingerprint) if is_known else None
                output.identify(fingerprint, partial(digests_now, recipe))
            unfinished = {
                x: recipe for x, recipe in zip(self._outputs, recipes, strict=True) if not x.is_done
            }
            groups = [x for x in self._groups if not x.is_done or unfinished.keys() & x.members]
            if not unfinished:
                self._remove_earlier_scratch()
            places: list[GroupOutput | Output] = [*self._outputs, *self._groups]
            for done in (x for x in places if x not in unfinished and x not in groups):
                done.confirm()
            try:
                counts = self._write(work, unfinished, groups, inputs) if unfinished or groups else Totals()
            except LostScratchError:
                # The outputs are this run's own by now, so the next attempt may resume or replace them.
                can_resume = all(output.can_resume for output in self._outputs)
                self.overwrite, self.resume = not can_resume, self.resume or can_resume
                raise
        counts.update(meter.snapshot())
        return report_of(work.plan, counts, counts.attempts, time.perf_counter() - start, work.tiles_skipped)

    def _plan(self, machine: Machine, use_partials: bool) -> tuple[WriteGraph, list[Recipe]]:
        """Look at the outputs, and build the graph for what they lack. This changes nothing."""
        self._groups: list[GroupOutput] = []
        wanted = [x for request in self.requests for x in self._wanted(*request, machine)]
        arguments, outputs = [x.x for x in wanted], [x.output for x in wanted]
        recipes = list(map(recipe_of, arguments))
        _refuse_overlaps(arguments, outputs, self._groups)
        self._outputs, jobs = outputs, []
        for (x, output, options, labels, variables), recipe in zip(wanted, recipes, strict=True):
            layout = recipe.shape, recipe.dtype, _default_chunks(x, machine), options, labels, variables
            output.prepare(*layout, overwrite=self.overwrite, resume=self.resume)
            jobs.append((recipe, output.writer, output.missing))
        self._beside = None if machine.shares_scratch else self._place_beside()
        partials: set[str] = set()
        if use_partials and all(x.is_resuming for x in outputs) and not all(x.is_done for x in outputs):
            partials = partials_in(journal_of((x.writer.run for x in outputs), self._beside))
        try:
            is_old = any(x.is_resuming and x.earlier.get("format") == 1 for x in outputs)
            work = WriteGraph(jobs, machine, partials, self.share, is_old, self._beside)
        except BudgetError as error:
            replan = partial(_plan_of, [(x.x.array, x.options) for x in wanted], self.share)
            advise(error, replan, sum(x.array.nbytes for x in arguments))
            raise
        check_some_worker_fits(work.plan.task_memory_bytes)
        return work, recipes

    def _place_beside(self) -> Folder | None:
        """The folder that holds an output, which all workers must see, if scratch can be kept there."""
        folder = min((locate(x[1], None, self.storage_options) for x in self.requests), key=lambda x: x.token)
        if folder.takes_any_key and (parent := folder.parent()):
            with suppress(StoreError):
                parent[0].check_writable()
                parent[0].check_deletable()
                return parent[0]
        return None

    def _wanted(self, value: Any, url: Any, component: str | None, machine: Machine) -> list[_Wanted]:
        """The arrays that tasks write for one request. The group of a Dataset is added to `_groups`."""
        if not is_xarray(value, "Dataset"):
            value, labels = with_labels(value)
            x = argument(value, "x", machine)
            output = Output(locate(url, None, self.storage_options), component)
            output.look_for_group(labels)
            return [_Wanted(x, output, self.options, labels)]
        group = GroupOutput(locate(url, None, self.storage_options), component, self.options)
        dataset = encoded(value, self.options, group.zarr_format, machine)
        group.prepare(
            dataset.attributes, dataset.computed, dataset.small, overwrite=self.overwrite, resume=self.resume
        )
        self._groups.append(group)
        return [
            _Wanted(
                argument(x.values, name, machine), output, x.options, x.labels, None if i else group.variables
            )
            for i, ((name, x), output) in enumerate(zip(dataset.computed.items(), group.members, strict=True))
        ]

    def _write(
        self,
        work: WriteGraph,
        unfinished: Mapping[Output, Recipe],
        groups: list[GroupOutput],
        inputs: Identity,
    ) -> Totals:
        watching = watchers([(r, x.block_log) for x, r in unfinished.items() if x.folder.takes_any_key])
        needed = work.needed.get_all_external_keys() if watching else ()
        watching = {key: watcher for key, watcher in watching.items() if key in needed}
        with ExitStack() as stack:
            # In one order for all, so that two runs with the same outputs do not each hold some.
            places: list[GroupOutput | Output] = [*groups, *unfinished]
            for place in sorted(places, key=lambda place: place.folder.token):
                stack.enter_context(place.claimed())
            if work.scratch is not None and work.needs_scratch:
                work.scratch.root.check_writable()
            if work.scratch is None or not all(output.is_resuming for output in self._outputs):
                self._remove_earlier_scratch()
            # The records name the scratch folder, so they come first: else no rerun could find it.
            for group in groups:
                group.begin()
            for_each_output(Output.begin, unfinished)
            stack.enter_context(_scratch_of(work, all(output.can_resume for output in unfinished)))
            if active_client() is None:
                stack.enter_context(halting_threads())
            for upload in work.uploads:
                upload()
            changes, counts = list[Any](), Totals()
            with _unless_changed(inputs, list(unfinished)):
                if work.keys:
                    announce(work.plan.algorithm)
                    changes, counts = run(work.graph, work.keys, work.tags, watching)
            for output in unfinished:
                output.folder.merge(changes)
            for_each_output(Output.finish, unfinished)
            for group in groups:
                group.finish()
        return counts

    def _remove_earlier_scratch(self) -> None:
        """Remove the scratch of the run that was here before, which this one does not take over.

        Even a finished run may have left some, if it was killed or its store failed at the very end.
        """
        runs = [output.earlier.get("run") for output in self._outputs]
        if all(runs) and any(x.is_resuming or not x.earlier.get("complete") for x in self._outputs):
            journal_of(map(str, runs), self._beside).remove_leftover()


def _default_chunks(x: Argument, machine: Machine) -> Shape:
    """The array's own, made regular, and smaller if a task could not hold a few of them."""
    return halve(tuple(max(1, *sizes) for sizes in x.chunks), machine.memory // 4 // max(1, x.array.itemsize))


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
def _scratch_of(work: WriteGraph, can_resume: bool) -> Iterator[None]:
    """Make the scratch folder, and remove it afterwards unless a rerun can go on from it after a failure."""
    if (scratch := work.scratch) is None:
        yield
        return
    with nullcontext() if work.needs_scratch else suppress(StoreError):
        scratch.create()
    try:
        yield
    except BaseException as error:
        is_final = isinstance(error, MismatchedTilesError | LinAlgError | ChangedInputError)
        if work.keeps_scratch and not is_final and can_resume:
            scratch.release()
        else:
            scratch.remove()
        raise
    scratch.remove()


def _refuse_overlaps(
    arguments: Sequence[Argument], outputs: Sequence[Output], groups: Sequence[GroupOutput]
) -> None:
    members = {output for group in groups for output in group.members}
    named = [*(x.folder for x in outputs if x not in members), *(x.folder for x in groups)]
    for first, second in itertools.permutations(named, 2):
        if first.holds(second):
            raise OverlapError(f"the outputs {first} and {second} overlap")
    outputs = [*outputs, *(output for group in groups for output in group.replaced.values())]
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
