"""What daskblas adds to a cluster's scheduler and workers. `cluster.install` lists and registers it.

In these files a *task* or a *worker* is the scheduler's state of one, a `TaskState` or a `WorkerState`.
"""
