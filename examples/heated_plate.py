"""The steady temperature of a plate with a heater and a cooling pipe. Draws heated_plate.png."""

import numpy as np
from matplotlib.figure import Figure

import daskblas

# A steel plate of 0.3 m by 0.4 m. Its left and right edges are held at 20 °C; the others are insulated.
spacing, conductivity = 0.002, 50.0  # m, W/(m K)
y, x = np.ogrid[0:0.3:151j, 0:0.4:201j]
heater = (abs(x - 0.13) < 0.041) & (abs(y - 0.1) < 0.031)
pipe = np.hypot(x - 0.27, y - 0.19) < 0.025
source = heater * 2e6 / conductivity  # 2 MW/m³
start = np.where(pipe, 5.0, 20.0)
plate = {"spacing": spacing, "boundary": ("reflect", "fixed"), "fixed": pipe}

result = daskblas.solve_poisson(start, source, rtol=1e-8, **plate)
temperature = result.x.compute()
plain = daskblas.jacobi(start, result.steps, source=source, **plate).compute()
print(result)
print(f"The hottest point has {temperature.max():.1f} °C; as many plain steps reach {plain.max():.1f} °C.")

# In the steady state, all heat leaves through the two edges and the pipe.
padded = np.pad(temperature, 1, "edge")
inflow = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:] - 4 * temperature
cooled = pipe | (x == x.min()) | (x == x.max())
assert result.converged
np.testing.assert_allclose(inflow[cooled].sum(), source.sum() * spacing**2, rtol=1e-5)

figure = Figure(figsize=(11, 4), layout="constrained")
field, history = figure.subplots(1, 2, width_ratios=(3, 2))
image = field.imshow(temperature, origin="lower", extent=(0, 0.4, 0, 0.3), cmap="inferno")
field.contour(x.ravel(), y.ravel(), temperature, levels=10, colors="white", linewidths=0.4)
field.set(title="Steady temperature", xlabel="x (m)", ylabel="y (m)")
figure.colorbar(image, label="°C")
history.semilogy(result.residuals / result.residuals[0])
history.axhline(1e-8, color="grey", linestyle="--", label="rtol")
history.set(title="Convergence", xlabel="step", ylabel="residual / first residual")
history.legend()
figure.savefig("heated_plate.png", dpi=100)
