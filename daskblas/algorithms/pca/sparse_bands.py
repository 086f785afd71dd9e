from daskblas.algorithms.pca.bands import DenseBands

bands_of = DenseBands.choices
