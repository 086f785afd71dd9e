"""Products with a sparse factor, whose results are dense.

A task holds a tile of the result and one piece of the other factor, and streams the sparse one past them in
bands of stored rows. If the sum runs over those rows, tasks share them out and their tiles are added up.
Otherwise each task makes some rows of the tile.
"""
