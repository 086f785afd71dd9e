"""One matrix times one vector after another, and Jacobi's iteration on top of that.

This is not a GEMM with one column: each vector exists only once the last product is known, so the matrix
is planned once, its tiles stay on the workers if they fit, and every product is a small run of its own.
"""
