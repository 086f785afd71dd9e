"""The tile store and the tile DAG, on which Cholesky, LU, triangular solves, QR and the spectra run.

An algorithm is a loop that adds *steps* to a `TileDag`. Each step declares what it reads and writes, and
from that follow its dependencies and its planned cost. On a worker it is called with a `StepContext`.
Steps pass on two things: *tiles*, which are kept in scratch or in memory, and short *vectors*, such as
pivots. The steps of one factorisation form a *stage*, whose results wait until all of it is done.

matrix.py         names for tiles and matrices of tiles, with which steps declare what they touch
dag.py            `TileDag`, which adds the steps to a graph
store.py          `StepContext`, through which a step reads and writes
steps.py          how a worker runs a step, skips it, or finds it done by an earlier run
inputs.py         the user's matrices, read by the triangle that counts
results.py        lazy arrays from a finished stage
square_stage.py   the stage for factorisations that write each tile once
decomposition.py  the stage for algorithms that load their inputs as square tiles: start here to add one
operations.py     scaling, choosing and measuring matrices of tiles
plan.py           the search for tiles by predicted time; blocked_plan.py sizes those of a decomposition
"""
