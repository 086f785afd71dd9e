"""Principal components of the standardised matrix Z, as the leading eigenpairs of MᴴM.

M is Z or, if the plan is `transposed`, Zᵀ. A pass goes over M in bands of rows, and one task then advances
the fit. The plan lists the passes that may be needed; those after the tolerance is met do nothing.
"""
