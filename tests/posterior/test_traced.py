"""`sample_posterior` under JAX transformations, with many chains, and continued."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec
from scipy import stats

import jaxsample as js
from jaxsample.posterior.planning.host_warmup import HostWarmup
from tests.models import (
    PRIOR,
    Y,
    assert_moments_close,
    compute_location_posterior,
    location_loss,
    sample_on_one_device,
)
from tests.posterior.nuts_references import NETWORK_LOSS, init_network, make_sine_data
from tests.support import MIN_P, assert_mean, jit_unoptimized, make_key, record_compilations

NUM_FITS, BAD_FIT = 64, 5
RNG = np.random.default_rng(0)
PRIOR_SCALES = RNG.uniform(0.3, 3, NUM_FITS).astype("f")
COUNTS = RNG.poisson(RNG.gamma(2, 1, (NUM_FITS, 1)), (NUM_FITS, 3)).astype("f")
COUNTS[BAD_FIT, 0] = np.nan


def poisson_loss(log_rate, count):
    return jnp.exp(log_rate) - count * log_rate


def fit_poisson(key, counts, scale, **options):
    """The rate has a Gamma(2, scale) prior, so its posterior is a Gamma too."""

    def log_prior(log_rate):
        return 2 * log_rate - jnp.exp(log_rate) / scale

    return js.sample_posterior(key, poisson_loss, 0.0, counts, log_prior=log_prior, **options)


@pytest.fixture(scope="module")
def fits():
    def fit(*arguments):
        result = fit_poisson(*arguments)
        return result, result.ess

    return jit_unoptimized(jax.vmap(fit))(
        jax.random.split(make_key(), NUM_FITS), COUNTS, PRIOR_SCALES
    )


def test_vmap_over_keys_data_and_hyperparameters_gives_each_posterior(fits):
    result, ess = fits
    assert isinstance(result.draws, jax.Array) and result.draws.shape == (NUM_FITS, 4, 1000)
    shapes, scales = 2 + COUNTS.sum(1), 1 / (3 + 1 / PRIOR_SCALES)
    quantiles = stats.gamma.cdf(
        np.exp(result.draws), shapes[:, None, None], 0, scales[:, None, None]
    )
    quantiles = np.delete(quantiles, BAD_FIT, 0).reshape(-1, 1000)
    for level in (0.01, 0.1, 0.5, 0.9, 0.99):
        assert_mean((quantiles < level).mean(1), level)
    assert stats.kstest(quantiles[:, ::10].ravel(), "uniform").pvalue > MIN_P
    assert abs(quantiles.reshape(NUM_FITS - 1, -1).mean(1) - 0.5).max() < 0.03
    np.testing.assert_allclose(ess, result.ess, rtol=1e-5)  # inside and outside the trace


def test_invalid_data_set_is_reported_and_does_not_affect_other_fits(fits):
    result = fits[0]
    (problem,) = result.problems()
    assert problem.startswith(f"Fit {BAD_FIT}: The draws are NaN")
    assert np.isnan(result.draws).any((1, 2)).nonzero()[0].tolist() == [BAD_FIT]
    assert f"{NUM_FITS} fits of 4 chains x 1000 draws, 1 with unreliable" in str(result)
    assert np.delete(result.r_hat, BAD_FIT).max() < 1.02 and len(result.diagnosis) == NUM_FITS
    assert str(result.select_fit(0)).startswith("Exact posterior: 4 chains x 1000 draws")


def test_traced_fits_extend(fits, unoptimized):
    longer = fits[0].extend_draws(10)
    np.testing.assert_array_equal(longer.draws[..., :1000], fits[0].draws)
    assert longer.draws.shape == (NUM_FITS, 4, 1010) and np.ptp(longer.draws[0, :, 1000:]) > 0


@pytest.mark.slow
def test_pmap_pools_warmup_over_devices(unoptimized):
    fit = partial(
        fit_poisson, counts=COUNTS[0], scale=1.0, num_chains=16, num_draws=32, axis_name="d"
    )
    result = jax.pmap(fit, "d")(jax.random.split(make_key(), 4))
    assert result.draws.shape == (4, 16, 32) and len(np.unique(result.draws[..., -1])) == 64
    assert np.ptp(result.settings.step_size) == 0 and result.settings.warmup_gradients[0] < 600
    shape = 2 + COUNTS[0].sum()
    assert_mean(np.exp(result.draws).reshape(64, 32).mean(1), shape / 4)


def map_over_devices(fit):
    spec = PartitionSpec("d")
    return jax.shard_map(
        jax.vmap(fit), mesh=Mesh(jax.devices(), "d"), in_specs=spec, out_specs=spec
    )


@pytest.mark.slow
def test_given_rho_uses_minibatches_under_shard_map():
    def fit(key, y):
        return js.sample_posterior(key, location_loss, 0.0, y, log_prior=PRIOR, rho=0.5)

    keys = jax.random.split(make_key(), 4)
    results = jit_unoptimized(map_over_devices(fit))(keys, np.tile(Y, (4, 1)))
    assert results.fit_shape == (4,) and not results.problems()
    for result in map(results.select_fit, range(4)):
        assert result.settings.control_variate == "taylor2"
        assert result.batch_sizes.mean() == pytest.approx(10, 0.05)
        assert_moments_close(result.draws, *compute_location_posterior(len(Y)))


@pytest.mark.slow
def test_network_traces_under_shard_map_and_lowers_for_accelerators():
    def fit(key, x):
        data, prior = (x, jnp.sin(x)), js.posterior.gaussian_prior(1)
        start = init_network(key)
        return js.sample_posterior(key, NETWORK_LOSS, start, data, log_prior=prior, is_network=True)

    keys, x = jax.random.split(make_key(), 4), np.tile(make_sine_data(40, 1)[0], (4, 1))
    traced = jax.jit(map_over_devices(fit)).trace(keys, x)
    assert traced.out_info.fit_shape == (4,)
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: sample_on_one_device(location_loss, x, Y, None, checkpoint="run"),
            ValueError,
            "checkpoint needs",
        ),
        (
            lambda x: sample_on_one_device(location_loss, 0.0, Y, None, rho=x),
            TypeError,
            "rho decides shapes",
        ),
        (
            lambda x: sample_on_one_device(location_loss, x, Y, None, rho=0.5, exact=False),
            ValueError,
            "an audit",
        ),
        (
            lambda x: sample_on_one_device(
                lambda w, k: w[k] ** 2, np.ones(3), np.arange(4), None, inverse_temperature=x
            ),
            ValueError,
            "index 3 on row 3",
        ),
    ],
)
def test_invalid_calls_raise_under_jit(call, error, message):
    with pytest.raises(error, match=message):
        jax.jit(call).trace(0.5)


@pytest.fixture(scope="module")
def result():
    return sample_on_one_device(location_loss, 0.0, Y, PRIOR)


def test_extend_draws_equals_a_longer_run_and_compiles_nothing(result):
    with record_compilations() as compiled:
        extended = result.extend_draws(200).extend_draws(300)
    longer = sample_on_one_device(location_loss, 0.0, Y, PRIOR, num_draws=1500)
    np.testing.assert_array_equal(extended.draws, longer.draws)
    np.testing.assert_array_equal(extended.stats["lp"], longer.stats["lp"])
    assert not compiled and result.draws.shape == (4, 1000)


def test_long_run_prints_a_forecast_in_warmup(monkeypatch, capsys):
    monkeypatch.setattr("jaxsample.chains.progress.LONG_RUN_SECONDS", 0)
    sample_on_one_device(location_loss, 0.0, Y, PRIOR, progress=False)
    assert not capsys.readouterr().err
    sample_on_one_device(location_loss, 0.0, Y, PRIOR)
    errors = capsys.readouterr().err
    assert errors.startswith("Estimated time: roughly ") and errors.count("roughly") == 1


def test_forecast_excludes_the_time_between_windows(result, monkeypatch, capsys):
    """Charged to a window's few gradients, this delay would give a forecast of minutes."""

    def advance_after_delay(warmup, advance=HostWarmup._advance):
        time.sleep(0.5)
        advance(warmup)

    monkeypatch.setattr(HostWarmup, "_advance", advance_after_delay)
    sample_on_one_device(location_loss, 0.0, Y, PRIOR, steps_per_draw=50)
    assert not capsys.readouterr().err


