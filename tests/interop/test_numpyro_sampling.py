"""`sample_model` from end to end, against closed forms."""

import pickle
from functools import partial

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.infer import Predictive
from scipy import stats

from jaxsample.chains import SamplingWarning
from jaxsample.interop.numpyro import sample_model
from tests.interop.numpyro_support import build_target
from tests.support import MAX_Z, make_key

RNG = np.random.default_rng(0)
EXPOSURE = RNG.uniform(0.5, 1.5, 2000)
COUNTS = RNG.poisson(0.005 * EXPOSURE)
# So few events leave the posterior skewed: without its Jacobian the mean is 0.3 sd off.
POSTERIOR = stats.gamma(2 + COUNTS.sum(), scale=1 / (1 + EXPOSURE.sum()))


def observe_events(exposure, counts=None):
    rate = sample("rate", dist.Gamma(2.0, 1.0))
    deterministic("wait", 1 / rate)
    with plate("rows", len(exposure)):
        sample("counts", dist.Poisson(rate * exposure), obs=counts)


def assert_follows(draws, distribution):
    """Test two moments, with standard errors from 40 batch means."""
    z = stats.norm.ppf(distribution.cdf(np.asarray(draws, float))).reshape(40, -1)
    for moment in (z.mean(1), (z**2).mean(1) - 1):
        error = moment.std(ddof=1) / 40**0.5
        assert abs(moment.mean()) < (MAX_Z + 0.5) * error < 0.15


@pytest.fixture(scope="module")
def result():
    return sample_model(
        make_key(), observe_events, (EXPOSURE,), {"counts": COUNTS}, rho=0.1, num_draws=10_000
    )


@pytest.mark.slow
def test_batches_give_the_conjugate_posterior(result):
    assert result.why_not_split is None and result.settings.rho < 0.2 and not result.problems()
    assert result.draws.keys() == {"rate", "wait"}
    assert_follows(result.draws["rate"], POSTERIOR)
    np.testing.assert_allclose(result.draws["wait"] * result.draws["rate"], 1, 1e-5)


def test_draws_go_into_predictive(result):
    counts = Predictive(observe_events, result.draws, batch_ndims=2)(make_key(), np.full(3, 1e4))[
        "counts"
    ]
    assert counts.shape == (4, 10_000, 3)
    assert np.mean(np.asarray(counts)) == pytest.approx(1e4 * POSTERIOR.mean(), rel=0.02)


def test_a_model_that_is_not_split_is_tempered_alike_and_works_with_arviz():
    def relative(exposure, counts):
        observe_events(exposure / exposure.mean(), counts)

    exposure, counts = EXPOSURE[:50], RNG.poisson(0.4, 50)
    options = {"rho": 0.5, "inverse_temperature": 25, "num_draws": 10_000}
    with pytest.warns(SamplingWarning, match="rho = 0.5 is not used"):
        result = sample_model(make_key(), relative, (exposure, counts), **options)
    assert result.settings.rho == 1 and "depends on the other rows" in repr(result)
    assert_follows(result.draws["rate"], stats.gamma(2 + counts.sum() / 2, scale=1 / 26))

    data = result.to_arviz(log_likelihood=True)
    rates = result.draws["rate"][..., None] * exposure / exposure.mean()
    truth = stats.poisson.logpmf(counts, rates)
    np.testing.assert_allclose(data.log_likelihood["counts"], truth, atol=1e-4)
    assert 0 < arviz.loo(data)["p_loo" if arviz.__version__ < "1" else "p"] < 5


def test_row_dependence_that_appears_only_in_the_posterior_is_detected():
    def model(y):
        level = sample("level", dist.Normal(0, 100))
        shift = jnp.clip(level - 20, 0, 1) * abs(y - y.mean())  # zero for a single row
        with plate("rows", len(y)):
            sample("y", dist.Normal(level, jnp.exp(shift)), obs=y)

    y = 50 + np.linspace(-1, 1, 10)
    result = sample_model(make_key(), model, (y,), transform=lambda x: x["level"], num_draws=10_000)
    assert "depends on the other rows" in result.why_not_split
    precisions = np.exp(-2 * abs(y - 50))
    total = precisions.sum() + 1e-4
    assert_follows(result.draws, stats.norm(precisions @ y / total, total**-0.5))


def test_sites_too_large_to_keep_are_rejected_before_sampling():
    def model():
        deterministic("huge", sample("x", dist.Normal()) * jnp.ones(10**8))

    with pytest.raises(ValueError, match=r"every site need .* `transform`"):
        sample_model(make_key(), model)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((observe_events, EXPOSURE), {}, r"as \(x,\)"),
        ((observe_events, {"exposure": EXPOSURE}), {}, "model_kwargs"),
        ((observe_events, (EXPOSURE,), COUNTS), {}, "must be a dict"),
        ((None,), {}, "must be a function"),
        ((observe_events,), {"log_prior": None}, "comes from the model"),
    ],
)
def test_bad_arguments(args, options, message):
    with pytest.raises(TypeError, match=message):
        sample_model(make_key(), *args, **options)


