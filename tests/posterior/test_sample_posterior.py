"""`sample_posterior` against independent reference values."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy.special import expit

import jaxsample as js
from jaxsample import posterior
from jaxsample._core.pytree import replace_unchecked
from tests.models import (
    PRIOR,
    Y,
    assert_moments_close,
    location_loss,
    logistic_loss,
    regression_loss,
    sample_on_one_device,
)
from tests.posterior.nuts_references import load_cancer_data, load_reference
from tests.support import compute_grid_moments, make_key


def compute_quadrature_moments(energy, low, high):
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 150).T), -1).reshape(-1, 2)
    return compute_grid_moments(grid, [-energy(w) for w in grid])


def make_regression_problem(n, size, decades):
    rng, scales = np.random.default_rng(0), np.logspace(-decades, decades, size)
    x = ((rng.normal(size=(n, size)) + 3 * rng.normal(size=(n, 1)) + 2) * scales).astype("float32")
    y = (x @ (rng.normal(size=size) / scales) + rng.normal(size=n)).astype("float32")
    covariance = np.linalg.inv(x.T.astype(float) @ x + np.eye(size) / 100**2)
    return (x, y), covariance @ (x.T.astype(float) @ y), np.diag(covariance)


def test_correlated_unscaled_regression_exact_and_audited():
    data, mean, variance = make_regression_problem(50_000, 8, 2)
    arguments = regression_loss, np.zeros(8), data, posterior.gaussian_prior(100)
    result = sample_on_one_device(*arguments)
    assert_moments_close(result.draws, mean, variance)
    assert result.settings.rho < 0.1 and result.batch_sizes.mean() == pytest.approx(
        50_000 * result.settings.rho, rel=0.1
    )
    assert result.r_hat.max() < 1.01 and result.ess.min() > 1000 and not result.problems()
    assert "Exact posterior: 4 chains x 1000 draws" in str(result)
    np.testing.assert_array_equal(sample_on_one_device(*arguments).draws, result.draws)
    assert_moments_close(sample_on_one_device(*arguments, exact=False).draws, mean, variance)

    stuck = replace_unchecked(
        result, stats={**result.stats, "is_accepted": np.arange(4)[:, None] > np.zeros(1000)}
    )
    assert not stuck.ess.any() and "Chains [0] are stuck" in str(stuck)


@pytest.mark.slow
def test_a_million_examples_in_float32():
    data, mean, variance = make_regression_problem(1_000_000, 3, 1)
    result = sample_on_one_device(regression_loss, np.zeros(3), data, posterior.gaussian_prior(100))
    assert result.draws.dtype == "float32" and result.sampler.checks_per_pass > 1
    assert_moments_close(result.draws, mean, variance)


def build_logistic_energy(x, y, prior_scale):
    return lambda w: (np.logaddexp(0, x @ w) - y * (x @ w)).sum() + w @ w / 2 / prior_scale**2


@pytest.mark.slow
def test_heavy_tailed_features():
    rng = np.random.default_rng(0)
    x = rng.standard_t(1.2, (3000, 2))
    y = (rng.random(3000) < expit(x @ [1, -0.5])).astype(int)
    result = sample_on_one_device(
        logistic_loss, np.zeros(2), (x, y), posterior.gaussian_prior(3), rho=0.05
    )
    assert result.settings.is_weighted and result.batch_sizes.mean() == pytest.approx(150, 0.05)
    assert_moments_close(
        result.draws,
        *compute_quadrature_moments(build_logistic_energy(x, y, 3), [0.7, -0.8], [1.4, -0.2]),
    )


@pytest.mark.slow
def test_a_parameter_that_few_examples_inform():
    x, y = np.ones((3000, 2)), (np.random.default_rng(0).random(3000) < 0.4).astype(int)
    x[4:, 1], y[:4] = 0, 1
    arguments = logistic_loss, np.zeros(2), (x, y), posterior.gaussian_prior(3)
    expected = compute_quadrature_moments(build_logistic_energy(x, y, 3), [-0.7, -5], [-0.1, 16])
    result = sample_on_one_device(*arguments, rho=0.02)
    assert result.settings.is_weighted and result.batch_sizes.mean() == pytest.approx(60, 0.05)
    assert result.sampler.kernel.surrogate.inclusion.probabilities[:4].min() > 0.99
    assert_moments_close(result.draws, *expected)
    assert_moments_close(sample_on_one_device(*arguments, rho=0.002).draws, *expected)


@pytest.mark.slow
def test_unusable_rho_raises():
    def loss(m, y):
        return jnp.cos(40 * m + 1000 * y) / 3 + (m - y) ** 2 / 2

    with pytest.raises(ValueError, match=r"cannot move at rho = 0.01.*rho = 1 works"):
        sample_on_one_device(loss, 1.0, Y, PRIOR, rho=0.01)
    with pytest.raises(ValueError, match=r"surrogate is off.*exact=True"):
        options = {"num_draws": 100, "num_warmup": 200, "steps_per_draw": 10}
        sample_on_one_device(loss, 1.0, Y, PRIOR, rho=0.6, exact=False, **options)


def test_large_data_with_rare_rows_uses_weighted_minibatches_by_default():
    rng = np.random.default_rng(0)
    x, y = np.ones((60_000, 2)), (rng.random(60_000) < 0.3).astype(int)
    x[:, 1] = np.isin(np.arange(60_000), np.r_[np.flatnonzero(y)[-9:], np.flatnonzero(1 - y)[:2]])
    result = sample_on_one_device(logistic_loss, np.zeros(2), (x, y), posterior.gaussian_prior(3))
    assert result.settings.rho < 0.02 and result.settings.is_weighted
    assert result.sampler.kernel.checks_with_batch and result.sampler.checks_per_pass > 1
    rows, counts = np.unique(np.c_[x, y], axis=0, return_counts=True)

    def energy(w):
        logits = rows[:, :2] @ w
        return counts @ (np.logaddexp(0, logits) - rows[:, 2] * logits) + w @ w / 18

    assert_moments_close(result.draws, *compute_quadrature_moments(energy, [-0.9, -2], [-0.8, 8]))


def test_a_box_prior_with_mass_at_its_edge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2)) + rng.normal(size=(300, 1))
    y = x @ [1.2, 0.3] + rng.normal(size=300)
    result = sample_on_one_device(
        regression_loss, np.zeros(2), (x, y), lambda w: jnp.where((abs(w) <= 1).all(), 0, -jnp.inf)
    )
    expected = compute_quadrature_moments(
        lambda w: ((x @ w - y) ** 2).sum() / 2, [0.85, 0.1], [0.9995, 0.7]
    )
    assert_moments_close(result.draws, *expected)


def test_breast_cancer_against_nuts():
    result = sample_on_one_device(
        logistic_loss, np.zeros(31), load_cancer_data(), posterior.gaussian_prior(1)
    )
    assert_moments_close(result.draws, *load_reference("cancer"))


@pytest.mark.slow
def test_average_losses_resume_and_give_the_conjugate_posterior(tmp_path):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4000, 3)), rng.normal(size=4000)

    def loss(params, example):
        return regression_loss(params["used"], example)

    def run(num_draws):
        start, prior = {"idle": np.zeros(300), "used": np.zeros(3)}, posterior.gaussian_prior(0.2)
        options = {
            "inverse_temperature": 50,
            "rho": 0.4,
            "checkpoint": tmp_path,
            "num_draws": num_draws,
        }
        return sample_on_one_device(loss, start, (x, y), prior, **options)

    first, result = run(400), run(1000)
    np.testing.assert_array_equal(result.draws["used"][:, :400], first.draws["used"])
    assert result.batch_sizes.mean() < 1700 and result.settings.control_variate == "average"
    covariance = np.linalg.inv(x.T @ x / 80 + 25 * np.eye(3))
    assert_moments_close(result.draws["used"], covariance @ x.T @ y / 80, np.diag(covariance))
    assert result.draws["idle"].std() == pytest.approx(0.2, rel=0.01)


def test_nan_losses_during_adaptation_shrink_the_step():
    def loss(theta, y):
        return jnp.where(abs(theta - 1) > 0.02, jnp.nan, location_loss(theta, y))

    with pytest.warns(js.chains.SamplingWarning, match="nonfinite"):
        result = js.sample_posterior(make_key(), loss, 1, Y, log_prior=PRIOR, num_chains=3)
    grid = np.linspace(0.98, 1.02, 2001)
    assert_moments_close(
        result.draws, *compute_grid_moments(grid, -10 * (grid - Y.mean()) ** 2 - grid**2 / 8)
    )


@pytest.mark.slow
def test_many_weights_use_flat_memory_and_report_poor_convergence(monkeypatch):
    monkeypatch.setattr(posterior.adaptation.target, "_MAX_WINDOW_ENTRIES", 2**18)

    def loss(params, y):
        return ((ravel_pytree(params)[0] - y) ** 2).sum() / 2

    def measure_peak_bytes(num_warmup):
        tracemalloc.start()
        with pytest.warns(js.chains.SamplingWarning, match="not converged"):
            result = sample_on_one_device(
                loss,
                [np.zeros(30_000)],
                Y[:1],
                None,
                num_warmup=num_warmup,
                num_draws=20,
                num_chains=1,
                steps_per_draw=1,
                transform=lambda p: p[0][:3],
            )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.settings.preconditioner.startswith("diagonal")
        return peak_bytes

    assert measure_peak_bytes(200) * 1.2 > measure_peak_bytes(2000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho": "best"}, "rho must be"),
        ({"rho": 2}, "rho must be"),
        ({"target_accept_prob": 1}, "target_accept_prob must be"),
        ({"max_num_integration_steps": 0}, "max_num_integration_steps must be at least 1"),
        ({"num_chains": 0}, "num_chains must be at least 1"),
        ({"num_draws": 10**12}, r"GB of memory.*`thin`.*`transform`"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sample_on_one_device(location_loss, 1.0, Y, PRIOR, **options)
