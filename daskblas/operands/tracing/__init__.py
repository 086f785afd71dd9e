"""Tracing: turning a dask array into an operand by reading the layers of its graph.

`tracer` walks down the graph, and asks a *rule* what each layer does. A rule is a function from a
`GraphArray` to an operand, or to None if it is not certain. The array then stays `Blocks`, which Dask
computes, and which is always right. `surface` and `deep` are the two sets of rules.
"""