def test_warm_start_refits_new_data_with_a_shorter_warmup(result):
    refit = sample_on_one_device(location_loss, 0.0, Y + 30, PRIOR, warm_start=result)
    mean, variance = compute_location_posterior(len(Y))
    assert_moments_close(refit.draws, mean + 30 * len(Y) * variance, variance)
    assert refit.settings.warmup_gradients < result.settings.warmup_gradients
    with pytest.raises(ValueError, match="warm_start has parameters"):
        sample_on_one_device(
            lambda m, y: location_loss(m[0], y), np.zeros(2), Y, PRIOR, warm_start=result
        )


def test_target_accept_prob_and_max_num_integration_steps_are_used():
    for target in (0.6, 0.99):
        fit_result = sample_on_one_device(location_loss, 0.0, Y, PRIOR, target_accept_prob=target)
        assert fit_result.acceptance_rate.mean() == pytest.approx(target, abs=(1 - target) / 2)
    fit_result = sample_on_one_device(
        location_loss, 0.0, Y, PRIOR, target_accept_prob=0.999, max_num_integration_steps=2
    )
    assert fit_result.stats["n_steps"].max() == 2 * fit_result.settings.trajectories_per_draw


def test_tuned_sampler_runs_under_scan_and_vmap_in_lockstep(unoptimized):
    options = {"log_prior": PRIOR, "devices": jax.devices()[:1]}
    sampler, state, _ = js.posterior.run_warmup(make_key(), location_loss, 0.0, Y, **options)

    def take_step(state, keys):
        state, info = jax.vmap(sampler.step)(keys, state)
        return state, (state.position, info.n_steps)

    draws, counts = jax.lax.scan(take_step, state, jax.random.split(make_key(1), (1000, 4)))[1]
    assert_moments_close(draws, *compute_location_posterior(len(Y)))
    assert not np.ptp(counts, axis=1).any() and np.ptp(counts) > 0


@pytest.mark.slow
def test_many_short_chains_converge_with_few_gradients_and_modes_are_weighted():
    def loss(params, y):
        return ((params[0] ** 2 - y) ** 2 + (params[1] - params[0]) ** 2) / 2

    def sample_many(start, **options):
        return sample_on_one_device(
            loss, np.array(start), Y + 30, None, num_chains=256, num_draws=16, **options
        )

    fit_result = sample_many([6.0, 6.0])
    assert (
        fit_result.diagnosis.is_nested
        and "nested R-hat" in str(fit_result)
        and not fit_result.problems()
    )
    assert fit_result.settings.warmup_gradients + fit_result.stats["n_steps"].sum(1).max() < 600
    root = (Y.mean() + 30) ** 0.5
    assert_moments_close(fit_result.draws[..., 0], root, 1 / (4 * len(Y) * root**2))
    bimodal = sample_many([0.0, 0.0], tempering=False)
    assert bimodal.mode_weights == pytest.approx([0.5, 0.5], abs=0.04) and not bimodal.problems()
