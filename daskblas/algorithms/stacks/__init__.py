"""Stacks of small matrices: a task reads a box of the leading axes, and LAPACK works on each matrix in it."""
