"""Sparse operands.

To Dask and to every planner, a sparse matrix is one more source, of which a task can read dense boxes. A
routine that has sparse kernels asks `form.sparse_form` whether an operand is a sparse matrix plus a few
rank-one terms, and then reads it as bands of CSR rows instead.

All sources here go by rows. A CSC matrix is the transposed view of one.
"""
