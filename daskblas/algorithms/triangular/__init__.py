"""Triangular solves, and what else follows from a triangular factor.

graph.py, plan.py, tasks.py                  substitution on the tile DAG: a step makes one tile of x
band_graph.py, band_plan.py, band_tasks.py   substitution by bands: a task solves for whole columns of x
determinant.py                               the determinant, from the factor's diagonal tiles
"""
