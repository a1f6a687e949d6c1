"""The multi-step kernel and unequal inclusion probabilities, against closed forms.

The loss is not quadratic, and the minibatches are so noisy that the surrogate is strongly biased.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxsample as js
from jaxsample._core.pytree import replace_unchecked
from jaxsample._core.random import convert_key_to_seed
from jaxsample.posterior.kernels import hmc
from jaxsample.posterior.kernels.hmc import HMC, HMCParameters, TrajectoryDistribution
from jaxsample.posterior.kernels.mass_matrix import MassMatrix
from jaxsample.posterior.kernels.step_size import StepSizeTarget
from jaxsample.posterior.kernels.tuned import TunedSampler
from jaxsample.posterior.model.data import Dataset
from jaxsample.posterior.model.layout import Layout, flatten_model
from jaxsample.posterior.model.model import make_model
from jaxsample.posterior.surrogate.batches import Inclusion, sum_batch
from jaxsample.posterior.surrogate.control_variates import ControlVariate
from jaxsample.posterior.surrogate.energy import Surrogate
from tests.models import PRIOR, Y, skewed_loss
from tests.support import MIN_P, assert_chain_moments, compute_grid_moments, make_key

WEIGHT, SLOT_RHO = 0.15, 0.25
SLOTS = np.resize([1, 2, 12, 4, 3], len(Y))
RHO = 1 - (1 - SLOT_RHO) ** SLOTS
GRID = np.linspace(-8, 4, 4001)
LOSSES = np.exp(GRID[:, None] - Y) - GRID[:, None] + Y
CONSTANTS = np.exp(0.3 - Y) - 0.3 + Y
LOG_POSTERIOR = -WEIGHT * LOSSES.sum(1) - GRID**2 / 8
LOG_SURROGATE = np.log(1 - RHO + RHO * np.exp(-WEIGHT * (LOSSES - CONSTANTS) / RHO)).sum(1)
LOG_SURROGATE -= GRID**2 / 8


def build_inclusion(slots):
    owners = np.r_[np.repeat(np.arange(len(slots)), slots), [-1] * 5].astype("int32")
    return Inclusion(np.float32(1 - (1 - SLOT_RHO) ** slots), owners, np.float32([SLOT_RHO]))


def build_kernel(**changes):
    layout = Layout.of(np.float32(0))
    model = flatten_model(make_model(skewed_loss, Y, WEIGHT * len(Y), PRIOR), layout)
    variate = ControlVariate("average", losses=np.float32(CONSTANTS))
    surrogate = Surrogate(
        model, np.float32(RHO.mean()), None, variate, build_inclusion(SLOTS), False, 16
    )
    trajectory = TrajectoryDistribution(*np.float32([2, 5, 0.7, 0.2, 16, 0.5]))
    parameters = HMCParameters(np.float32([0.6]), MassMatrix(np.full((1, 1), 0.5, "f")), trajectory)
    return HMC(surrogate, layout, parameters, **changes)


def build_sampler(kernel, num_trajectories, check=None, checks_per_pass=1):
    target, check = (
        StepSizeTarget(*np.float32([0.8, 0])),
        check if check is None else np.bool(check),
    )
    return TunedSampler(
        kernel, np.int32(num_trajectories), target, np.float32(0), check, checks_per_pass
    )


def sample(sampler, num_draws):
    options = {"num_chains": 128, "num_warmup": 100, "devices": jax.devices()[:1]}
    return js.run(make_key(), sampler, 0.3, num_draws=num_draws, **options)


def test_trajectories_sample_the_surrogate_and_delayed_acceptance_corrects_it():
    actual = jax.vmap(build_kernel().surrogate.log_density)(GRID[:, None])
    np.testing.assert_allclose(actual, LOG_SURROGATE, 1e-5, 1e-4)
    surrogate, posterior = (
        compute_grid_moments(GRID, LOG_SURROGATE),
        compute_grid_moments(GRID, LOG_POSTERIOR),
    )
    assert surrogate[1] > 1.1 * posterior[1]
    unchecked = sample(build_sampler(build_kernel(), 2, False), 3500)
    assert unchecked.stats["n_steps"].mean() > 8
    assert_chain_moments(unchecked.draws, *surrogate)
    assert_chain_moments(sample(build_sampler(build_kernel(), 2, True), 2000).draws, *posterior)


@pytest.mark.slow
def test_the_check_with_the_batch_is_exact_with_speculative_candidates():
    result = sample(build_sampler(build_kernel(checks_with_batch=True), 2, None, 3), 2000)
    assert 0.5 < result.stats["is_accepted"].mean() < 0.95
    assert_chain_moments(result.draws, *compute_grid_moments(GRID, LOG_POSTERIOR))
    lp = np.interp(result.draws[0], GRID, LOG_POSTERIOR)
    assert np.ptp(result.stats["lp"][0] - lp) < 1e-3
    # Despite their failed checks, all chains run out of candidates together, after 2,100 steps.
    assert not result.state.chain.queue.is_waiting.any()


def test_persistent_momentum_is_exact():
    kernel = build_kernel()
    parameters = kernel.parameters._replace(
        step_size=np.float32([1.5]), refresh_probability=np.float32(0.1)
    )
    kernel = replace_unchecked(kernel, parameters=parameters)
    full_batch = replace_unchecked(
        kernel.surrogate, rho=np.float32(1), inclusion=None, is_full_batch=True
    )
    persistent = replace_unchecked(kernel, surrogate=full_batch)
    result = sample(build_sampler(persistent, 1), 10_000)
    assert (
        0.6 < result.acceptance_rate.mean() < 0.95
        and result.state.chain.inner.hmc.momentum.value.any()
    )
    assert_chain_moments(result.draws, *compute_grid_moments(GRID, LOG_POSTERIOR))
    with pytest.raises(ValueError, match="not reversible"):
        js.posterior.ExactSampler(kernel, 1)


def test_moment_test_detects_a_wrong_kinetic_energy(monkeypatch):
    def integrate_with_wrong_momentum(*arguments, integrate=hmc.integrate_trajectory):
        end, momentum, count = integrate(*arguments)
        return end, 0.7 * momentum, count

    monkeypatch.setattr(hmc, "integrate_trajectory", integrate_with_wrong_momentum)
    draws = sample(build_sampler(build_kernel(checks_with_batch=True), 2), 1000).draws
    with pytest.raises(AssertionError, match="standard errors"):
        assert_chain_moments(draws, *compute_grid_moments(GRID, LOG_POSTERIOR))


def test_every_subset_has_its_probability_under_unequal_inclusion_probabilities():
    slots = np.array([1, 9, 3, 5])

    def draw(key):
        def sum_rows(rows, is_counted):
            return jnp.where(is_counted, rows, 0).sum()

        data = Dataset(10 ** np.arange(4))  # a row that counted twice would show as a 2
        return sum_batch(
            sum_rows, 0, data, convert_key_to_seed(key), None, (2,), build_inclusion(slots)
        )

    digits = np.asarray(jax.vmap(draw)(jax.random.split(make_key(), 200_000)))[:, None]
    digits = digits // 10 ** np.arange(4) % 10
    assert digits.max() == 1
    rho, masks = build_inclusion(slots).probabilities, np.arange(16)[:, None] >> np.arange(4) & 1
    expected = np.where(masks, rho, 1 - rho.astype(float)).prod(1)
    assert (
        stats.chisquare(np.bincount(digits @ 2 ** np.arange(4)), 200_000 * expected).pvalue > MIN_P
    )


@pytest.mark.parametrize("seed", range(3))
def test_mass_matrix_is_the_product_of_its_parts(seed):
    rng = np.random.default_rng(seed)
    scales, dense, gains = rng.lognormal(size=6), rng.normal(size=(6, 6)), rng.uniform(-0.9, 3, 2)
    vectors = np.linalg.qr(rng.normal(size=(6, 2)))[0].T
    mass_matrix, eye = MassMatrix(scales, dense, vectors, gains), np.eye(6)
    factor = np.diag(scales) @ dense @ (eye + vectors.T @ np.diag(gains) @ vectors)
    np.testing.assert_allclose(mass_matrix.apply(eye), factor.T)
    np.testing.assert_allclose(mass_matrix.apply_transposed(eye), factor)
    np.testing.assert_allclose(mass_matrix.apply_inverse(factor.T), eye, atol=1e-9)
