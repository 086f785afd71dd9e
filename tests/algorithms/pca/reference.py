import dask
import numpy as np

NAMES = "components", "scores", "explained_variance", "explained_variance_ratio", "mean", "scale"


def planted(shape, dtype="f8", seed=0, factors=8):
    """Factors of falling strength, noise, and columns of different means and spreads."""
    rng, (m, n) = np.random.default_rng(seed), shape

    def normal(*shape):
        return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if "c" in dtype else 0)

    a = normal(m, factors) * 0.8 ** np.arange(factors) @ normal(factors, n) + 0.1 * normal(m, n)
    return (a * rng.uniform(1, 2, n) + normal(n)).astype(dtype)


def exact(a, k, center=True, scale=False, weights=None):
    a = a.astype(np.result_type(a, float))
    kept = ~np.isnan(a).all(0)
    is_constant = (a == a[0]).all(0)
    mean, spread = a.mean(0) * center, np.where(scale & ~is_constant, a.std(0), np.where(kept, 1, np.nan))
    z = np.where(is_constant & (scale or center), 0, a - mean)[:, kept] / spread[kept]
    z = z if weights is None else z * weights[kept]
    _, s, vh = np.linalg.svd(z, full_matrices=False)
    vh = vh[:k] * np.sign(vh[np.arange(k), abs(vh[:k]).argmax(1)]).conj()[:, None]
    components = np.full((k, len(kept)), np.nan, vh.dtype)
    components[:, kept] = vh
    found = components, z @ vh.conj().T, s[:k] ** 2 / (len(a) - 1), s[:k] ** 2 / (s @ s), mean, spread
    return dict(zip(NAMES, found, strict=True))


def computed(fit):
    return dask.compute({name: getattr(fit, name) for name in (*NAMES, "accuracy", "passes")})[0]


def assert_fit(fit, a, k, **options):
    """Variances to the tolerance; vectors to that over the relative gaps of `planted`."""
    got, wanted = fit if isinstance(fit, dict) else computed(fit), exact(a, k, **options)
    tol = 1e-4 if a.dtype.char in "fF" else 1e-6
    assert got["accuracy"] <= tol
    for name in NAMES[2:]:
        np.testing.assert_allclose(got[name], wanted[name], rtol=tol, atol=1e-14, err_msg=name)
    for name in NAMES[:2]:
        size = np.nanmax(abs(wanted[name]))
        np.testing.assert_allclose(got[name], wanted[name], rtol=0, atol=20 * tol * size, err_msg=name)
        assert got[name].dtype == (a.dtype if a.dtype.kind in "fc" else float)
    return got
