"""Data that is sharded by rows. Its shards differ in distribution, so none is representative."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import stats

import jaxsample as js
from jaxsample.chains import CheckpointError, SamplingWarning, engine
from jaxsample.chains.checkpoint.digests import compute_digest, compute_row_digest
from jaxsample.posterior import shard_rows
from jaxsample.posterior.model.inputs import check_data
from tests.models import (
    PRIOR,
    Y,
    assert_moments_close,
    build_location_sampler,
    compute_location_posterior,
    location_loss,
    logistic_loss,
    make_rare_feature_problem,
    regression_loss,
)
from tests.support import MIN_P, assert_chain_moments, make_key

SORTED = np.sort(Y).astype("float32")


def make_mesh(*shape, kind=AxisType.Explicit):
    names, devices = ("rows", "others")[: len(shape)], jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def put_sharded(tree, mesh):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("rows")))


@pytest.mark.slow
def test_the_default_call_is_exact_and_resumes_on_other_devices(tmp_path, monkeypatch):
    data, mean, variance = make_rare_feature_problem()
    programs, advance = [], engine.advance_chains
    monkeypatch.setattr(engine, "advance_chains", lambda *x: programs.append(x) or advance(*x))

    def sample(data, num_draws, **options):
        options |= {
            "log_prior": PRIOR,
            "rho": 0.02,
            "checkpoint": tmp_path,
            "num_draws": num_draws,
        }
        return js.sample_posterior(make_key(), logistic_loss, np.zeros(1), data, **options)

    mesh = make_mesh(2, 2)
    with jax.set_mesh(mesh):
        first = sample(shard_rows(data, mesh), 1000)
    assert first.settings.is_weighted
    assert_moments_close(first.draws, mean, variance)
    assert abs(first.batch_sizes.mean() / (first.settings.rho * len(data[1])) - 1) < 0.03

    # Each device has half the rows and half the chains, and rows never travel.
    text = advance.lower(*programs[-1]).compile().as_text()
    assert programs[-1][3].addressable_shards[0].data.shape == (2,)
    assert "f32[10001,1]" in text and "f32[20002,1]" not in text
    assert len(re.findall(r" all-reduce(?:-start)?\(", text)) == 2  # for a step, and for a check
    assert not re.search("all-gather|all-to-all|collective-permute", text)

    with pytest.raises(CheckpointError, match="the data"):
        sample(shard_rows((data[0], data[1][::-1]), mesh), 2000)
    longer = sample(data, 2000, devices=jax.devices()[:1])
    np.testing.assert_array_equal(longer.draws[:, :1000], first.draws)
    assert_moments_close(longer.draws[:, 1000:], mean, variance)


@pytest.mark.slow
def test_an_unchecked_run_is_audited_one_pass_at_a_time():
    """On CPU devices, passes that are long enough to use the thread pool deadlock otherwise."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200_000, 8), "f")
    data = put_sharded((x, rng.standard_normal(len(x), "f")), make_mesh(2))
    options = {"log_prior": None, "exact": False, "num_draws": 300}
    result = js.sample_posterior(make_key(), regression_loss, np.zeros(8), data, **options)
    assert result.settings.rho < 1 and "Unchecked posterior" in str(result)


