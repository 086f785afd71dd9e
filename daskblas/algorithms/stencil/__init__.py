"""Many steps of a stencil for each read of the grid, on tiles with deep halos.

`steps` describes the work, `plan` chooses the tiles and the depth, `graph` is the algorithm, and `tasks` is
what runs on the workers.
"""