def test_extend_draws_gives_constrained_sites(result):
    longer = result.extend_draws(50)
    assert longer.draws["rate"].shape == longer.batch_sizes.shape == (4, 10_050)
    np.testing.assert_array_equal(longer.draws["wait"][:, :10_000], result.draws["wait"])
    np.testing.assert_allclose(longer.draws["rate"], np.exp(longer.unconstrained["rate"]), 1e-5)
    copy = pickle.loads(pickle.dumps(result)).extend_draws(50)
    np.testing.assert_array_equal(copy.draws["wait"], longer.draws["wait"])


def test_a_refit_starts_from_an_earlier_result(result):
    options = {"rho": 0.1, "num_draws": 10_000, "warm_start": result}
    refit = sample_model(make_key(1), observe_events, (1.1 * EXPOSURE, COUNTS), **options)
    assert refit.settings.warmup_gradients < result.settings.warmup_gradients
    expected = stats.gamma(2 + COUNTS.sum(), scale=1 / (1 + 1.1 * EXPOSURE.sum()))
    assert_follows(refit.draws["rate"], expected)


def count_events(counts, prior_rate, is_relative=False):
    rate = sample("rate", dist.Gamma(2.0, prior_rate))
    with plate("rows", len(counts)):
        sample("counts", dist.Poisson(rate * (counts.mean() if is_relative else 1)), obs=counts)


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_vmap_over_keys_data_and_hyperparameters_isolates_a_bad_data_set():
    def fit(key, counts, prior_rate):
        return sample_model(key, count_events, (counts, prior_rate), num_draws=5000)

    counts, prior_rates = np.array([[1, 0, 2], [9, 5, 7], [1, np.nan, 2]]), np.array([1.0, 4, 1])
    fits = jax.jit(jax.vmap(fit))(jax.random.split(make_key(), 3), counts, prior_rates)
    for index in range(2):
        expected = stats.gamma(2 + counts[index].sum(), scale=1 / (3 + prior_rates[index]))
        assert_follows(fits.draws["rate"][index], expected)
    assert np.isnan(fits.draws["rate"][2]).all()
    assert {problem.partition(":")[0] for problem in fits.problems()} == {"Fit 2"}
    expected = stats.poisson.logpmf(counts[1], fits.select_fit(1).draws["rate"][..., None])
    np.testing.assert_allclose(fits.log_likelihood()["counts"][1], expected, atol=1e-4)


@pytest.mark.usefixtures("unoptimized")
def test_a_traced_split_is_checked_and_a_traced_start_is_finite():
    @jax.jit
    def check_model(counts):
        targets = [
            build_target(partial(count_events, is_relative=x), counts, 1.0, must_subsample=True)
            for x in (False, True)
        ]
        far = build_target(
            lambda: sample("y", dist.HalfNormal(), obs=sample("x", dist.Normal(55)) - 50)
        )
        return [x.is_split_valid({"rate": np.zeros(1, "f")}) for x in targets], far.start["x"]

    flags, start = check_model(np.arange(5))
    assert flags == [True, False] and start > 50


def test_shard_map_traces_and_pmap_checks_concrete_data():
    def fit(keys, counts, offset=0):
        def model():
            effect = sample("effect", dist.Normal().expand([2]).to_event(1))
            sample(
                "counts", dist.Poisson(jnp.exp(effect[np.arange(9) % 2 + offset])), obs=counts[0]
            )

        return sample_model(keys[0], model, num_draws=10).draws["effect"][None]

    keys, counts = jax.random.split(make_key(), 4), np.ones((4, 9), int)
    mesh = jax.make_mesh((4,), ("fits",), (jax.sharding.AxisType.Auto,))
    shard = partial(jax.shard_map, mesh=mesh, in_specs=jax.P("fits"), out_specs=jax.P("fits"))
    assert jax.eval_shape(shard(fit), keys, counts).shape == (4, 4, 10, 2)
    with pytest.raises(ValueError, match="the index 2 on row 1"):
        jax.pmap(lambda keys: fit(keys, counts, offset=1))(keys[:, None])


@pytest.mark.usefixtures("unoptimized")
def test_a_wide_uniform_prior_on_a_small_rate():
    def model(waits):
        sample("waits", dist.Exponential(sample("rate", dist.Uniform(0, 1e4))), obs=waits)

    waits = np.random.default_rng(1).exponential(size=200)
    result = sample_model(make_key(), model, (waits,), num_draws=5000)
    assert not result.problems()
    assert_follows(result.draws["rate"], stats.gamma(201, scale=1 / waits.sum()))


def test_probability_that_rounds_to_one_names_float64():
    def model(successes):
        p = sample("p", dist.Beta(0.1, 0.1))
        sample("successes", dist.Binomial(10, p), obs=successes)

    with pytest.warns(SamplingWarning, match=r"Sites \['p'\] reach a bound.*float64"):
        result = sample_model(make_key(), model, (10,), devices=jax.devices()[:1])
    assert "Unreliable draws" in str(result)
