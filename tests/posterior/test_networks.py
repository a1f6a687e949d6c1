"""Networks: a fit and a mass matrix for each chain, judged on what they predict."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm

import jaxsample as js
from jaxsample._core.pytree import replace_unchecked
from jaxsample.chains import engine
from jaxsample.posterior.adaptation import empirical_fisher
from jaxsample.posterior.model.model import make_model
from tests.models import assert_moments_close, regression_loss, sample_on_one_device
from tests.posterior.nuts_references import (
    NETWORK_LOSS,
    PRIOR,
    compute_hierarchical_prior,
    init_hierarchical_network,
    init_network,
    load_reference,
    make_sine_data,
    predict,
)
from tests.support import compute_grid_moments, make_key

DATA = make_sine_data(40, 0.5)


@pytest.fixture(scope="module")
def result():
    return sample_on_one_device(NETWORK_LOSS, init_network, DATA, PRIOR)


def test_tanh_network_matches_nuts(result):
    assert_moments_close(jax.vmap(jax.vmap(predict))(result.draws), *load_reference("network"))
    assert result.settings.is_network and result.settings.adapts_each_chain
    assert "every step used all the data" in str(result) and "40 examples' losses" in str(result)
    assert "over 12 parameters" in str(result) and not result.problems()
    step_size, mass_matrix, *_ = result.sampler.kernel.parameters
    assert len(np.unique(step_size)) == len(np.unique(mass_matrix.scales[:, 0])) == 4


def test_long_exact_run_prints_its_time_and_names_minibatches(result, monkeypatch, capsys):
    monkeypatch.setattr("jaxsample.chains.progress.LONG_RUN_SECONDS", 0)
    monkeypatch.setattr("jaxsample.posterior.planning.run_time._MIN_TIMED_SECONDS", 0)
    sample_on_one_device(NETWORK_LOSS, init_network, DATA, PRIOR, is_network=True)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Estimated time: ") and "exact=False takes minibatches" in line


def test_vmapped_step_uses_each_chains_parameters(result):
    scales = jax.vmap(lambda x: result.sampler.get_chain_parameters(x).mass_matrix.scales)
    expected = result.sampler.kernel.parameters.mass_matrix.scales
    np.testing.assert_array_equal(scales(result.state.chain_index), expected)


def test_stuck_and_drifting_chains_are_all_reported(result):
    def join_problems(**stats):
        return " ".join(replace_unchecked(result, stats=result.stats | stats).problems())

    is_second = np.arange(4)[:, None] == 1
    climbing = {"lp": result.stats["lp"] + is_second * np.arange(1000) / 20}
    assert "[1] is still climbing" in join_problems(**climbing)
    # Among 20,000 weights, the same drift is within the fluctuations of the log density.
    wide = replace_unchecked(result, settings=result.settings._replace(num_parameters=20_000))
    assert not replace_unchecked(wide, stats=result.stats | climbing).problems()
    text = join_problems(
        lp=result.stats["lp"] - is_second * 100,
        acceptance_rate=np.where(is_second, 0.01, np.ones(1000)),
    )
    assert "[1] fit far worse" in text and "[1] are nearly stuck" in text


def test_chains_move_when_the_step_size_is_far_too_large(result):
    """As it is when the curvature grows after warmup."""
    kernel = result.sampler.kernel
    parameters = kernel.parameters._replace(step_size=4 * kernel.parameters.step_size)
    kernel = replace_unchecked(kernel, parameters=parameters)
    start = jax.tree.map(lambda x: x[0, -1], result.draws)
    with pytest.warns(js.chains.SamplingWarning, match="num_divergent"):
        sampler = replace_unchecked(result.sampler, kernel=kernel)
        later = js.run(make_key(), sampler, start, num_draws=1000, devices=jax.devices()[:1])
    assert later.acceptance_rate[0] > 0.05 and later.stats["num_divergent"].any()


@pytest.mark.slow
def test_hierarchical_prior_on_the_weights_matches_nuts_and_is_diagnosed():
    arguments = NETWORK_LOSS, init_hierarchical_network, DATA, compute_hierarchical_prior
    found = sample_on_one_device(*arguments, is_network=True)
    assert_moments_close(found.draws["log_scale"], *load_reference("prior_scale"))
    assert "1 identified parameters; worst log_scale" in str(found) and not found.problems()
    draws = found.draws | {"log_scale": found.draws["log_scale"] + np.arange(4)[:, None]}
    (problem,) = replace_unchecked(found, draws=draws).problems()
    assert "parameters that the data can identify" in problem and "log_scale" in problem


@pytest.mark.slow
def test_random_effects_do_not_collapse_when_treated_as_a_network():
    """The joint mode is a spike at a scale of 0. The truth is by quadrature of the marginal."""
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 40
    y = 1.2 * rng.normal(size=40)[groups] + rng.normal(size=200)

    def log_prior(p):
        return norm.logpdf(p["effects"], 0, jnp.exp(p["log_tau"])).sum() + norm.logpdf(p["log_tau"])

    def loss(p, row):
        return (p["effects"][row[0]] - row[1]) ** 2 / 2

    start = {"effects": np.zeros(40), "log_tau": 0.0}
    found = sample_on_one_device(
        loss, start, (groups, y), log_prior, is_network=True, steps_per_draw=64
    )
    grid, means = np.linspace(-4, 2, 601), np.bincount(groups, y) / 5
    variances = np.exp(2 * grid[:, None]) + 1 / 5
    log_density = -(means**2 / variances + np.log(variances)).sum(1) / 2 - grid**2 / 2
    assert found.settings.adapts_each_chain
    assert_moments_close(found.draws["log_tau"], *compute_grid_moments(grid, log_density))


def test_identified_model_with_a_hidden_layer_gets_pooled_adaptation():
    """Saturating responses, whose parameters differ in scale by a factor of 10,000."""
    rng = np.random.default_rng(0)
    x, slopes = rng.normal(size=(400, 4)), np.array([1e-2, 1, 1e2, 1])
    y = np.tanh(x) @ np.ones(4) + 0.1 * rng.normal(size=400)

    def loss(p, row):
        return (
            (jnp.tanh(row[0] * jnp.exp(p["log_rate"])) / slopes @ p["v"] - row[1]) / 0.1
        ) ** 2 / 2

    start = {"log_rate": np.zeros(4), "v": slopes}
    found = sample_on_one_device(loss, start, (x, y), lambda p: -(p["log_rate"] ** 2).sum() / 2)
    assert found.settings.is_network and not found.settings.adapts_each_chain
    assert "8 identified parameters" in str(found) and "Exact posterior" in str(found)
    assert (abs(found.draws["v"].mean((0, 1)) - slopes) < 4 * found.draws["v"].std((0, 1))).all()
    assert found.ess["v"].min() > 1000


@pytest.mark.slow
def test_low_inverse_temperature_enables_minibatching():
    options = {"inverse_temperature": 40, "num_chains": 2, "steps_per_draw": 30, "num_warmup": 6000}
    arguments = NETWORK_LOSS, init_network(make_key()), make_sine_data(20_000, 0.1), PRIOR
    found = sample_on_one_device(*arguments, transform=predict, is_network=True, **options)
    assert found.settings.rho < 0.2 and found.settings.control_variate == "average"
    # The reference has a fortieth of the rows, and so a slightly different posterior.
    mean, variance = load_reference("tempered_network")
    np.testing.assert_allclose(found.draws.std((0, 1)), variance**0.5, rtol=0.2)
    assert (abs(found.draws.mean((0, 1)) - mean) < 0.4 * variance**0.5).all()


def test_fisher_mass_matrix_removes_the_largest_eigenvalues():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 40)) + 5 * rng.normal(size=(2000, 3)) @ rng.normal(size=(3, 40))
    model = make_model(regression_loss, (x, rng.normal(size=2000)), None, PRIOR)
    factor = empirical_fisher.estimate_fisher_mass_matrix(
        model, np.zeros(40, "f"), np.ones(40), np.full(40, np.nan), rng.normal(size=(16, 40))
    ).apply(np.eye(40))
    assert np.linalg.cond(x.T @ x) > 1000 and np.linalg.cond(factor @ x.T @ x @ factor.T) < 30


@pytest.mark.filterwarnings("ignore::jaxsample.chains.SamplingWarning")
def test_large_network_has_a_diagonal_and_records_only_in_warmup(monkeypatch, unoptimized):
    monkeypatch.setattr(engine, "_SMALL_RECORD_BYTES", 0)
    monkeypatch.setattr(empirical_fisher, "_MAX_RANK", 0)
    options = {"num_draws": 50, "num_warmup": 2000, "is_network": True}
    found = sample_on_one_device(NETWORK_LOSS, init_network, DATA, PRIOR, **options)
    assert found.settings.preconditioner == "diagonal" and found.acceptance_rate.min() > 0.3
