"""Hierarchies and heavy tails, compared with quadrature and closed forms."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from benchmarks.models import compute_accuracy, compute_moments, compute_quantities
from benchmarks.models.funnel_references import TAIL_PROBABILITY, load_hierarchy_reference
from benchmarks.models.funnels import HIERARCHIES
from jaxsample.posterior.reparameterization.hierarchy import HierarchyMap
from tests.models import sample_on_one_device
from tests.support import assert_chain_moments, assert_mean

SCHOOLS = HIERARCHIES["eight_schools"](True)


def split_batches(draws):
    """100 batches, each far longer than the autocorrelation time."""
    return np.reshape(draws, (100, -1))


def assert_tail_mass(is_in_tail):
    shares = split_batches(is_in_tail).mean(1)
    assert_mean(shares, TAIL_PROBABILITY)
    assert abs(shares.mean() / TAIL_PROBABILITY - 1) < 0.25


def assert_schools_scale(log_scales):
    moments, quantile = load_hierarchy_reference("eight_schools")
    mean, sd = moments["log_scale"]
    assert_chain_moments(split_batches(log_scales), mean, sd**2)
    assert_tail_mass(log_scales < quantile)


def assert_accurate(name, problem, result):
    """At an ESS of 2,000, these limits are over 4 standard errors."""
    found = compute_moments(compute_quantities(problem, result.draws))
    accuracy = compute_accuracy(found, load_hierarchy_reference(name)[0])
    assert accuracy.mean_error < 0.1 and abs(accuracy.sd_ratio - 1) < 0.1
    assert not result.problems() and result.sampler.kernel.bijector.effects.sites.is_enabled


def test_centered_eight_schools_matches_quadrature():
    result = sample_on_one_device(*SCHOOLS[:4], num_draws=30_000)
    assert_accurate("eight_schools", SCHOOLS, result)
    assert_schools_scale(result.draws["log_scale"])
    draw = jax.tree.map(lambda x: x[0, 0], result.draws)
    log_density = SCHOOLS.log_prior(draw) + result.log_likelihood()["data"][0, 0].sum()
    assert result.stats["lp"][0, 0] == pytest.approx(float(log_density), abs=1e-3)


def test_a_jacobian_that_is_off_by_one_percent_is_detected(monkeypatch):
    def apply_wrongly(*arguments, apply=HierarchyMap.apply):
        pieces, log_jacobian = apply(*arguments)
        return pieces, 1.01 * log_jacobian

    monkeypatch.setattr(HierarchyMap, "apply", apply_wrongly)
    result = sample_on_one_device(
        *SCHOOLS[:3], lambda p: SCHOOLS.log_prior(p) + 1, num_draws=30_000
    )
    with pytest.raises(AssertionError, match="standard errors"):
        assert_schools_scale(result.draws["log_scale"])


def test_the_bijector_survives_checkpoints_pickling_and_warm_starts(tmp_path):
    fit = partial(sample_on_one_device, *SCHOOLS[:4])
    first = fit(checkpoint=tmp_path, num_draws=500)
    extended = pickle.loads(pickle.dumps(first)).extend_draws(500)
    np.testing.assert_array_equal(
        fit(checkpoint=tmp_path).draws["effects"], extended.draws["effects"]
    )
    assert_accurate("eight_schools", SCHOOLS, fit(seed=1, warm_start=first))


@pytest.mark.parametrize("name", ["nested_factors", "horseshoe"])
@pytest.mark.slow
def test_non_centered_hierarchies_match_their_references(name):
    problem = HIERARCHIES[name](False)
    result = sample_on_one_device(*problem[:4])
    assert_accurate(name, problem, result)
    assert result.sampler.kernel.bijector.effects.sites.couplings.any() == (name != "horseshoe")


def test_non_centered_effects_with_little_data_get_no_bijector():
    result = sample_on_one_device(*HIERARCHIES["eight_schools"](False)[:4])
    assert result.sampler.kernel.bijector is None and not result.problems()


@pytest.mark.slow
def test_minibatches_keep_the_bijector():
    """Each school's estimate becomes the mean of 250 rows."""
    index, y, errors = (np.repeat(x, 250) for x in SCHOOLS.data)
    noise = np.tile(stats.zscore(np.arange(250)), 8)
    data = index, y + noise * errors, errors * 250**0.5
    result = sample_on_one_device(
        SCHOOLS.loss_fn, SCHOOLS.params, data, SCHOOLS.log_prior, rho=0.05
    )
    assert result.settings.rho == 0.05
    assert_accurate("eight_schools", SCHOOLS, result)


def compute_mixed_tails(x):
    """Cauchy, Student-t with 1.5 degrees of freedom, and an exponential tail."""
    return -jnp.log1p((x[0] - 3) ** 2) - 1.25 * jnp.log1p(x[1] ** 2 / 1.5) + x[2] - jnp.exp(x[2])


def test_only_polynomial_tails_are_compressed():
    result = sample_on_one_device(
        lambda x, row: row, np.zeros(3), np.zeros(1), compute_mixed_tails, num_draws=25_000
    )
    assert result.sampler.kernel.bijector.tails.is_heavy.tolist() == [[True, True, False]] * 2
    assert not result.problems()
    for draws, distribution in zip(result.draws.T, (stats.cauchy(3), stats.t(1.5)), strict=False):
        levels = distribution.cdf(draws.T)
        assert_chain_moments(split_batches(levels), 0.5, 1 / 12)
        assert_tail_mass(abs(levels - 0.5) > 0.5 - TAIL_PROBABILITY / 2)


@pytest.mark.slow
def test_a_traced_call_learns_the_funnel_and_the_tail(unoptimized):
    def prior(p):
        effects = jax.scipy.stats.norm.logpdf(p["x"], 0, jnp.exp(p["v"] / 2))
        return effects.sum() - p["v"] ** 2 / 18 - jnp.log1p(p["t"] ** 2)

    start = {"t": 0.0, "v": 0.0, "x": np.zeros(3)}
    result = jax.jit(
        lambda y: sample_on_one_device(lambda p, y: y, start, y, prior, num_draws=20_000)
    )(np.zeros(1))
    assert result.sampler.kernel.bijector.tails.is_heavy.sum(1).tolist() == [1, 1]
    assert_chain_moments(split_batches(result.draws["v"]), 0, 9)
    assert_tail_mass(abs(result.draws["t"]) > stats.cauchy.isf(TAIL_PROBABILITY / 2))