@pytest.mark.slow
def test_shards_draw_independent_batches_and_the_check_is_exact():
    kernel = build_location_sampler(shard_rows(SORTED, make_mesh(3)))
    with pytest.warns(SamplingWarning, match="`devices` is not used"):
        sampler, one = js.posterior.ExactSampler(kernel, 3), jax.devices()[:1]
        result = js.run(make_key(), sampler, 1.0, num_draws=70, num_chains=4096, devices=one)
    assert_chain_moments(result.draws[:, 30:], *compute_location_posterior(8))

    starts = jax.vmap(lambda key: kernel.init(1.0, key))(jax.random.split(make_key(), 20_000))
    counts = np.bincount(np.clip(starts.batch_size, 4, 16))[4:]
    probabilities = np.diff([0, *stats.binom(20, 0.5).cdf(np.arange(4, 16)), 1])
    assert stats.chisquare(counts, 20_000 * probabilities).pvalue > MIN_P


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("is_sharded", [True, False])
@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_public_calls_give_the_same_results_under_a_mesh(kind, is_sharded):
    def compute_outputs(y):
        sampler, mask = build_location_sampler(y, rho=1), np.arange(20) % 3 == 0
        variate = js.posterior.control_variate("taylor0", location_loss, 1.0, y)
        settings = {"inverse_temperature": 8, "rho": 0.5}

        @jax.jit
        def traced(y, theta):
            risk = jax.grad(js.posterior.corrected_risk, 1)
            pure = js.run(
                make_key(),
                build_location_sampler(y, rho=1),
                theta,
                num_draws=3,
                devices=jax.devices(),
            ).draws
            return pure, risk(location_loss, theta, y, mask, zeta=0.3, **settings)

        return jax.device_get(
            [
                js.csmala_step(make_key(), sampler.init(0.5, make_key()), sampler)[0].position,
                js.run(make_key(), sampler, 1.0, num_draws=5, num_chains=3).draws,
                build_location_sampler(y, control_variate=variate).log_weight(0.5),
                js.posterior.balanced_zeta(location_loss, 1.0, y, **settings),
                js.posterior.log_predictive_density(location_loss, np.ones((2, 3)), y),
                js.posterior.bernoulli_batch(make_key(), 20, 0.5) * 1.0,
                *traced(y, 0.5),
            ]
        )

    expected, mesh = compute_outputs(SORTED), make_mesh(2, 2, kind=kind)
    with jax.set_mesh(mesh):
        actual = compute_outputs(put_sharded(SORTED, mesh) if is_sharded else jnp.asarray(SORTED))
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.usefixtures("unoptimized")
def test_functions_may_close_over_arrays_made_under_a_mesh():
    def run(y, **options):
        shift = jnp.ones(())
        settings = {"inverse_temperature": 8, "step_size": 0.8}
        sampler = js.posterior.mala(
            lambda m, y: (m + jnp.zeros_like(m) - shift - y) ** 2, y, **settings
        )
        return js.run(make_key(), sampler, 1.0, num_draws=5, num_chains=2, **options).draws

    expected, automatic, explicit = run(SORTED), make_mesh(2, kind=AxisType.Auto), make_mesh(2)
    with jax.set_mesh(automatic):
        np.testing.assert_allclose(run(put_sharded(SORTED, automatic)), expected, atol=1e-5)
    with jax.set_mesh(explicit):
        np.testing.assert_allclose(run(SORTED), expected, atol=1e-5)
        with pytest.raises(TypeError, match="Make it a NumPy array"):
            run(put_sharded(SORTED, explicit))


@pytest.mark.usefixtures("unoptimized")
def test_a_network_is_fitted_on_sharded_rows_and_whole_data_works_under_a_mesh():
    def loss(params, example):
        hidden = jnp.tanh(example[0] * params["in"] + params["bias"])
        return (hidden @ params["out"] - example[1]) ** 2 / 0.02

    x, mesh = np.linspace(-2, 2, 41), make_mesh(2)
    start = dict(zip(("in", "bias", "out"), np.cos(np.arange(12.0)).reshape(3, 4), strict=True))
    options = {"log_prior": PRIOR, "num_chains": 1, "num_draws": 20, "num_warmup": 200}
    with warnings.catch_warnings(action="ignore", category=SamplingWarning), jax.set_mesh(mesh):
        fitted = js.sample_posterior(
            make_key(), loss, start, shard_rows((x, np.sin(x)), mesh), **options
        )
        whole = js.sample_posterior(make_key(), location_loss, jnp.zeros(()), Y, log_prior=PRIOR)
    assert fitted.settings.is_network and fitted.watched_losses.mean() < 0.5
    np.testing.assert_allclose(fitted.log_likelihood()["data"], -fitted.watched_losses, atol=1e-4)
    assert_moments_close(whole.draws, *compute_location_posterior(len(Y)))


@pytest.mark.usefixtures("unoptimized")
def test_digest_is_invariant_only_to_sharding():
    x, flags = np.arange(36.0, dtype="float32").reshape(12, 3), np.arange(12) % 5 == 0
    shardings = [
        (put_sharded(x, make_mesh(4)), flags),
        shard_rows((x, flags), make_mesh(2, 2), "others"),
    ]
    for digest in (compute_digest, compute_row_digest):
        assert {digest(check_data(data)) for data in shardings} == {digest((x, flags))}
        assert digest(shard_rows(x[:11], make_mesh(3))) == digest(x[:11])
    edits = [x, x[::-1], x[:, ::-1], -x, x.reshape(3, 12), np.where(x == 35, 35.00001, x)]
    assert len(set(map(compute_row_digest, edits))) == len(edits)


@pytest.mark.usefixtures("unoptimized")
def test_errors_name_the_global_row_index():
    mesh, groups = make_mesh(3), np.arange(20) % 4
    with pytest.raises(ValueError, match="1 of 20 examples, first on row 19, where data holds NaN"):
        build_location_sampler(shard_rows(np.append(Y[1:], np.nan), mesh)).init(1.0, make_key())
    groups[15] = 4
    with pytest.raises(ValueError, match="index 4 on row 15"):
        data = shard_rows(groups, mesh)
        js.sample_posterior(make_key(), lambda w, k: w[k] ** 2, np.ones(4), data, log_prior=None)
    for call, cause in [
        (lambda: shard_rows(Y[:2], mesh), "a row for each shard"),
        (lambda: shard_rows(Y, mesh, "data"), "mesh's axes"),
        (lambda: shard_rows(Y, jax.devices()), "jax.make_mesh"),
        (lambda: build_location_sampler((shard_rows(Y, mesh), Y)), "shard_rows once"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
