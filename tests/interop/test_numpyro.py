import jax
import numpy as np
import numpyro
import optax
import pytest
from arviz_stats.base import array_stats
from numpyro.distributions import biject_to, constraints
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO

import jaxsample as js
from jaxsample.interop.numpyro import RiemannianGaussian, WrappedGaussian
from jaxsample.interop.numpyro.arguments import ModelCall
from jaxsample.interop.numpyro.sites import use_format_2_coordinates
from jaxsample.interop.numpyro.tracing import TracedModel
from tests.support import MAX_Z, compute_log_map, jit_unoptimized, make_key, make_random_spd


def run_nuts(model, count):
    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=count, progress_bar=False)
    mcmc.run(make_key())
    return mcmc.get_samples()


@pytest.mark.slow
def test_as_a_prior_nuts_recovers_the_known_squared_distance(x64):
    mean = make_random_spd(3)
    x = run_nuts(lambda: numpyro.sample("x", RiemannianGaussian(mean, 0.577)), 30_000)["x"]
    squares = (compute_log_map(x, mean) ** 2).sum((1, 2))
    error = squares.std() / array_stats.ess(squares[None], method="mean") ** 0.5
    assert abs(squares.mean() - 2.1395204) < MAX_Z * error < 0.04 * 2.14


@pytest.mark.usefixtures("unoptimized")
@pytest.mark.slow
def test_a_wrapped_guide_finds_the_mean_under_a_riemannian_likelihood():
    """In complex matrices, which take their own support."""
    x = np.stack([make_random_spd(2, 2, seed) for seed in range(60)])

    def model():
        loc = numpyro.sample("loc", WrappedGaussian(np.eye(2, dtype=complex), np.full(4, 4.0)))
        sigma = numpyro.param("sigma", 1.0, constraint=constraints.positive)
        with numpyro.plate("matrices", len(x)):
            numpyro.sample("x", RiemannianGaussian(loc, sigma), obs=x)

    def guide():
        mean = numpyro.param("mean", x[0], constraint=RiemannianGaussian(x[0], 1.0).support)
        variances = numpyro.param("variances", np.full(4, 0.01), constraint=constraints.positive)
        numpyro.sample("loc", WrappedGaussian(mean, variances))

    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.1, 600)), Trace_ELBO())
    state, update = jit_unoptimized(svi.init)(make_key()), jit_unoptimized(svi.update)
    for _ in range(600):
        state, _ = update(state)
    actual, (mean, sigma) = svi.get_params(state), js.spd.fit(x)
    assert js.spd.distance(actual["mean"], mean) < 0.04
    assert actual["sigma"] == pytest.approx(sigma, abs=0.015)
    np.testing.assert_allclose(actual["variances"], sigma**2 / len(x), rtol=0.35)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.usefixtures("unoptimized")
def test_the_flat_density_has_the_volume_of_the_tangent_coordinates(beta, x64):
    """At its mean, a wrapped density is the normal one times the Jacobian of the coordinates."""
    mean, size = make_random_spd(2, beta), 2 + beta
    distribution = WrappedGaussian(mean, np.ones(size))
    to_matrix = biject_to(distribution.support)
    unconstrained = np.asarray(to_matrix.inv(mean))
    moved = np.asarray(to_matrix(unconstrained + 1e-6 * np.eye(size)))
    log_jacobian = np.linalg.slogdet(js.spd.log_map(moved, mean) / 1e-6)[1]
    actual = distribution.log_prob(mean) + to_matrix.log_abs_det_jacobian(unconstrained, mean)
    assert actual == pytest.approx(log_jacobian - size / 2 * np.log(2 * np.pi), abs=1e-4)


@pytest.mark.usefixtures("unoptimized")
def test_batches_broadcast_and_the_gradient_is_finite_at_the_center():
    batch = RiemannianGaussian(np.eye(2), np.array([0.01, 0.5, 1.0]))
    x = batch.sample(make_key(), (4,))
    assert x.shape == (4, 3, 2, 2) and batch.log_prob(x).shape == (4, 3)
    assert abs(x[:, 0] - np.eye(2)).max() < 0.05
    gradient = jit_unoptimized(jax.grad(RiemannianGaussian(np.eye(2), 1.0).log_prob))(np.eye(2))
    np.testing.assert_allclose(gradient, -1.5 * np.eye(2), atol=1e-6)


@pytest.mark.parametrize("beta", [1, 2])
@pytest.mark.usefixtures("unoptimized")
def test_a_change_of_units_only_shifts_the_unconstrained_coordinates(beta):
    """Otherwise covariances in V² would have coordinates whose scales differ by 10⁵."""
    matrix = make_random_spd(3, beta)
    bijection = biject_to(RiemannianGaussian(matrix, 1.0).support)
    coordinates = jit_unoptimized(lambda x: bijection.inv(x))(np.stack([matrix, 1e-10 * matrix]))
    shifts = np.sort(np.diff(coordinates, axis=0)[0])
    np.testing.assert_allclose(shifts, [np.log(1e-5)] * 3 + [0] * 3 * beta, atol=1e-5)


@pytest.mark.usefixtures("unoptimized")
def test_format_2_checkpoints_resume_in_the_coordinates_that_they_hold():
    def model():
        numpyro.sample("x", RiemannianGaussian(np.eye(2), 1.0))

    traced = TracedModel(use_format_2_coordinates(ModelCall(model, (), {})))
    constrain = jit_unoptimized(traced.graph.build_function(traced.outputs.values))
    factor = np.array([[np.e, 0], [3, np.e**2]])
    np.testing.assert_allclose(
        constrain({"x": np.float32([3, 1, 2])})["x"], factor @ factor.T, 1e-6
    )
