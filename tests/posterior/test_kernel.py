"""Every variant of the kernel, against quadrature or a conjugate posterior."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxsample as js
from jaxsample import posterior
from jaxsample.posterior.kernels.transition import Proposal
from jaxsample.posterior.surrogate.control_variates import KINDS
from tests.models import (
    PRIOR,
    Y,
    build_location_sampler,
    compute_location_posterior,
    location_loss,
    skewed_loss,
)
from tests.support import assert_chain_moments, compute_grid_moments, make_key, mark_slow

GRID = np.linspace(-6, 8, 4001)
ADAM = optax.adam(0.1)


def sample(sampler, num_draws=1500, position=1.0):
    options = {"num_chains": 128, "num_warmup": 300, "devices": jax.devices()[:1]}
    return js.run(make_key(), sampler, position, num_draws=num_draws, **options)


def compute_log_surrogate(temperature, rho, zeta):
    terms = temperature / len(Y) * (GRID[:, None] - Y) ** 2 / 2 + zeta * np.log(rho)
    return np.log(1 - rho + rho * np.exp(-terms)).sum(1) - GRID**2 / 8


@pytest.mark.parametrize(("rho", "zeta"), [(0.5, 0), (0.9, 1), (0.8, 0.4), (0.3, 0.25)])
def test_the_chain_samples_its_closed_form_surrogate(rho, zeta):
    sampler = build_location_sampler(rho=rho, zeta=zeta, inverse_temperature=6, step_size=1.2)
    expected = compute_log_surrogate(6, rho, zeta)
    np.testing.assert_allclose(jax.vmap(sampler.surrogate_log_density)(GRID), expected, 1e-5, 1e-5)
    assert_chain_moments(sample(sampler, 5000).draws, *compute_grid_moments(GRID, expected))


def test_smala_is_the_uncorrected_chain():
    sampler = posterior.smala(
        location_loss, Y, inverse_temperature=3, rho=0.5, step_size=0.6, log_prior=PRIOR
    )
    assert_chain_moments(
        sample(sampler, 5000).draws, *compute_grid_moments(GRID, compute_log_surrogate(6, 0.5, 0))
    )


COMMON = {"inverse_temperature": 8, "log_prior": PRIOR}
EXACT = {
    "mala": lambda: build_location_sampler(rho=1),
    "custom noise": lambda: build_location_sampler(rho=1, noise_scale=0.7, preconditioner=[0.8]),
    "batch drift": lambda: posterior.mala(location_loss, Y, rho=0.2, step_size=0.5, **COMMON),
    "optax drift": lambda: build_location_sampler(rho=1, optimizer=ADAM, stretch=4),
    "checked": lambda: posterior.ExactSampler(build_location_sampler(), 4),
    "shared checks": lambda: posterior.ExactSampler(build_location_sampler(), 1, checks_per_pass=6),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_variants_sample_the_conjugate_posterior(name):
    assert_chain_moments(sample(EXACT[name](), 1300).draws, *compute_location_posterior(8))


def test_moment_test_detects_a_skipped_check():
    draws = sample(posterior.ExactSampler(build_location_sampler(), 4, check=False), 100).draws
    assert draws.var() > 1.5 * compute_location_posterior(8)[1]


def test_moment_test_detects_a_swapped_proposal_ratio(monkeypatch):
    original = Proposal.compute_log_proposal_ratio
    monkeypatch.setattr(Proposal, "compute_log_proposal_ratio", lambda *args: -original(*args))
    draws = sample(build_location_sampler(Y[:19], rho=1)).draws
    variance = compute_location_posterior(8)[1]
    with pytest.raises(AssertionError, match="standard errors"):
        assert_chain_moments(draws, variance * 8 * Y[:19].mean(), variance)


@pytest.mark.parametrize("kind", mark_slow(KINDS, ["constant", "taylor0", "taylor1"]))
def test_control_variates(kind):
    """The closed form matches Taylor series written by hand, and delayed acceptance is exact."""
    variate = posterior.control_variate(kind, skewed_loss, 0.4, Y)
    sampler = dataclasses.replace(
        build_location_sampler(rho=0.4, zeta=0, step_size=0.5),
        loss_fn=skewed_loss,
        control_variate=variate,
    )
    theta = np.linspace(-2.5, 2.5, 2001)
    losses, delta, curvature = (
        np.exp(theta[:, None] - Y) - theta[:, None] + Y,
        theta[:, None] - 0.4,
        np.exp(0.4 - Y),
    )
    series = np.cumsum(
        np.broadcast_arrays(curvature - 0.4 + Y, (curvature - 1) * delta, curvature * delta**2 / 2),
        0,
    )
    taylor = series[0].mean() + 0 * losses if kind == "constant" else series[int(kind[-1])]
    expected = (np.log(0.6 + 0.4 * np.exp(taylor - losses)) - 0.4 * taylor).sum(1) - theta**2 / 8
    assert np.ptp(jax.vmap(sampler.surrogate_log_density)(theta) - expected) < 1e-3
    gibbs = compute_grid_moments(theta, -0.4 * losses.sum(1) - theta**2 / 8)
    assert_chain_moments(sample(posterior.ExactSampler(sampler, 3), 2200, 0.4).draws, *gibbs)


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-5), ("float64", 1e-13)])
@pytest.mark.usefixtures("unoptimized")
def test_the_log_weight_is_accurate_on_both_sides_of_its_series(dtype, error, x64):
    def log_weight(rho, theta):
        variate = posterior.ControlVariate("constant", np.zeros((), dtype))
        settings = {"inverse_temperature": 20 * rho, "rho": rho, "zeta": 0, "step_size": 1}
        sampler = js.CsMALA(jnp.multiply, data, control_variate=variate, **settings)
        return sampler.log_weight(theta)

    data = np.linspace(-0.7, 1, 20).astype(dtype)
    rho, theta = np.meshgrid([1e-4, 0.3, 0.9], np.array([0.01, -0.249, 0.249, 0.26, 5], dtype))
    terms, probability = (x.reshape(-1, 1).astype(np.longdouble) for x in (theta, rho))
    terms = terms * data
    expected = (-probability * terms - np.log1p(probability * np.expm1(-terms))).sum(1)
    np.testing.assert_allclose(jax.vmap(log_weight)(rho.ravel(), theta.ravel()), expected, error)


def test_a_box_prior_keeps_the_mass_at_its_edge():
    result = sample(
        build_location_sampler(rho=1, step_size=0.2, log_prior=posterior.box_prior(-1, 0.6)),
        6000,
        0.0,
    )
    grid = np.linspace(-1, 0.6, 20_001)
    assert result.draws.max() <= 0.6 and not result.failures["is_nonfinite"].any()
    assert_chain_moments(result.draws, *compute_grid_moments(grid, -4 * (grid - Y.mean()) ** 2))


def standard_normal_loss(theta, _):
    return (theta**2).sum() / 2


@pytest.mark.slow
def test_adam_mcmc_is_exact_once_frozen_and_biased_as_published():
    def run_adam_mcmc(**options):
        sampler = posterior.adam_mcmc(
            standard_normal_loss,
            np.zeros(1),
            learning_rate=0.3,
            noise_scale=0.6,
            stretch=2,
            b1=0.9,
            b2=0.9,
            **options,
        )
        return sample(sampler, 3000, np.ones(4))

    frozen = run_adam_mcmc()
    for axis in range(4):
        assert_chain_moments(frozen.draws[..., axis], 0, 1)
    assert (frozen.state.optimizer_state[0].count == 300).all()
    assert abs(run_adam_mcmc(keep_adapting=True).draws.var() - 1) > 0.05


def test_float32_resolves_the_energy_of_a_million_examples():
    y = np.random.default_rng(0).normal(0, 3, 1_000_000).astype("float32")
    sampler = js.CsMALA(location_loss, y, inverse_temperature=None, rho=1, zeta=0, step_size=0.5)
    state = sampler.init(0.0, make_key())
    for step_key in jax.random.split(make_key(), 12):
        before, (state, info) = state, sampler.step(step_key, state)
        if info.is_accepted and before.position != 0:
            a, b = (float(s.position) - y.mean(dtype=float) for s in (before, state))
            # For this Gaussian, MALA's log ratio is (γ/4) · n · (a² − b²).
            assert info.acceptance_rate == pytest.approx(
                min(1, np.exp(1e6 / 8 * (a * a - b * b))), abs=0.01
            )
    assert state.position != 0


@pytest.mark.usefixtures("unoptimized")
def test_nonfinite_proposals_are_rejected_and_counted_despite_thinning():
    def loss(theta, y):
        return jnp.where(theta > 1.3, jnp.nan, location_loss(theta, y))

    with pytest.warns(js.chains.SamplingWarning, match="is_nonfinite by chain"):
        result = js.run(
            make_key(),
            dataclasses.replace(build_location_sampler(), loss_fn=loss),
            1.0,
            num_draws=5,
            thin=200,
        )
    assert result.draws.max() <= 1.3 and result.failures["is_nonfinite"][0] > 50


@pytest.mark.usefixtures("unoptimized")
def test_nan_outside_the_minibatch_does_not_affect_the_gradient():
    data = np.r_[np.nan, Y[1:-1], np.inf]
    start = jax.jit(jax.vmap(lambda k: build_location_sampler(data, rho=0.1).init(1.0, k)))
    states = start(jax.random.split(make_key(), 4000))
    assert np.isfinite(states.gradient).mean() == pytest.approx(0.81, abs=0.03)
    assert (states.batch_size == 0).mean() == pytest.approx(0.9**20, abs=0.03)


@pytest.mark.usefixtures("unoptimized")
def test_step_is_invariant_to_the_pytree_structure():
    flat = np.random.default_rng(0).normal(size=5020).astype("float32")
    parts = np.split(flat, [3, 3, 10, 5010, 5012])

    def step(position):
        def loss(params, y):
            return ((jnp.concatenate(jax.tree.leaves(params)) - y) ** 2).sum() / 2

        scales = np.linspace(0.5, 1, len(flat))
        settings = {"inverse_temperature": 1, "rho": 1, "zeta": 0, "step_size": 0.02}
        sampler = js.CsMALA(loss, Y[:1], preconditioner=scales, **settings)
        state, info = sampler.step(make_key(), sampler.init(position, make_key()))
        assert info.is_accepted
        return np.concatenate(state.position), float(info.acceptance_rate)

    (unsplit, rate), (split, split_rate) = step([flat]), step(parts)
    np.testing.assert_allclose(split, unsplit, atol=1e-6)
    assert split_rate == pytest.approx(rate, abs=0.005)


@pytest.mark.usefixtures("unoptimized")
def test_dtypes_are_preserved_under_x64(x64):
    params = {"layers": [np.ones(3, "float32"), {"scale": np.float64(1)}]}
    data = {"x": np.ones((30, 3)), "label": np.arange(30) % 3}

    def loss(p, example):
        return -jax.nn.log_softmax(p["layers"][0] * example["x"] * p["layers"][1]["scale"])[
            example["label"]
        ]

    sampler = js.CsMALA(loss, data, inverse_temperature=3, rho=0.5, zeta=0, step_size=0.1)
    draws = js.run(make_key(), posterior.ExactSampler(sampler, 2), params, num_draws=9).draws
    assert [x.dtype for x in jax.tree.leaves(draws)] == ["float32", "float64"]
    assert np.ptp(draws["layers"][0]) > 0


@pytest.mark.parametrize("bad", [{"rho": 1.5}, {"rho": 0.0}, {"step_size": -1.0}])
@pytest.mark.usefixtures("unoptimized")
def test_bad_traced_settings_give_nan(bad):
    @jax.jit
    def step(values):
        sampler = build_location_sampler(**values)
        return sampler.step(make_key(), sampler.init(1.0, make_key()))[0].position

    assert np.isnan(step(bad))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[({"rho": x}, r"rho must be .* in \(0, 1\]") for x in (0, 1.01, -0.1, np.nan)],
        ({"step_size": 0}, "step_size must be positive"),
        ({"inverse_temperature": np.inf}, "inverse_temperature must be positive and finite"),
        ({"data": np.zeros(0)}, "data is empty"),
        ({"data": {}}, "data is empty"),
        ({"data": (Y, Y[1:])}, r"same length.*20.*19"),
        ({"data": [1.0, 2.0]}, "one row for each example"),
        ({"data": np.ones((5, 2))}, "one real scalar"),
        ({"data": np.r_[Y[1:], np.nan]}, "not finite at the start, on 1 of 20"),
        ({"log_prior": posterior.box_prior(2, 3)}, "log_prior is not finite at the start"),
        ({"log_prior": lambda x: -jnp.sqrt(x - 1)}, "gradient is not finite"),
        ({"log_prior": lambda x: x[None]}, "log_prior must return a scalar"),
        ({"control_variate": posterior.ControlVariate("taylor0", losses=Y[1:])}, "built on 19"),
        (
            {"control_variate": posterior.ControlVariate("taylor1", None, 1.0, np.r_[np.nan])},
            "The gradient is not finite",
        ),
        ({"optimizer": optax.adam}, "optax transformation"),
        ({"preconditioner": np.ones(3)}, "preconditioner must have shape"),
    ],
)
@pytest.mark.usefixtures("unoptimized")
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        js.run(make_key(), build_location_sampler(**changes), 1.0, num_draws=1)
