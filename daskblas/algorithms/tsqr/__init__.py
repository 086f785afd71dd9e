"""TSQR: the QR of a tall matrix, and the routines that follow from its small factor R.

`tree` fixes the order of the arithmetic, and `plan` cuts that tree into tasks. `problem` describes one
factorisation, `graph` is the algorithm, and `tasks` is what runs on the workers. `sized` and `unsized` give
`graph` its leaves and collect its results, for chunks of known and of unknown sizes.
"""
