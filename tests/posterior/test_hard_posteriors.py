"""Models on which samplers fail silently. Each result must be correct or report its problem."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from jax.tree_util import Partial

import jaxsample as js
from benchmarks.models import MODELS, compute_accuracy, compute_moments, compute_quantities
from jaxsample import posterior
from jaxsample._core.pytree import replace_unchecked
from tests.models import (
    Y,
    assert_moments_close,
    location_loss,
    regression_loss,
    sample_on_one_device,
)
from tests.support import ROOT, compute_grid_moments, make_key

NORMALS = np.random.default_rng(0).normal(size=1000)


def sample_with_warnings(*arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = sample_on_one_device(*arguments, **options)
    text = " ".join(str(x.message) for x in caught if x.category is js.chains.SamplingWarning)
    assert ("Exact posterior" in str(result)) == (not text)
    return result, text


@pytest.mark.parametrize("name", ["radon", "kilpisjarvi", "lynx_hare"])
@pytest.mark.slow
def test_real_models_match_their_references(name):
    """A centered hierarchy with a spike, a correlation of 0.99999, and a minor mode."""
    problem = MODELS[name]()
    result = sample_on_one_device(problem.loss_fn, problem.params, problem.data, problem.log_prior)
    accuracy = compute_accuracy(
        compute_moments(compute_quantities(problem, result.draws)), problem.reference
    )
    assert accuracy.mean_error < 0.15 and abs(accuracy.sd_ratio - 1) < 0.1 and not result.problems()


def test_centered_random_walk_is_reported_with_its_remedy():
    def log_prior(p):
        return (
            norm.logpdf(jnp.diff(p["walk"], prepend=0), 0, jnp.exp(p["u"])).sum() - p["u"] ** 2 / 18
        )

    start = {"u": 0.0, "walk": np.zeros(30)}
    options = {"num_warmup": 2000, "steps_per_draw": 20}
    text = sample_with_warnings(lambda p, row: row, start, np.zeros(1), log_prior, **options)[1]
    assert "not converged" in text and "standardized innovations" in text


def test_one_outlying_group_among_300():
    means = np.r_[0, 2000, np.zeros(298)]
    data = np.arange(300), means

    def loss(effects, row):
        return (effects[row[0]] - row[1]) ** 2 / 2

    result = sample_on_one_device(loss, np.zeros(300), data, posterior.gaussian_prior(1e6))
    assert_moments_close(result.draws, means, np.ones(300))
    assert result.diagnosis.num_entries == 300 and not result.problems()


@pytest.mark.slow
def test_two_of_300_columns_are_nearly_collinear():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 300)).astype("f")
    x[:, 3] = x[:, 1] + 1e-3 * rng.normal(size=1000)
    y = x[:, 0] + NORMALS
    covariance = np.linalg.inv(x.T.astype(float) @ x + np.eye(300) / 100)
    result = sample_on_one_device(
        regression_loss, np.zeros(300), (x, y), posterior.gaussian_prior(10)
    )
    assert result.settings.preconditioner == "diagonal plus low rank" and not result.problems()
    assert_moments_close(result.draws, covariance @ x.T @ y, np.diag(covariance))


def plateau_loss(p, row):
    return (p[0] - row[0]) ** 2 / 2 - row[1] * jnp.logaddexp(-(p[1] ** 2) / 2, -5)


@pytest.mark.slow
def test_plateau_is_sampled_or_reported():
    data, prior = (NORMALS[:100], np.arange(100) == 7), posterior.gaussian_prior(100)
    for seed in range(3):
        result, text = sample_with_warnings(plateau_loss, np.zeros(2), data, prior, seed=seed)
        assert text or result.draws[..., 1].std() == pytest.approx(63.5, rel=0.15)
        assert "float32" not in text


@pytest.mark.slow
def test_chains_on_a_tilted_ridge_are_not_moved_to_a_minor_mode():
    def loss(x, _):
        along, across = (x[1] + x[2]) / 2**0.5, (x[1] - x[2]) / 2**0.5
        ridge = norm.logpdf(x[0], -1, 0.003) + norm.logpdf(along, 10) + norm.logpdf(across, 0, 0.01)
        minor = norm.logpdf(x[0], 1, 0.003) + norm.logpdf(x[1:]).sum()
        return -jnp.logaddexp(np.log(0.99) + ridge, np.log(0.01) + minor)

    for seed in range(3):
        result, text = sample_with_warnings(loss, np.zeros(3), np.zeros(1), None, seed=seed)
        assert (result.draws[..., 0] < 0).mean() == pytest.approx(0.99, abs=0.008)
        assert not text and not result.relocation_counts.any()


def test_chains_in_a_negligible_mode_are_relocated_and_reported():
    def loss(x, _):
        return -jnp.logaddexp(-((x - 1) ** 2) * 1e3, -((x + 1) ** 2) * 1e3 - 50)

    result, text = sample_with_warnings(loss, 0.0, np.zeros(1), None)
    assert_moments_close(result.draws, 1, 1 / 2e3)
    assert not text and "warmup moved 2 of 4 chains" in str(result)


@pytest.mark.slow
def test_one_outlying_group_among_700_with_60_rows_each():
    data = np.load(ROOT / "tests/data/far_group.npz")
    groups, y = data["group"], data["y"]

    def loss(means, row):
        return (means[row[0]] - row[1]) ** 2 / 2

    result = sample_on_one_device(
        loss, np.zeros(700), (groups, y), posterior.gaussian_prior(1e6), seed=7
    )
    counts = np.bincount(groups)
    assert_moments_close(result.draws, np.bincount(groups, y) / counts, 1 / counts)
    assert result.settings.warmup_gradients < 10_000 and not result.problems()


def test_divergence_rate_is_reported_together_with_other_problems():
    result = sample_on_one_device(location_loss, 0.0, Y, None)
    counts = np.zeros((4, 1000))
    counts[0, :40] = 1

    def describe(**stats):
        return str(replace_unchecked(result, stats=result.stats | stats))

    harmless = describe(num_divergent=counts)
    assert "Exact posterior" in harmless
    assert "40 of 4,000 trajectories (1%) diverged, which does no harm" in harmless
    stats = result.stats | {"num_divergent": counts, "num_divergent_when_short": counts}
    draws = result.draws + np.linspace(0, 1, 1000)
    broken = type(result)(
        draws, stats, result.state, settings=result.settings, sampler=result.sampler
    )
    precision, convergence, divergences = replace_unchecked(broken, roughness=1.0).problems()
    assert "float64" in precision and "not converged" in convergence
    assert "40 of 4,000" in divergences and "target_accept_prob=0.99" in divergences
    assert "innovations" not in convergence + divergences and "default" not in convergence


def test_modes_without_jumps_are_reported_and_transform_resolves_it(monkeypatch):
    """As under jit, or with too many parameters for the search."""

    def loss(root, y):
        return (root**2 - y) ** 2 / 2

    monkeypatch.setattr("jaxsample.posterior.modes.search.MAX_DENSE_SIZE", 0)
    for seed in range(3):
        assert "different modes" in sample_with_warnings(loss, 0.0, Y + 3, None, seed=seed)[1]
    assert not sample_with_warnings(loss, 0.0, Y + 3, None, transform=jnp.square)[1]


def test_short_run_names_unconverged_entries_and_more_draws_resolve_it():
    arguments = location_loss, 0.0, Y, None
    assert (
        "not converged" in (text := sample_with_warnings(*arguments, num_draws=20)[1])
        and "params (R-hat" in text
    )
    assert not sample_with_warnings(*arguments, num_draws=400)[1]


def test_no_warmup_still_starts_in_the_posterior():
    result = sample_on_one_device(location_loss, 500.0, Y, None, num_warmup=0, rho=0.5)
    assert result.batch_sizes.mean() == pytest.approx(10, 0.05)
    assert abs(result.draws[:, 0] - Y.mean()).max() < 1


def test_improper_posterior_is_reported():
    text = sample_with_warnings(lambda m, y: location_loss(m[0], y), np.zeros(2), Y, None)[1]
    assert "proper prior" in text and "params[1]" in text


def shifted_loss(constant, m, y):
    return (m - y) ** 2 / 2 + constant


def poisson_loss(log_rate, count):
    return jnp.exp(log_rate) - count * log_rate


def rounded_loss(m, y):
    return (m.astype(jnp.bfloat16).astype(m.dtype) - y) ** 2 / 2


def tight_loss(m, y):
    return ((m - y) / 1e-6) ** 2 / 2


IMPRECISE = {
    "a constant": (Partial(shifted_loss, 1e6), 3 + NORMALS),
    "an outlier": (Partial(shifted_loss, 0.0), np.r_[1e6, NORMALS[1:]]),
    "large counts": (poisson_loss, np.round(1e5 + 316 * NORMALS)),
    "tiny noise": (tight_loss, np.float32(1 + 1e-6 * NORMALS)),
    "a loss in bfloat16": (rounded_loss, 12 + NORMALS),
}


@pytest.mark.parametrize("name", IMPRECISE)
@pytest.mark.slow
def test_float32_precision_loss_suggests_float64(name):
    loss, y = IMPRECISE[name]
    assert "Use float64" in sample_with_warnings(loss, 0.0, y, None)[1]


def test_float64_resolves_the_precision_loss(x64):
    for name in ("a constant", "an outlier"):
        loss, y = IMPRECISE[name]
        result, text = sample_with_warnings(loss, 0.0, y, None)
        assert not text
        assert_moments_close(result.draws, y.mean(), 1e-3)


def test_half_precision_weights_are_sampled_in_float32():
    result = sample_on_one_device(Partial(shifted_loss, 0.0), jnp.bfloat16(0), 12 + NORMALS, None)
    assert_moments_close(result.draws, 12 + NORMALS.mean(), 1e-3)


def test_user_functions_are_traced_at_the_highest_precision(mock_accelerator, unoptimized):
    precisions = {}

    def record_precision(name, value):
        precisions.setdefault(name, set()).add(jax.config.jax_default_matmul_precision)
        return value

    with jax.default_matmul_precision("bfloat16"):
        result = sample_on_one_device(
            lambda m, y: record_precision("loss", location_loss(m, y)),
            0.0,
            Y,
            lambda m: record_precision("prior", 0.0),
            transform=lambda m: record_precision("transform", m),
        )
        js.run(make_key(), result.sampler, 1.0, num_draws=30, devices=jax.devices()[:1])
    assert precisions == {name: {"highest"} for name in ("loss", "prior", "transform")}


@jax.custom_vjp
def callback_exp(x):
    return jax.pure_callback(np.exp, jax.typeof(x), x, vmap_method="expand_dims")


callback_exp.defvjp(lambda x: (callback_exp(x),) * 2, lambda value, g: (value * g,))


def ode_exp(x):
    return odeint(lambda y, _, x: x * y, 1.0, np.array([0.0, 1.0]), x, rtol=1e-6, mxstep=100)[1]


@pytest.mark.parametrize(("exp", "n"), [(callback_exp, 20), (ode_exp, 40_000)])
@pytest.mark.slow
def test_loss_needs_only_reverse_mode_derivatives(exp, n):
    """The tall model tries the Laplace approximation first."""
    counts = np.random.default_rng(0).poisson(40 / n, n)
    result = sample_on_one_device(
        lambda x, k: exp(x) / n - k * x + 0 * jnp.sin(k * x), 0.0, counts, None
    )
    grid = np.linspace(2.5, 5, 1001)
    assert_moments_close(
        result.draws, *compute_grid_moments(grid, counts.sum() * grid - np.exp(grid))
    )
