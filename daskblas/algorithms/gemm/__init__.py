"""Products of matrices and tensors: C = α·A·Bᵀ + β·C₀.

`contraction` brings the axes into that form, `recipe` describes the product, `plan` chooses its tiles,
`graph` adds the tasks, and `tasks` and `panels` run on the workers. `sharing` joins products that read the
same matrix, and `unsized` multiplies arrays whose sizes are unknown.
"""
