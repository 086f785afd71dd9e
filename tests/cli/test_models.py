"""The commands `ridge` and `gp`."""

import json

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import Ridge

from daskblas.cli import main
from tests.helpers import load, store, values


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the report of a command line, or its error."""
    monkeypatch.chdir(tmp_path)

    def command(line):
        status, printed = main([*line.split(), "--json"]), capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return command


def test_ridge(run):
    a, b, w = values((200, 5)) + 4, values(200, seed=1), values(200, seed=2) ** 2
    store("a", a, (50, 5)), store("b", b, (50,)), store("w", w, (50,))
    line = "ridge a b --alphas 0.1,30 --weights w --coef coef --intercept c --gcv gcv"
    assert run(line)["tasks"] > 0 == run(line)["tasks"]
    for i, alpha in enumerate([0.1, 30]):
        model = Ridge(alpha).fit(a, b, w)
        np.testing.assert_allclose([*load("coef")[i], load("c")[i]], [*model.coef_, model.intercept_])
    assert load("gcv").shape == (2,)
    run("ridge a b --alphas 2 --coef plain")
    np.testing.assert_allclose(load("plain"), [Ridge(2, fit_intercept=False).fit(a, b).coef_])
    assert "alphas must be finite and not negative" in run("ridge a b --alphas 1,-2 --coef x")


@pytest.mark.parametrize("lower", ["", "--lower"])
def test_gp_and_its_stored_factor(run, lower):
    x, y, new, kernel = values((60, 2)), values(60, seed=1), values((7, 2), seed=2), RBF(0.8, "fixed")
    model = GaussianProcessRegressor(kernel, alpha=0.1).fit(x, y)
    k = kernel(x) + 0.1 * np.eye(60)
    (
        store("k", k, (20, 20)),
        store("y", y, (60,)),
        store("c", kernel(x, new), (20, 7)),
        store("p", np.ones(7), (7,)),
    )
    mean, deviation = model.predict(new, return_std=True)
    wanted = {
        "weights": model.alpha_,
        "inv-diagonal": np.linalg.inv(k).diagonal(),
        "log-likelihood": model.log_marginal_likelihood_value_,
        "mean": mean,
        "variance": deviation**2,
    }
    flops = []
    for i, start in enumerate(["k y --factor f", "f y --factored"]):
        outputs = " ".join(f"--{name} {name}{i}" for name in wanted)
        flops.append(run(f"gp {start} {lower} --cross c --prior p {outputs}")["flops"])
        for name, value in wanted.items():
            np.testing.assert_allclose(load(f"{name}{i}"), value, rtol=1e-10)
    np.testing.assert_allclose(load("f"), model.L_ if lower else model.L_.T, atol=1e-13)
    assert 60**3 / 3 <= flops[0] - flops[1] < 2 * 60**3 / 3  # one factorisation served all


def test_gp_names_what_is_missing(run):
    store("k", np.eye(4), (2, 2)), store("y", np.ones(4), (4,)), store("z", np.ones(4, complex), (4,))
    store("c", np.ones((4, 3)), (2, 3))
    assert "need --cross" in run("gp k y --mean out")
    assert "needs --prior" in run("gp k y --cross c --variance out")
    assert "--cross must be a matrix with the 4 rows" in run("gp k y --cross y --mean out")
    assert "--prior must have shape (3,)" in run("gp k y --cross c --prior y --variance out")
    assert "real arrays only" in run("gp k z --weights out")
